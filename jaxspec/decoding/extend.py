"""Appends given tokens to the rows of a state, and lets them run again."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxspec.core.checks import check_per_row, concrete, per_row, setting
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.rows import select
from jaxspec.core.limits import LONGER_CONTEXT
from jaxspec.core.model import Model
from jaxspec.core.processor import Processor, ProcessorChain, ProcessorLike
from jaxspec.core.prompts import Continuations, as_continuations
from jaxspec.core.sequences import FinishReason, Sequences, check_max_new_tokens
from jaxspec.core.turns import begin_turn
from jaxspec.core.types import AnyArray, Backend, IntLike, PerRowBool, PerRowInt, PyTree, TokenIds
from jaxspec.decoding.prefill import CHUNK_SIZE, as_chunk_size, prefill_from
from jaxspec.decoding.slots import explaining_samples, with_room
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder, check_state, jit_with_state
from jaxspec.ops.backend import backend_scope
from jaxspec.processors.replay import Replay, state_after_all


def extend(
    state: DecodingState,
    model: Model,
    tokens: AnyArray | Sequence[TokenIds | None],
    *,
    max_new_tokens: PerRowInt,
    drafter: Drafter | None = None,
    processors: Sequence[ProcessorLike] = (),
    active: PerRowBool = True,
    prefill_chunk_size: IntLike | None = None,
    backend: Backend = "auto",
) -> DecodingState:
    """Begins a new turn: appends `tokens` on the cache that the rows have, for `decode` to go on.

    A row then runs as a new request would whose prompt is its whole history, a last EOS included.
    Given tokens never stop it, and are not in `output.mask`. An `INVALID` row stays so. Under your
    own `jit`, donate `state` to update the cache in place.

    Args:
        state: From `init`, with a `capacity` that holds all turns, or from a later call.
        model: The target.
        tokens: For each row a list of ids, `[]` to just run it again, or None to leave it as it is.
            Or an array `[B, T]` padded at the end with -1, or a tuple of an array and its lengths.
        max_new_tokens: A scalar or `[B]`: how many tokens this turn may draw.
        drafter: The one that `init` was given.
        processors: Of the kinds that `init` was given. They start anew, with these settings; those
            that differ by row need an entry for each row, samples included.
        active: `[B]`: where false, as None in `tokens`.
        prefill_chunk_size: How many tokens of each row one pass takes; 256 by default.
        backend: As in `init`.

    Raises:
        ValueError: If a row would outgrow the capacity or the model's context. With traced values,
            it becomes `INVALID` instead, and nothing is appended to it.
    """
    decoder = as_decoder(model, drafter, processors, backend=backend)
    check_state(state, decoder)
    rows = state.output.lengths.shape
    given = as_continuations("tokens", tokens, rows[0], model.vocab_size)
    limits, active = setting("max_new_tokens", max_new_tokens, int), setting("active", active, bool)
    check_per_row("max_new_tokens", limits, rows)
    check_per_row("active", active, rows)
    check_max_new_tokens(limits)
    has_entry = np.ones(rows, bool)
    if isinstance(tokens, list | tuple) and len(tokens) == rows[0]:
        has_entry = np.array([each is not None for each in tokens])
    _check_room(state.output, given.counts(), limits, active, has_entry, model.context_length)
    chunk_size = as_chunk_size(prefill_chunk_size) or CHUNK_SIZE
    size = min(chunk_size, given.tokens.shape[1])
    return _extend(decoder, state, given, limits, active, has_entry, size)


def _check_room(
    output: Sequences,
    counts: AnyArray,
    limits: PerRowInt,
    active: PerRowBool,
    has_entry: np.ndarray,
    context_length: int | None,
) -> None:
    """Raises if a row would outgrow the capacity or the context, unless a value is traced."""
    values = output.num_drawn, output.total_lengths, output.finish_reason, counts, limits, active
    known = [each for each in map(concrete, values) if each is not None]
    if len(known) < len(values):
        return
    new, total, reasons, counts, limits, active = np.broadcast_arrays(*known)
    rows = active & has_entry & (reasons != FinishReason.INVALID)
    capacity = output.tokens.shape[1]

    def check(used: np.ndarray, room: int, name: str, hint: str = "") -> None:
        too_long = rows & (used + counts + limits > room)
        if too_long.any():
            row = too_long.argmax()
            raise ValueError(
                f"a row's earlier tokens, tokens and max_new_tokens must fit {name}; "
                f"got {used[row]} + {counts[row]} + {limits[row]} in row {row}{hint}"
            )

    check(new, capacity, f"the capacity={capacity} that init was given")
    if context_length:
        name = f"the model's context of {context_length} tokens"
        check(total, context_length, name, f". {LONGER_CONTEXT}")


@functools.partial(jit_with_state, static_argnames="chunk_size")
def _extend(
    decoder: Decoder,
    state: DecodingState,
    given: Continuations,
    limits: PerRowInt,
    active: PerRowBool,
    has_entry: AnyArray,
    chunk_size: int,
) -> DecodingState:
    model, before = decoder.model, state.output
    shape, counts = before.lengths.shape, jnp.asarray(given.counts())
    limits = per_row("max_new_tokens", limits, shape, jnp.int32)
    rows = per_row("active", active, shape) & has_entry
    room = before.tokens.shape[1] - before.num_drawn
    if model.context_length is not None:
        room = jnp.minimum(room, model.context_length - before.total_lengths)
    ok = given.are_valid(model.vocab_size) & (limits >= 0) & (limits <= room - counts)
    ok &= before.finish_reason != FinishReason.INVALID

    after = begin_turn(before, jnp.asarray(given.tokens), counts, limits, rows & ok)
    with backend_scope(decoder.backend):
        memory, cached = (state.cache, state.drafter_state), before.total_lengths - 1
        cache, drafter_state = prefill_from(
            cached, memory, model, after, decoder.drafter, chunk_size
        )
    state = replace(state, output=after, cache=cache, drafter_state=drafter_state)
    with explaining_samples("extend", shape[0], decoder.processors):
        restarted = tuple(
            _restarted(each, own, state, rows & ok, model.vocab_size)
            for each, own in zip(decoder.processors.processors, state.processor_states, strict=True)
        )
    # A row that is flagged keeps its tokens, of which the last may be an EOS.
    after = replace(
        after,
        lengths=jnp.where(rows, after.num_drawn, after.lengths),
        finish_reason=jnp.where(rows & ~ok, int(FinishReason.INVALID), after.finish_reason),
    )
    return vary(replace(state, output=after, processor_states=restarted), varying_axes(state))


def _restarted(
    processor: Processor,
    old: PyTree,
    state: DecodingState,
    rows: Bool[Array, " B"],
    vocab_size: int,
) -> PyTree:
    """The processor's state: new in `rows`, and as it was in the others."""
    chain, output = ProcessorChain((processor,)), state.output
    (new,) = Replay(chain, output, state.stop, vocab_size).restarted(output.lengths)
    new, old = with_room(new, old), with_room(old, new)
    if jax.tree.map(jnp.shape, new) == jax.tree.map(jnp.shape, old):
        return select(rows, new, old)
    # The state is as wide as the prompts, which have grown, so it is made anew for every row.
    return state_after_all(chain, output, state.stop, vocab_size)[0]
