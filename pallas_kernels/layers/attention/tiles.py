"""Gathers a tile's keys and values by position: from the cache, then from a path of nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import divide
from pallas_kernels.layers.attention import int8
from pallas_kernels.layers.attention.heads import Projected
from pallas_kernels.layers.attention.walk import TILE
from pallas_kernels.layers.matrix.panels import Panel, Warpgroups
from pallas_kernels.simt import Ref


class KeysAndValues(NamedTuple):
    keys: Ref
    values: Ref

    def at(self, *index: Array | int) -> "KeysAndValues":
        return KeysAndValues(self.keys.at[index], self.values.at[index])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PageTable:
    pages: Ref  # `[B, W]`, or one row's.
    size: int = field(metadata={"static": True})
    # Whether each row's nodes are one page and one tile, and the pages after the pool's are those.
    packed: bool = field(default=False, metadata={"static": True})

    @property
    def slots(self) -> int:
        return self.pages.shape[-1] * self.size

    def of_row(self, row: Array) -> "PageTable":
        return replace(self, pages=self.pages.at[row])

    def slots_of(self, positions: Array, length: Array) -> Array:
        """In the pool, for the positions before `length`."""
        places, offsets = divide(positions, self.size)
        return simt.gather(self.pages, places, positions < length) * self.size + offsets


class AttentionOperands(NamedTuple):
    """Arrays, or inside the kernel their refs."""

    projected: Projected
    pending: KeysAndValues | None  # `[B, P * H, D]`
    cache: KeysAndValues | None  # `[B, H, slots, D]`
    lengths: Ref
    pages: PageTable | None  # With it, `cache` has a pool for each run of rows, as a rule just one.
    sink_scores: Ref | None  # `[H * G]`, in float32: logits divided by `Scoring.unit`.
    scales: KeysAndValues | None = None  # `[B, H, slots, 1]`, if the cache is in int8.

    def cache_of(
        self, row: Array, head: Array
    ) -> tuple[KeysAndValues | None, KeysAndValues | None, PageTable | None]:
        """Where a row stores one head's keys and values."""
        pool = row
        if self.cache and self.pages:
            pool, _ = divide(row, self.lengths.shape[0] // self.cache.keys.shape[0])
        cache, scales = (each and each.at(pool, head) for each in (self.cache, self.scales))
        return cache, scales, self.cache and self.pages and self.pages.of_row(row)

    @property
    def capacity(self) -> int:
        """The slots of each row."""
        if self.cache is None:
            return 0
        return self.pages.slots if self.pages else self.cache.keys.shape[2]


class Sources(NamedTuple):
    """Where one head of one sequence has its keys."""

    cache: KeysAndValues | None  # `[slots, D]`. With pages a pool, or else under a window a ring.
    scales: KeysAndValues | None
    pages: PageTable | None
    pending: KeysAndValues | None  # `[P * heads, D]`
    own: KeysAndValues  # `[N * heads, D]`
    length: Array
    head: Array
    heads: int
    window: int | None
    # For each depth past the cache, the node's column in the mask, or -1.
    column_at: Callable[[Array], Array]
    in_order: Array | None = None  # How many depths are their own column, as along a chain.
    all_rows: KeysAndValues | None = None  # `own` of the whole batch, for packed pages.

    def fetch(self, into: Sequence[Panel], team: Warpgroups, tile: Array) -> None:
        """Starts to copy a tile: as one run of rows if it is one, and otherwise row by row."""
        start, cache = tile * TILE, self.cache
        is_cached, is_chain = start + TILE <= self.length, False
        is_run = (self.pages.size if self.pages else self.window or TILE) % TILE == 0
        narrow = self.scales and self.rows_in_int8(tile)

        def copy_run(store: KeysAndValues, first: Array, step: int) -> None:
            for panel, source in zip(into, store, strict=True):
                panel.fetch_run(team, source, first, step)

        def slots_of(rows: Array) -> Array:
            return self.slots(start) + rows if is_run else self.slots(start + rows)

        def from_cache(cache: KeysAndValues) -> None:
            if (all_rows := self.all_rows) is not None:
                slot = self.slots(start)
                row = slot // TILE - cache.keys.shape[0] // TILE
                if narrow is None:
                    pl.when(row < 0)(lambda: copy_run(cache, slot, 1))
                pl.when(row >= 0)(lambda: copy_run(all_rows.at(row), self.head, self.heads))
            elif is_run:
                copy_run(cache, self.slots(start), 1)
            else:
                slots = slots_of(into[0].rows(team))
                for panel, source in zip(into, cache, strict=True):
                    panel.fetch(team, [source], slots)

        if cache and (scales := self.scales) and narrow is not None:
            pl.when(narrow > 0)(lambda: int8.fetch(into, team, cache, scales, slots_of, narrow))
        if cache and (narrow is None or self.all_rows):
            pl.when(is_cached)(lambda: from_cache(cache))
        if self.in_order is not None and self.pending is None:
            depth = start - self.length
            is_chain = (depth >= 0) & (depth + TILE <= self.in_order)
            first = depth * self.heads + self.head
            pl.when(is_chain)(lambda: copy_run(self.own, first, self.heads))
        pl.when(~(is_cached | is_chain))(lambda: self._gather(into, team, start, narrow))

    def rows_in_int8(self, tile: Array) -> Array:
        """How many of a tile's first rows come from the cache; more than all may be counted."""
        count = self.length - tile * TILE
        if self.cache is None or self.all_rows is None:
            return count
        return jnp.where(self.slots(tile * TILE) < self.cache.keys.shape[0], count, 0)

    def _gather(
        self, into: Sequence[Panel], team: Warpgroups, start: Array, narrow: Array | None
    ) -> None:
        """Leaves out the first `narrow` rows, which come in int8."""
        positions = start + into[0].rows(team)
        depth = positions - self.length
        column, stores = self.column_at(depth), [self.own]
        which = simt.full(depth.shape, 0, jnp.int32)
        if self.pending is not None:
            count = self.pending.keys.shape[0] // self.heads
            which = jnp.where(column < count, which + 1, which)
            column = jnp.where(column < count, column, column - count)
            stores.append(self.pending)
        rows = column * self.heads + self.head
        if self.cache is not None and narrow is None:
            which = jnp.where(depth < 0, simt.full(depth.shape, len(stores), jnp.int32), which)
            rows = jnp.where(depth < 0, self.slots(positions), rows)
            stores.append(self.cache)
        for panel, sources in zip(into, zip(*stores, strict=True), strict=True):
            panel.fetch(team, sources, rows, which=which, skip=narrow)

    def slots(self, positions: Array) -> Array:
        """Where the cache has these positions."""
        if self.pages is None:
            return divide(positions, self.window)[1] if self.window else positions
        if self.window:
            # A page that the window has left may be another row's by now, and hold NaN, which no
            # weight of 0 would hide. Its positions are masked, so any slot of this row will do.
            oldest, _ = divide(jnp.maximum(self.length - self.window, 0), self.pages.size)
            positions = jnp.maximum(positions, oldest * self.pages.size)
        return self.pages.slots_of(positions, self.length)
