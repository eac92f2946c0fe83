"""A product with its norm, bias, activation and residual, in one launch.

One block sums each result over the whole inner dimension, in order. So its bits are the same for
any number of rows, and under any tiling.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.launch import Place, launch_in_layer
from pallas_kernels.layers.linear.epilogue import Activation
from pallas_kernels.layers.linear.operands import Adapter, LinearOperands
from pallas_kernels.layers.linear.persistent import persistent_linear
from pallas_kernels.layers.linear.pipeline import Tile, compute_tile
from pallas_kernels.layers.linear.streamed import streamed_linear
from pallas_kernels.layers.linear.tiling import (
    choose_persistent,
    choose_streamed,
    choose_tiling,
    locate_tile,
)
from pallas_kernels.layers.matrix.panels import LINE
from pallas_kernels.layers.norm import normalise
from pallas_kernels.simt import Ref


def linear(
    operands: LinearOperands,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    dtype: jnp.dtype,
    with_products: bool = False,
) -> list[Array]:
    """The outputs; then, `with_products`, what went into the activation: gates, then values."""
    (rows, size), parts = operands.inputs.shape, 2 if gated else 1
    outputs, bits, rank = len(operands.weight) // parts, operands.bits, operands.rank
    shapes = [jax.ShapeDtypeStruct((rows, outputs), dtype)] * (1 + with_products * parts)
    normed = bool(operands.norm)
    options = {"parts": parts, "bits": bits}
    streamed = choose_streamed(rows, outputs, size, normed=normed and not rank, **options)
    tiling = streamed or choose_tiling(rows, outputs, size, normed=normed, rank=rank, **options)
    if operands.norm and not tiling.normalises:
        operands = operands._replace(inputs=normalise(operands.inputs, operands.norm), norm=None)
    if streamed:
        return streamed_linear(_reduce(operands), shapes, streamed, activation)
    persistent = bits == 16 and choose_persistent(rows, outputs, size, parts=parts)
    if persistent and dtype == operands.inputs.dtype:
        return persistent_linear(_reduce(operands, LINE), shapes, persistent, activation)
    width = tiling.columns // parts
    grid = -(-rows // tiling.rows), -(-outputs // width)

    def body(place: Place, refs: LinearOperands, results: list[Ref]) -> None:
        row, column = locate_tile(place.row, *grid)
        top = row * tiling.rows

        def result_rows(places: Array) -> Array:
            nowhere = simt.full(places.shape, -1, jnp.int32)
            return jnp.where(places < tiling.rows, top + places, nowhere)

        tile = Tile(tiling, parts, column * width, lambda places: top + places, result_rows)
        compute_tile(place, refs, results, tile, activation)

    operands = operands if tiling.rank else _reduce(operands)
    sizes = {"rows": grid[0] * grid[1], "warpgroups": tiling.warpgroups}
    return launch_in_layer(body, operands, shapes, name="linear", **sizes)


def _reduce(operands: LinearOperands, multiple: int = 1) -> LinearOperands:
    """Multiplies by an adapter's `a` in a launch of its own. Zeros pad its rank to a `multiple`."""
    if operands.adapter is None:
        return operands
    (a, b, _), padding = operands.adapter, (0, -operands.rank % multiple)
    assert a is not None
    first = LinearOperands(operands.inputs, jnp.pad(a, (padding, (0, 0))))
    (reduced,) = linear(first, dtype=a.dtype)
    return operands._replace(adapter=Adapter(None, jnp.pad(b, ((0, 0), padding)), reduced))
