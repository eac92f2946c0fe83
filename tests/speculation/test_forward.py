import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec import FinishReason

pytestmark = pytest.mark.quick

forward = jax.jit(js.forward_tokens)
EOS, STOP_WORD, LENGTH, INVALID = map(FinishReason, range(1, 5))
RUNNING = FinishReason.RUNNING


def verdict(*rows, ok=True):
    tokens = np.array([[*row, *[-1] * (4 - len(row))] for row in rows], np.int32)
    scores = jnp.asarray(np.where(tokens >= 0, -0.1 * tokens, 0), jnp.float32)
    return js.Verdict(
        tokens=jnp.asarray(tokens),
        num_accepted=jnp.asarray(np.maximum((tokens >= 0).sum(axis=1) - 1, 0)),
        ok=jnp.asarray(np.broadcast_to(ok, len(rows))),
        path=jnp.asarray(np.where(tokens >= 0, np.arange(4), -1)),
        logprobs=scores,
        tempered_logprobs=scores,
        raw_logprobs=scores,
    )


def start(limit=9, rows=1):
    return js.Sequences.start([[1, 8]] * rows, limit, logprobs=True)


def plain(rows=1):
    return js.Sequences.start([[1, 8]] * rows, 9)


@pytest.mark.parametrize(
    ("blocks", "words", "limit", "stored", "reason"),
    [
        ([[2, 5, 7, 8]], [], 9, [2], EOS),
        ([[5, 2, 7, 8]], [], 9, [5, 2], EOS),
        ([[5, 7, 2, 8]], [], 9, [5, 7, 2], EOS),
        ([[5, 7, 8, 2]], [], 9, [5, 7, 8, 2], EOS),
        ([[5, 0, 2]], [], 9, [5, 0], EOS),
        ([[5, 3], [4, 5, 6]], [[3, 4]], 9, [5, 3, 4], STOP_WORD),
        ([[5, 6, 7, 9]], [[9], [6]], 9, [5, 6], STOP_WORD),
        ([[9, 3, 4]], [[8, 9]], 9, [9], STOP_WORD),
        ([[9, 3]], [[7, 1, 8, 9]], 9, [9, 3], RUNNING),
        ([[5, 2, 7]], [[7]], 9, [5, 2], EOS),
        ([[5, 6, 7, 2]], [[7]], 2, [5, 6], LENGTH),
        ([[5, 2]], [[5, 2]], 2, [5, 2], EOS),
        ([[5, 6]], [[6]], 2, [5, 6], STOP_WORD),
        ([[5, 2], [6, 7]], [], 9, [5, 2], EOS),
        ([[], [5], []], [], 9, [5], RUNNING),
        ([[5]], [], 0, [], LENGTH),
    ],
)
def test_the_first_event_from_the_left_ends_a_row(blocks, words, limit, stored, reason):
    sequences, stop = start(limit), js.Stop(eos=[2, 0], words=words)
    for block in blocks:
        sequences = forward(sequences, verdict(block), stop)
    assert sequences.to_lists(include_eos=True) == [stored]
    assert sequences.to_lists() == [stored[:-1] if reason == EOS else stored]
    assert sequences.finish_reason.tolist() == [reason]
    assert sequences.tokens.tolist() == [stored + [-1] * (16 - len(stored))]
    np.testing.assert_allclose(np.sum(np.asarray(sequences.logprobs)), -0.1 * sum(stored), 1e-6)


def test_each_row_has_its_own_rules_and_an_invalid_token_is_dropped():
    stop = js.Stop(eos=[[6], [], [], [], [5], []], words=[[], [[5, 6]], [], [], [], []])
    blocks = verdict(*[[5, 6, 7]] * 6, ok=[True, True, True, False, False, True])
    out = forward(start([9, 9, 1, 9, 9, 9], rows=6), blocks, stop)
    assert out.to_lists() == [[5], [5, 6], [5], [5, 6], [], [5, 6, 7]]
    assert out.finish_reason.tolist() == [EOS, STOP_WORD, LENGTH, INVALID, EOS, RUNNING]


@pytest.mark.parametrize(
    ("tokens", "stored", "reasons"),
    [
        ([5, 2], [[5], [2]], [RUNNING, EOS]),
        (np.array([-1, 9]), [[], [9]], [RUNNING, STOP_WORD]),
        ([[], []], [[], []], [RUNNING, RUNNING]),
        ([[5, 2, 7], [6]], [[5, 2], [6]], [EOS, RUNNING]),
        (np.array([[5, 6, -1], [9, 6, 7]], np.int8), [[5, 6], [9]], [RUNNING, STOP_WORD]),
    ],
)
def test_plain_tokens_serve_as_a_verdict(tokens, stored, reasons):
    out = js.forward_tokens(plain(2), tokens, js.Stop(2, [[8, 9]]))
    assert (out.to_lists(include_eos=True), out.finish_reason.tolist()) == (stored, reasons)


def test_traced_tokens_end_at_their_first_gap():
    out = forward(plain(2), np.array([[5, -1, 2], [-7, 6, 7]]), js.Stop(2, [[8, 9]]))
    assert (out.to_lists(), out.finish_reason.tolist()) == ([[5], []], [RUNNING] * 2)


class ForwardVariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_sample_serves_as_a_verdict(self):
        drawn = js.Sample(jnp.array([3, 4]), jnp.array([True, True]))
        out = self.variant(js.forward_tokens)(js.Sequences.start([[1], [2]], 5), drawn, js.Stop(4))
        assert out.to_lists() == [[3], []]


def test_it_runs_under_scan_and_vmap():
    def run(blocks):
        def advance(sequences, block):
            return js.forward_tokens(sequences, block, js.Stop(2)), None

        return jax.lax.scan(advance, start(), blocks)[0]

    def stack(*trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    blocks = stack(stack(verdict([5]), verdict([6, 7])), stack(verdict([2]), verdict([6])))
    assert jax.jit(jax.vmap(run))(blocks).tokens[:, 0, :4].tolist() == [
        [5, 6, 7, -1],
        [2, -1, -1, -1],
    ]


def test_history_joins_prompt_and_output():
    @jax.jit
    def views(sequences):
        return sequences.history()[:, :6], sequences.last(5)

    history, last = views(forward(start(), verdict([5, 2]), js.Stop([2, 0])))
    assert history.tolist() == [[1, 8, 5, 2, -1, -1]]
    assert last.tolist() == [[-1, 1, 8, 5, 2]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: ([[1]], verdict([1])), TypeError, "sequences must be a Sequences; got list"),
        (lambda: (plain(), "1"), TypeError, "must be a Verdict, a Sample or token ids; got str"),
        (lambda: (plain(), [0.5]), TypeError, "verdict must hold integers; got an array of float"),
        (lambda: (plain(), [1, 2]), ValueError, r"shape \(1,\) or \(1, K\); got shape \(2,\)"),
        (lambda: (plain(), [[1, -1, 2]]), ValueError, r"and then only -1; got 2 at index \[0, 2\]"),
        (lambda: (plain(), [-2]), ValueError, "token ids, and then only -1; got -2"),
        (lambda: (start(), [1]), ValueError, "sequences keeps them; got plain tokens"),
        (lambda: (start(), verdict([1], [1])), ValueError, r"verdict .* \(1,\); got shape \(2,\)"),
        (lambda: (start(), verdict([1]), [2]), TypeError, "stop must be a Stop or None; got list"),
        (lambda: (start(), js.Sample(jnp.array([1]), jnp.array([True]))), ValueError, "logprobs="),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: js.forward_tokens(*arguments()))
