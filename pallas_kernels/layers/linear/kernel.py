"""A product with its norm, bias, activation and residual, in one launch.

One block sums each result over the whole inner dimension, in order. So its bits are the same for
any number of rows, and under any tiling.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import Place, launch_in_layer
from pallas_kernels.layers.linear.epilogue import Activation, LinearOperands, finish
from pallas_kernels.layers.linear.persistent import persistent_linear
from pallas_kernels.layers.linear.tiling import (
    Tiling,
    choose_persistent,
    choose_tiling,
    locate_tile,
)
from pallas_kernels.layers.matrix.panels import (
    LINE,
    Panel,
    Warpgroups,
    await_batches,
    end_batch,
    ring_slot,
)
from pallas_kernels.layers.matrix.products import accumulate, add_product, await_products, in_steps
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.layers.norm import FusedNorm, normalise
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARPS

_MOST_READ_EARLY = 64  # Columns of the residual that wait in registers.


def linear(
    operands: LinearOperands,
    *,
    activation: Activation | None,
    gated: bool,
    dtype: jnp.dtype,
    with_products: bool,
) -> list[Array]:
    """The outputs; then, `with_products`, what went into the activation: gates, then values."""
    (rows, size), parts = operands.inputs.shape, 2 if gated else 1
    outputs = len(operands.weight) // parts
    shapes = [jax.ShapeDtypeStruct((rows, outputs), dtype)] * (1 + with_products * parts)
    tiling = choose_tiling(rows, outputs, size, parts=parts, normed=bool(operands.norm))
    if operands.norm and not tiling.normalises:
        operands = operands._replace(inputs=normalise(operands.inputs, operands.norm), norm=None)
    persistent = choose_persistent(rows, outputs, size, parts=parts)
    if persistent and dtype == operands.weight.dtype:
        return persistent_linear(operands, shapes, persistent, activation)
    width = tiling.columns // parts
    grid = -(-rows // tiling.rows), -(-outputs // width)

    def body(place: Place, refs: LinearOperands, results: list[Ref]) -> None:
        row, column = locate_tile(place.row, *grid)
        team, top, left = Warpgroups.of(place, tiling.warpgroups), row * tiling.rows, column * width

        def input_rows(places: Array) -> Array:
            return top + places

        def result_rows(places: Array) -> Array:
            nowhere = simt.full(places.shape, -1, jnp.int32)
            return jnp.where(places < tiling.rows, top + places, nowhere)

        def work(*memory: Ref) -> None:
            pipeline = Pipeline(*refs[:3], parts, tiling, team, input_rows, left, *memory)
            compute_tile(pipeline, refs, results, result_rows, activation)

        place.with_shared(work, *tiling.memory(size, operands.weight.dtype))

    sizes = {"rows": grid[0] * grid[1], "warpgroups": tiling.warpgroups}
    return launch_in_layer(body, operands, shapes, name="linear", **sizes)


class Pipeline(NamedTuple):
    """Streams the operands of one tile into the tensor cores."""

    inputs: Ref
    weight: Ref
    norm: FusedNorm | None
    parts: int  # 2 if gated: the tile then holds its gates, and then their values.
    tiling: Tiling
    team: Warpgroups
    input_rows: Callable[[Array], Array]  # Gives the row of `inputs` for each row of the tile.
    left: Array  # The tile's first output.
    input_lines: Ref
    weight_lines: Ref

    @property
    def width(self) -> int:
        return self.tiling.columns // self.parts

    def start(self) -> None:
        """Fetches the first steps, and normalises the inputs meanwhile."""

        @pl.loop(0, self._ahead)
        def _(step: Array) -> None:
            self._fetch(step)
            end_batch()

        if (norm := self.norm) is not None:
            panel = Panel(self.input_lines, 0, self.tiling.rows, self._steps * self.tiling.depth)

            @pl.loop(0, -(-self.inputs.shape[0] // WARPS))
            def _(index: Array) -> None:
                rows = index * WARPS + simt.iota(WARPS)
                for part, values in norm.of_rows(self.inputs, rows):
                    panel.store(rows, int(part.start), values())

    def multiply(self) -> Array:
        """This warpgroup's `[64, tiling.columns]` sums."""
        team, steps, ahead, strips = self.team, self._steps, self._ahead, self.tiling.depth // LINE

        def add_step(sums: Ref, step: Array) -> None:
            await_batches(team, but=ahead - 1)
            inputs, weights = self._panels(step)
            for strip in range(strips):
                rows = inputs.strip(strip, PRODUCT_ROWS, team.rank * PRODUCT_ROWS)
                add_product(sums, rows, weights.strip(strip), transposed=True)
            if steps > ahead:
                pl.when(step + ahead < steps)(lambda: self._fetch(step + ahead))
            end_batch()
            await_products(but=strips)

        def add_steps(sums: Ref) -> None:
            in_steps(sums, steps, functools.partial(add_step, sums))

        return accumulate(add_steps, self.tiling.columns)

    @property
    def _steps(self) -> int:
        return -(-self.inputs.shape[1] // self.tiling.depth)

    @property
    def _ahead(self) -> int:
        """A stage is free once its products are done, and those of one step are left running."""
        return self._steps if self.tiling.stages >= self._steps else self.tiling.stages - 2

    def _panels(self, step: Array) -> tuple[Panel, Panel]:
        rows, columns, depth, stages = self.tiling[:4]
        slot = ring_slot(step, stages)
        inputs = Panel.stage(self.input_lines, step if self.norm else slot, rows, depth)
        return inputs, Panel.stage(self.weight_lines, slot, columns, depth)

    def _fetch(self, step: Array) -> None:
        (inputs, weights), team, start = self._panels(step), self.team, step * self.tiling.depth
        rows = weights.rows(team)
        if self.parts == 2:
            rows = jnp.where(rows < self.width, 2 * rows, 2 * (rows - self.width) + 1)
        weights.fetch(team, [self.weight], self.parts * self.left + rows, start)
        if self.norm is None:
            inputs.fetch(team, [self.inputs], self.input_rows(inputs.rows(team)), start)


def compute_tile(
    pipeline: Pipeline,
    refs: LinearOperands,
    results: list[Ref],
    result_rows: Callable[[Array], Array],
    activation: Activation | None,
) -> None:
    """Multiplies, finishes and stores a tile. `result_rows` tells where each of its rows goes."""
    rows = result_rows(pipeline.team.rank * PRODUCT_ROWS + simt.iota(PRODUCT_ROWS))
    columns = Columns(pipeline.left, pipeline.width)

    @functools.cache
    def residual() -> Array | None:
        return None if refs.residual is None else load_rows(refs.residual, rows, columns)

    pipeline.start()
    if columns.size <= _MOST_READ_EARLY:
        residual()
    sums = pipeline.multiply()
    tiles = finish(sums, columns, refs.bias, activation, residual(), results[0].dtype)
    for ref, tile in zip(results, tiles, strict=False):
        store_rows(ref, rows, columns, tile)
