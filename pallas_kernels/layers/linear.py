"""A product with its norm, bias, activation and residual, in one launch.

One block sums each result over the whole inner dimension, in order. So its bits are the same for
any number of rows, and under any tiling.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch
from pallas_kernels.layers.activations import ACTIVATIONS
from pallas_kernels.layers.matrix.panels import Team
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.layers.norm import Norm, normalise
from pallas_kernels.layers.pipeline import Pipeline
from pallas_kernels.layers.tiling import choose_tiling
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS

_ROW_TILES_TOGETHER = 16  # Blocks that run at once then share inputs and weights in L2.
_MOST_READ_EARLY = 64  # Columns of the residual that wait in registers.


class Operands(NamedTuple):
    """Arrays, or inside the kernel their refs."""

    inputs: Ref  # `[M, K]`
    weight: Ref  # `[N, K]`. If gated, its rows alternate between gates and values.
    norm: Norm | None
    bias: Ref | None  # `[1, N]`, or if gated `[2, N / 2]`.
    residual: Ref | None


def linear(
    operands: Operands,
    *,
    activation: str | None,
    gated: bool,
    dtype: jnp.dtype,
    with_products: bool,
) -> list[Array]:
    """The outputs; then, `with_products`, what went into the activation: gates, then values."""
    (rows, size), parts = operands.inputs.shape, 2 if gated else 1
    outputs = len(operands.weight) // parts
    tiling = choose_tiling(rows, outputs, size, parts=parts, normed=bool(operands.norm))
    if operands.norm and not tiling.normalises:
        operands = operands._replace(inputs=normalise(operands.inputs, operands.norm), norm=None)
    width = tiling.columns // parts
    row_tiles, column_tiles = -(-rows // tiling.rows), -(-outputs // width)

    def body(place: Place, refs: Operands, results: list[Ref]) -> None:
        band, rest = divide(place.row, _ROW_TILES_TOGETHER * column_tiles)
        first = band * _ROW_TILES_TOGETHER
        column, row = divide(rest, jnp.minimum(row_tiles - first, _ROW_TILES_TOGETHER))
        team = Team.of(place, tiling.warpgroups)
        corner = (first + row) * tiling.rows, column * width

        def work(*memory: Ref) -> None:
            pipeline = Pipeline(*refs[:3], parts, tiling, team, *corner, *memory)
            _compute_tile(pipeline, refs, results, activation)

        place.with_shared(work, *tiling.memory(size, operands.weight.dtype))

    shapes = [jax.ShapeDtypeStruct((rows, outputs), dtype)] * (1 + with_products * parts)
    sizes = {"rows": row_tiles * column_tiles, "warpgroups": tiling.warpgroups}
    return launch(body, operands, shapes, name="linear", **sizes, reduction_bytes=0)


def _compute_tile(
    pipeline: Pipeline, refs: Operands, results: list[Ref], activation: str | None
) -> None:
    (outputs, *products), width = results, pipeline.width
    own = pipeline.team.rank * PRODUCT_ROWS + simt.iota(PRODUCT_ROWS)
    nowhere = simt.full(own.shape, -1, jnp.int32)
    rows = jnp.where(own < pipeline.tiling.rows, pipeline.top + own, nowhere)
    columns = Columns(pipeline.left, width)
    residual = functools.cache(lambda: load_rows(refs.residual, rows, columns))

    pipeline.start()
    if refs.residual is not None and width <= _MOST_READ_EARLY:
        residual()
    sums = pipeline.multiply()
    parts = [sums[:, part * width : (part + 1) * width] for part in range(pipeline.parts)]
    if refs.bias is not None:
        for index in range(pipeline.parts):
            bias = load_rows(refs.bias, simt.full(rows.shape, index, jnp.int32), columns)
            parts[index] += bias.astype(jnp.float32)
    for ref, part in zip(products, parts, strict=False):
        store_rows(ref, rows, columns, part)
    result = parts[0]
    if activation:
        result = ACTIVATIONS[activation](result)
        result = result * parts[1] if pipeline.parts == 2 else result
    if refs.residual is not None:
        # Rounding first keeps the compiler from fusing the activation's product into this sum.
        result = result.astype(outputs.dtype).astype(jnp.float32) if activation else result
        result += residual().astype(jnp.float32)
    store_rows(outputs, rows, columns, result)
