"""Two ways to cover a query's lanes, which give the same bits: one block, or a cluster."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.layers.attention.block import AttentionBlock, Progress
from pallas_kernels.layers.attention.softmax import Softmax
from pallas_kernels.layers.attention.walk import LANES, Walk
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARPS


def attend_alone(block: AttentionBlock) -> None:
    walk, width = block.task.walk, block.values.least
    first, steps = walk.enter(0), walk.steps()
    ahead = block.start(walk, first, steps)

    def add_lane(_: Array, before: Progress) -> Progress:
        start = before._replace(softmax=Softmax.empty(width))
        after = block.add_lane(walk, start, walk.steps(before.step.tile), steps)
        return after._replace(softmax=before.softmax.join(after.softmax, block.scoring.rate))

    sinks = block.task.queries.sinks(simt.iota(PRODUCT_ROWS), width)
    softmax = lax.fori_loop(
        0, walk.lanes, add_lane, Progress(jnp.int32(0), first, ahead, sinks)
    ).softmax
    store_rows(block.task.outputs, block.task.queries.rows, block.values, softmax.output())


def attend_in_cluster(
    block: AttentionBlock, memory: Ref, rank: Array, *, deals_paths: bool
) -> None:
    """Each block walks one lane, and then joins a share of the columns from all.

    A tree's paths would take turns in the few lanes that hold its nodes. So they are dealt out: in
    a further turn for each such lane, a block carries that lane on for its own paths' queries.

    Args:
        deals_paths: If False, each lane's block takes all paths in turn, as suits long ones.
    """
    whole, queries, share = block.task.walk, block.task.queries, block.values.least // LANES
    parts = Columns(0, share), Columns(share, share), Columns(2 * share, block.values.least)
    rows = jnp.where(queries.rows < 0, queries.rows, simt.iota(PRODUCT_ROWS))

    def carry_on(walk: Walk, lane: Array, rows: Array, turn: Array | None) -> None:
        first, steps = walk.enter(lane), walk.steps(lane)
        ahead = block.start(walk, first, steps, True if turn is None else turn == 0)
        softmax = Softmax.empty(block.values.least)
        if turn is not None:
            pl.when(turn == 1)(lambda: simt.sync(LANES, remote=True))
            stored = jnp.where(turn > 0, rows, simt.full(rows.shape, -1, jnp.int32))
            peak, total, weighted = (load_rows(memory, stored, part, lane) for part in parts)
            softmax = Softmax(
                jnp.where(turn > 0, peak.max(axis=1), LOWEST), total.max(axis=1), weighted
            )
        start = Progress(jnp.int32(0), first, ahead, softmax)
        softmax = block.add_lane(walk, start, steps, steps).softmax
        for part, values in zip(parts, softmax.spread(Softmax.empty(share).weighted), strict=True):
            store_rows(memory, rows, part, values, None if turn is None else lane)

    def take_turn(turn: Array) -> None:
        is_own, is_tree = turn == 0, whole.paths > 1
        walk = Walk(
            first=jnp.where(is_own, whole.first, whole.tail),
            tail=whole.tail,
            last=jnp.where(is_own & is_tree, whole.tail - 1, whole.last),
            paths=jnp.where(is_own, 1, whole.paths),
            first_path=jnp.where(is_own, 0, rank),
            stride=LANES,
        )
        lane = jnp.where(is_own, rank, (whole.tail + turn - 1) % LANES)
        is_mine = is_own | (queries.path & (LANES - 1) == rank)
        carry_on(walk, lane, jnp.where(is_mine, rows, simt.full(rows.shape, -1, jnp.int32)), turn)
        simt.sync()  # The next turn fetches into the same stages.

    if not deals_paths:
        carry_on(whole, rank, rows, None)
    else:
        turns = jnp.where(whole.paths > 1, whole._replace(first=whole.tail).lanes, 0)
        pl.loop(0, 1 + turns)(take_turn)

    simt.sync(LANES, remote=deals_paths)
    mine = *parts[:2], Columns((2 + rank) * share, share)
    # Where there are few queries, all threads share their join: a warp takes each.
    count = memory.shape[0]
    height = WARPS if count <= 2 * WARPS else PRODUCT_ROWS
    for top in range(0, count, height):
        index = top + simt.iota(height)
        places = queries.locate(index)
        index = jnp.where(places < 0, places, index)
        lanes = [[load_rows(memory, index, part, lane) for part in mine] for lane in range(LANES)]
        joined = queries.sinks(top + simt.iota(height), lanes[0][0].shape[1])
        joined = joined.spread(joined.weighted)
        for lane in lanes:
            joined = joined.join(Softmax(*lane), block.scoring.rate)
        columns = Columns(block.values.start + rank * share, share)
        store_rows(block.task.outputs, places, columns, joined.output())
    simt.sync(LANES)  # A block's memory ends with it.
