"""The product of many rows. Each block stays on its multiprocessor, and takes tile after tile.

One warpgroup has the copy engine (TMA) fetch the operands into a ring of stages, and two others
multiply them. Each sum has the same order as in `linear`, and so the same bits.
"""

from typing import NamedTuple

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.linear.epilogue import Activation, LinearOperands, finish
from pallas_kernels.layers.linear.tiling import PersistentTiling, locate_tile
from pallas_kernels.layers.matrix.panels import LINE, ring_slot
from pallas_kernels.layers.matrix.products import accumulate, add_product, await_products
from pallas_kernels.layers.matrix.rows import Columns, load_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.support import target

_FETCHING_REGISTERS, _MULTIPLYING_REGISTERS = 40, 232  # A thread's.


def persistent_linear(
    operands: LinearOperands,
    shapes: list[jax.ShapeDtypeStruct],
    tiling: PersistentTiling,
    activation: Activation | None,
) -> list[Array]:
    """`linear`, for operands without a norm, and results of these `shapes`."""
    (rows, outputs), size = shapes[0].shape, operands.inputs.shape[1]
    parts, steps = len(operands.weight) // outputs, size // LINE
    width = tiling.columns // parts
    grid = -(-rows // tiling.rows), -(-outputs // width)
    blocks = min(target().multiprocessors, grid[0] * grid[1])

    def body(place: Place, refs: LinearOperands, results: list[Ref]) -> None:
        turns, _ = divide(grid[0] * grid[1] - place.row + blocks - 1, blocks)
        rank = place.warpgroup
        assert rank is not None

        def corner(turn: Array) -> tuple[Array, Array]:
            row, column = locate_tile(place.row + turn * blocks, *grid)
            return row * tiling.rows, column * width

        def work(filled: Ref, freed: Ref, inputs: Ref, weights: Ref, staging: Ref) -> None:
            ring = _Ring(filled, freed, inputs, weights, steps)

            @pl.when(rank == tiling.warpgroups)
            def _fetch() -> None:
                plgpu.set_max_registers(_FETCHING_REGISTERS, action="decrease")
                pl.loop(0, turns)(lambda turn: ring.fetch(refs, turn, *corner(turn), parts))

            @pl.when(rank != tiling.warpgroups)
            def _multiply() -> None:
                plgpu.set_max_registers(_MULTIPLYING_REGISTERS, action="increase")

                @pl.loop(0, turns)
                def _(turn: Array) -> None:
                    sums, (top, left) = ring.multiply(turn, rank), corner(turn)
                    top, columns, residual = top + rank * PRODUCT_ROWS, Columns(left, width), None
                    if refs.residual is not None:
                        residual = load_rows(refs.residual, top + simt.iota(PRODUCT_ROWS), columns)
                    tiles = finish(sums, columns, refs.bias, activation, residual, staging.dtype)
                    for ref, tile in zip(results, tiles, strict=False):
                        _store(ref, top, left, tile, staging.at[rank])

                plgpu.wait_smem_to_gmem(0)

        filled, freed = (
            plgpu.Barrier(num_arrivals=count, num_barriers=tiling.stages)
            for count in (1 + parts, tiling.warpgroups)
        )
        place.with_shared(work, filled, freed, *tiling.memory(refs.weight.dtype))

    # A gate's row and its value's then lie side by side, and each part is a plain rectangle.
    operands = operands._replace(weight=operands.weight.reshape(outputs, parts * size))
    sizes = {"rows": blocks, "warpgroups": tiling.warpgroups + 1}
    return launch_in_layer(body, operands, shapes, name="linear", **sizes)


class _Ring(NamedTuple):
    """The stages in shared memory, with a barrier for when each is filled, and when it is freed."""

    filled: Ref
    freed: Ref
    inputs: Ref
    weights: Ref
    steps: int  # Of one tile.

    def fetch(self, refs: LinearOperands, turn: Array, top: Array, left: Array, parts: int) -> None:
        """Copies in all steps of the block's tile of this `turn`."""
        stages, height, _ = self.inputs.shape
        width = self.weights.shape[1] // parts

        @pl.loop(0, self.steps)
        def _(index: Array) -> None:
            step = turn * self.steps + index
            slot = ring_slot(step, stages)
            pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
            for part in range(parts):
                terms = pl.ds((part * self.steps + index) * LINE, LINE)
                into = self.weights.at[slot, pl.ds(part * width, width)]
                source = refs.weight.at[pl.ds(left, width), terms]
                plgpu.copy_gmem_to_smem(source, into, self.filled.at[slot])
            source = refs.inputs.at[pl.ds(top, height), pl.ds(index * LINE, LINE)]
            plgpu.copy_gmem_to_smem(source, self.inputs.at[slot], self.filled.at[slot])

    def multiply(self, turn: Array, rank: Array) -> Array:
        """The sums of one warpgroup's rows of that tile."""
        stages, columns, _ = self.weights.shape
        rows = pl.ds(pl.multiple_of(rank * PRODUCT_ROWS, PRODUCT_ROWS), PRODUCT_ROWS)

        def free(index: Array | int) -> None:
            plgpu.barrier_arrive(self.freed.at[ring_slot(turn * self.steps + index, stages)])

        def add_steps(sums: Ref) -> None:
            @pl.loop(0, self.steps)
            def _(index: Array) -> None:
                slot = ring_slot(turn * self.steps + index, stages)
                plgpu.barrier_wait(self.filled.at[slot])
                add_product(
                    sums, self.inputs.at[slot, rows], self.weights.at[slot], transposed=True
                )
                await_products(but=1)
                pl.when(index > 0)(lambda: free(index - 1))

        sums = accumulate(add_steps, columns)
        free(self.steps - 1)
        return sums


def _store(ref: Ref, top: Array, left: Array, tile: Array, staging: Ref) -> None:
    """Writes a tile in strips, through shared memory. What is out of range is dropped."""
    slots, height, width = staging.shape
    for index in range(tile.shape[1] // width):
        if index == 0 or index >= slots:  # Earlier copies may still be reading the slot.
            plgpu.wait_smem_to_gmem(slots - 1 if index else 0, wait_read_only=True)
        slot = staging.at[index % slots]
        slot[...] = tile[:, index * width : (index + 1) * width].astype(ref.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(
            slot, ref.at[pl.ds(top, height), pl.ds(left + index * width, width)]
        )
