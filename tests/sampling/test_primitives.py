"""Masking by a list of ids, and the softmax with a bias."""

import jax
import numpy as np
import pytest

import jaxspec as js

pytestmark = pytest.mark.quick

LOGITS = np.arange(12, dtype=np.float32).reshape(2, 6)


def survivors(masked):
    assert np.all((masked == LOGITS) | (masked == -np.inf))
    return [np.flatnonzero(row > -np.inf).tolist() for row in masked]


def test_a_list_ends_at_its_terminator_or_its_count():
    assert survivors(js.keep_tokens(LOGITS, [[4, -1, 2], [0, 3, 3]])) == [[4], [0, 3]]
    assert survivors(js.keep_tokens(LOGITS, [1, 0, 4], [1, 2])) == [[1], [0, 1]]


def test_a_count_of_zero_keeps_all_but_padding_unless_the_list_is_terminated():
    masked = js.keep_tokens(LOGITS, [[1, 2], [3, -1]], 0, vocab_size=4)
    assert survivors(masked) == [[0, 1, 2, 3], [3]]


def test_traced_ids_out_of_range_keep_nothing():
    assert survivors(jax.jit(js.keep_tokens)(LOGITS, np.int32([6, -2, 1]))) == [[1], [1]]


def test_the_candidates_of_a_filter_mask_like_it():
    params = js.SamplingParams(top_p=0.9)
    listed = js.keep_tokens(LOGITS, js.sorted_candidates(LOGITS, params, 5).tokens)
    assert survivors(listed) == survivors(js.mask_logits(LOGITS, params)) == [[3, 4, 5]] * 2


def test_softmax_with_a_bias_padding_and_a_finished_row():
    logits = np.float32([[0, 0, 0, 50], [np.nan] * 4])
    bias = np.log([1, 2, 5])
    probs = js.softmax(logits, bias, finished=[False, True], eos=1, vocab_size=3)
    np.testing.assert_allclose(probs, [[1 / 8, 2 / 8, 5 / 8, 0], [0, 1, 0, 0]], rtol=1e-6)


def test_token_logprobs_of_dropped_padding_and_unknown_ids():
    score = jax.jit(lambda ids: js.token_logprobs(np.zeros((4, 4)), ids, js.SamplingParams(1, 2)))
    scores = score(np.int32([1, 3, -1, 4]))
    np.testing.assert_allclose(scores.logprobs, [np.log(0.5), -np.inf, 0, np.nan], rtol=1e-6)
    np.testing.assert_allclose(scores.raw_logprobs, [np.log(0.25)] * 2 + [0, np.nan], rtol=1e-6)
