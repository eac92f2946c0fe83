"""The kernel in which tree nodes attend to a cache, to pending nodes and to one another.

A block takes some nodes and one group of heads. It gathers each tile by position, and so sums as it
would if all of a node's ancestors were in the cache. `paths` and `bundles` tell it which nodes.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.attention.block import AttentionBlock, Scoring
from pallas_kernels.layers.attention.bundles import Bundles, find_bundles
from pallas_kernels.layers.attention.division import Division, choose_division, divide_rows
from pallas_kernels.layers.attention.heads import Heads, HeadShape, prepare
from pallas_kernels.layers.attention.lanes import attend_alone, attend_in_cluster
from pallas_kernels.layers.attention.parts import (
    LaneSums,
    attend_in_part,
    cut_into_parts,
    join_lanes,
)
from pallas_kernels.layers.attention.paths import Paths, find_paths
from pallas_kernels.layers.attention.tiles import AttentionOperands
from pallas_kernels.layers.attention.walk import TILE
from pallas_kernels.layers.attention.warps import WarpBlock
from pallas_kernels.layers.matrix.panels import Warpgroups
from pallas_kernels.layers.matrix.rows import Columns, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS


def attend(
    operands: AttentionOperands, mask: Array, in_use: Array, shape: HeadShape, scoring: Scoring
) -> Heads:
    """The output in place of the queries, beside the nodes' keys and values.

    Args:
        in_use: `[B]`. The results for other rows may be anything, but their outputs are finite.
    """
    batch, cache = len(mask), operands.cache
    if cache and mask.shape[1:] == (1, 1) and not scoring.window:
        can_share = operands.pages is not None and len(cache.keys) == 1
        has_runs = operands.pages is None or operands.pages.size % TILE == 0
        is_narrow = bool(operands.scales) and operands.projected.groups.dtype == jnp.bfloat16
        if division := divide_rows(batch, shape, can_share, has_runs and is_narrow):
            return _attend_in_bundles(operands, mask[:, 0, 0], in_use, shape, scoring, division)
    division = choose_division(batch, shape)
    paths = find_paths(mask, division.nodes * division.warpgroups)
    outputs, heads = _launch(operands, paths, batch * paths.runs.shape[1], shape, scoring, division)
    return heads._replace(queries=outputs)


def _attend_in_bundles(
    operands: AttentionOperands,
    seen: Array,
    in_use: Array,
    shape: HeadShape,
    scoring: Scoring,
    division: Division,
) -> Heads:
    """`attend` for one node a row. `seen` tells whether that node sees itself."""

    def with_rows(count: int, array: Array) -> Array:
        return array.reshape(count, -1, array.shape[2])

    batch, projected = len(seen), operands.projected
    lengths, shape = jnp.minimum(operands.lengths, operands.capacity), shape._replace(nodes=batch)
    bundles = find_bundles(lengths, seen.astype(jnp.int32), in_use, operands.pages, division.nodes)
    bundles, stored = (
        cut_into_parts(bundles, division.shares) if division.shares else (bundles, None)
    )
    groups, rotation = jax.tree.map(
        lambda x: with_rows(1, x), (projected.groups, projected.rotation)
    )
    operands = operands._replace(projected=projected._replace(groups=groups, rotation=rotation))
    outputs, heads = _launch(operands, bundles, len(bundles.rows), shape, scoring, division)
    if stored is not None:
        outputs = join_lanes(
            outputs, stored, operands.projected.shapes(shape).queries, scoring.rate
        )
    return Heads(*(with_rows(batch, each) for each in heads._replace(queries=outputs)))


def _launch(
    operands: AttentionOperands,
    plan: Paths | Bundles,
    tasks: int,
    shape: HeadShape,
    scoring: Scoring,
    division: Division,
) -> tuple[Ref, Heads]:
    """Launches a block or a cluster for each group of heads in each of the plan's `tasks`.

    Returns:
        The outputs, or for parts their `LaneSums`; and the prepared heads.
    """
    prepared = None if division.prepares else prepare(operands.projected, shape)

    def body(
        place: Place,
        inputs: tuple[AttentionOperands, Paths | Bundles, Heads],
        results: tuple[Ref, Heads],
    ) -> None:
        (refs, plan, given), (outputs, made) = inputs, results
        team = Warpgroups.of(place, division.warpgroups)
        sizes = shape, scoring.window, division, team
        index, split = divide(place.row, shape.splits) if shape.splits > 1 else (place.row, 0)
        task = plan.task(index, refs, given or made, outputs, *sizes)
        width = shape.value_width
        values = Columns(split * width, min(width, shape.head_dim), width)

        def work(stages: Ref, memory: Ref | None = None) -> None:
            block = AttentionBlock(task, scoring, team, stages, division.stages, values)
            if task.lanes:
                attend_in_part(block)
            elif memory is None:
                attend_alone(block)
            else:
                attend_in_cluster(block, memory, place.rank, deals_paths=division.nodes > 1)

        def work_in_warps(*memory: Ref) -> None:
            count = division.nodes * shape.group
            WarpBlock(task, scoring, place, shape.group, count, *memory).attend()

        def clear() -> None:
            zeros = simt.full((PRODUCT_ROWS, width), 0, dtype)
            store_rows(task.outputs, task.queries.rows, values, zeros)

        has_work = isinstance(plan, Paths) or (task.lanes[1] if task.lanes else task.walk.paths) > 0
        run = work_in_warps if division.in_warps else work
        pl.when(has_work)(lambda: place.with_shared(run, *division.memory(shape, dtype)))
        if isinstance(plan, Bundles) and not task.lanes:
            pl.when(task.walk.paths < 0)(clear)

    shapes, dtype = operands.projected.shapes(shape), operands.projected.groups.dtype
    results = LaneSums.shapes(shapes.queries) if division.shares else shapes.queries
    outputs, made = launch_in_layer(
        body,
        (operands, plan, prepared),
        (results, shapes if division.prepares else None),
        name="attend",
        rows=tasks * shape.heads * shape.splits,
        blocks=division.blocks,
        warpgroups=division.warpgroups,
    )
    return outputs, prepared or made
