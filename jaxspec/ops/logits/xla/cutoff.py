"""Finds each row's cutoff: the last token that its filters keep.

The cutoff nearly always lies in a sorted shortlist of the row's best tokens. If it does not,
`search` finds it.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.modes import jit
from jaxspec.ops.logits.types import Cutoff, LogitRows
from jaxspec.ops.logits.vocabulary import WHOLE
from jaxspec.ops.logits.weights import log_weights
from jaxspec.ops.logits.xla.chunks import CHUNK, chunk_sums, chunked, running_sums, take_chunks
from jaxspec.ops.logits.xla.control import in_groups, row_by_row, where_needed
from jaxspec.ops.logits.xla.row import LOWEST, KeptPrefix, SummarisedRows, load
from jaxspec.ops.logits.xla.search import measured, search

SHORT_ROW = 512  # Up to this size, the shortlist is the whole row.
_SHORTLIST = 128


def find_cutoff(rows: LogitRows, *, details: bool) -> Cutoff:
    """Each row's `Cutoff`; with `details`, also what log-probs need."""
    return cutoff_of(load(rows), details=details)


def cutoff_of(
    row: SummarisedRows, needed: Bool[Array, "*R"] | bool = True, *, details: bool
) -> Cutoff:
    """`find_cutoff` for a loaded row. The result means nothing in rows that are not `needed`."""
    vocab, greedy = row.vocab, row.top_k == 1

    def total(amounts: Array) -> Array:
        return vocab.sum(chunk_sums(amounts))

    finite = total((row.logits > -jnp.inf).astype(jnp.float32)) if details else 0
    kept = KeptPrefix(
        value=jnp.where(greedy, row.peak, LOWEST),
        last_id=jnp.where(greedy, row.best, row.size - 1),
        mass=jnp.where(greedy, 1, row.total),
        size=jnp.where(greedy, 1, finite).astype(jnp.int32) if details else None,
    )
    filtered = needed & ~greedy & ((row.top_k > 0) | (row.top_p < 1) | (row.floor > LOWEST))
    apply_filters = functools.partial(_filter, counted=details)
    kept = row_by_row(filtered, apply_filters, row, kept, vocab, row.size)
    found = kept.value, kept.last_id, row.peak, kept.mass, row.ok
    if kept.size is None:
        return Cutoff(*found)
    raw_total = total(jnp.exp(log_weights(row.logits, row.peak, 1.0)))
    return Cutoff(*found, jnp.where(row.ok, kept.size, 0), row.total, raw_total)


@functools.partial(jit, static_argnames="counted")  # Traced once for a target's and a draft's rows.
def _filter(row: SummarisedRows, needed: Bool[Array, "*R"], *, counted: bool) -> KeptPrefix:
    """What the filters keep in the `needed` rows."""
    vocab, find = row.vocab, functools.partial(search, counted=counted)
    if vocab.axis is not None:
        return find(row, needed)
    shortlist = functools.partial(_cut_shortlist, row, counted=counted)
    if row.size <= SHORT_ROW:  # Min-p alone needs no sort: its cutoff is the row's floor.
        all_ties = jnp.full_like(row.best, row.size - 1)
        by_floor = measured(row, row.floor, all_ties, counted=counted)
        by_rank = (row.top_k > 0) | (row.top_p < 1)
        return where_needed(needed & by_rank, lambda _: shortlist()[0], by_floor, vocab)
    kept, settled = shortlist()
    return in_groups(needed & ~settled, find, row, kept, vocab, row.size)


def ranked(
    logits: Float[Array, "*R V"],
    count: int,
    widths: tuple[int, ...] = (CHUNK, 8),
    maxima: Array | None = None,
) -> tuple[Float[Array, "*R n"], Int[Array, "*R n"]]:
    """The `count` best logits and their ids, the lower id first on a tie.

    They lie in the `count` chunks with the best maxima, so no long row is sorted. The row is
    narrowed that way once for each chunk width in `widths`. `maxima` are the chunks' maxima at the
    first width, if they are known.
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


def _cut_shortlist(row: SummarisedRows, *, counted: bool) -> tuple[KeptPrefix, Bool[Array, "*R"]]:
    """What the filters keep of the shortlist, and the rows in which that is their cutoff."""
    length = row.size if row.size <= SHORT_ROW else _SHORTLIST
    logits, ids = ranked(row.logits, length, maxima=row.maxima)
    ranks, top_k, top_p = jnp.arange(length), row.top_k[..., None], row.top_p[..., None]
    within = (top_k == 0) | (ranks < top_k)
    weights = jnp.where(within, row.weights(logits), 0)
    is_short = length <= _SHORTLIST
    masses = running_sums(weights, are_falling=True) if is_short else jnp.cumsum(weights, axis=-1)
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
    return KeptPrefix(value, index, mass, count.astype(jnp.int32) if counted else None), settled


def _ascending(numbers: Int[Array, "*R n"]) -> Int[Array, "*R n"]:
    # A CPU has no fast sort. Its top_k is fast for floats, if at least one is left out.
    count = numbers.shape[-1]
    negated, _ = lax.top_k(WHOLE.fit(-numbers.astype(jnp.float32), count + 1, -jnp.inf), count)
    return (-negated).astype(jnp.int32)
