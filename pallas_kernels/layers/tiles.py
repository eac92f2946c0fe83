"""Gathers a tile's keys and values by position: from the cache, then from a path of nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import divide
from pallas_kernels.layers.matrix.panels import Panel, Team
from pallas_kernels.layers.walk import TILE, Step
from pallas_kernels.simt import Ref


class KeysAndValues(NamedTuple):
    keys: Ref
    values: Ref

    def at(self, *index: Array) -> "KeysAndValues":
        return KeysAndValues(self.keys.at[index], self.values.at[index])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PageTable:
    pages: Ref  # `[B, W]`, or one row's.
    size: int = field(metadata={"static": True})

    @property
    def slots(self) -> int:
        return self.pages.shape[-1] * self.size

    def of_row(self, row: Array) -> "PageTable":
        return PageTable(self.pages.at[row], self.size)

    def slots_of(self, positions: Array, length: Array) -> Array:
        """In the pool, for the positions before `length`."""
        places, offsets = divide(positions, self.size)
        return simt.gather(self.pages, places, positions < length) * self.size + offsets


class Sources(NamedTuple):
    """Where one head of one sequence has its keys."""

    cache: KeysAndValues | None  # `[slots, D]`. Under a window, a ring; with pages, a pool.
    pages: PageTable | None
    pending: KeysAndValues | None  # `[P * heads, D]`
    own: KeysAndValues  # `[N * heads, D]`
    columns: Ref  # This row's `Paths.columns`.
    ends: Ref  # This run's `Paths.ends`.
    first_end: tuple[Array, Array]  # Read ahead, since most runs have no other.
    length: Array
    head: Array
    heads: int
    window: int | None

    def fetch(self, into: Sequence[Panel], team: Team, step: Step) -> None:
        positions = step.tile * TILE + into[0].rows(team)
        slots = divide(positions, self.window)[1] if self.window else positions
        slots = self.pages.slots_of(slots, self.length) if self.pages else slots

        def copy(stores: Sequence[KeysAndValues], rows: Array, which: Array | None) -> None:
            for panel, sources in zip(into, zip(*stores, strict=True), strict=True):
                panel.fetch(team, sources, rows, which=which)

        def with_nodes() -> None:
            depth = positions - self.length
            column, stores = self._column(step.path, depth), [self.own]
            which = simt.full(depth.shape, 0, jnp.int32)
            if self.pending is not None:
                count = self.pending.keys.shape[0] // self.heads
                which = jnp.where(column < count, which + 1, which)
                column = jnp.where(column < count, column, column - count)
                stores.append(self.pending)
            rows = column * self.heads + self.head
            if self.cache is not None:
                which = jnp.where(depth < 0, simt.full(depth.shape, len(stores), jnp.int32), which)
                rows = jnp.where(depth < 0, slots, rows)
                stores.append(self.cache)
            copy(stores, rows, which)

        if (cache := self.cache) is None:
            return with_nodes()
        is_cached = (step.tile + 1) * TILE <= self.length
        pl.when(is_cached)(lambda: copy([cache], slots, None))
        pl.when(~is_cached)(with_nodes)

    def _column(self, path: Array, depth: Array) -> Array:
        """The node at each depth of a path, or -1. A chain's are known without a wait."""
        end, straight = (
            simt.gather(self.ends, 2 * path + index, path > 0, first)
            for index, first in enumerate(self.first_end)
        )
        is_listed = (straight == 0) & (depth >= 0) & (depth < self.columns.shape[1])
        known = jnp.where(depth < straight, depth, simt.full(depth.shape, -1, jnp.int32))
        return simt.gather(self.columns.at[end], depth, is_listed, known)
