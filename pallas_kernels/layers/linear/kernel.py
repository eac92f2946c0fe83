"""A product with its norm, bias, activation and residual, in one launch.

One block sums each result over the whole inner dimension, in order. So its bits are the same for
any number of rows, and under any tiling.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.launch import Place, launch_in_layer
from pallas_kernels.layers.linear.epilogue import LinearOperands, finish
from pallas_kernels.layers.linear.persistent import persistent_linear
from pallas_kernels.layers.linear.pipeline import Pipeline
from pallas_kernels.layers.linear.tiling import choose_persistent, choose_tiling, locate_tile
from pallas_kernels.layers.matrix.panels import Team
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.layers.norm import normalise
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS

_MOST_READ_EARLY = 64  # Columns of the residual that wait in registers.


def linear(
    operands: LinearOperands,
    *,
    activation: str | None,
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
        team, corner = Team.of(place, tiling.warpgroups), (row * tiling.rows, column * width)

        def work(*memory: Ref) -> None:
            pipeline = Pipeline(*refs[:3], parts, tiling, team, *corner, *memory)
            _compute_tile(pipeline, refs, results, activation)

        place.with_shared(work, *tiling.memory(size, operands.weight.dtype))

    sizes = {"rows": grid[0] * grid[1], "warpgroups": tiling.warpgroups}
    return launch_in_layer(body, operands, shapes, name="linear", **sizes)


def _compute_tile(
    pipeline: Pipeline, refs: LinearOperands, results: list[Ref], activation: str | None
) -> None:
    own = pipeline.team.rank * PRODUCT_ROWS + simt.iota(PRODUCT_ROWS)
    nowhere = simt.full(own.shape, -1, jnp.int32)
    rows = jnp.where(own < pipeline.tiling.rows, pipeline.top + own, nowhere)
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
