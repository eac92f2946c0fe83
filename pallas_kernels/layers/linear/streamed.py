"""Hopper's product with an 8-bit weight, for any number of rows. See `transposed` for the method.

Widening keeps the warps that multiply busy, so they do nothing else: one more warp has the copy
engine fetch both operands. Each block stays on its multiprocessor, and takes tile after tile.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.linear.epilogue import Activation, finish
from pallas_kernels.layers.linear.operands import Adapter, LinearOperands
from pallas_kernels.layers.linear.pipeline import normalise_into
from pallas_kernels.layers.linear.tiling import Tiling, locate_tile
from pallas_kernels.layers.linear.transposed import GroupScales, NarrowRows, scaled, turn_back
from pallas_kernels.layers.matrix.panels import LINE, Panel, Warpgroups, await_batches
from pallas_kernels.layers.matrix.products import accumulate, add_product, await_products, in_steps
from pallas_kernels.layers.matrix.ring import Ring, Stage, Strip, is_filler
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS, TILE
from pallas_kernels.support import target

_FETCHING_REGISTERS, _ALL_REGISTERS = 40, 504  # A thread's, and those of one of each warpgroup.
_MOST_READ_EARLY = 64  # Rows of the residual that wait in registers.

_Ahead = tuple[Stage, Array, GroupScales]  # A step's stage, first terms and group scales.


def streamed_linear(
    operands: LinearOperands,
    shapes: list[jax.ShapeDtypeStruct],
    tiling: Tiling,
    activation: Activation | None,
) -> list[Array]:
    """`linear`, for results of these `shapes`. An adapter has `reduced`."""
    rows, readers = len(operands.inputs), tiling.warpgroups
    grid = -(-rows // tiling.rows), -(-len(operands.weight) // tiling.columns)
    blocks = min(target().multiprocessors, grid[0] * grid[1])

    def body(place: Place, refs: LinearOperands, results: list[Ref]) -> None:
        turns, _ = divide(grid[0] * grid[1] - place.row + blocks - 1, blocks)
        team = Warpgroups.of(place, readers + 1)

        def each_tile(work: Callable[[Stage, Array, Array], Stage]) -> None:
            """`work` gets the tile's first stage, row of the inputs, and row of the weight."""

            def take(turn: Array, stage: Stage) -> Stage:
                row, column = locate_tile(place.row + turn * blocks, *grid)
                return work(stage, row * tiling.rows, column * tiling.columns)

            lax.fori_loop(0, turns, take, Stage.first())

        def work(inputs: Ref, weights: Ref, turning: Ref, barriers: Ref) -> None:
            block = _Block(refs, tiling, team.rank, Ring(barriers), inputs, weights, turning)
            block.ring.start(team, readers)

            @pl.when(team.rank == readers)
            def _fetch() -> None:
                if readers > 1:
                    plgpu.set_max_registers(_FETCHING_REGISTERS, action="decrease")
                pl.when(is_filler())(lambda: each_tile(block.fetch))

            @pl.when(team.rank != readers)
            def _multiply() -> None:
                if readers > 1:
                    share = (_ALL_REGISTERS - _FETCHING_REGISTERS) // readers // 8 * 8
                    plgpu.set_max_registers(share, action="increase")
                if refs.norm:
                    panel = Panel(inputs, 0, tiling.rows, block.steps * tiling.depth)
                    normalise_into(panel, refs, team._replace(size=readers))
                    await_batches(team._replace(size=readers), but=0)
                each_tile(functools.partial(block.compute, results, activation))

        dtypes = refs.inputs.dtype, refs.weight.dtype
        place.with_shared(work, *tiling.streamed_memory(refs.inputs.shape[1], *dtypes))

    sizes = {"rows": blocks, "warpgroups": readers + 1}
    return launch_in_layer(body, operands, shapes, name="linear", **sizes)


