"""Every kind of row under every kind of filter, on both backends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec import ops
from pallas_kernels.support import interpreting, target
from tests import oracle, rows

LIMIT = 40
FULL_SIZE = [
    pytest.param((size, dtype), marks=pytest.mark.gpu)
    for size, dtype in [
        (131_072, "bfloat16"),
        (50_257, "bfloat16"),
        (50_257, "float32"),
        (32_002, "float16"),
        (151_936, "float16"),
        (262_144, "float32"),
        (2**20, "bfloat16"),
        (100, "bfloat16"),
    ]
]


@pytest.fixture(
    params=[(4501, "bfloat16"), (300, "float16"), (1001, "float32"), *FULL_SIZE], ids=str
)
def case(request):
    size, dtype = request.param
    return min(size, target().max_vocab_size), jnp.dtype(dtype)


def load(case):
    size = case[0]
    sparse = interpreting.value or size == target().max_vocab_size
    return rows.cases(*case, stride=7 if sparse else 1 if size < 140_000 else 2)


def test_mask_keeps_a_prefix_of_the_ranking(backend, case):
    logits, params, settings = load(case)
    masked = np.asarray(js.mask_logits(logits, params, backend=backend))
    assert masked.dtype == logits.dtype
    for row, result, setting in zip(logits, masked, settings, strict=True):
        kept = np.sum(result > -np.inf)
        rows.assert_may_keep(row, setting, kept)
        prefix = oracle.ranking(row)[:kept]
        assert np.array_equal(result[prefix], row[prefix]), setting


def test_sample_draws_kept_tokens_with_their_logprobs(backend, case):
    logits, params, settings = load(case)
    drawn = js.sample(jax.random.key(1), logits, params, logprobs=True, backend=backend)
    drawn = jax.device_get(drawn)
    assert drawn.ok.all()
    for index, (row, setting) in enumerate(zip(logits, settings, strict=True)):
        wanted = [
            rows.expected_probs(row, setting, drawn.kept[index]),
            oracle.probs(row, setting[0]),
            oracle.probs(row),
        ]
        wanted = [p[drawn.tokens[index]] for p in wanted]
        assert wanted[0] > 0, setting
        got = [x[index] for x in (drawn.logprobs, drawn.tempered_logprobs, drawn.raw_logprobs)]
        np.testing.assert_allclose(got, np.log(wanted), rtol=2e-6, atol=1e-5, err_msg=str(setting))


def test_sorted_candidates_are_the_head_of_the_ranking(backend, case):
    logits, params, settings = load(case)
    best = jax.device_get(js.sorted_candidates(logits, params, LIMIT, backend=backend))
    for index, (row, setting) in enumerate(zip(logits, settings, strict=True)):
        wanted = rows.expected_probs(row, setting, best.kept[index])
        head = oracle.ranking(row)[: min(best.kept[index], LIMIT)]
        padding = (0, LIMIT - head.size)
        assert best.tokens[index].tolist() == np.pad(head, padding, constant_values=-1).tolist()
        np.testing.assert_allclose(
            best.probs[index], np.pad(wanted[head], padding), rtol=2e-5, atol=1e-30
        )


def test_long_rows_with_any_leading_shape(compiled_backend):
    """The twins gather those that need a search, a few at a time."""
    logits, params, settings = rows.cases(20_000, jnp.bfloat16, stride=13)
    grid = jax.tree.map(lambda x: x.reshape(3, 5, *x.shape[1:]), (logits, params))
    probs = np.reshape(js.probs(*grid, backend=compiled_backend), logits.shape)
    kept = np.sum(js.mask_logits(*grid, backend=compiled_backend) > -jnp.inf, axis=-1).ravel()
    wanted = list(map(rows.expected_probs, logits, settings, np.asarray(kept)))
    np.testing.assert_allclose(probs, wanted, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("limit", [1, 1024, 1025, 3000])
def test_sorted_candidates_take_any_limit(compiled_backend, limit):
    logits = np.stack(list(rows.kinds_of_row(2500).values())[:4]).astype(jnp.bfloat16)
    best = js.sorted_candidates(logits, limit=limit, backend=compiled_backend)
    assert best.kept.tolist() == [2500] * 4
    for row, tokens in zip(logits, np.asarray(best.tokens), strict=True):
        assert tokens.tolist() == [*oracle.ranking(row).tolist(), *[-1] * 500][:limit]


def test_probs_and_token_logprobs(compiled_backend):
    logits, params, settings = rows.cases(300, jnp.float16)
    probs = np.asarray(js.probs(logits, params, backend=compiled_backend))
    kept = np.sum(js.mask_logits(logits, params, backend=compiled_backend) > -jnp.inf, axis=1)
    wanted = np.stack(list(map(rows.expected_probs, logits, settings, np.asarray(kept))))
    assert probs.dtype == np.float32
    np.testing.assert_allclose(probs, wanted, rtol=2e-5, atol=1e-30)

    drawn = js.sample(jax.random.key(0), logits, params, logprobs=True, backend=compiled_backend)
    scored = js.token_logprobs(logits, drawn.tokens, params, backend=compiled_backend)
    for name in ("logprobs", "tempered_logprobs", "raw_logprobs"):
        np.testing.assert_allclose(getattr(scored, name), getattr(drawn, name), 1e-5, 1e-5)


def test_the_normaliser_is_the_mass_that_the_cutoff_keeps(backend, case):
    """Verification divides by it."""
    logits, params, settings = load(case)
    find = jax.jit(functools.partial(ops.find_cutoff, details=False))
    cutoff = find(ops.LogitRows(jnp.asarray(logits), params, case[0], backend))
    kept = np.asarray(cutoff.keeps(jnp.asarray(logits), jnp.arange(case[0])))
    for row, keeps, mass, setting in zip(logits, kept, cutoff.mass.tolist(), settings, strict=True):
        best = rows.expected_probs(row, setting, keeps.sum()).max()
        assert mass == pytest.approx(1 / best, rel=1e-5), setting
