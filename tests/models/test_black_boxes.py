"""The wrappers of a user's function: `FunctionModel`, `CursorModel` and `RecurrentModel`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.testing import check_model

V = 7
TABLE = np.random.default_rng(0).normal(size=(V, V + 1)).astype(np.float32)


def weighted_sums(table, tokens):
    """Every earlier token, and its position, moves the logits."""
    return (table[tokens] * (1 + np.arange(tokens.shape[1]))[:, None]).cumsum(axis=1)


def cursor_step(table, tokens, cache, cursor):
    """The same model with a cache `[1, V + 1, capacity]`."""
    positions = cursor + jnp.arange(tokens.shape[1])
    entries = table[tokens].mT * (1 + positions)
    cache = jax.lax.dynamic_update_slice_in_dim(cache, entries, cursor, axis=2)
    return cache.cumsum(axis=2)[..., positions].mT, cache


def make_cache(capacity):
    return jnp.zeros((1, V + 1, capacity))


both_models = pytest.mark.parametrize(
    "model",
    [
        js.FunctionModel(weighted_sums, V, TABLE),
        js.CursorModel(cursor_step, V, TABLE, make_cache=make_cache, time_axis=-1),
    ],
    ids=["function", "cursor"],
)


@both_models
def test_follows_the_protocol(model):
    errors = check_model(model, lambda tokens: weighted_sums(TABLE, np.asarray(tokens)))
    assert max(errors.values()) < 1e-5


@both_models
def test_rollouts_are_rescored_through_a_call(model):
    params = js.SamplingParams(temperature=4.0)
    options = {"max_new_tokens": 4, "capacity": 4, "prompt_capacity": 2, "logprobs": True}
    rollouts = js.generate(jax.random.key(0), model, [[1, 2], [3]], params, **options)

    def total(run):
        scores = js.rescore(rollouts.align(run(rollouts.history(pad=0))), rollouts, params)
        return scores.logprobs.sum(), scores.logprobs

    @jax.jit
    def gradients(model):
        bare = jax.grad(lambda table: total(lambda ids: weighted_sums(table, ids)[..., :V])[0])
        return *jax.grad(total, has_aux=True)(model), bare(model.weights)

    gradient, logprobs, expected = gradients(model)
    np.testing.assert_allclose(logprobs, rollouts.logprobs, atol=1e-5)
    np.testing.assert_allclose(gradient.weights, expected, atol=1e-5)
    assert np.any(expected)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2], r"tokens must be integers \[B, T\]; got int32\[2\]"),
        ([[1, -1]], "tokens must be from 0 to 6; got -1"),
        ([[1, 2, 3]], "the length of tokens must be from 1 to 2; got 3"),
    ],
)
def test_a_call_checks_its_tokens(tokens, message):
    with pytest.raises(ValueError, match=message):
        js.FunctionModel(weighted_sums, V, TABLE, context_length=2)(tokens)


def test_a_chain_costs_one_call_and_a_tree_one_for_each_path():
    calls = []

    def fn(tokens):
        jax.debug.callback(lambda: calls.append(1))
        return jax.nn.one_hot(tokens, V)

    model = js.FunctionModel(fn, vocab_size=V)
    run = jax.jit(lambda block: model.forward(model.init_cache(1, 8), block).hidden)
    for parents, paths in {(0, 1, 2, 3): 1, (0, 0, 1, 2): 2, (0, 0, 0, 0): 4}.items():
        mask = np.eye(5, dtype=bool)
        for node, parent in enumerate(parents, start=1):
            mask[node] |= mask[parent]
        calls.clear()
        run(js.Block(*jax.device_put((np.arange(5)[None], mask.sum(1)[None] - 1, mask[None]))))
        jax.effects_barrier()
        assert len(calls) == paths


def test_a_recurrent_models_bfloat16_gradient_is_summed_in_float32():
    def total(weights):
        model = js.RecurrentModel(lambda w, _, state: (w, state), V, weights, initial_state=0.0)
        return model(np.zeros((1, 1024), int)).sum()

    assert jax.jit(jax.grad(total))(jnp.ones(V, jnp.bfloat16)).tolist() == [1024] * V


def test_fn_never_gets_more_than_the_context():
    model = js.FunctionModel(weighted_sums, V, TABLE, eos=[2, 2, 5], context_length=10)
    assert model.eos == (2, 5)
    assert jax.eval_shape(lambda: model.init_cache(3, 32)).tokens.shape == (3, 10)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.FunctionModel(TABLE, V), "fn must be a function; got ndarray"),
        (lambda: js.FunctionModel(weighted_sums, V, [TABLE, jnp.tanh]), r"weights\[1\].*Equinox"),
        (lambda: js.FunctionModel(weighted_sums, 0), "vocab_size must be at least 1"),
        (lambda: js.FunctionModel(weighted_sums, V, eos=V), "eos must be from 0 to 6; got 7"),
        (lambda: js.FunctionModel(weighted_sums, V + 2, TABLE), r"V >= vocab_size \(9\)"),
        (lambda: js.FunctionModel(lambda ids: {"logits": ids}, V), "it gave dict"),
        (lambda: js.FunctionModel(lambda ids: ids[..., None], 1), "floating-point logits"),
        (lambda: js.CursorModel(cursor_step, V, make_cache=make_cache), "along time_axis=1"),
    ],
)
def test_bad_functions(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_model(make())
