"""A row's kept set: its exact cutoff, and the kept mass of every chunk."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.launch import Place
from pallas_kernels.row import Row, load_chunks
from pallas_kernels.selection import Last, select_last
from pallas_kernels.sweep import sum_chunks

_TIE_BITS = 8  # A chunk's count of ties, up to 128, shares an integer with its count above them.


def is_kept(logits: Array, ids: Array, value: Any, index: Any) -> Array:
    return (logits > value) | ((logits == value) & (ids <= index))


class Kept(NamedTuple):
    """The tokens above `value`, and those equal to it up to the id `index`; and, for each chunk,
    their mass and number. In an unfiltered row, the number needs a summary with details."""

    value: Array
    index: Array
    masses: Array
    counts: Array

    def holds(self, logits: Array, ids: Array) -> Array:
        return is_kept(logits, ids, self.value, self.index)


def is_filtered(row: Row) -> Array:
    return (row.top_k > 0) | (row.top_p < 1) | (row.floor > LOWEST)


def everything(row: Row) -> Kept:
    ref = row.summary.counts
    counts = simt.full(row.masses.shape, 0, jnp.int32) if ref is None else load_chunks(ref)
    last_id = jnp.int32(row.logits.size - 1)
    return Kept(jnp.float32(LOWEST), last_id, row.masses, counts.astype(jnp.int32))


def find_kept(place: Place, row: Row, needed: Any = True) -> Kept:
    """Every block of the cluster must call this, and each gets the whole result."""
    return lax.cond(
        needed & row.ok & is_filtered(row),
        lambda: _tally(place, row, select_last(place, row)),
        lambda: everything(row),
    )


def _tally(place: Place, row: Row, last: Last) -> Kept:
    def terms(_: Array, tile: Array) -> tuple[Array, Array]:
        above = tile > last.value
        weights = jnp.where(above, lax.exp2((tile - row.peak) * row.scale), 0.0)
        return weights, jnp.where(above, 1 << _TIE_BITS, jnp.where(tile == last.value, 1, 0))

    chosen = row.maxima >= last.value
    masses, counts = sum_chunks(place, [row.logits], chosen, terms, (jnp.float32, jnp.int32))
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

    ties, index = lax.cond(
        jnp.sum(ties) > last.ties, drop_surplus, lambda: (ties, jnp.int32(row.logits.size - 1))
    )
    masses += ties.astype(jnp.float32) * row.weight(last.value)
    return Kept(last.value, index, masses, (counts >> _TIE_BITS) + ties)
