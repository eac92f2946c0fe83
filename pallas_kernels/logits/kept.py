"""A row's kept set: its exact cutoff, its mass and its size.

Most kept sets are small, so the tokens above a floor are listed and sorted, and the filters cut
the list. Where they are too many, histograms first narrow the search to a few tokens or to one
value, and a tally adds up all that lies above.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.launch import Place
from pallas_kernels.logits.row import Row
from pallas_kernels.logits.selection import LastKept, fewest_above, first_floor, select_last
from pallas_kernels.logits.shortlist import CAPACITY, Shortlist, shortlist
from pallas_kernels.logits.sweep import sum_chunks
from pallas_kernels.simt import CHUNK

_TIE_BITS = 8  # A chunk's count of ties, up to 128, shares a number with its count above them.
_LIKELY_TO_FIT = CAPACITY * 4 // 5


class Prefix(NamedTuple):
    """The first tokens in rank order: those above `value`, and its ties up to `last_id`.

    In an unfiltered row, `size` is right only if the row was loaded with its details.
    """

    value: Array
    last_id: Array
    mass: Array
    size: Array

    def holds(self, logits: Array, ids: Array) -> Array:
        return (logits > self.value) | ((logits == self.value) & (ids <= self.last_id))

    def share(self, logits: Array, ids: Array) -> Array:
        """`holds`, as 1.0 or 0.0."""
        early = simt.greater(self.last_id + 1, ids)
        return simt.greater(logits, self.value) + simt.equal(logits, self.value) * early

    def chunks(self, maxima: Array) -> Array:
        """Which chunks hold any token of the prefix."""
        return self.holds(maxima, simt.iota(maxima.size) * CHUNK)


class Kept(NamedTuple):
    """A kept set in two parts, which together are the `whole`.

    The `tallied` tokens rank first, and are known only by their `masses` in each chunk. The
    `listed` ones follow, each with its id.
    """

    whole: Prefix
    tallied: Prefix
    masses: Array
    listed: Shortlist


class _Band(NamedTuple):
    """A search part way: the `tallied` tokens are kept, and those down to `low` may be.

    The undecided tokens lie in the chunks marked `open`.
    """

    tallied: Prefix
    masses: Array
    low: Array
    open: Array


def everything(row: Row) -> Kept:
    """The kept set of a row without filters."""
    count = jnp.int32(0) if row.finite is None else row.finite
    whole = Prefix(jnp.float32(LOWEST), jnp.int32(row.logits.size - 1), row.total, count)
    return Kept(whole, whole, row.masses, Shortlist.empty())


def nothing(row: Row) -> Kept:
    """An empty kept set."""
    none = Prefix(jnp.float32(jnp.inf), jnp.int32(-1), jnp.float32(0), jnp.int32(0))
    return Kept(none, none, simt.full(row.masses.shape, 0, jnp.float32), Shortlist.empty())


def find_kept(place: Place, row: Row) -> Kept:
    """The row's kept set. Every block of the cluster must call this, and each gets all of it."""
    greedy = row.top_k == 1
    filtered = (row.top_k > 0) | (row.top_p < 1) | (row.floor > LOWEST)
    kept = simt.cond(row.ok & ~filtered, lambda: everything(row), lambda: nothing(row))
    kept = simt.cond(row.ok & greedy, lambda: _best_alone(row), lambda: kept)
    return simt.cond(row.ok & filtered & ~greedy, lambda: _search(place, row), lambda: kept)


def _best_alone(row: Row) -> Kept:
    """The kept set of a greedy row."""
    chunks = simt.iota(row.maxima.size)
    ids, logits = row.logits.chunk(jnp.min(jnp.where(row.maxima == row.peak, chunks, chunks.size)))
    best = jnp.min(jnp.where(logits == row.peak, ids, row.logits.size))
    whole = Prefix(row.peak, best, jnp.float32(1), jnp.int32(1))
    listed = Shortlist(simt.full((CAPACITY,), row.peak), simt.full((CAPACITY,), best), whole.size)
    return nothing(row)._replace(whole=whole, listed=listed)


