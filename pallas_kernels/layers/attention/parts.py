"""Plain decoding of too few rows to fill the GPU: their work is cut into parts of a few lanes.

Each part is a block, which stores its lanes in global memory. A second launch joins them in order,
so the bits are those of one block. Unlike clusters, parts follow the rows' lengths at run time, and
a row that is not in use has none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.attention.block import AttentionBlock, Progress
from pallas_kernels.layers.attention.bundles import Bundles
from pallas_kernels.layers.attention.softmax import Softmax
from pallas_kernels.layers.attention.walk import LANES, TILE
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARPS

_FEWEST_STEPS = 3  # A shorter part would spend most of its time on starting.


def cut_into_parts(bundles: Bundles, shares: int) -> tuple[Bundles, Array]:
    """The parts of bundles of one row each, and for each row the range of lanes that they store.

    Args:
        shares: A part should have at most one of so many equal shares of all the steps.
    """
    count, _, _, stop = bundles.summary.T
    batch, steps = len(count), jnp.where(count > 0, (stop - 1) // TILE + 1, 0)
    lanes = jnp.minimum(steps, LANES)
    share = jnp.maximum(-(-steps.sum(dtype=jnp.int32) // shares), _FEWEST_STEPS)
    parts = -(-lanes // jnp.clip(lanes * share // jnp.maximum(steps, 1), 1, LANES))
    span = -(-lanes // jnp.maximum(parts, 1))
    # A row has at most two parts for each share that it takes, and one more.
    places = lax.iota(jnp.int32, min(batch * LANES, batch + 2 * shares))
    ids = lax.iota(jnp.int32, batch)
    ranks = places[:, None] - jnp.where(ids < ids[:, None], parts, 0).sum(axis=1, dtype=jnp.int32)
    bundle, begin, end = (
        jnp.where((ranks >= 0) & (ranks < parts), each, 0).max(axis=1)
        for each in (ids, ranks * span, jnp.minimum((ranks + 1) * span, lanes))
    )
    holds = bundles.rows[:, 0] == ids[:, None]
    stored = [jnp.where(holds, each, 0).max(axis=1) for each in (span - 1, lanes)]
    cut = jax.tree.map(lambda each: each[bundle], bundles)
    return cut._replace(lanes=jnp.stack([begin, end], axis=1)), jnp.stack(stored, axis=1)


class LaneSums(NamedTuple):
    """A `Softmax` for each query and lane, in global memory: arrays, or in a kernel their refs."""

    peak: Ref  # `[Q * LANES]`
    total: Ref
    weighted: Ref  # `[Q * LANES, D]`

    @classmethod
    def shapes(cls, queries: jax.ShapeDtypeStruct) -> "LaneSums":
        _, count, size = queries.shape
        shapes = (count * LANES,), (count * LANES,), (count * LANES, size)
        return cls(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))


def attend_in_part(block: AttentionBlock) -> None:
    """Walks some of the lanes, and stores each for `join_lanes`.

    The block that has the first lanes joins them itself, and stores that in the last one's place.
    """
    assert block.task.lanes is not None
    walk, queries, width = block.task.walk, block.task.queries, block.values.least
    sums, (begin, end) = block.task.outputs, block.task.lanes
    steps = lax.fori_loop(begin, end, lambda lane, steps: steps + walk.steps(lane), jnp.int32(0))
    first = walk.enter(begin)
    ahead = block.start(walk, first, steps)

    def add_lane(lane: Array, before: Progress) -> Progress:
        start = before._replace(softmax=Softmax.empty(width))
        after = block.add_lane(walk, start, walk.steps(lane), steps)
        # Under the lowest peak, the sums of the lanes before count for nothing.
        peak, total, weighted = before.softmax
        kept = jnp.where(begin == 0, peak, LOWEST), jnp.where(begin == 0, total, 0)
        softmax = Softmax(*kept, weighted).join(after.softmax, block.scoring.rate)

        @pl.when((begin > 0) | (lane == end - 1))
        def _store() -> None:
            places = queries.rows * LANES + lane
            simt.scatter(sums.peak, places, softmax.peak, places >= 0)
            simt.scatter(sums.total, places, softmax.total, places >= 0)
            store_rows(sums.weighted, places, block.values, softmax.weighted)

        return after._replace(softmax=softmax)

    sinks = queries.sinks(simt.iota(PRODUCT_ROWS), width)
    lax.fori_loop(begin, end, add_lane, Progress(jnp.int32(0), first, ahead, sinks))


def join_lanes(sums: LaneSums, stored: Array, like: jax.ShapeDtypeStruct, rate: float) -> Array:
    """The outputs. `stored` is `[B, 2]`: for each row, the range of lanes that `sums` has."""
    _, count, size = like.shape
    columns = Columns(0, size)

    def body(place: Place, inputs: tuple[LaneSums, Ref], outputs: Ref) -> None:
        (sums, ranges), queries = inputs, place.row * WARPS + simt.iota(WARPS)
        rows, _ = divide(queries, count // len(stored))
        begin, end = (simt.gather(ranges, 2 * rows + i, queries < count) for i in range(2))

        def load(lane: int) -> Softmax:
            is_stored, places = (begin <= lane) & (lane < end), queries * LANES + lane
            return Softmax(
                simt.gather(sums.peak, places, is_stored, LOWEST),
                simt.gather(sums.total, places, is_stored),
                load_rows(sums.weighted, jnp.where(is_stored, places, -1 - places), columns),
            )

        joined, *others = map(load, range(LANES))
        for other in others:
            joined = joined.join(other, rate)
        store_rows(outputs.at[0], queries, columns, joined.output())

    return launch_in_layer(body, (sums, stored), like, name="join", rows=-(-count // WARPS))
