"""A row's kept set: its exact cutoff, and the kept mass of every chunk."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.launch import Place
from pallas_kernels.row import Row, load_chunks
from pallas_kernels.selection import Last, select_last
from pallas_kernels.sweep import sum_chunks

_TIE_BITS = 8  # A chunk's count of ties, up to 128, shares a number with its count above them.


class Kept(NamedTuple):
    """The tokens above `value`, and those equal to it up to `last_id`; and, for each chunk,
    their mass and number. In an unfiltered row, the number needs a summary with details."""

    value: Array
    last_id: Array
    masses: Array
    counts: Array

    def holds(self, logits: Array, ids: Array) -> Array:
        return (logits > self.value) | ((logits == self.value) & (ids <= self.last_id))


def is_filtered(row: Row) -> Array:
    return (row.top_k > 0) | (row.top_p < 1) | (row.floor > LOWEST)


def everything(row: Row) -> Kept:
    ref = row.summary.counts
    counts = simt.full(row.masses.shape, 0, jnp.int32) if ref is None else load_chunks(ref)
    last_id = jnp.int32(row.logits.size - 1)
    return Kept(jnp.float32(LOWEST), last_id, row.masses, counts.astype(jnp.int32))


def find_kept(place: Place, row: Row, needed: Any = True, *, mass_only: bool = False) -> Kept:
    """Every block of the cluster must call this, and each gets the whole result.

    With `mass_only`, just the sum of the masses holds, which can spare a pass over the row.
    """

    def search() -> Kept:
        last = select_last(place, row)
        if not mass_only:
            return _tally(place, row, last)
        masses = jnp.where(simt.iota(row.masses.size) == 0, last.mass, 0.0)
        untallied = everything(row)._replace(value=last.value, masses=masses)
        return simt.cond(last.mass == 0, lambda: _tally(place, row, last), lambda: untallied)

    needed, greedy = needed & row.ok & is_filtered(row), row.top_k == 1
    kept = simt.cond(needed & greedy, lambda: _best_alone(row), lambda: everything(row))
    return simt.cond(needed & ~greedy, search, lambda: kept)


def _best_alone(row: Row) -> Kept:
    chunks = simt.iota(row.maxima.size)
    chunk = jnp.min(jnp.where(row.maxima == row.peak, chunks, chunks.size))
    ids, logits = row.logits.chunk(chunk)
    counts = (chunks == chunk).astype(jnp.int32)
    best = jnp.min(jnp.where(logits == row.peak, ids, row.logits.size))
    return Kept(row.peak, best, counts.astype(jnp.float32), counts)


def _tally(place: Place, row: Row, last: Last) -> Kept:
    def terms(_: Array, tile: Array) -> tuple[Array, Array]:
        above = simt.greater(tile, last.value)
        return above * row.weight(tile), above * (1 << _TIE_BITS) + simt.equal(tile, last.value)

    masses, counts = sum_chunks(place, [row.logits], row.maxima >= last.value, terms, count=2)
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
        seen, _ = simt.cumsum(jnp.where(tied, 1, 0))
        wanted = tied & (seen <= (packed & ((1 << _TIE_BITS) - 1)))
        return kept_ties, jnp.max(jnp.where(wanted, ids, 0))

    ties, index = simt.cond(
        jnp.sum(ties) > last.ties, drop_surplus, lambda: (ties, jnp.int32(row.logits.size - 1))
    )
    masses += ties.astype(jnp.float32) * row.weight(last.value)
    return Kept(last.value, index, masses, (counts >> _TIE_BITS) + ties)
