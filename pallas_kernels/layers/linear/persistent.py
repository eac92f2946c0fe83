"""Many rows times a 16-bit weight. A block stays on its multiprocessor, and takes tile after tile.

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
from pallas_kernels.layers.linear.epilogue import Activation, finish
from pallas_kernels.layers.linear.operands import LinearOperands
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
    """`linear`, for results of these `shapes`. There is no norm, and an adapter has `reduced`."""
    rows, outputs = shapes[0].shape
    parts = len(operands.weight) // outputs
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
            ring = _Ring(refs, tiling, filled, freed, inputs, weights)

            def compute(turn: Array) -> None:
                sums, (top, left) = ring.multiply(turn, rank), corner(turn)
                top, columns, added = top + rank * PRODUCT_ROWS, Columns(left, width), None
                if refs.residual is not None:
                    added = load_rows(refs.residual, top + simt.iota(PRODUCT_ROWS), columns)
                tiles = finish(sums, columns, refs.bias, activation, added, staging.dtype)
                for ref, tile in zip(results, tiles, strict=False):
                    _store(ref, pl.ds(top, PRODUCT_ROWS), left, tile, staging.at[rank])

            @pl.when(rank == tiling.warpgroups)
            def _fetch() -> None:
                plgpu.set_max_registers(_FETCHING_REGISTERS, action="decrease")

                @pl.loop(0, turns)
                def _(turn: Array) -> None:
                    ring.fetch(turn, *corner(turn), parts)

            @pl.when(rank != tiling.warpgroups)
            def _multiply() -> None:
                plgpu.set_max_registers(_MULTIPLYING_REGISTERS, action="increase")
                pl.loop(0, turns)(compute)
                plgpu.wait_smem_to_gmem(0)

        filled, freed = (
            plgpu.Barrier(num_arrivals=count, num_barriers=tiling.stages)
            for count in (1 + parts, tiling.warpgroups)
        )
        place.with_shared(work, filled, freed, *tiling.memory(refs.inputs.dtype))

    def in_parts(matrix: Array) -> Array:
        """A gate's row and its value's then lie side by side, and each part is a rectangle."""
        return matrix.reshape(len(matrix) // parts, -1)

    adapter = operands.adapter and operands.adapter._replace(b=in_parts(operands.adapter.b))
    operands = operands._replace(weight=in_parts(operands.weight), adapter=adapter)
    sizes = {"rows": blocks, "warpgroups": tiling.warpgroups + 1}
    return launch_in_layer(body, operands, shapes, name="linear", **sizes)


class _Ring(NamedTuple):
    """The stages in shared memory, with a barrier for when each is filled, and when it is freed."""

    refs: LinearOperands
    tiling: PersistentTiling
    filled: Ref
    freed: Ref
    inputs: Ref
    weights: Ref

    @property
    def steps(self) -> int:
        """Those of the weight, in one tile."""
        return self.refs.inputs.shape[1] // LINE

    @property
    def all_steps(self) -> int:
        """With those of the adapter, which follow."""
        adapter = self.refs.adapter
        reduced = adapter and adapter.reduced
        return self.steps + (0 if reduced is None else reduced.shape[1] // LINE)

    def fetch(self, turn: Array, top: Array, first: Array, parts: int) -> None:
        """Copies in all steps of the tile of this `turn`, from the weight's row `first`."""
        height, columns, stages = self.tiling[:3]
        width = columns // parts

        def fetch_steps(inputs: Ref, weight: Ref, done: int) -> None:
            steps = inputs.shape[1] // LINE

            @pl.loop(0, steps)
            def _(index: Array) -> None:
                step = turn * self.all_steps + done + index
                slot = ring_slot(step, stages)
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
                for part in range(parts):
                    source = weight.at[
                        pl.ds(first, width), pl.ds((part * steps + index) * LINE, LINE)
                    ]
                    into = _rows(self.weights, slot * columns + part * width, width)
                    plgpu.copy_gmem_to_smem(source, into, self.filled.at[slot])
                source = inputs.at[pl.ds(top, height), pl.ds(index * LINE, LINE)]
                into = _rows(self.inputs, slot * height, height)
                plgpu.copy_gmem_to_smem(source, into, self.filled.at[slot])

        fetch_steps(self.refs.inputs, self.refs.weight, 0)
        if adapter := self.refs.adapter:
            fetch_steps(adapter.reduced, adapter.b, self.steps)

    def multiply(self, turn: Array, rank: Array) -> Array:
        """The sums of one warpgroup's rows of that tile."""
        height, columns = self.tiling[:2]

        def add_steps(sums: Ref) -> None:
            @pl.loop(0, self.all_steps)
            def _(index: Array) -> None:
                slot = self._await(turn, index)
                inputs = _rows(self.inputs, slot * height + rank * PRODUCT_ROWS, PRODUCT_ROWS)
                add_product(
                    sums, inputs, _rows(self.weights, slot * columns, columns), transposed=True
                )
                await_products(but=1)
                pl.when(index > 0)(lambda: self._free(turn, index - 1))

        sums = accumulate(add_steps, columns)
        self._free(turn, self.all_steps - 1)
        return sums

    def _await(self, turn: Array, index: Array | int) -> Array:
        """Waits for a step of a tile, and gives its stage."""
        slot = ring_slot(turn * self.all_steps + index, self.tiling.stages)
        plgpu.barrier_wait(self.filled.at[slot])
        return slot

    def _free(self, turn: Array, index: Array | int) -> None:
        slot = ring_slot(turn * self.all_steps + index, self.tiling.stages)
        plgpu.barrier_arrive(self.freed.at[slot])


def _rows(ref: Ref, first: Array, count: int) -> Ref:
    return ref.at[pl.ds(pl.multiple_of(first, 8), count)]


def _store(ref: Ref, rows: pl.Slice, left: Array | int, tile: Array, staging: Ref) -> None:
    """Writes a tile in strips, through shared memory. What is out of range is dropped."""
    slots, _, width = staging.shape
    for index in range(tile.shape[1] // width):
        if index == 0 or index >= slots:  # Earlier copies may still be reading the slot.
            plgpu.wait_smem_to_gmem(slots - 1 if index else 0, wait_read_only=True)
        slot = staging.at[index % slots]
        slot[...] = tile[:, index * width : (index + 1) * width].astype(ref.dtype)
        plgpu.commit_smem()
        into = ref.at[rows, pl.ds(left + index * width, width)]
        plgpu.copy_smem_to_gmem(slot, into)
