"""Small rows on which other samplers have gone wrong, with the right values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.rows import padded, per_row

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)
HALVING = np.log([0.5, 0.25, 0.125, 0.125])
INF, NAN = np.inf, np.nan


def assert_probs(backend, rows, params, wanted):
    probs = js.probs(padded(rows), params, backend=backend)[: len(rows)]
    np.testing.assert_allclose(probs, padded(wanted)[: len(rows)].clip(0), rtol=1e-6)


def test_top_p_keeps_the_crossing_token_and_no_more(backend):
    wanted = [[2 / 3, 1 / 3], [1], [2 / 3, 1 / 3], [4 / 7, 2 / 7, 1 / 7]]
    assert_probs(backend, [HALVING] * 4, per_row(top_p=[0.6, 0.5, 0.75, 0.76]), wanted)


def test_top_p_acts_on_the_mass_that_top_k_kept(backend):
    rows = [HALVING, [0, 0, 0, 0, 0, 0], [-INF, 2, -INF, 2], [INF, 0, INF]]
    params = per_row(top_k=[2, 4, 7, 7], top_p=[0.6, 0.5, 0.5, 0.5])
    assert_probs(backend, rows, params, [[1], [0.5, 0.5], [0, 1], [1]])


def test_min_p_keeps_its_boundary(backend):
    wanted = [[2 / 3, 1 / 3], np.exp(HALVING), [1]]
    assert_probs(backend, [HALVING] * 3, per_row(min_p=[0.5, 0.25, 0.51]), wanted)


def test_one_token_is_always_kept(backend):
    params = per_row(top_p=[0, 1e-9, 1, 1], min_p=[0, 0, 1, 0], temperature=[1, 1, 1, 1e-30])
    assert_probs(backend, [[1, 3, 2]] * 4, params, [[0, 1]] * 4)


def test_ties_go_to_the_lower_id(backend):
    rows = [[2, 5, 5, 5], [2, 5, 5, 5], [-0.0, 0.0, -0.0]]
    assert_probs(backend, rows, per_row(top_k=[1, 2, 2]), [[0, 1], [0, 0.5, 0.5], [0.5, 0.5]])


def test_top_k_beyond_the_finite_logits(backend):
    share = 1 / (1 + np.e)
    assert_probs(backend, [[-INF, 2, -INF, 1]], per_row(top_k=[3]), [[0, 1 - share, 0, share]])


def test_infinite_and_extreme_logits(backend):
    rows = [[INF, 3e38, INF], [3e38, -3e38, 3e38], [-3e38, -INF], [1, -INF, 2]]
    params = per_row(top_p=[0.9, 0.9, 0.9, 0.9], temperature=[1, 1, 1, 3e38])
    assert_probs(backend, rows, params, [[0.5, 0, 0.5], [0.5, 0, 0.5], [1], [0.5, 0, 0.5]])


def test_greedy_rows_share_a_batch_with_sampled_ones(backend):
    logits, params = padded([[1, 3, 2]] * 8), per_row(temperature=[0, 1] * 4)
    draws = [js.sample(KEY, logits, params, position=i, backend=backend).tokens for i in range(4)]
    assert set(np.ravel(np.array(draws)[:, 0::2])) == {1}
    assert len(set(np.ravel(np.array(draws)[:, 1::2]))) > 1


@pytest.mark.parametrize("setting", [{}, {"top_k": [2] * 4, "top_p": [0.9] * 4}])
def test_invalid_rows_flag_only_themselves(backend, setting):
    healthy = [0, 1, 2]
    logits, params = padded([healthy, [NAN] * 8, [-INF], [0, NAN, 9]]), per_row(**setting)
    drawn = js.sample(KEY, logits, params, position=0, backend=backend)
    alone = js.sample(KEY, padded([healthy] * 4), params, position=0, backend=backend)
    assert drawn.ok[:4].tolist() == [True, False, False, False]
    assert np.all((drawn.tokens >= 0) & (drawn.tokens < 8))
    assert drawn.tokens[0] == alone.tokens[0]
    assert np.isnan(js.probs(logits, params, backend=backend)[1:4]).all()


def test_invalid_traced_parameters_flag_their_rows(backend):
    @jax.jit
    def run(temperature, top_p, min_p):
        params = js.SamplingParams(temperature, None, top_p, min_p)
        masked = js.mask_logits(padded([]), params, backend=backend)
        return js.sample(KEY, padded([]), params, backend=backend), js.sample(KEY, masked).ok

    drawn, after_mask = run(
        np.float32([1, -1, NAN, INF, 1, 1, 1, 1]),
        np.float32([1, 1, 1, 1, 1.5, NAN, 1, 1]),
        np.float32([0, 0, 0, 0, 0, 0, -1, 2]),
    )
    assert drawn.ok.tolist() == after_mask.tolist() == [True] + [False] * 7
    assert np.all((drawn.tokens >= 0) & (drawn.tokens < 8))


def test_padding_gets_nothing(backend):
    logits = padded([[-4] * 5 + [0, NAN, INF]] * 8)
    drawn = js.sample(KEY, logits, logprobs=True, vocab_size=5, backend=backend)
    assert np.all(drawn.ok & (drawn.tokens < 5) & (drawn.kept == 5))
    for logprobs in (drawn.logprobs, drawn.tempered_logprobs, drawn.raw_logprobs):
        np.testing.assert_allclose(np.exp(logprobs), 0.2, rtol=1e-6)
    np.testing.assert_allclose(js.probs(logits, vocab_size=5)[0], [0.2] * 5 + [0] * 3, rtol=1e-6)


def test_inactive_rows_give_nothing_and_stay_ok():
    logits = np.float32([[NAN, 0], [0, 90]])
    drawn = js.sample(KEY, logits, active=[False, True], logprobs=True)
    assert (drawn.tokens.tolist(), drawn.ok.tolist()) == ([-1, 1], [True, True])
    assert (drawn.logprobs[0], drawn.raw_logprobs[0], drawn.kept[0]) == (0, 0, 0)


def test_one_token_and_no_rows(compiled_backend):
    params = js.SamplingParams(top_k=3, top_p=0.5)
    assert js.sample(KEY, jnp.ones(1), params, backend=compiled_backend).tokens == 0
    assert js.sample(KEY, jnp.ones((0, 7)), params, backend=compiled_backend).tokens.shape == (0,)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements():
    logits = jax.jit(lambda: jnp.zeros((16_385, 131_072), jnp.bfloat16).at[-1, 131_000].set(99))()
    for params in (js.SamplingParams(0), js.SamplingParams(top_k=5, top_p=0.9)):
        assert js.sample(KEY, logits, params, backend="pallas").tokens[-1] == 131_000
