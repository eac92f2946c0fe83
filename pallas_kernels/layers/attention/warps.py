"""Plain decoding from an int8 cache, in which each warp walks lanes of its own.

A bundle's queries fit the 16 rows of one warp. So every warp holds them all, fetches its own tiles,
and widens them in registers. No warp waits for another until the lanes are joined.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide
from pallas_kernels.layers.attention import int8, int8_products
from pallas_kernels.layers.attention.block import Scoring, Task
from pallas_kernels.layers.attention.division import RING_ROWS
from pallas_kernels.layers.attention.int8_products import PADDING
from pallas_kernels.layers.attention.softmax import Softmax
from pallas_kernels.layers.attention.walk import LANES, TILE, Step
from pallas_kernels.layers.matrix.panels import end_batch
from pallas_kernels.layers.matrix.rows import (
    Columns,
    below,
    lane,
    load_rows,
    plus,
    row_address,
    store_rows,
    times,
)
from pallas_kernels.simt import Ref
from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARP_ROWS, WARPS
from pallas_kernels.simt.pointers import Pointer, Register, constant

_KEYS, _VALUES = 0, 1
_RUN = 16  # The integers that a thread copies at once.
_INDEX = jax.ShapeDtypeStruct((), jnp.int32)


class WarpBlock(NamedTuple):
    """A block that takes one bundle's task. `Division.memory` has the shapes of its buffers."""

    task: Task
    scoring: Scoring
    place: Place  # In a cluster of two blocks, each warp has one lane. Otherwise it has two.
    group: int
    height: int  # The rows that hold queries.
    areas: Ref  # Each warp's has room for a tile, and for the sums of its lanes.
    nodes: Ref  # The integers of the bundle's own keys, and then of its values.
    node_scales: Ref

    @property
    def size(self) -> int:
        """Of a head."""
        return self.nodes.shape[1]

    @property
    def warps(self) -> int:
        return self.place.blocks * WARPS

    def attend(self) -> None:
        task, (warp,) = self.task, inline(lambda: [[mgpu.utils.warp_idx()]], None, [], [_INDEX])
        first = Step(self.place.rank * WARPS + warp, jnp.int32(0))
        slot = self._slot(first)
        for part in (_KEYS, _VALUES):
            self._fetch(warp, part, first, slot)
        if task.prepare is not None:
            task.prepare()
            simt.sync()
        index = simt.iota(PRODUCT_ROWS) & WARP_ROWS - 1
        # Spare rows repeat a query. Zeros would share a register, which every product must copy.
        rows = task.queries.locate(jnp.minimum(index, self.height - 1))
        queries = int8_products.load_queries(task.queries.ref, rows)
        self._quantise_nodes()

        def add_tile(_: Array, progress: tuple[Step, Softmax]) -> tuple[Step, Softmax]:
            step, softmax = progress
            following = self._after(step)
            slot = self._slot(following)
            products = int8_products.scores(queries, self._await(warp, _KEYS, step))
            self._fetch(warp, _KEYS, following, slot)

            def weigh(sums: Array, weights: Array) -> Array:
                return int8_products.add_weighted(sums, weights, self._await(warp, _VALUES, step))

            scores = task.masked(self.scoring.of(products), step, None)
            softmax = softmax.add(scores, weigh, self.scoring.rate)
            self._fetch(warp, _VALUES, following, slot)
            return following, softmax

        def add_lane(turn: Array, step: Step) -> Step:
            own, start = first.tile + turn * self.warps, (step, Softmax.empty(self.size))
            step, softmax = lax.fori_loop(0, task.walk.steps(own), add_tile, start)
            rows = (self._lane_row(own) + index) | ((self.height - 1 - index) >> 31)
            int8_products.store_sums(self.areas, rows, softmax.weighted)
            for column, values in enumerate(softmax[:2], self.size):
                simt.scatter(self.areas, rows * self.areas.shape[1] + column, values, rows >= 0)
            return step

        lax.fori_loop(0, LANES // self.warps, add_lane, first)
        simt.sync(self.place.blocks)
        pl.loop(0, pl.cdiv(task.walk.paths * self.group, self.warps))(self._join)
        simt.sync(self.place.blocks)  # A block's memory ends with it.

    def _after(self, step: Step) -> Step:
        """This warp's next step. After its last, the tile is past the walk's end."""
        walk, next_lane = self.task.walk, (step.tile & LANES - 1) + self.warps
        again = (step.tile >= walk.tail) & (step.path + 1 < walk.paths)
        onward = step.tile + LANES
        tile = jnp.where((onward > walk.last) & (next_lane < LANES), next_lane, onward)
        return Step(jnp.where(again, step.tile, tile), jnp.where(again, step.path + 1, 0))

    def _lane_row(self, lane: Array | int) -> Array | int:
        """Where a lane's sums begin. Those of a warp's last lane take the place of its tile."""
        is_early = lane < LANES - self.warps
        return (lane & WARPS - 1) * (self.areas.shape[0] // WARPS) + is_early * RING_ROWS

    def _join(self, turn: Array) -> None:
        """Joins the lanes of one query in each warp."""
        index = turn * self.warps + self.place.rank * WARPS + simt.iota(WARPS)
        queries, columns = self.task.queries, Columns(0, self.size)
        joined = queries.sinks(index, self.size)
        for each in range(LANES):
            rows = self._lane_row(each) + jnp.minimum(index, self.height - 1)
            end = rows * self.areas.shape[1] + self.size
            block = each // WARPS if self.place.blocks > 1 else None
            peak, total = (simt.gather(self.areas, end + at, block=block) for at in range(2))
            other = Softmax(peak, total, load_rows(self.areas, rows, columns, block))
            joined = joined.join(other, self.scoring.rate)
        store_rows(self.task.outputs, queries.locate(index), columns, joined.output())

    def _quantise_nodes(self) -> None:
        """Finds the integers that the nodes were rounded to, so that they can join a tile."""
        places, columns = simt.iota(WARPS), Columns(0, self.size)
        rows, _ = divide(self.task.queries.locate(places * self.group), self.group)
        heads = [load_rows(ref, rows, columns) for ref in self.task.sources(jnp.int32(0)).own]
        for part, head in enumerate(heads):
            (integers,), scale = int8.quantise([head.astype(jnp.float32)])
            store_rows(self.nodes, part * WARPS + places, columns, integers)
            simt.scatter(self.node_scales, part * WARPS + places, scale)
        simt.sync()

    def _slot(self, step: Step) -> Array:
        return self.task.sources(step.path).slots(step.tile * TILE)

    def _room(self, warp: Array, part: int) -> Array:
        """The address of a warp's keys or values."""
        row = warp * (self.areas.shape[0] // WARPS) + part * RING_ROWS // 2

        def emit(areas: Pointer, index: list[Register]) -> list[list[Register]]:
            return [[areas.address(index[0])]]

        return inline(emit, self.areas, [row * self.areas.shape[1]], [_INDEX], writes=True)[0]

    def _fetch(self, warp: Array, part: int, step: Step, slot: Array) -> None:
        """Starts to copy a step's keys or values, with zeros after those in the cache."""
        sources, size = self.task.sources(step.path), self.size
        refs = [each[part] for each in (sources.cache, sources.scales) if each]
        lanes, stride = size // _RUN, size + PADDING

        def emit(integers: Pointer, scales: Pointer, *scalars: list[Register]) -> None:
            (room,), (slot,), (count,) = scalars
            ptx(int8.WARP_BARRIER, "")

            row, column = arith.divui(lane(32), constant(lanes, slot)), times(lane(lanes), _RUN)
            copies = [
                (integers, size, row, column, column, _RUN, 32 // lanes),
                (scales, 1, lane(32), constant(0, slot), constant(size, slot), 4, 32),
            ]
            for source, width, row, column, place, length, apart in copies:
                at = row_address(source, arith.addi(slot, row), width, column)
                to = arith.addi(arith.addi(room, times(row, stride)), place)
                copy = f"cp.async.{'cg' if length == _RUN else 'ca'}.shared.global"
                for down in range(0, TILE, apart):
                    ends = f"[$0 + {down * stride}], [$1 + {down * width * source.itemsize}]"
                    code = f"setp.le.s32 p, $2, {down}; {copy} {ends}, {length}, p;"
                    ptx("{ .reg .pred p; " + code + " }", "r,l,r", to, at, arith.subi(count, row))

        @pl.when(step.tile <= self.task.walk.last)
        def _() -> None:
            scalars = [self._room(warp, part), slot, sources.length - step.tile * TILE]
            inline(emit, refs, scalars)

        end_batch()

    def _await(self, warp: Array, part: int, step: Step) -> Array:
        """Waits for a step's keys or values, puts its node among them, and gives their address."""
        row, room = self.task.sources(step.path).length - step.tile * TILE, self._room(warp, part)

        def emit(nodes: Pointer, scales: Pointer, *scalars: list[Register]) -> None:
            (row,), (to,), (node,) = scalars
            column = times(lane(self.size // 4), 4)
            integers = arith.addi(to, column), row_address(nodes, node, self.size, column)
            ptx(f"cp.async.wait_group 1; {int8.WARP_BARRIER}", "")
            for ends in (integers, (plus(to, self.size), scales.address(node))):
                code = "{ .reg .b32 x; @$0 ld.shared.b32 x, [$2]; @$0 st.shared.b32 [$1], x; }"
                ptx(code, "b,r,r", below(row, TILE), *ends)
            ptx(int8.WARP_BARRIER, "")

        scalars = [row, room + row * (self.size + PADDING), part * WARPS + step.path]
        inline(emit, [self.nodes, self.node_scales], scalars)
        return room
