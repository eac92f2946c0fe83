"""Training EAGLE-3 and DSpark, and storing them."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.training import course
from jaxspec.training.guesses import Text
from jaxspec.training.learner import drawn_text, lesson_for, practise
from jaxspec.training.texts import write_answers
from tests.compilations import compilations
from tests.models.tiny import random_like, tiny_model
from tests.tables import table_model

KEY, VOCAB = jax.random.key(0), 8


def circle(step):
    """Counts round and round in steps of that size."""
    return table_model(6.0 * np.roll(np.eye(VOCAB), step, axis=1))


TARGET = circle(1)
TEXT = (np.arange(40)[:, None] + np.arange(16)).ravel() % VOCAB  # Passages start anywhere.
CONFIG = js.TrainingConfig(steps=120, learning_rate=0.02, batch_tokens=32, passage_length=16)
SHAPE = {"length": 2, "num_layers": 1, "target_layers": [0, -1]}
TRAINERS = {
    "eagle": functools.partial(js.train_eagle, **SHAPE),
    "block": functools.partial(js.train_block, **SHAPE, markov_rank=4),
}
each_kind = pytest.mark.parametrize("kind", TRAINERS)


@functools.cache
def trained(kind):
    return TRAINERS[kind](TARGET, TEXT, CONFIG)


def rollouts(target, drafter):
    options = {"max_new_tokens": 12, "capacity": 12, "prompt_capacity": 4, "drafter": drafter}
    return js.generate(KEY, target, [[3, 4], [6, 7, 0]], js.SamplingParams(0), **options)


def assert_equal(got, wanted):
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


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
    def fit(self, _):
        raise InterruptedError(self.config.learning_rate)

    monkeypatch.setattr(course.Course, "fit", fit)
    config = dataclasses.replace(js.TrainingConfig(**given), passage_length=16)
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
def test_it_practises_the_very_drafts_that_decoding_makes(kind):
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
    # A block starts where the text counts; a chain, with the state before the root.
    text, place = Text(tokens, np.arange(273)[None] == 269), 268 if kind == "eagle" else 0

    @jax.jit
    def guesses(drafter):
        lesson = lesson_for(drafter, target, text)
        each = practise(jnp.zeros(2, "uint32"), drafter, target, lesson, lambda guess: guess)
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[:, 0, place], *each)

    guess = guesses(drafter)
    np.testing.assert_allclose(guess.logprobs, jax.nn.log_softmax(tree.logits[0]), atol=2e-4)
    np.testing.assert_allclose(guess.wanted, jax.nn.softmax(target(tokens)[0, 269:272]), atol=1e-5)
    assert guess.counts.tolist() == [True, False, False]
    if kind == "block":
        chances = jax.nn.sigmoid(guess.confidence)
        np.testing.assert_allclose(drafter.confidences(tree)[0], chances, atol=1e-4)
        assert jax.eval_shape(jax.grad(lambda each: guesses(each).logprobs.sum()), drafter)


def test_updates_keep_a_drafter_in_step_with_a_policy_and_compile_nothing_more():
    policy, learner = circle(3), js.Learner.start(trained("eagle")[0])

    def iteration(learner):
        drawn = rollouts(policy, learner.drafter)
        return drawn, *js.update_drafter(KEY, learner, policy, drawn, learning_rate=0.02)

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
    text = drawn_text(js.decode(state, TARGET).output, None)
    assert np.flatnonzero(text.counts).tolist() == [1, 2, 5]


def test_the_target_writes_its_own_text():
    target = dataclasses.replace(table_model(50.0 * np.roll(np.eye(VOCAB), 1, axis=1)), eos=(5,))
    text = write_answers(target, [[0, 2], [7, 7, 6]], 6, 0, False).text(np.arange(2))
    assert text.tokens.tolist() == [[0, 2, 3, 4, 5, 0], [7, 7, 6, 7, 0, 1]]
    assert text.counts.astype(int).tolist() == [[0, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 0]]


def test_a_run_on_a_file_goes_on_after_an_interruption_to_the_same_weights(tmp_path, monkeypatch):
    TEXT.astype(np.uint16).tofile(tmp_path / "ids")
    on_disk, steps, learn = np.memmap(tmp_path / "ids", np.uint16, "r"), [], course.learn
    train = functools.partial(TRAINERS["block"], TARGET, on_disk, checkpoint=tmp_path / "run")

    def interrupted_once(*arguments):
        steps.append(None)
        if len(steps) == 110:
            raise KeyboardInterrupt
        return learn(*arguments)

    wanted = trained("block")[0]
    monkeypatch.setattr(course, "learn", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train(CONFIG)
    assert_equal(train(CONFIG)[0], wanted)
    assert len(steps) == 110 + 20
    with pytest.raises(ValueError, match="a run with another target, text or settings"):
        train(dataclasses.replace(CONFIG, seed=1))
    next((tmp_path / "run").glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(ValueError, match="missing or damaged"):
        train(CONFIG)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("eagle", {"qk_norm": False}), ("block", {"window": (5, None)}), ("small head", {})],
)
def test_a_saved_drafter_loads_as_it_was(kind, changes, tmp_path):
    target, drafter = random_drafter("block" if kind == "block" else "eagle", **changes)
    if kind == "small head":
        vocabulary = type(drafter.network.vocabulary)
        drafter.network.vocabulary = vocabulary.of(np.array([2, 3, 9]), 16, None, jnp.eye(3, 16))
    js.save_drafter(jax.tree.map(jnp.zeros_like, random_drafter("block")[1]), tmp_path)
    js.save_drafter(drafter, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert_equal(js.load_drafter(tmp_path, target), drafter)
    with pytest.raises(ValueError, match="a different embedding"):
        js.load_drafter(tmp_path, tiny_model(seed=1, context_length=512))


def test_saving_refuses_what_it_would_lose_and_loading_a_later_format(tmp_path):
    target, drafter = random_drafter("eagle")
    with pytest.raises(ValueError, match="no place for its activation, 'relu'"):
        js.save_drafter(random_drafter("eagle", activation="relu")[1], tmp_path)
    with pytest.raises(TypeError, match="an EagleDrafter with an EagleNetwork; got NgramDrafter"):
        js.save_drafter(js.NgramDrafter(), tmp_path)
    js.save_model(target, tmp_path / "model")
    with pytest.raises(FileExistsError, match="save_drafter did not write"):
        js.save_drafter(drafter, tmp_path / "model")
    js.save_drafter(drafter, tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())
    stated["jaxspec"]["format_version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(stated))
    with pytest.raises(ValueError, match="format_version is 2"):
        js.load_drafter(tmp_path, target)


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
        ({"prompts": [[1], [2] * 16]}, ValueError, "under passage_length, 16; got 16 at index"),
    ],
)
def test_bad_requests(options, error, message):
    with pytest.raises(error, match=message):
        TRAINERS["eagle"](TARGET, config=CONFIG, **options)
