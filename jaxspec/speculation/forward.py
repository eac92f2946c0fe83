"""`forward_tokens`: appends a verdict's tokens to their sequences, under the stop rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import append, gather
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop, as_stop, finish_reasons
from jaxspec.core.types import AnyArray, IntArrayLike
from jaxspec.core.verifier import LOGPROB_FIELDS, Verdict
from jaxspec.core.words import ends_with
from jaxspec.sampling import Sample

S = TypeVar("S", bound=Sequences)


@pytree
@dataclass(frozen=True)
class _Drawn:
    """The tokens to append and their log-probs, whichever form they were given in."""

    tokens: AnyArray
    ok: AnyArray
    scores: dict[str, Array]


def forward_tokens(
    sequences: S, verdict: Verdict | Sample | IntArrayLike, stop: Stop | None = None
) -> S:
    """Appends each running row's tokens, from left to right, until the first that ends the row.

    So a block of tokens gives the same sequence as those tokens one at a time. If one token ends
    a row in several ways, the reason is the first of `INVALID`, `EOS`, `STOP_WORD` and `LENGTH`.

    Args:
        sequences: From `Sequences.start`, or from an earlier call.
        verdict: The result of `accept_drafts`, of a verifier, or of `sample`. It needs log-probs
            if `sequences` keeps them. Or plain tokens: `[B]`, a list of ids for each row, or
            `[B, K]`, where -1 ends a row's tokens.
        stop: The EOS ids and stop words; by default, none.
    """
    if not isinstance(sequences, Sequences):
        raise TypeError(f"sequences must be a Sequences; got {type(sequences).__name__}")
    if isinstance(verdict, Verdict | Sample):
        drawn = _from_step(verdict, sequences)
    else:
        drawn = _from_tokens(verdict, sequences)
    return _forward_tokens(sequences, drawn, as_stop(stop))


def _from_step(verdict: Verdict | Sample, sequences: Sequences) -> _Drawn:
    if verdict.ok.shape != sequences.lengths.shape:
        raise ValueError(
            f"verdict must have one row for each sequence, shape {sequences.lengths.shape}; "
            f"got shape {verdict.ok.shape}"
        )
    if sequences.logprobs is None:
        return _Drawn(verdict.tokens, verdict.ok, {})
    if verdict.logprobs is None:
        raise ValueError(
            "verdict must have log-probs, because sequences keeps them; got none. "
            "Pass logprobs=True to the step that made it"
        )
    scores = {name: getattr(verdict, name) for name in LOGPROB_FIELDS}
    return _Drawn(verdict.tokens, verdict.ok, scores)


def _from_tokens(given: IntArrayLike, sequences: Sequences) -> _Drawn:
    if not isinstance(given, AnyArray | list | tuple):
        raise TypeError(
            f"verdict must be a Verdict, a Sample or token ids; got {type(given).__name__}"
        )
    if isinstance(given, list | tuple) and all(isinstance(row, list | tuple) for row in given):
        rows = cast(Sequence[Sequence[int]], given)
        width = max(map(len, rows), default=0)
        given = [[*row, *[-1] * (width - len(row))] for row in rows]
    tokens, batch_size = setting("verdict", given, int), len(sequences.tokens)
    if np.ndim(tokens) not in (1, 2) or len(tokens) != batch_size:
        raise ValueError(
            f"verdict must hold tokens for each sequence, shape ({batch_size},) or "
            f"({batch_size}, K); got shape {np.shape(tokens)}"
        )
    if sequences.logprobs is not None:
        raise ValueError(
            "verdict must have log-probs, because sequences keeps them; got plain tokens. "
            "Pass the result of the step that drew them, or start without logprobs=True"
        )
    if not tokens.size:
        tokens = np.full(batch_size, -1, np.int32)
    require("verdict", tokens, _is_padded_at_the_end, "token ids, and then only -1")
    return _Drawn(tokens, np.ones(batch_size, bool), {})


def _is_padded_at_the_end(tokens: np.ndarray) -> np.ndarray:
    ended = np.logical_or.accumulate(tokens.reshape(len(tokens), -1) < 0, axis=1)
    return (tokens == -1) | ~ended.reshape(tokens.shape)


@jit_on_mesh(["sequences", "drawn"], inline=True)
def _forward_tokens(sequences: S, drawn: _Drawn, stop: Stop) -> S:
    """Finds the first token that ends each row, and stores the tokens up to it."""
    tokens = jnp.reshape(drawn.tokens, (len(sequences.tokens), -1))
    stop = stop.broadcast(len(tokens))
    offsets = jnp.arange(tokens.shape[1])
    num_given = jnp.min(jnp.where(tokens < 0, offsets, len(offsets)), axis=1)
    num_emitted = jnp.where(sequences.running, num_given, 0)

    reasons = finish_reasons(
        stop,
        tokens,
        ends_word=_ends_a_word(sequences, tokens, stop.words),
        at_limit=offsets + 1 >= (sequences.max_new_tokens - sequences.lengths)[:, None],
        invalid=(offsets == num_emitted[:, None] - 1) & ~drawn.ok[:, None],
    )
    ends = (reasons != FinishReason.RUNNING) & (offsets < num_emitted[:, None])
    stopped, first = ends.any(axis=1), ends.argmax(axis=1)
    reason = jnp.where(stopped, gather(reasons, first), FinishReason.RUNNING)
    num_stored = jnp.where(stopped, first + (reason != FinishReason.INVALID), num_emitted)

    blocks = {"tokens": tokens} | drawn.scores
    buffers = {
        name: append(
            getattr(sequences, name), sequences.lengths, block.reshape(tokens.shape), num_stored
        )
        for name, block in blocks.items()
    }
    return replace(
        sequences,
        lengths=(sequences.lengths + num_stored - (reason == FinishReason.EOS)).astype(jnp.int32),
        finish_reason=jnp.where(stopped, reason, sequences.finish_reason),
        **buffers,
    )


def _ends_a_word(
    sequences: Sequences, tokens: Int[Array, "B K1"], words: Int[Array, "B W L"]
) -> Bool[Array, "B K1"]:
    """Which of `tokens` complete a stop word, which may have begun before them."""
    if not words.size:
        return jnp.zeros(tokens.shape, bool)
    length = words.shape[-1]
    recent = jnp.concatenate([sequences.last(length - 1), tokens], axis=1)
    windows = recent[:, np.arange(tokens.shape[1])[:, None] + np.arange(length)]
    matches = jax.vmap(ends_with, in_axes=(1, None), out_axes=1)(windows, words)
    return jnp.any(matches & (words[:, None, :, -1] >= 0), axis=-1)
