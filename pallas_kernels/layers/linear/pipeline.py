"""One block's tile of a product: its operands stream through a ring of stages in shared memory."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import Place
from pallas_kernels.layers.linear.epilogue import Activation, finish
from pallas_kernels.layers.linear.operands import Adapter, LinearOperands
from pallas_kernels.layers.linear.tiling import Tiling, busy_stages
from pallas_kernels.layers.linear.transposed import (
    GroupScales,
    NarrowRows,
    scaled,
    turn_back,
    turning_memory,
)
from pallas_kernels.layers.matrix.panels import (
    LINE,
    Panel,
    Warpgroups,
    await_batches,
    end_batch,
    ring_slot,
)
from pallas_kernels.layers.matrix.products import (
    accumulate,
    add_product,
    await_products,
    for_rows,
    in_steps,
)
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARPS
from pallas_kernels.support import target

_MOST_READ_EARLY = 64  # Columns of the residual that wait in registers.


class Tile(NamedTuple):
    """Where a block's tile lies. Both functions take places among its rows."""

    tiling: Tiling
    parts: int  # 2 if gated.
    left: Array  # Its first output.
    input_rows: Callable[[Array], Array]  # Gives the rows of the inputs.
    result_rows: Callable[[Array], Array]  # Those of the results, or one out of range.


