"""The kernel in which tree nodes attend to a cache, to pending nodes and to one another.

A block takes some nodes and one group of heads. It gathers each tile by position, and so sums as it
would if all of a node's ancestors were in the cache. `paths` and `bundles` tell it which nodes.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.attention.block import AttentionBlock, Scoring
from pallas_kernels.layers.attention.bundles import Bundles, find_bundles
from pallas_kernels.layers.attention.division import Division, choose_division, divide_rows
from pallas_kernels.layers.attention.heads import Heads, HeadShape, prepare
from pallas_kernels.layers.attention.lanes import attend_alone, attend_in_cluster
from pallas_kernels.layers.attention.paths import Paths, find_paths
from pallas_kernels.layers.attention.tiles import AttentionOperands
from pallas_kernels.layers.matrix.panels import Warpgroups
from pallas_kernels.layers.matrix.rows import Columns
from pallas_kernels.simt import Ref


def attend(operands: AttentionOperands, mask: Array, shape: HeadShape, scoring: Scoring) -> Heads:
    """The output in place of the queries, beside the nodes' keys and values."""
    batch, cache = len(mask), operands.cache
    if cache and mask.shape[1:] == (1, 1) and not scoring.window:
        can_share = operands.pages is not None and len(cache.keys) == 1
        if division := divide_rows(batch, shape, can_share):
            return _attend_in_bundles(operands, mask[:, 0, 0], shape, scoring, division)
    division = choose_division(batch, shape)
    paths = find_paths(mask, division.nodes * division.warpgroups)
    return _launch(operands, paths, batch * paths.runs.shape[1], shape, scoring, division)


def _attend_in_bundles(
    operands: AttentionOperands, seen: Array, shape: HeadShape, scoring: Scoring, division: Division
) -> Heads:
    """`attend` for one node a row. `seen` tells whether that node sees itself."""

    def with_rows(count: int, array: Array) -> Array:
        return array.reshape(count, -1, array.shape[2])

    batch, projected = len(seen), operands.projected
    lengths = jnp.minimum(operands.lengths, operands.capacity)
    bundles = find_bundles(lengths, seen.astype(jnp.int32), operands.pages, division.nodes)
    groups, rotation = jax.tree.map(
        lambda x: with_rows(1, x), (projected.groups, projected.rotation)
    )
    operands = operands._replace(projected=projected._replace(groups=groups, rotation=rotation))
    results = _launch(operands, bundles, batch, shape._replace(nodes=batch), scoring, division)
    return Heads(*(with_rows(batch, each) for each in results))


def _launch(
    operands: AttentionOperands,
    plan: Paths | Bundles,
    tasks: int,
    shape: HeadShape,
    scoring: Scoring,
    division: Division,
) -> Heads:
    """Launches a block or a cluster for each group of heads in each of the plan's `tasks`."""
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
            if memory is None:
                return attend_alone(block)
            deals_paths = isinstance(plan, Paths) and division.nodes > 1
            attend_in_cluster(block, memory, place.rank, deals_paths=deals_paths)

        has_work = isinstance(plan, Paths) or task.walk.paths > 0
        pl.when(has_work)(lambda: place.with_shared(work, *division.memory(shape, outputs.dtype)))

    shapes = operands.projected.shapes(shape)
    outputs, made = launch_in_layer(
        body,
        (operands, plan, prepared),
        (shapes.queries, shapes if division.prepares else None),
        name="attend",
        rows=tasks * shape.heads * shape.splits,
        blocks=division.blocks,
        warpgroups=division.warpgroups,
    )
    return (prepared or made)._replace(queries=outputs)
