"""Training EAGLE-3 and DSpark."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.training.learner import objective_for, rollout_batch
from jaxspec.training.passages import read_text, write_answers
from jaxspec.training.trainer import Trainer, TrainingBatch, initial_state, with_weights
from tests.compilations import compilations
from tests.models.tiny import random_like, tiny_model
from tests.tables import table_model
from tests.training.circles import CONFIG, TARGET, TEXT, TRAINERS, VOCAB, circle, trained

KEY = jax.random.key(0)
each_kind = pytest.mark.parametrize("kind", ["eagle", "block"])


def rollouts(target, drafter):
    options = {"max_new_tokens": 12, "capacity": 12, "prompt_capacity": 4, "drafter": drafter}
    return js.generate(KEY, target, [[3, 4], [6, 7, 0]], js.SamplingParams(0), **options)


@each_kind
def test_it_learns_what_the_drafter_asks_of_it(kind):
    drafter, report = trained(kind)
    assert report.sampled_acceptance.min() > 0.95
    assert report.train_tokens == 36 * 16
    assert rollouts(TARGET, drafter).stats.rounds.tolist() == [4, 4]


@each_kind
@pytest.mark.parametrize(
    ("width", "given", "rate"),
    [(16, {}, 3e-3), (384, {}, 1.5e-3), (384, {"learning_rate": 3e-3}, 3e-3)],
)
def test_a_wide_network_learns_more_slowly_unless_told(kind, width, given, rate, monkeypatch):
    def fit(*_, learning_rate, **options):
        raise InterruptedError(learning_rate)

    monkeypatch.setattr(Trainer, "fit", fit)
    config = pickle.loads(pickle.dumps(js.TrainingConfig(**given, passage_length=16)))
    with pytest.raises(InterruptedError) as stopped:
        TRAINERS[kind](tiny_model(width=width), TEXT, config)
    assert stopped.value.args == (rate,)


def random_drafter(kind, **changes):
    target = tiny_model(context_length=512)
    options = {"num_layers": 2, "qk_norm": True, "tied_head": False} | changes
    sizes = js.TargetProfile.of(target), dataclasses.replace(target.config, **options), [-1, 1]
    if kind == "eagle":
        network = random_like(lambda: js.EagleNetwork(*sizes, fc_norm=True, rngs=nnx.Rngs(0)))
        return target, js.EagleDrafter(network, 3)
    heads = {"block_size": 4, "mask_token": 1, "markov_rank": 3, "confidence_inputs": 19}
    network = random_like(lambda: js.BlockNetwork(*sizes, **heads, rngs=nnx.Rngs(0)))
    network.copy_context()
    return target, js.BlockDrafter(network)


@each_kind
def test_it_is_trained_on_the_very_drafts_that_decoding_makes(kind):
    """After a prompt so long that attention takes the earlier keys in chunks."""
    target, drafter = random_drafter(kind)
    prompt = np.random.default_rng(0).integers(16, size=(1, 270))
    state = js.init(KEY, target, prompt, max_new_tokens=4, drafter=drafter)
    propose = jax.jit(lambda state: drafter.propose(state.drafter_state, context(state)))

    def context(state):
        chain = js.ProcessorChain(())
        return js.DraftContext(
            target, state.output, state.keys, state.params, chain, (), False, "xla"
        )

    tree = propose(state)
    tokens = np.hstack([prompt, tree.tokens[:, 1:]])
    # A block starts where the mask is true; a chain, with the state before the root.
    batch = TrainingBatch(tokens, np.arange(273)[None] == 269, key=np.zeros(2, np.uint32))
    position, objective = 268 if kind == "eagle" else 0, objective_for(drafter)

    @jax.jit
    def predict(network):
        each = objective.predict(network, target, batch, objective.depth, lambda found: found)
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[:, 0, position], *each)

    found, wanted = predict(drafter.network), jax.nn.softmax(target(tokens)[0, 269:272])
    np.testing.assert_allclose(found.logprobs, jax.nn.log_softmax(tree.logits[0]), atol=2e-4)
    np.testing.assert_allclose(found.target_probs, wanted, atol=1e-5)
    assert found.mask.tolist() == [True, False, False]
    if kind == "block":
        chances = jax.nn.sigmoid(found.confidence)
        np.testing.assert_allclose(drafter.confidences(tree)[0], chances, atol=1e-4)


def test_the_gradient_through_a_long_context_is_the_slope_of_the_loss():
    """Attention takes so many earlier keys in chunks, in a loop that must have a derivative."""
    target, drafter = random_drafter("block", num_layers=1)
    network = drafter.network
    network.confidence_head = None  # Its label is held constant in the gradient.
    tokens = np.random.default_rng(0).integers(16, size=(1, 273))
    batch = TrainingBatch(tokens, np.arange(273)[None] == 269, key=np.zeros(2, np.uint32))

    @jax.jit
    @jax.value_and_grad
    def loss(weights):
        return objective_for(drafter).loss(with_weights(network, weights), target, batch)

    weights = jax.device_get(jax.jit(initial_state)(network)[0])
    gradient = jax.device_get(loss(weights)[1])
    # These reach the loss only through the earlier keys and values.
    name, step = "projection.weight", 0.01
    slope = np.linalg.norm(gradient[name])
    above, below = (
        loss(weights | {name: weights[name] + size * gradient[name] / slope})[0]
        for size in (step, -step)
    )
    np.testing.assert_allclose((above - below) / (2 * step), slope, rtol=0.02)


def test_updates_keep_a_drafter_in_step_with_a_policy_and_compile_nothing_more():
    policy, learner = circle(3), js.Learner.start(trained("eagle")[0])

    def iteration(learner):
        drawn = rollouts(policy, learner.drafter)
        batch = js.Generation.stack([drawn])
        return drawn, *js.update_drafter(KEY, learner, policy, batch, learning_rate=0.02)

    stale, learner, first_loss = iteration(learner)
    with compilations() as compiled:
        for _ in range(80):
            fresh, learner, loss = iteration(learner)
    assert not compiled
    assert loss < first_loss / 10
    assert stale.stats.rounds.min() > 8
    assert fresh.stats.rounds.tolist() == [4, 4]


def test_only_drawn_tokens_are_learnt():
    state = js.init(KEY, TARGET, [[3, 4]], max_new_tokens=2, capacity=6, prompt_capacity=3)
    state = js.extend(js.decode(state, TARGET), TARGET, [[1, 1]], max_new_tokens=1)
    text = rollout_batch(js.decode(state, TARGET).output, None)
    assert np.flatnonzero(text.mask).tolist() == [1, 2, 5]


def test_the_target_writes_its_own_text():
    target = dataclasses.replace(table_model(50.0 * np.roll(np.eye(VOCAB), 1, axis=1)), eos=(5,))
    text = write_answers(target, [[0, 2], [7, 7, 6]], 6, 0, False).batch(np.arange(2))
    assert text.tokens.tolist() == [[0, 2, 3, 4, 5, 0], [7, 7, 6, 7, 0, 1]]
    assert text.mask.astype(int).tolist() == [[0, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 0]]


def test_one_prompt_is_enough_if_other_text_is_held_out():
    text = read_text(TARGET, None, [[0, 2]], TEXT, 6, 0, False)
    assert (text.train.tokens[:, :2].tolist(), len(text.held_out)) == ([[0, 2]], len(TEXT) // 6)


@each_kind
def test_the_shipped_drafters_fit_the_shipped_target(kind):
    text = b"    def __init__(self, name):\n        self.name = name\n        return self.name"
    target, drafter, tokens = js.toy_pair()[0], js.toy_drafter(kind), np.array([list(text)])
    batch = TrainingBatch(tokens, tokens >= 0, key=np.zeros(2, np.uint32))
    assert objective_for(drafter).report(drafter.network, target, [batch], 0).accuracy[0, 0] > 0.5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "one of tokens and prompts must be given; got neither"),
        ({"tokens": TEXT, "prompts": [[1], [2]]}, ValueError, "got both"),
        ({"tokens": TEXT + 1}, ValueError, "tokens must be from 0 to 7; got 8"),
        ({"tokens": TEXT, "held_out": TEXT - 1}, ValueError, "held_out must be from 0 to 7"),
        ({"tokens": TEXT, "length": 16}, ValueError, "passage_length must be at least 17"),
        ({"tokens": TEXT, "target_layers": None}, ValueError, "target_layers must be given"),
        ({"tokens": TEXT, "draft_ids": 9}, ValueError, "draft_ids must be from 1 to 8"),
        ({"tokens": TEXT, "mesh": "data"}, TypeError, "mesh must be a jax.sharding.Mesh"),
        ({"prompts": ["Why?", "How?"]}, TypeError, r"prompts\[0\] must be token ids"),
        ({"prompts": [[1]]}, ValueError, "at least 2, as one is held out"),
        ({"prompts": [], "held_out": TEXT}, ValueError, "prompts must be at least 1; got 0"),
        ({"prompts": [[1], [2] * 16]}, ValueError, "under passage_length, 16; got 16 at index"),
    ],
)
def test_bad_requests(options, error, message):
    with pytest.raises(error, match=message):
        TRAINERS["eagle"](TARGET, config=CONFIG, **options)