def compute_tile(
    place: Place,
    refs: LinearOperands,
    results: list[Ref],
    tile: Tile,
    activation: Activation | None,
) -> None:
    """Multiplies, finishes and stores a tile."""
    tiling, team = tile.tiling, Warpgroups.of(place, tile.tiling.warpgroups)
    # The warpgroups share out the rows of the left operand.
    top, columns = team.rank * PRODUCT_ROWS, Columns(tile.left, tiling.columns // tile.parts)
    if tiling.is_narrow:
        width = min(tiling.columns, PRODUCT_ROWS) // tile.parts
        top, columns = 0, Columns(tile.left + team.rank * width, width)

    offsets = range(0, tiling.rows if tiling.is_narrow else 1, PRODUCT_ROWS)
    rows = {offset: tile.result_rows(top + offset + simt.iota(PRODUCT_ROWS)) for offset in offsets}

    def residual(offset: int) -> Array | None:
        return None if refs.residual is None else load_rows(refs.residual, rows[offset], columns)

    def multiply(*memory: Ref) -> tuple[Array, Array | None]:
        kind = _NarrowPipeline if tiling.is_narrow else _WidePipeline
        pipeline = kind(refs, tile, team, *memory)
        pipeline.start()
        early = residual(0) if columns.size <= _MOST_READ_EARLY else None
        return pipeline.multiply(), early

    def store(offset: int, sums: Array) -> None:
        added = early if offset == 0 and early is not None else residual(offset)
        tiles = finish(sums, columns, refs.bias, activation, added, results[0].dtype)
        for ref, values in zip(results, tiles, strict=False):
            store_rows(ref, rows[offset], columns, values)

    def turn_and_store(memory: Ref) -> None:
        await_batches(team, but=0)  # It lies where the stages did.
        for each in turn_back(sums, columns.size, tile.parts, memory, team.rank):
            store(*each)

    stages = tiling.memory(refs.inputs.shape[1], refs.inputs.dtype)
    sums, early = place.with_shared(multiply, *stages)
    if tiling.is_narrow:
        place.with_shared(turn_and_store, turning_memory(team.size, tiling.rows))
    else:
        store(0, sums)


def normalise_into(panel: Panel, refs: LinearOperands, team: Warpgroups) -> None:
    """Writes the normalised inputs. The `team`'s warps take a row each at a time."""

    @pl.loop(team.rank, -(-refs.inputs.shape[0] // WARPS), step=team.size)
    def _(index: Array) -> None:
        assert refs.norm is not None
        rows = index * WARPS + simt.iota(WARPS)
        for part, values in refs.norm.of_rows(refs.inputs, rows):
            panel.store(rows, int(part.start), values())


@dataclass
class _Pipeline(ABC):
    """Fetches steps ahead of their products. An adapter's steps follow those of the weight."""

    refs: LinearOperands
    tile: Tile
    team: Warpgroups
    input_lines: Ref
    weight_lines: Ref

    def __post_init__(self) -> None:
        self.tiling, adapter = self.tile.tiling, self.refs.adapter
        self.steps = -(-self.refs.inputs.shape[1] // self.tiling.depth)
        self.all_steps = self.steps + (adapter.steps if adapter else 0)
        stages = self.tiling.stages
        self.ahead = self.all_steps if stages >= self.all_steps else stages - busy_stages()
        if self.refs.norm is None:
            inputs = self._inputs(0)
            self.input_rows = self.tile.input_rows(inputs.rows(inputs.copiers(self.team)))

    def start(self) -> None:
        """Fetches the first steps, and normalises the inputs meanwhile."""

        @pl.loop(0, self.ahead)
        def _(step: Array) -> None:
            self._fetch(step, exists=True)
            end_batch()

        if self.refs.norm:
            panel = Panel(self.input_lines, 0, self.tiling.rows, self.steps * self.tiling.depth)
            normalise_into(panel, self.refs, self.team)

    def _await_stage(self) -> None:
        await_batches(self.team, but=self.ahead - 1)

    def _refill(self, step: Array | int) -> None:
        """Starts the fetch that follows the products of `step`."""
        if self.all_steps > self.ahead:
            self._fetch(jnp.asarray(step + self.ahead, jnp.int32), exists=False)
        end_batch()

    def _add_adapter(self, sums: Array, left: Callable[[int], Array], height: int) -> Array:
        """Adds the adapter's steps. `left` gives each one's left operand."""

        def add_steps(sums: Ref) -> None:
            for step in range(self.steps, self.all_steps):
                terms = left(step - self.steps)
                self._await_stage()
                right = self._adapter_panel(step).strip(0, height)
                add_product(sums, terms, right, transposed=True)
                if step + self.ahead < self.all_steps:
                    self._refill(step)
                else:
                    end_batch()
                await_products(but=0)

        return accumulate(add_steps, sums)

    def _inputs(self, step: Array | int) -> Panel:
        slot = step if self.refs.norm else ring_slot(step, self.tiling.stages)
        return Panel.stage(self.input_lines, slot, self.tiling.rows, self.tiling.depth)

    def _weights(self, step: Array | int) -> Panel:
        slot = ring_slot(step, self.tiling.stages)
        return Panel.stage(self.weight_lines, slot, *self.tiling.weight_stage)

    def _fetch(self, step: Array, *, exists: bool) -> None:
        """Starts the copies of a step. Unless it surely `exists`, it may lie past the last."""

        def of_weight() -> None:
            self._fetch_weights(step)
            if self.refs.norm is None:
                start = step * self.tiling.depth
                self._copy(self._inputs(step), self.refs.inputs, lambda _: self.input_rows, start)

        adapter = self.refs.adapter
        pl.when((exists and not adapter) or step < self.steps)(of_weight)
        if adapter:
            is_adapters = (step >= self.steps) & (step < self.all_steps)
            pl.when(is_adapters)(lambda: self._fetch_adapter(adapter, step))

    def _copy(
        self, panel: Panel, source: Ref, rows: Callable[[Array], Array], start: Array
    ) -> None:
        copiers = panel.copiers(self.team)

        def copy() -> None:
            panel.fetch(copiers, [source], rows(panel.rows(copiers)), start)

        pl.when(copiers.size == self.team.size or copiers.rank < copiers.size)(copy)

    @abstractmethod
    def _fetch_weights(self, step: Array) -> None: ...

    @abstractmethod
    def _fetch_adapter(self, adapter: Adapter, step: Array) -> None: ...

    @abstractmethod
    def _adapter_panel(self, step: Array | int) -> Panel:
        """Where the right operand of one of the adapter's steps lies."""


class _WidePipeline(_Pipeline):
    """For a 16-bit weight. A stage holds its gates, then their values, then an adapter's `a`."""

    def multiply(self) -> Array:
        """This warpgroup's `[64, tiling.columns]` sums."""
        tiling, adapter, top = self.tiling, self.refs.adapter, self.team.rank * PRODUCT_ROWS
        strips = tiling.depth // LINE

        def add_strips(sums: Ref, step: Array) -> None:
            inputs, weights = self._inputs(step), self._weights(step)
            for strip in range(strips):
                rows = inputs.strip(strip, PRODUCT_ROWS, top)
                add_product(sums, rows, weights.strip(strip), transposed=True)

        def add_step(sums: Ref, step: Array, _: None) -> None:
            self._await_stage()
            if not target().has_wgmma:  # Its products would hold the copies up.
                self._refill(step)
            for_rows(tiling.rows, sums, lambda: add_strips(sums, step))
            if target().has_wgmma:
                self._refill(step)
            await_products(but=strips)

        def add_steps(sums: Ref) -> None:
            in_steps(sums, self.steps, functools.partial(add_step, sums))

        sums = accumulate(add_steps, tiling.columns + tiling.rank)
        if adapter is None:
            return sums

        def reduced(step: int) -> Array:
            if adapter.reduced is not None:
                rows = self.tile.result_rows(top + simt.iota(PRODUCT_ROWS))
                return adapter.terms(adapter.reduced, rows, step)
            parts = [sums[:, tiling.columns :]]
            if tiling.rank < LINE:
                parts.append(simt.full((PRODUCT_ROWS, LINE - tiling.rank), 0, jnp.float32))
            return jnp.concatenate(parts, axis=1).astype(adapter.b.dtype)

        return self._add_adapter(sums[:, : tiling.columns], reduced, tiling.columns)

    def _weight_rows(self, places: Array) -> Array:
        parts, width = self.tile.parts, self.tiling.columns // self.tile.parts
        if parts == 2:
            places = jnp.where(places < width, 2 * places, 2 * (places - width) + 1)
        return parts * self.tile.left + places

    def _fetch_weights(self, step: Array) -> None:
        panel, start, columns = self._weights(step), step * self.tiling.depth, self.tiling.columns
        if not self.tiling.rank:
            return self._copy(panel, self.refs.weight, self._weight_rows, start)
        assert self.refs.adapter is not None
        places = panel.rows(self.team)
        rows = jnp.where(places < columns, self._weight_rows(places), places - columns)
        sources = [self.refs.weight, self.refs.adapter.a]
        panel.fetch(self.team, sources, rows, start, (places >= columns).astype(jnp.int32))

    def _fetch_adapter(self, adapter: Adapter, step: Array) -> None:
        start = (step - self.steps) * LINE
        self._copy(self._adapter_panel(step), adapter.b, self._weight_rows, start)

    def _adapter_panel(self, step: Array | int) -> Panel:
        return _one_strip(self._weights(step), self.tiling.columns)


class _NarrowPipeline(_Pipeline):
    """For a weight of 8 or 4 bits: see `transposed`."""

    @property
    def own(self) -> NarrowRows:
        first = self.tile.parts * self.tile.left + self.team.rank * PRODUCT_ROWS
        return NarrowRows(self.refs, first, min(self.tiling.columns, PRODUCT_ROWS))

    def multiply(self) -> Array:
        """This warpgroup's `[64, tiling.rows]` sums."""
        tiling, own, adapter = self.tiling, self.own, self.refs.adapter
        starts, terms_a_line = range(0, tiling.depth, LINE), LINE * 16 // tiling.bits

        def add_step(sums: Ref, step: Array, scales: GroupScales) -> GroupScales:
            later = own.group_scales((step + 1) * tiling.depth, tiling.depth)
            self._await_stage()
            inputs, weights = self._inputs(step), self._weights(step)
            for index, start in enumerate(starts):
                strip, offset = divmod(start, terms_a_line)
                first = weights.first + strip * weights.height + self.team.rank * PRODUCT_ROWS
                left = own.widened(own.read(weights.ref, first, offset), scales[index])
                add_product(sums, left, inputs.strip(index), transposed=True)
            self._refill(step)
            await_products(but=0)
            return later

        def add_steps(sums: Ref) -> None:
            scales = own.group_scales(jnp.int32(0), tiling.depth)
            in_steps(sums, self.steps, functools.partial(add_step, sums), scales)

        row_scales = own.row_scales()
        sums = scaled(accumulate(add_steps, tiling.rows), row_scales)
        if adapter is None:
            return sums
        left = functools.partial(adapter.terms, adapter.b, own.indices)
        return self._add_adapter(sums, left, tiling.rows)

    def _fetch_weights(self, step: Array) -> None:
        panel, first = self._weights(step), self.tile.parts * self.tile.left
        self._copy(panel, self.refs.weight, lambda places: first + places, step * panel.width)

    def _fetch_adapter(self, adapter: Adapter, step: Array) -> None:
        start = (step - self.steps) * LINE
        self._copy(self._adapter_panel(step), adapter.reduced, self.tile.result_rows, start)

    def _adapter_panel(self, step: Array | int) -> Panel:
        return _one_strip(self._inputs(step), self.tiling.rows)


def _one_strip(stage: Panel, height: int) -> Panel:
    """A panel of 64 columns in that stage's place. A copy of this width covers 16 rows."""
    return Panel(stage.ref, stage.first, height + -height % 16, LINE)
