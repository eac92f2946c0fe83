"""Finds each row's cutoff: in its shortlist, or else by a search."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxspec.ops.logits.types import Cutoff, Rows
from jaxspec.ops.logits.weights import log_weights
from jaxspec.ops.logits.xla.chunks import chunk_sums
from jaxspec.ops.logits.xla.control import in_groups, row_by_row, where_needed
from jaxspec.ops.logits.xla.row import LOWEST, Prefix, Row, load
from jaxspec.ops.logits.xla.search import measured, search
from jaxspec.ops.logits.xla.shortlist import SHORT_ROW, cut_shortlist


def find_cutoff(rows: Rows, *, details: bool) -> Cutoff:
    return cutoff_of(load(rows), details=details)


def cutoff_of(row: Row, needed: Bool[Array, "*R"] | bool = True, *, details: bool) -> Cutoff:
    """In rows that are not `needed`, it means nothing."""
    vocab, greedy = row.vocab, row.top_k == 1

    def total(amounts: Array) -> Array:
        return vocab.sum(chunk_sums(amounts))

    finite = total((row.logits > -jnp.inf).astype(jnp.float32)) if details else 0
    kept = Prefix(
        value=jnp.where(greedy, row.peak, LOWEST),
        last_id=jnp.where(greedy, row.best, row.size - 1),
        mass=jnp.where(greedy, 1, row.total),
        size=jnp.where(greedy, 1, finite).astype(jnp.int32) if details else None,
    )
    filtered = needed & ~greedy & ((row.top_k > 0) | (row.top_p < 1) | (row.floor > LOWEST))
    kept = row_by_row(filtered, _filter, (row, kept), kept, vocab, row.size)
    found = kept.value, kept.last_id, row.peak, kept.mass, row.ok
    if not details:
        return Cutoff(*found)
    raw_total = total(jnp.exp(log_weights(row.logits, row.peak, 1.0)))
    return Cutoff(*found, jnp.where(row.ok, kept.size, 0), row.total, raw_total)


def _filter(inputs: tuple[Row, Prefix], needed: Bool[Array, "*R"]) -> Prefix:
    """What the filters keep in the `needed` rows, given what is kept without them."""
    row, kept = inputs
    counted = kept.size is not None
    if row.vocab.axis is None and row.size <= SHORT_ROW:
        # The whole row would be sorted, which min-p alone can do without.
        by_rank = needed & ((row.top_k > 0) | (row.top_p < 1))
        by_floor = measured(row, row.floor, kept.last_id, counted=counted)
        return where_needed(
            by_rank, lambda: cut_shortlist(row, counted=counted)[0], by_floor, row.vocab
        )
    if row.vocab.axis is None:
        kept, settled = cut_shortlist(row, counted=counted)
        needed &= ~settled
    return in_groups(
        needed, functools.partial(search, counted=counted), row, kept, row.vocab, row.size
    )
