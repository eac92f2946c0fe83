"""A row's best tokens in order, and the cutoff if it lies among them, as it nearly always does."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.ops.logits.vocabulary import WHOLE
from jaxspec.ops.logits.xla.chunks import CHUNK, chunked, running_sums, take_chunks
from jaxspec.ops.logits.xla.row import Prefix, Row

SHORT_ROW = 512  # Up to this size, a row is listed whole.
_LENGTH = 128


def ranked(
    logits: Float[Array, "*R V"],
    count: int,
    widths: tuple[int, ...] = (CHUNK, 8),
    maxima: Array | None = None,
) -> tuple[Float[Array, "*R n"], Int[Array, "*R n"]]:
    """The `count` best logits and their ids, the lower id first on a tie.

    They lie in the `count` chunks with the best maxima, so no long row is sorted. `maxima`
    are those at the first of the `widths`, if known.
    """
    if not widths:
        # top_k ranks -0.0 below 0.0.
        logits = jnp.where(logits == 0, 0, logits).astype(jnp.float32)
        values, ids = lax.top_k(logits, min(count, logits.shape[-1]))
        # If a later slice merged with top_k's own, XLA would sort the whole row instead.
        return lax.optimization_barrier(values), ids
    width, narrower = widths[0], widths[1:]
    if logits.shape[-1] < 2 * count * width:
        return ranked(logits, count, narrower)
    chunks = chunked(logits, -jnp.inf, width)
    _, chosen = ranked(chunks.max(-1) if maxima is None else maxima, count, ())
    chosen = _ascending(chosen)  # So that a lower place is still a lower id.
    shorter = take_chunks(chunks, chosen).reshape(*logits.shape[:-1], count * width)
    values, places = ranked(shorter, count, narrower)
    return values, jnp.take_along_axis(chosen, places // width, axis=-1) * width + places % width


def cut_shortlist(row: Row, *, counted: bool) -> tuple[Prefix, Bool[Array, "*R"]]:
    """What the filters keep, and in which rows that is settled."""
    length = row.size if row.size <= SHORT_ROW else _LENGTH
    logits, ids = ranked(row.logits, length, maxima=row.maxima)
    ranks, top_k, top_p = jnp.arange(length), row.top_k[..., None], row.top_p[..., None]
    within = (top_k == 0) | (ranks < top_k)
    masses = running_sums(jnp.where(within, row.weights(logits), 0))
    reached = (top_p < 1) & (
        masses >= top_p * jnp.where(top_k > 0, masses[..., -1:], row.total[..., None])
    )
    passes = within & (logits >= row.floor[..., None])
    stop = jnp.argmax(~passes | reached | (ranks == length - 1), axis=-1, keepdims=True)
    count = (stop + WHOLE.take(passes, stop, 0))[..., 0]

    last = jnp.maximum(count - 1, 0)[..., None]
    value, index, mass = (WHOLE.take(each, last, 0)[..., 0] for each in (logits, ids, masses))
    ends_here = (count < length) | (row.top_k == length)
    knows_mass = (row.top_p >= 1) | (row.top_k <= length)
    settled = (ends_here & knows_mass) | (logits[..., -1] == -jnp.inf) | (length == row.size)
    return Prefix(value, index, mass, count.astype(jnp.int32) if counted else None), settled


def _ascending(numbers: Int[Array, "*R n"]) -> Int[Array, "*R n"]:
    # A CPU has no fast sort. Its top_k is fast for floats, if at least one is left out.
    count = numbers.shape[-1]
    negated, _ = lax.top_k(WHOLE.fit(-numbers.astype(jnp.float32), count + 1, -jnp.inf), count)
    return (-negated).astype(jnp.int32)
