"""The sampling steps on a mesh, against the oracle and against one device."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxspec as js
from tests import oracle, rows
from tests.sharding.layouts import AUTO, EXPLICIT, MANUAL, Layout, traffic
from tests.stats import assert_distribution

pytestmark = pytest.mark.sharding

KEY = jax.random.key(1)
BATCH, LIMIT = 192, 40


def every_step(keys, logits, params, *, size, vocab_axis=None):
    options = {"vocab_size": size, "vocab_axis": vocab_axis}
    drawn = js.sample(keys, logits, params, logprobs=True, **options)
    best = js.sorted_candidates(logits, params, LIMIT, **options)
    scored = js.token_logprobs(logits, drawn.tokens, params, **options)
    wide = js.mask_logits(logits, params, **options), js.probs(logits, params, **options)
    return (drawn, best, scored), wide


def inputs(size, width, dtype):
    """Every kind of row under every kind of filter, with padding that must never be read."""
    logits, params, settings = rows.cases(size, jnp.dtype(dtype))
    padding = np.resize([np.nan, np.inf, 6e4], (len(logits), width - size)).astype(logits.dtype)
    logits, params = jax.tree.map(lambda x: x[:BATCH], (np.hstack([logits, padding]), params))
    return (js.request_keys(KEY, BATCH), logits, params), settings[:BATCH]


@functools.cache
def compiled_steps(layout, size, width, dtype):
    step = functools.partial(every_step, size=size)
    return layout.compile(step, *inputs(size, width, dtype)[0])


every_case = pytest.mark.parametrize(
    ("layout", "size", "width", "dtype"),
    [
        (AUTO, 1333, 1400, "float32"),
        (EXPLICIT, 533, 540, "bfloat16"),  # Eight pieces do not divide this width.
        (Layout("manual", 1, 8), 600, 1080, "float16"),  # Three shards hold only padding.
    ],
    ids=str,
)


@every_case
def test_against_the_oracle(layout, size, width, dtype):
    arguments, settings = inputs(size, width, dtype)
    results = compiled_steps(layout, size, width, dtype)(*layout.place(arguments))
    (drawn, best, scored), (masked, probs) = jax.device_get(results)
    assert drawn.ok.all()
    assert (masked[:, size:] == -np.inf).all()
    for index, (row, setting) in enumerate(zip(arguments[1][:, :size], settings, strict=True)):
        wanted = rows.expected_probs(row, setting, drawn.kept[index])
        prefix = oracle.ranking(row)[: drawn.kept[index]]
        assert np.flatnonzero(masked[index] > -np.inf).tolist() == sorted(prefix), setting
        np.testing.assert_allclose(probs[index], np.pad(wanted, (0, width - size)), 2e-5, 1e-30)

        head = prefix[:LIMIT]
        assert best.tokens[index].tolist() == [*head, *[-1] * (LIMIT - head.size)], setting
        np.testing.assert_allclose(best.probs[index, : head.size], wanted[head], 2e-5, 1e-30)

        token = drawn.tokens[index]
        assert token in prefix, setting
        kinds = [p[token] for p in (wanted, oracle.probs(row, setting[0]), oracle.probs(row))]
        for each in (drawn, scored):
            got = [x[index] for x in (each.logprobs, each.tempered_logprobs, each.raw_logprobs)]
            np.testing.assert_allclose(got, np.log(kinds), 2e-6, 1e-5, err_msg=str(setting))


@every_case
def test_a_fault_in_one_shard_flags_its_row_alone(layout, size, width, dtype):
    (keys, logits, params), _ = inputs(size, width, dtype)
    logits[0, size - 1], logits[101, :size] = np.nan, -np.inf
    results = compiled_steps(layout, size, width, dtype)(*layout.place((keys, logits, params)))
    (drawn, best, _), (_, probs) = jax.device_get(results)
    for flagged in (~drawn.ok, ~best.ok, np.isnan(drawn.logprobs), np.isnan(probs).all(axis=1)):
        assert np.flatnonzero(flagged).tolist() == [0, 101]
    assert ((drawn.tokens >= 0) & (drawn.tokens < size)).all()


@every_case
def test_traffic_does_not_grow_with_the_vocabulary(layout, size, width, dtype):
    small = traffic(compiled_steps(layout, size, width, dtype))
    assert small == traffic(compiled_steps(layout, size + 4000, width + 4000, dtype))
    assert small[-1] <= BATCH // layout.data * 8 * LIMIT  # Each device's best candidates.


def test_the_measure_of_traffic_sees_logits_move():
    def sizes(width):
        best = AUTO.compile(lambda x: jax.lax.top_k(x, 1), np.zeros((2, width), np.float32))
        return traffic(best)

    assert sizes(4096)[-1] >= 4096
    assert sizes(4096) != sizes(8192)


@pytest.mark.parametrize("layout", [Layout("auto", 8, 1), AUTO, Layout("manual", 1, 8)], ids=str)
def test_draws_have_the_oracles_distribution_and_are_those_of_one_device(layout):
    row = np.random.default_rng(0).choice([-1.0, 0.0, 1.0], 400).astype(np.float32)
    logits, params = np.tile(row, (4096, 1)), js.SamplingParams(top_p=0.8)

    def draw(key, logits, vocab_axis=None):
        return js.sample(key, logits, params, vocab_axis=vocab_axis).tokens, ()

    compiled = layout.compile(draw, KEY, logits)
    tokens = np.asarray(compiled(*layout.place((KEY, logits)))[0])
    assert_distribution(tokens, oracle.probs(row, top_p=0.8))
    np.testing.assert_array_equal(tokens, draw(KEY, logits)[0])
    if layout.model == 1:
        assert set(traffic(compiled)) <= {1}


def test_explicit_axes_need_no_context_and_keep_the_layout():
    logits = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)
    k, listed = np.int32([1, 2, 3, 4]), np.int32([[1, 9]] * 4)
    for step, other in [(js.top_k, k), (js.keep_tokens, listed), (js.softmax, logits)]:
        result = step(*EXPLICIT.place((logits, other)))
        assert jax.typeof(result).sharding.spec == P("data", "model")
        np.testing.assert_allclose(result, step(logits, other), rtol=1e-6)
    tokens = js.sample(KEY, EXPLICIT.place(logits)).tokens
    assert jax.typeof(tokens).sharding.spec == P("data")


@pytest.mark.parametrize("layout", [EXPLICIT, MANUAL], ids=str)
def test_vmap_and_grad(layout):
    logits = np.random.default_rng(0).normal(size=(4, 24)).astype(np.float32)
    params, tokens = js.SamplingParams(0.5, top_k=5), logits.argmax(1).astype(np.int32)

    def gradient(logits, tokens, vocab_axis=None):
        def score(row, token):
            return js.token_logprobs(row, token, params, vocab_axis=vocab_axis).logprobs

        return (), jax.grad(lambda x: jax.vmap(score)(x, tokens).sum())(logits)

    wanted = (np.eye(24)[tokens] - [oracle.probs(row, 0.5, 5) for row in logits]) / 0.5
    np.testing.assert_allclose(layout.run(gradient, logits, tokens)[1], wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("ids", "manual"),
    [(("data", "model"), {"data", "model"}), (None, {"data"})],
    ids=["two axes for the vocabulary", "an automatic axis for it"],
)
def test_other_shard_maps(ids, manual):
    logits, batch = inputs(301, 304, "bfloat16")[0][1][:32], None if ids else "data"
    keys, params = js.request_keys(KEY, 32), js.SamplingParams(top_p=0.9)
    step = functools.partial(js.sample, params=params, vocab_size=301)
    mapped = jax.shard_map(
        functools.partial(step, vocab_axis=ids),
        mesh=AUTO.mesh,
        in_specs=(P(batch), P(batch, ids)),
        out_specs=P(batch),
        axis_names=manual,
    )
    chex.assert_trees_all_equal(jax.jit(mapped)(*AUTO.place((keys, logits))), step(keys, logits))
