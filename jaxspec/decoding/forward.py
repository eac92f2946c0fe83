"""Appends a verdict's tokens to their sequences, under the stop rules."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.rows import append, gather
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.verdict import LOGPROB_FIELDS, Verdict
from jaxspec.core.words import ends_with
from jaxspec.sampling import Sample

S = TypeVar("S")


def forward_tokens(sequences: S, verdict: Any, stop: Any = None) -> S:
    """Appends each running row's tokens, from left to right, until the first that ends the row.

    So a block of tokens gives the same sequence as those tokens one at a time. If one token ends
    a row in several ways, the reason is the first of `INVALID`, `EOS`, `STOP_WORD` and `LENGTH`.

    Args:
        sequences: From `Sequences.start`, or from an earlier call.
        verdict: The result of `accept_drafts`, of a verifier, or of `sample`. It needs log-probs
            if `sequences` keeps them.
        stop: The EOS ids and stop words; by default, none.
    """
    if not isinstance(sequences, Sequences):
        raise TypeError(f"sequences must be a Sequences; got {type(sequences).__name__}")
    _check_verdict(verdict, len(sequences.tokens))
    return _forward_tokens(sequences, verdict, as_stop(stop))


@jit_on_mesh(["sequences", "verdict"], inline=True)
def _forward_tokens(sequences: Any, verdict: Any, stop: Stop) -> Any:
    tokens = verdict.tokens.reshape(len(sequences.tokens), -1)
    stop = stop.broadcast(len(tokens))
    offsets = jnp.arange(tokens.shape[1])
    num_emitted = jnp.where(sequences.running, jnp.sum(tokens >= 0, axis=1), 0)

    events = {
        FinishReason.INVALID: ~verdict.ok[:, None] & (offsets == num_emitted[:, None] - 1),
        FinishReason.EOS: jnp.any(tokens[..., None] == stop.eos[:, None], axis=-1),
        FinishReason.STOP_WORD: _ends_a_word(sequences, tokens, stop.words),
        FinishReason.LENGTH: offsets + 1 >= (sequences.max_new_tokens - sequences.lengths)[:, None],
    }
    reasons = jnp.select(list(events.values()), [jnp.int32(reason) for reason in events])
    ends = (reasons != FinishReason.RUNNING) & (offsets < num_emitted[:, None])
    stopped, first = ends.any(axis=1), ends.argmax(axis=1)
    reason = jnp.where(stopped, gather(reasons, first), FinishReason.RUNNING)
    num_stored = jnp.where(stopped, first + (reason != FinishReason.INVALID), num_emitted)

    blocks = {"tokens": tokens} | _logprobs(sequences, verdict, tokens.shape)
    buffers = {
        name: append(getattr(sequences, name), sequences.lengths, block, num_stored)
        for name, block in blocks.items()
    }
    return replace(
        sequences,
        lengths=(sequences.lengths + num_stored - (reason == FinishReason.EOS)).astype(jnp.int32),
        finish_reason=jnp.where(stopped, reason, sequences.finish_reason),
        **buffers,
    )


def _check_verdict(verdict: Any, batch_size: int) -> None:
    if not isinstance(verdict, Verdict | Sample):
        raise TypeError(f"verdict must be a Verdict or a Sample; got {type(verdict).__name__}")
    if verdict.ok.shape != (batch_size,):
        raise ValueError(
            f"verdict must have one row for each sequence, shape ({batch_size},); "
            f"got shape {verdict.ok.shape}"
        )


def _ends_a_word(
    sequences: Sequences, tokens: Int[Array, "B K1"], words: Int[Array, "B W L"]
) -> Bool[Array, "B K1"]:
    if not words.size:
        return jnp.zeros(tokens.shape, bool)
    length = words.shape[-1]
    recent = jnp.concatenate([sequences.last(length - 1), tokens], axis=1)
    windows = recent[:, np.arange(tokens.shape[1])[:, None] + np.arange(length)]
    matches = jax.vmap(ends_with, in_axes=(1, None), out_axes=1)(windows, words)
    return jnp.any(matches & (words[:, None, :, -1] >= 0), axis=-1)


def _logprobs(sequences: Sequences, verdict: Any, shape: tuple[int, ...]) -> dict[str, Array]:
    if sequences.logprobs is None:
        return {}
    if verdict.logprobs is None:
        raise ValueError(
            "verdict must have log-probs, because sequences keeps them; got none. "
            "Pass logprobs=True to the step that made it"
        )
    return {name: getattr(verdict, name).reshape(shape) for name in LOGPROB_FIELDS}
