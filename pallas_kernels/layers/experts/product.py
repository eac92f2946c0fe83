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
from pallas_kernels.layers.linear.epilogue import Activation, LinearOperands
from pallas_kernels.layers.linear.kernel import Pipeline, compute_tile
from pallas_kernels.layers.linear.tiling import choose_grouped_tiling, locate_tile
from pallas_kernels.layers.matrix.panels import Panel, Warpgroups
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
    (experts, columns, size), parts = operands.weight.shape, 2 if gated else 1
    outputs, choices_per_input = columns // parts, chosen.size // len(operands.inputs)
    tiling = choose_grouped_tiling(
        len(chosen), chosen.shape[1], experts, outputs, size, parts=parts
    )
    tiles, width = ExpertTiles.of(chosen, experts, tiling.rows), tiling.columns // parts
    grid = len(tiles.experts), -(-outputs // width)

    def body(place: Place, given: tuple[LinearOperands, ExpertTiles], results: list[Ref]) -> None:
        (refs, tiles), (tile, column) = given, locate_tile(place.row, *grid)
        expert, choices_at = tiles.experts[tile], functools.partial(tiles.choices_at, tile)
        team, left = Warpgroups.of(place, tiling.warpgroups), column * width

        def work(*memory: Ref) -> None:
            places = Panel.stage(memory[0], 0, tiling.rows, tiling.depth).rows(team)
            rows, _ = divide(choices_at(places), choices_per_input)  # Once, and not in every step.
            matrices = refs.inputs, refs.weight.at[expert], None
            pipeline = Pipeline(*matrices, parts, tiling, team, lambda _: rows, left, *memory)
            own = refs._replace(bias=None if refs.bias is None else refs.bias.at[expert])
            compute_tile(pipeline, own, results, choices_at, activation)

        memory = tiling.memory(size, operands.weight.dtype)
        pl.when(expert >= 0)(lambda: place.with_shared(work, *memory))

    shapes = [jax.ShapeDtypeStruct((chosen.size, outputs), dtype)]
    sizes = {"rows": grid[0] * grid[1], "warpgroups": tiling.warpgroups}
    return launch_in_layer(body, (operands, tiles), shapes, name="experts", **sizes)[0]