class _Block(NamedTuple):
    """A block, as one warpgroup sees it. A tile's steps are the weight's, and then an adapter's."""

    refs: LinearOperands
    tiling: Tiling
    rank: Array | int
    ring: Ring
    inputs: Ref
    weights: Ref
    turning: Ref

    @property
    def steps(self) -> int:
        """Those of the weight."""
        return -(-self.refs.inputs.shape[1] // self.tiling.depth)

    def fetch(self, stage: Stage, top: Array, first: Array) -> Stage:
        """Copies in all steps of a tile, from `stage` on. Gives the stage after them."""
        refs, depth, line = self.refs, self.tiling.depth, self.weights.shape[1]

        def fetch_step(step: Array, stage: Stage) -> Stage:
            weights, inputs = self._weights(stage), self._inputs(stage)
            strips = [
                Strip(refs.weight, first, step * depth + at, weights.strip(at // line))
                for at in range(0, depth, line)
            ]
            strips += [
                Strip(refs.inputs, top, step * depth + at, inputs.strip(at // LINE))
                for at in range(0, 0 if refs.norm else depth, LINE)
            ]
            return self.ring.fill(stage, strips)

        stage = lax.fori_loop(0, self.steps, fetch_step, stage)
        if adapter := refs.adapter:
            for step in range(adapter.steps):
                into = self._inputs(stage).strip(0)
                stage = self.ring.fill(stage, [Strip(adapter.reduced, top, step * LINE, into)])
        return stage

    def compute(
        self,
        results: list[Ref],
        activation: Activation | None,
        stage: Stage,
        top: Array,
        first: Array,
    ) -> Stage:
        """Multiplies, finishes and stores this warpgroup's columns of what `fetch` brings."""
        refs, tiling, dtype = self.refs, self.tiling, results[0].dtype
        parts, height = (
            refs.weight.shape[0] // results[0].shape[1],
            min(tiling.columns, PRODUCT_ROWS),
        )
        own = NarrowRows(refs, first + self.rank * height, height)
        columns = Columns(divide(own.first, parts)[0], height // parts)

        def rows_from(offset: int) -> Array:
            places = offset + simt.iota(TILE)
            return (top + places) | ((tiling.rows - 1 - places) >> 31)  # -1, past the tile.

        def residuals() -> dict[int, Array]:
            offsets = () if refs.residual is None else range(0, tiling.rows, TILE)
            return {at: load_rows(refs.residual, rows_from(at), columns) for at in offsets}

        early, row_scales = tiling.rows <= _MOST_READ_EARLY and residuals(), own.row_scales()
        sums = scaled(self._multiply(stage, own), row_scales)
        stage = self.ring.after(stage, self.steps)
        if adapter := refs.adapter:
            sums = accumulate(functools.partial(self._add_adapter, stage, adapter, own), sums)
            stage = self.ring.after(stage, adapter.steps)
        added = early or residuals()
        for at, turned in turn_back(sums, columns.size, parts, self.turning, self.rank, TILE):
            tiles = finish(turned, columns, refs.bias, activation, added.get(at), dtype)
            for ref, values in zip(results, tiles, strict=False):
                store_rows(ref, rows_from(at), columns, values)
        return stage

    def _multiply(self, stage: Stage, own: NarrowRows) -> Array:
        """The `[64, tiling.rows]` sums of the weight's steps.

        It reads 64 terms ahead of their widening, also from one step into the next. Group scales
        are read a whole step ahead.
        """
        ring, depth = self.ring, self.tiling.depth

        def read(stage: Stage, start: int) -> Array:
            panel, (strip, offset) = self._weights(stage), divmod(start, self.weights.shape[1])
            line = panel.first + strip * panel.height + self.rank * PRODUCT_ROWS
            return own.read(self.weights, line, offset)

        def add_step(sums: Ref, step: Array, ahead: _Ahead) -> _Ahead:
            (stage, codes, scales), later = ahead, own.group_scales((step + 1) * depth, depth)
            following, inputs = ring.after(stage), self._inputs(stage, step)
            for index, start in enumerate(range(LINE, depth + 1, LINE)):
                current, codes = codes, read(stage, start) if start < depth else codes
                left = own.widened(current, scales[index])
                add_product(sums, left, inputs.strip(index), transposed=True)
            pl.when(step + 1 < self.steps)(lambda: ring.await_filled(following))
            codes = read(following, 0)  # Junk, after the last step.
            await_products(but=0)
            ring.free(stage)
            return following, codes, later

        def add_steps(sums: Ref) -> None:
            scales = own.group_scales(jnp.int32(0), depth)
            ring.await_filled(stage)
            ahead = stage, read(stage, 0), scales
            in_steps(sums, self.steps, functools.partial(add_step, sums), ahead)

        return accumulate(add_steps, self.tiling.rows)

    def _add_adapter(self, stage: Stage, adapter: Adapter, own: NarrowRows, sums: Ref) -> None:
        for step in range(adapter.steps):
            left = adapter.terms(adapter.b, own.indices, step)
            self.ring.await_filled(stage)
            add_product(sums, left, self._inputs(stage).strip(0), transposed=True)
            await_products(but=0)
            self.ring.free(stage)
            stage = self.ring.after(stage)

    def _inputs(self, stage: Stage, step: Array | int = 0) -> Panel:
        """Normalised inputs all stay in shared memory, and go by their `step`."""
        slot = step if self.refs.norm else stage.slot
        return Panel.stage(self.inputs, slot, self.tiling.rows, self.tiling.depth)

    def _weights(self, stage: Stage) -> Panel:
        strips = self.tiling.depth // self.weights.shape[1]
        return Panel.stage(self.weights, stage.slot, self.tiling.columns, strips * LINE)
