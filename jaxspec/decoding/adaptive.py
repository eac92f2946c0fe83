"""Rounds whose length an `Adaptive` drafter chooses."""

from dataclasses import replace

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxspec.decoding.prefill import prefill_drafter
from jaxspec.decoding.state import Decoder, DecodingState
from jaxspec.drafters.adaptive import Adaptive, AdaptiveState, at_length
from jaxspec.drafters.shared.acceptance import fastest
from jaxspec.ops.backend import backend_scope

_CATCH_UP_CHUNK = 32


def at_each_length(decoder: Decoder) -> list[Decoder]:
    """The decoder of each of the drafter's `lengths`."""
    adaptive = _adaptive(decoder)
    # Without drafts, every verifier that has a name is a plain draw.
    plain = replace(decoder, verifier=decoder.verifier and "match")
    return [
        replace(decoder if length else plain, drafter=at_length(adaptive, length))
        for length in adaptive.lengths
    ]


def choose_length(
    decoder: Decoder, state: DecodingState, active: Bool[Array, " B"], refilled: ArrayLike
) -> Int[Array, ""]:
    """An index into `lengths`. It reads only earlier rounds, so no draft decides its own fate."""
    adaptive, output = _adaptive(decoder), state.output
    rows = active & output.running
    yields = state.drafter_state.acceptance.tokens_a_round(rows)
    yields = jnp.stack([yields[:, length] for length in adaptive.lengths], axis=1)
    remaining = jnp.where(rows, output.max_new_tokens - output.lengths, 0)
    return fastest(yields, jnp.asarray(adaptive.costs), remaining, jnp.asarray(refilled))


def caught_up(
    decoder: Decoder, state: DecodingState, rows: Bool[Array, " B"], choice: Int[Array, ""]
) -> DecodingState:
    """If the chosen length drafts, the drafter takes in what it missed of these rows."""
    adaptive, output = _adaptive(decoder), state.output
    own: AdaptiveState = state.drafter_state
    if (backlog := own.backlog) is None:
        return state
    rows &= output.running & (jnp.array(adaptive.lengths)[choice] > 0)
    end = output.total_lengths - 1
    with backend_scope(decoder.backend):
        inner = prefill_drafter(
            own.inner,
            adaptive.drafter,
            decoder.model,
            output,
            (end - jnp.where(rows, backlog.missed, 0), end),
            min(_CATCH_UP_CHUNK, output.tokens.shape[1]) or 1,
            lambda block: backlog.output_at(block.positions, end),
        )
    return replace(state, drafter_state=own._replace(inner=inner, backlog=backlog.cleared(rows)))


def _adaptive(decoder: Decoder) -> Adaptive:
    assert isinstance(decoder.drafter, Adaptive)
    return decoder.drafter
