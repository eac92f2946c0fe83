"""Where the turns of a sequence begin, and what processors are shown there."""

from dataclasses import dataclass, replace
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import append, gather, put
from jaxspec.core.sequences import FinishReason, Sequences, starting_reason

S = TypeVar("S", bound=Sequences)


@pytree
@dataclass(frozen=True)
class _Restarted(Sequences):
    """Sequences whose prompts have room for all turns.

    `total_capacity` stays what it was, so a processor's state of that size keeps its shape.
    """

    @property
    def total_capacity(self) -> int:
        return self.prompts.shape[1]


def with_turns(sequences: S) -> S:
    """`sequences`, with `given` and `turn_limits`. If it had none, its tokens are one turn."""
    if sequences.turn_limits is not None:
        return sequences
    is_first = jnp.arange(sequences.tokens.shape[1]) == 0
    limits = jnp.where(is_first, sequences.max_new_tokens[:, None], -1)
    return replace(sequences, given=jnp.zeros(limits.shape, bool), turn_limits=limits)


def begin_turn(
    sequences: S,
    tokens: Int[Array, "B M"],
    count: Int[Array, " B"],
    limits: Int[Array, " B"],
    rows: Bool[Array, " B"],
) -> S:
    """Appends `tokens[b, :count[b]]` to the chosen `rows`, which may then draw `limits` more."""
    sequences = with_turns(sequences)
    assert sequences.given is not None
    assert sequences.turn_limits is not None
    old, count = sequences.num_drawn, jnp.where(rows, count, 0)
    start = jnp.where(rows, old + count, sequences.tokens.shape[1])
    return replace(
        sequences,
        tokens=append(sequences.tokens, old, tokens, count),
        given=append(sequences.given, old, jnp.ones(tokens.shape, bool), count),
        turn_limits=put(sequences.turn_limits, start[:, None], limits[:, None]),
        lengths=jnp.where(rows, start, sequences.lengths),
        max_new_tokens=jnp.where(rows, start + limits, sequences.max_new_tokens),
        finish_reason=jnp.where(rows, starting_reason(limits), sequences.finish_reason),
    )


def turn_limits_at(sequences: Sequences, start: Int[Array, " B"]) -> Int[Array, " B"]:
    """The `max_new_tokens` of the turn that first draws at `start` in `tokens`; -1 if none does."""
    return gather(with_turns(sequences).turn_limits, start)  # pyright: ignore[reportReturnType]


def last_turn_start(sequences: Sequences) -> Int[Array, " B"]:
    """The position in `tokens` of the first draw of each row's latest turn."""
    limits = with_turns(sequences).turn_limits
    assert limits is not None
    return jnp.where(limits >= 0, jnp.arange(limits.shape[1], dtype=jnp.int32), 0).max(axis=1)


def as_first_turn(sequences: Sequences, start: Int[Array, " B"]) -> Sequences:
    """A new request, whose prompt is all that came before `start` in `tokens`."""
    lengths, zeros = sequences.prompt_lengths + start, jnp.zeros_like(start)
    history = sequences.history()
    return _Restarted(
        prompts=jnp.where(jnp.arange(history.shape[1]) < lengths[:, None], history, -1),
        prompt_lengths=lengths,
        max_new_tokens=jnp.maximum(turn_limits_at(sequences, start), 0),
        tokens=jnp.full(sequences.tokens.shape, -1, jnp.int32),
        lengths=zeros,
        finish_reason=zeros + int(FinishReason.RUNNING),
    )
