"""The kernel in which tree nodes attend to a cache, to pending nodes and to one another.

A block takes a run of nodes and one group of heads. It gathers each tile by position, and so sums
as it would if all of a node's ancestors were in the cache.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch
from pallas_kernels.layers.block import Block, Queries, Scoring
from pallas_kernels.layers.division import Division, choose_division
from pallas_kernels.layers.heads import Heads, HeadShape, Projected, prepare
from pallas_kernels.layers.lanes import attend_alone, attend_in_cluster
from pallas_kernels.layers.matrix.panels import LINE, Team
from pallas_kernels.layers.paths import Paths, find_paths
from pallas_kernels.layers.tiles import KeysAndValues, PageTable, Sources
from pallas_kernels.layers.walk import Walk
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARPS

_MOST_PREPARED = 8  # Rounds of four heads that a block prepares for itself.


class Operands(NamedTuple):
    """Arrays, or inside the kernel their refs."""

    projected: Projected
    pending: KeysAndValues | None  # `[B, P * H, D]`
    cache: KeysAndValues | None  # `[B, H, slots, D]`
    lengths: Ref
    pages: PageTable | None  # With it, `cache` has a pool for each run of rows, as a rule just one.
    sink_scores: Ref | None  # `[H * G]`, in float32: logits divided by `Scoring.unit`.


class _Share(NamedTuple):
    """What a block works on."""

    row: Array
    head: Array
    run: Array


def attend(
    operands: Operands,
    mask: Array,
    shape: HeadShape,
    scoring: Scoring,
) -> Heads:
    """The output in place of the queries, beside the nodes' keys and values."""
    batch, _, head_dim = operands.projected.groups.shape
    width = head_dim + -head_dim % LINE
    division = choose_division(batch, shape, width)
    run = division.nodes * division.warpgroups
    runs = -(-shape.nodes // run)
    rounds = -(-shape.nodes * shape.group // WARPS) + -(-shape.nodes // WARPS)
    is_fused = rounds <= _MOST_PREPARED and division.warpgroups == 1
    prepared = None if is_fused else prepare(operands.projected, shape)
    shared = division.memory(shape.group, width, operands.projected.groups.dtype)

    def body(
        place: Place, inputs: tuple[Operands, Paths, Heads], results: tuple[Ref, Heads]
    ) -> None:
        (refs, paths, given), (outputs, made) = inputs, results
        own, team = given or made, Team.of(place, division.warpgroups)
        rest, index = divide(place.row, runs)
        # A prefill's last runs are its longest, so they start first.
        share = _Share(*divide(rest, shape.heads), runs - 1 - index)
        sources = _sources(refs, paths, own, share, shape, scoring.window)
        first_node = (share.run * team.size + team.rank) * division.nodes
        queries = _queries(refs, paths, own, share, shape, first_node, division, sources.length)
        count, fewest, most = (paths.runs[share.row, share.run, index] for index in range(3))
        stops = sources.length + fewest, sources.length + jnp.maximum(most, 1)
        start = stops[0] - scoring.window if scoring.window else jnp.int32(0)
        walk = Walk.of(sources.length, start, stops[1], count)
        fused = functools.partial(refs.projected.prepare, own, shape, *share[:2], 0, shape.nodes)

        def work(stages: Ref, memory: Ref | None = None) -> None:
            pipeline = team, stages, division.stages, fused if is_fused else None
            block = Block(queries, sources, scoring, walk, stops, *pipeline)
            if memory is not None:
                attend_in_cluster(
                    block, outputs.at[share.row], memory, place.rank, is_plain=run == 1
                )
            else:
                attend_alone(block, outputs.at[share.row])

        place.with_shared(work, *shared)

    shapes = operands.projected.shapes(shape)
    outputs, made = launch(
        body,
        (operands, find_paths(mask, run), prepared),
        (shapes.queries, shapes if is_fused else None),
        name="attend",
        rows=batch * shape.heads * runs,
        blocks=division.blocks,
        warpgroups=division.warpgroups,
        reduction_bytes=0,
    )
    return (prepared or made)._replace(queries=outputs)


def _sources(
    refs: Operands, paths: Paths, own: Heads, share: _Share, shape: HeadShape, window: int | None
) -> Sources:
    row, head, run = share
    cache, pages, length = refs.cache, refs.pages, jnp.int32(0)
    if cache is not None:
        stores, _, slots, _ = cache.keys.shape
        store = divide(row, refs.lengths.shape[0] // stores)[0] if pages else row
        cache, length = cache.at(store, head), refs.lengths[row]
        length = length if window else jnp.minimum(length, pages.slots if pages else slots)
    ends = paths.ends.at[row, run]
    return Sources(
        cache,
        pages and pages.of_row(row),
        refs.pending and refs.pending.at(row),
        KeysAndValues(own.keys, own.values).at(row),
        paths.columns.at[row],
        ends,
        (ends[0, 0], ends[0, 1]),
        length,
        head,
        shape.heads,
        window,
    )


def _queries(
    refs: Operands,
    paths: Paths,
    own: Heads,
    share: _Share,
    shape: HeadShape,
    first: Array,
    division: Division,
    length: Array,
) -> Queries:
    """Those of a warpgroup's nodes, which start at `first`."""

    def identify(index: Array) -> tuple[Array, Array, Array]:
        node, member = divide(index, shape.group)
        is_real = (node < division.nodes) & (first + node < shape.nodes)
        return is_real, first + node, share.head * shape.group + member

    def locate(index: Array) -> Array:
        is_real, node, heads = identify(index)
        rows = node * shape.heads * shape.group + heads
        return jnp.where(is_real, rows, simt.full(rows.shape, -1, jnp.int32))

    is_real, node, heads = identify(simt.iota(PRODUCT_ROWS))
    seen, path = (simt.gather(paths.nodes.at[share.row, i], node, is_real) for i in range(2))
    sinks = None if refs.sink_scores is None else simt.gather(refs.sink_scores, heads)
    height = division.query_rows(shape.group)
    return Queries(own.queries.at[share.row], height, locate, length + seen, path, sinks)
