"""The grouped product: each expert's matrix times the rows that chose it, in one launch.

A choice is one row's use of one expert. A block takes a tile of one expert's choices, gathers their
rows, and sums as `linear` does. So a result's bits depend on its row and its expert alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.linear.epilogue import Activation, LinearOperands
from pallas_kernels.layers.linear.kernel import Pipeline, compute_tile
from pallas_kernels.layers.linear.tiling import choose_grouped_tiling, locate_tile
from pallas_kernels.layers.matrix.panels import Panel, Warpgroups
from pallas_kernels.simt import Ref


class ExpertTiles(NamedTuple):
    """The choices, cut into tiles of one expert each. Arrays, or inside the kernel their refs."""

    order: Ref  # The choices' indices, sorted by expert.
    spans: Ref  # `[T, 3]`: a tile's expert, its start in `order`, and its number of choices.

    @classmethod
    def of(cls, chosen: Array, experts: int, height: int) -> "ExpertTiles":
        """For tiles of up to `height` choices. The spare tiles come last, and are empty."""
        choices, ids = chosen.ravel(), jnp.arange(chosen.size, dtype=jnp.int32)
        if len(chosen) == 1:  # One row's experts all differ, so nothing needs sorting.
            return cls(ids, jnp.stack([choices, ids, jnp.ones_like(ids)], axis=1))
        counts = (choices == jnp.arange(experts)[:, None]).sum(axis=1)
        tiles, in_use = -(-counts // height), min(experts, chosen.size)
        # At worst, each expert in use has a last tile with one choice.
        index = jnp.arange(in_use + (chosen.size - in_use) // height)
        is_before = jnp.cumsum(tiles)[:-1] <= index[:, None]
        expert = is_before.sum(axis=1)
        done = height * (index - (is_before * tiles[:-1]).sum(axis=1))
        start = (is_before * counts[:-1]).sum(axis=1) + done
        spans = jnp.stack([expert, start, jnp.clip(counts[expert] - done, 0, height)], axis=1)
        return cls(jax.lax.sort_key_val(choices, ids)[1], spans.astype(jnp.int32))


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
    grid = len(tiles.spans), -(-outputs // width)

    def body(place: Place, given: tuple[LinearOperands, ExpertTiles], results: list[Ref]) -> None:
        (refs, tiles), (tile, column) = given, locate_tile(place.row, *grid)
        expert, start, count = (tiles.spans[tile, index] for index in range(3))
        team, left = Warpgroups.of(place, tiling.warpgroups), column * width

        def choices_at(places: Array) -> Array:
            """A place without a choice gets an index past the end of every operand."""
            return simt.gather(tiles.order, start + places, places < count, chosen.size)

        def work(*memory: Ref) -> None:
            places = Panel.stage(memory[0], 0, tiling.rows, tiling.depth).rows(team)
            rows, _ = divide(choices_at(places), choices_per_input)  # Once, and not in every step.
            matrices = refs.inputs, refs.weight.at[expert], None
            pipeline = Pipeline(*matrices, parts, tiling, team, lambda _: rows, left, *memory)
            own = refs._replace(bias=None if refs.bias is None else refs.bias.at[expert])
            compute_tile(pipeline, own, results, choices_at, activation)

        memory = tiling.memory(size, operands.weight.dtype)
        pl.when(count > 0)(lambda: place.with_shared(work, *memory))

    shapes = [jax.ShapeDtypeStruct((chosen.size, outputs), dtype)]
    sizes = {"rows": grid[0] * grid[1], "warpgroups": tiling.warpgroups}
    return launch_in_layer(body, (operands, tiles), shapes, name="experts", **sizes)[0]