def _search(place: Place, row: Row) -> Kept:
    """The kept set of a filtered row: by a shortlist alone, or after histograms have narrowed it.

    The loop takes at most two turns, and is there so that both ways share the shortlist's code.
    """
    floor, none = first_floor(row), nothing(row)
    above_floor = _Band(none.tallied, none.masses, floor, (row.maxima >= floor).astype(jnp.int32))

    def turn(state: tuple[Array, _Band, Shortlist]) -> tuple[Array, _Band, Shortlist]:
        narrow, band, _ = state
        band = simt.cond(
            narrow == 1, lambda: _tally(place, row, select_last(place, row, floor)), lambda: band
        )

        def inside(logits: Array, _: Array) -> Array:
            return 1 - simt.greater(band.low, logits) - simt.greater(logits, band.tallied.value)

        listed = simt.cond(
            band.tallied.last_id < 0,
            lambda: shortlist(place, row.logits, band.open > 0, inside),
            Shortlist.empty,
        )
        return jnp.where(listed.size > CAPACITY, narrow + 1, 2), band, listed

    narrow = simt.cond(
        row.top_k <= CAPACITY,
        lambda: jnp.where(fewest_above(row, floor) <= _LIKELY_TO_FIT, 0, 1),
        lambda: jnp.int32(1),
    )
    _, band, listed = lax.while_loop(lambda s: s[0] < 2, turn, (narrow, above_floor, none.listed))
    settled = Kept(band.tallied, band.tallied, band.masses, listed)
    return simt.cond(listed.size > 0, lambda: _cut(row, settled), lambda: settled)


def _cut(row: Row, kept: Kept) -> Kept:
    """Adds the listed tokens that pass the filters. Under two filters, no token is tallied."""
    tallied, listed, ranks = kept.tallied, kept.listed, simt.iota(CAPACITY)
    room = jnp.minimum(listed.size, jnp.where(row.top_k > 0, row.top_k - tallied.size, CAPACITY))
    weights = jnp.where(ranks < room, row.weight(listed.logits), 0.0)
    masses, mass = simt.cumsum(weights)
    masses += tallied.mass
    reached = (row.top_p < 1) & (masses >= row.top_p * jnp.where(row.top_k > 0, mass, row.total))
    passes = (ranks < room) & (listed.logits >= row.floor)
    count = jnp.min(jnp.where(passes, jnp.where(reached, ranks + 1, CAPACITY), ranks))

    def longer() -> Prefix:
        value, last_id, mass = (
            simt.pick(x, count - 1) for x in (listed.logits, listed.ids, masses)
        )
        return Prefix(value, last_id, mass, tallied.size + count)

    whole = simt.cond(count > 0, longer, lambda: tallied)
    return kept._replace(whole=whole, listed=listed._replace(size=count))


def _tally(place: Place, row: Row, last: LastKept) -> _Band:
    """Adds up, by chunk, the mass and the number of the tokens that `last` surely keeps."""

    def terms(logits: Array) -> tuple[Array, Array]:
        above, below = simt.greater(logits, last.value), simt.greater(last.low, logits)
        return above * row.weight(logits), above * ((1 << _TIE_BITS) - 1) + (1 - below)

    crowded = (row.maxima >= last.low) & ~row.lone(last.low)
    sums = sum_chunks(place, [row.logits], crowded, lambda _, tile: terms(tile), count=2)
    masses, counts = (
        jnp.where(crowded, *either) for either in zip(sums, terms(row.maxima), strict=True)
    )
    counts = counts.astype(jnp.int32)
    ties = counts & ((1 << _TIE_BITS) - 1)

    def drop_surplus() -> tuple[Array, Array]:
        seen, _ = simt.cumsum(ties)
        kept_ties = jnp.clip(last.ties - (seen - ties), 0, ties)
        # One maximum finds both the last chunk that keeps a tie and how many it keeps.
        packed = (simt.iota(ties.size) << _TIE_BITS) + kept_ties
        packed = jnp.max(jnp.where(kept_ties > 0, packed, 0))
        ids, logits = row.logits.chunk(packed >> _TIE_BITS)
        tied = logits == last.value
        seen, _ = simt.cumsum(tied)
        wanted = tied & (seen <= (packed & ((1 << _TIE_BITS) - 1)))
        return kept_ties, jnp.max(jnp.where(wanted, ids, 0))

    decided = last.ties > 0
    kept_ties, last_id = simt.cond(
        decided & (last.ties < row.logits.size),
        drop_surplus,
        lambda: (ties * decided.astype(jnp.int32), jnp.where(decided, row.logits.size - 1, -1)),
    )
    masses += kept_ties.astype(jnp.float32) * row.weight(last.value)
    count = jnp.sum((counts >> _TIE_BITS) + kept_ties)
    return _Band(Prefix(last.value, last_id, jnp.sum(masses), count), masses, last.low, ties)
