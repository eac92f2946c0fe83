"""Each processor alone, on worked examples. `tests/decoding` holds them to a reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js

pytestmark = pytest.mark.quick

VOCAB = 10
process = jax.jit(js.process_logits)


def history(*rows):
    """Two sequences, from pairs of prompt and output."""
    start = js.Sequences.start([prompt for prompt, _ in rows], 16)
    tokens = [[*output, *[-1] * (16 - len(output))] for _, output in rows]
    lengths = [len(output) for _, output in rows]
    return js.Sequences(
        **vars(start) | {"tokens": jnp.array(tokens), "lengths": jnp.array(lengths)}
    )


def logits_of(processor, *rows, value=0.0, **options):
    logits = np.full((2, VOCAB), value, np.float32)
    return np.asarray(process([processor], history(*rows), logits, **options)[0])


def banned(*args, **kwargs):
    return [np.flatnonzero(row == -np.inf).tolist() for row in logits_of(*args, **kwargs)]


def test_penalties():
    penalties = js.Penalties(1.5, 0.25, 0.1, include_prompt=[False, True])
    rows = [([1, 2], [2, 0, 0])] * 2
    expected = [[1.55, 2, 1.65, 3], [1.55, 1.65, 1.55, 3]]
    np.testing.assert_allclose(logits_of(penalties, *rows, value=3)[:, :4], expected, 1e-6)
    np.testing.assert_allclose(
        logits_of(penalties, *rows, value=-2)[0, :4], [-3.45, -3, -3.35, -2], 1e-6
    )


def test_a_bias_may_be_a_dict_for_each_row():
    logits = logits_of(js.LogitBias([{0: 2, 9: -np.inf}, {}]), ([1], []), ([1], []), value=1)
    assert logits.tolist() == [[3, *[1] * 8, -np.inf], [1] * 10]


def test_min_length_counts_new_tokens_and_bans_every_eos():
    rows = ([1, 1, 1], [5]), ([1], [5, 5])
    assert banned(js.MinLength(2), *rows, stop=js.Stop([0, 9])) == [[0, 9], []]


def test_bad_words_begin_in_the_prompt_and_include_id_zero():
    words = js.BadWords([[0], [8, 9], [7, 8, 4], [1, 7, 8, 5]])
    assert banned(words, ([7], [8]), ([8], [7])) == [[0, 4, 9], [0]]


@pytest.mark.parametrize(
    ("size", "expected"), [(0, []), (1, [5, 6, 7]), (2, [7]), (3, [7]), (4, []), (1000, [])]
)
def test_no_repeat_ngram_across_prompt_and_output(size, expected):
    rows = ([5, 6, 7, 5, 6], []), ([5], [6, 7, 5, 6])
    assert banned(js.NoRepeatNgram(size), *rows) == [expected] * 2


@pytest.mark.parametrize(
    ("output", "expected"), [([], 0.8), ([1], 0.4), ([1, 1], 0.3), ([1, 1, 9], 0.8), ([9, 1], 0.4)]
)
def test_top_p_decays_to_its_floor_and_resets(output, expected):
    decay, rows = js.TopPDecay(0.5, floor=0.3, reset_token=9), history(*[([1], output)] * 2)
    logits, params = np.zeros((2, VOCAB), np.float32), js.SamplingParams(top_p=[0.8, 0.1])
    np.testing.assert_allclose(process([decay], rows, logits, params)[1].top_p, [expected, 0.1])


def test_an_invalid_traced_setting_flags_its_own_row():
    @jax.jit
    def flagged(repetition, min_new_tokens, ngram_size, decay):
        chain = [
            js.Penalties(repetition),
            js.MinLength(min_new_tokens),
            js.NoRepeatNgram(ngram_size),
            js.TopPDecay(decay),
        ]
        logits, _ = js.process_logits(
            chain, js.Sequences.start([[1]] * 5, 1), jnp.zeros((5, VOCAB)), stop=js.Stop(eos=0)
        )
        return jnp.isnan(logits).any(axis=1)

    settings = 1 - 2 * np.eye(4, 5, dtype=np.int32)  # Setting i is -1 in row i, and 1 elsewhere.
    assert flagged(*settings).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: js.Penalties(0), ValueError, "repetition must be above 0; got 0"),
        (lambda: js.Penalties(presence=np.nan), ValueError, "presence must be finite; got nan"),
        (lambda: js.MinLength(-1), ValueError, "min_new_tokens must be at least 0; got -1"),
        (lambda: js.NoRepeatNgram(1.5), TypeError, "size must hold integers; got 1.5"),
        (lambda: js.BadWords([4, 5]), TypeError, "words must be a list of words"),
        (lambda: js.BadWords(np.array([[4, 5], [6, -1]])), ValueError, "-1 only in front"),
        (lambda: js.Stop(words=np.array([[4, -1, 5]])), ValueError, "-1 only in front"),
        (lambda: js.LogitBias({1: np.inf}), ValueError, "bias must be finite or -inf; got inf"),
        (lambda: js.LogitBias({"1": 2}), TypeError, "bias must hold integers"),
        (lambda: js.LogitBias(2.0), ValueError, r"bias must have shape \[V\] or \[B, V\]"),
        (lambda: js.TopPDecay(0), ValueError, "decay must be above 0 and at most 1; got 0"),
        (lambda: js.TopPDecay(0.9, floor=2), ValueError, "floor must be from 0 to 1; got 2"),
    ],
)
def test_bad_settings(make, error, message):
    with pytest.raises(error, match=message):
        make()
