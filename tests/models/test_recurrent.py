"""Models that keep a state: the delta rule, a hybrid transformer, and a user's recurrent model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.ops.layers.xla.delta_rule import DeltaInputs, absorb, run_chain, run_tree
from jaxspec.testing import check_model
from tests.models.tiny import DELTA_NET, extend, full_pass, tiny_hybrid, tiny_model

KEY, GREEDY = jax.random.key(0), js.SamplingParams(temperature=0)
RNG = np.random.default_rng(0)
STATE = RNG.normal(size=(1, 2, 3, 4, 5)).astype(np.float32)


def random_tokens(count):
    rng = np.random.default_rng(count)
    queries, keys = rng.normal(size=(2, 1, count, 2, 4))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    # A few huge decays, after which differences of running totals would lose the small ones.
    decays = np.where(rng.random((1, count, 2, 3)) < 0.05, 1e5, rng.random((1, count, 2, 3)) / 5)
    parts = queries, keys, rng.normal(size=(1, count, 2, 3, 5)), -decays, rng.random(decays.shape)
    return DeltaInputs(*(part.astype(np.float32) for part in parts))


def token_by_token(tokens, parents):
    """Each node's output and state, by the rule's definition, in float64."""
    outputs, states = [], []
    for node, parent in enumerate(parents):
        query, key, value, log_decay, strength = (np.float64(part[0, node]) for part in tokens)
        state = (STATE[0] if parent < 0 else states[parent]) * np.exp(log_decay)[..., None, None]
        correction = strength[..., None] * (value - np.einsum("hk,hgkv->hgv", key, state))
        states.append(state + np.einsum("hk,hgv->hgkv", key, correction))
        outputs.append(np.einsum("hk,hgkv->hgv", query, states[-1]))
    return np.stack(outputs), states


def ancestry(parents):
    mask = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        mask[node] |= mask[parent] & (parent >= 0)
    return mask


@pytest.mark.parametrize("on_cpu", [True, False])
def test_chunks_equal_the_rule_token_by_token(on_cpu, monkeypatch):
    monkeypatch.setattr("jaxspec.ops.layers.xla.delta_rule.on_cpu", lambda: on_cpu)
    tokens, run = random_tokens(150), jax.jit(lambda state, tokens: run_chain(state, tokens))
    # LAPACK's solver can deadlock a CPU.
    assert ("triangular_solve" in str(run.trace(STATE, tokens).jaxpr)) != on_cpu
    wanted, states = token_by_token(tokens, range(-1, 149))
    outputs, writes = run(STATE, tokens)
    np.testing.assert_allclose(outputs[0], wanted, atol=1e-5)
    for count, state in [(0, STATE[0]), (77, states[76])]:
        after = jax.jit(absorb)(STATE, writes, np.array([count]))
        np.testing.assert_allclose(after[0], state, atol=1e-5 if count else 0)


def test_one_key_written_again_and_again_loses_no_precision():
    """The worst case of the triangular system, whose powers grow like binomial coefficients."""
    tokens = random_tokens(64)
    tokens.keys[:], tokens.log_decays[:], tokens.strengths[:] = tokens.keys[:, :1], 0, 1
    wanted = token_by_token(tokens, range(-1, 63))[0]
    np.testing.assert_allclose(jax.jit(run_chain)(STATE, tokens)[0][0], wanted, atol=1e-5)


@pytest.mark.parametrize("split", [4, 15])  # Each way to solve, with and without pending nodes.
def test_a_tree_in_two_blocks_with_a_broken_node(split):
    parents = [-1, 0, 0, 1, 2, -1, 2, 4, 5, 3, 7, 7, 8, 11, 13, 6, 14, 9, 16, 12]
    tokens, mask = random_tokens(20), ancestry(parents)
    wanted = token_by_token(tokens, parents)[0]
    tokens.values[0, 1] = np.nan
    wanted[mask[:, 1]] = np.nan

    @jax.jit
    def run(state, tokens, mask):
        first, second = (
            DeltaInputs(*x) for x in zip(*(jnp.split(x, [split], 1) for x in tokens), strict=True)
        )
        early, pending = run_tree(state, first, mask[None, :split, :split], None)
        late, _ = run_tree(state, second, mask[None, split:], pending)
        return jnp.concatenate([early, late], axis=1)

    np.testing.assert_allclose(run(STATE, tokens, mask)[0], wanted, atol=1e-5)


def test_a_hybrids_cached_ragged_and_tree_passes_equal_its_full_pass():
    model = tiny_hybrid()
    assert max(check_model(model, lambda tokens: full_pass(model, tokens)).values()) < 1e-4


def test_a_rejected_draft_leaves_no_trace():
    model, tokens = tiny_hybrid(), np.array([[1, 2, 3, 4, 5], [6, 7, 8, 9, 1]])
    empty, count = model.init_cache(2, 8), np.array([2, 0])
    others = np.where(np.arange(5) < count[:, None], tokens, 0)
    one, other = (extend(model, empty, each, count)[0] for each in (tokens, others))
    chex.assert_trees_all_equal(one, other)
    assert one.states[0].matrices[0].any()
    assert not one.states[0].matrices[1].any()


def test_a_model_without_attention_has_no_limit_and_a_cache_of_one_size():
    model = tiny_model(dtype="bfloat16", num_layers=1, mixers=(DELTA_NET,))
    assert model.context_length is None
    caches = [jax.eval_shape(lambda n=n: model.init_cache(2, n)) for n in (1, 10**6)]
    assert caches[0] == caches[1]
    assert jax.eval_shape(extend, model, caches[0], np.zeros((2, 3), int), 3)[0] == caches[0]


def test_a_hybrids_gradient_equals_a_finite_difference():
    model, tokens = tiny_hybrid(), RNG.integers(16, size=(1, 10))
    loss = jax.jit(jax.value_and_grad(lambda model: model(tokens)[..., 0].sum()))
    gradient = loss(model)[1]
    size = sum(np.vdot(leaf, leaf) for leaf in jax.tree.leaves(gradient)) ** 0.5
    ends = [
        loss(
            jax.tree.map(
                lambda w, g, step=step: np.asarray(w) + step * np.asarray(g) / size, model, gradient
            )
        )[0]
        for step in (1e-3, -1e-3)
    ]
    assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(size, rel=0.01)


def echo(weights, token, state):
    hidden = jnp.tanh(weights[0, token] + weights[1] @ state["hidden"] / 4)
    state = {"hidden": hidden, "seen": state["seen"] + 1}
    return weights[2] @ hidden + jnp.sin(state["seen"] * jnp.arange(16)), state


def wrapped(fn=echo):
    weights = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32)
    start = {"hidden": np.ones(16, np.float32), "seen": 0}
    return js.RecurrentModel(fn, 16, jax.device_put(weights), initial_state=start)


def test_the_wrapper_equals_a_loop_over_its_function():
    model, state, wanted = wrapped(), wrapped().initial_state, []
    for token in (3, 1, 4):
        logits, state = jax.jit(echo)(model.weights, token, state)
        wanted.append(logits)
    np.testing.assert_allclose(full_pass(model, np.array([[3, 1, 4]]))[0], wanted, atol=1e-5)


@pytest.mark.parametrize("make", [tiny_hybrid, wrapped])
def test_drafts_and_beams_after_a_long_prompt(make):
    model, prompts = make(), [RNG.integers(16, size=70).tolist(), [5, 6]]

    def logprobs(prompt, tokens):
        row = np.array([[*prompt, *tokens, *[0] * (70 - len(prompt))]])
        return jax.nn.log_softmax(full_pass(model, row)[0])[len(prompt) - 1 :][:6]

    drafter = js.ModelDrafter(model, length=2)
    out = js.generate(KEY, model, prompts, GREEDY, max_new_tokens=6, drafter=drafter)
    beams = js.beam_search(model, prompts, num_beams=3, max_new_tokens=6)
    assert out.stats.acceptance_rate == 1
    for row, prompt in enumerate(prompts):
        tokens = out.to_lists()[row]
        assert logprobs(prompt, tokens).argmax(axis=-1).tolist() == tokens
        for beam, total in zip(
            beams.tokens[row, :, :6], beams.cumulative_logprobs[row], strict=True
        ):
            wanted = np.asarray(logprobs(prompt, beam.tolist()))[np.arange(6), beam].sum()
            assert total == pytest.approx(wanted, abs=1e-4)


def test_a_hybrids_slot_keeps_nothing_of_its_last_request():
    model, prompts = tiny_hybrid(), [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    options = {"max_new_tokens": 3, "batch_size": 1, "logprobs": True}
    completions = js.generate_many(KEY, model, prompts, GREEDY, **options)
    for prompt, done in zip(prompts, completions, strict=True):
        logits = full_pass(model, np.array([[*prompt, *done.tokens]]))[0, 2:-1]
        wanted = jax.nn.log_softmax(logits).max(axis=-1)
        np.testing.assert_allclose(done.output.raw_logprobs[0, :3], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda w, token, state: w[0, token], TypeError, r"must return \(logits, state\)"),
        (lambda w, token, state: (w[0, token], ()), ValueError, "a state like initial_state"),
        (lambda w, token, state: (w[0], state), ValueError, r"must return logits \[V\]"),
    ],
)
def test_a_bad_function(fn, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(wrapped(fn), np.zeros((1, 2), int))


def test_a_function_is_no_initial_state():
    with pytest.raises(TypeError, match="initial_state must be a pytree of arrays"):
        js.RecurrentModel(echo, 16, initial_state=lambda: 0)
