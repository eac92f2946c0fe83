"""The grouped product: each expert's matrix times the rows that chose it, in one launch.

A block takes a tile of one expert's choices, gathers their rows, and sums as `linear` does. So a
result's bits depend on its row and its expert alone.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.experts.tiles import ExpertTiles
from pallas_kernels.layers.linear.epilogue import Activation
from pallas_kernels.layers.linear.operands import Adapter, LinearOperands
from pallas_kernels.layers.linear.pipeline import Tile, compute_tile
from pallas_kernels.layers.linear.tiling import choose_grouped_tiling, locate_tile
from pallas_kernels.simt import Ref


def grouped_linear(
    operands: LinearOperands,
    chosen: Array,
    *,
    activation: Activation | None,
    gated: bool,
    dtype: jnp.dtype,
) -> Array:
    """A result for each of the `[R, K]` choices, as `[R * K, outputs]`.

    Args:
        operands: The weight and the bias have the experts first. The inputs are one for each row,
            or one for each choice. There is no norm.
    """
    (experts, columns, _), parts = operands.weight.shape, 2 if gated else 1
    outputs, choices_per_input = columns // parts, chosen.size // len(operands.inputs)
    (rows, count), size = chosen.shape, operands.inputs.shape[1]
    options = {"parts": parts, "bits": operands.bits, "rank": operands.rank}
    tiling = choose_grouped_tiling(rows, count, experts, outputs, size, **options)
    if operands.adapter and not tiling.rank:
        a, b, _ = operands.adapter
        first = LinearOperands(operands.inputs, a)
        reduced = grouped_linear(first, chosen, activation=None, gated=False, dtype=b.dtype)
        operands = operands._replace(adapter=Adapter(None, b, reduced))
    tiles, width = ExpertTiles.of(chosen, experts, tiling.rows), tiling.columns // parts
    grid = len(tiles.experts), -(-outputs // width)

    def body(place: Place, given: tuple[LinearOperands, ExpertTiles], results: list[Ref]) -> None:
        (refs, tiles), (tile, column) = given, locate_tile(place.row, *grid)
        expert, choices_at = tiles.experts[tile], functools.partial(tiles.choices_at, tile)

        def input_rows(places: Array) -> Array:
            return divide(choices_at(places), choices_per_input)[0]

        @pl.when(expert >= 0)
        def _() -> None:
            own = Tile(tiling, parts, column * width, input_rows, choices_at)
            compute_tile(place, refs.of_expert(expert), results, own, activation)

    shapes = [jax.ShapeDtypeStruct((chosen.size, outputs), dtype)]
    sizes = {"rows": grid[0] * grid[1], "warpgroups": tiling.warpgroups}
    return launch_in_layer(body, (operands, tiles), shapes, name="experts", **sizes)[0]
