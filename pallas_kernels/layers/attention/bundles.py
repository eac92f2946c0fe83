"""Attention's tasks for plain decoding: a block takes rows that share a prefix, and reads it once.

Such rows are a bundle. To the kernel, the whole batch is one row with a node for each sequence, and
a bundle is a tree: its shared tiles are the trunk, and each row's own tiles are a path. Every query
still meets its keys in the usual order, so no bit depends on the bundles.

`find_bundles` is plain XLA. Every layer asks for the same bundles, and XLA finds them once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.launch import divide
from pallas_kernels.layers.attention.block import Queries, Task
from pallas_kernels.layers.attention.division import Division
from pallas_kernels.layers.attention.heads import Heads, HeadShape
from pallas_kernels.layers.attention.tiles import (
    AttentionOperands,
    KeysAndValues,
    PageTable,
    Sources,
)
from pallas_kernels.layers.attention.walk import TILE, Walk
from pallas_kernels.layers.matrix.panels import Warpgroups
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARP_ROWS


class Bundles(NamedTuple):
    """`B` bundles of up to `R` rows. Those with most work come first, and empty ones last.

    Arrays, or inside the kernel their refs.
    """

    rows: Ref  # `[B, R]`: a bundle's rows, and then `B`.
    lengths: Ref  # `[B, R]`: the tokens in each one's cache.
    stops: Ref  # `[B, R]`: the position after the last that each one's query sees.
    # `[B, 4]`: the number of rows, the tiles that they share, and their least and greatest stop.
    # A row that is not in use is a bundle of its own, with -1 for the number.
    summary: Ref
    lanes: Ref | None = None  # `[B, 2]`: if these are parts of bundles, the range of each one's.

    def task(
        self,
        index: Array,
        refs: AttentionOperands,
        own: Heads,
        outputs: Ref,
        shape: HeadShape,
        window: int | None,
        division: Division,
        team: Warpgroups,
    ) -> Task:
        """The task of the block with this `index`."""
        bundle, head = divide(index, shape.heads)
        rows, most = self.rows.at[bundle], division.nodes
        members = [(rows[place], self.lengths[bundle, place]) for place in range(most)]
        nodes = KeysAndValues(own.keys, own.values).at(0)

        def sources(path: Array) -> Sources:
            row, length = members[0]
            for place, member in enumerate(members[1:], 1):
                row, length = (
                    jnp.where(path == place, *x) for x in zip(member, (row, length), strict=True)
                )

            def column_at(depth: Array) -> Array:
                return jnp.where(depth == 0, depth + row, simt.full(depth.shape, -1, jnp.int32))

            stores = *refs.cache_of(row, head), None, nodes
            return Sources(*stores, length, head, shape.heads, window, column_at)

        def node_at(place: Array) -> Array:
            return simt.gather(rows, place, place < most, shape.nodes)

        def stop_and_path(place: Array) -> tuple[Array, Array]:
            return simt.gather(self.stops.at[bundle], place, place < most), place

        def prepare() -> None:
            refs.projected.prepare(own, shape, 0, head, node_at, most)

        about = shape, head, division.query_rows(shape.group), refs.sink_scores
        period = WARP_ROWS if division.in_warps else PRODUCT_ROWS
        queries = Queries.of(own.queries.at[0], *about, node_at, stop_and_path, period)
        count, shared, *stops = (self.summary[bundle, index] for index in range(4))
        walk = Walk(jnp.int32(0), shared, (stops[1] - 1) // TILE, count)
        fused = prepare if division.prepares else None
        lanes = None if self.lanes is None else (self.lanes[bundle, 0], self.lanes[bundle, 1])
        outputs = outputs if lanes else outputs.at[0]
        return Task(queries, outputs, walk, (stops[0], stops[1]), sources, fused, lanes)


def find_bundles(
    lengths: Array, seen: Array, in_use: Array, pages: PageTable | None, most: int
) -> Bundles:
    """Bundles of up to `most` rows.

    Args:
        lengths: The tokens in each row's cache.
        seen: Whether each row's node sees itself.
        in_use: Whether each row's output is needed.
        pages: Of one pool. It may be None if `most` is 1.
    """
    batch, lengths = len(lengths), jnp.where(in_use, lengths, 0)
    rows, shared = lax.iota(jnp.int32, batch)[:, None], lengths // TILE
    if pages is not None and most > 1:
        rows, shared = _rows_with_one_prefix(lengths, pages, most)
    is_real = rows < batch
    own, stops = (each.at[rows].get(mode="clip") for each in (lengths, lengths + seen))
    count = jnp.where(in_use, is_real.sum(axis=1, dtype=jnp.int32), -1)
    least = stops.min(axis=1, where=is_real, initial=jnp.iinfo(jnp.int32).max)
    greatest = own.max(axis=1, where=is_real, initial=0) + 1
    steps = jnp.where(count > 0, shared + count * ((greatest - 1) // TILE + 1 - shared), 0)
    order = jnp.argsort(-steps)
    summary = jnp.stack([count, shared, least, greatest], axis=1)
    return Bundles(*(each[order] for each in (rows, own, stops, summary)))


def _rows_with_one_prefix(lengths: Array, pages: PageTable, most: int) -> tuple[Array, Array]:
    """For each row, the bundle that it is the first of, if any, and the tiles that they share.

    Two rows belong together if neither has more tiles in common with any other row.
    """
    table, (batch, width) = pages.pages, pages.pages.shape
    ids, places = lax.iota(jnp.int32, batch), lax.iota(jnp.int32, width)
    is_self, tiles = ids[:, None] == ids, lengths // TILE
    same_pages = jnp.where(table[:, None] == table, width, places).min(axis=2)
    common = jnp.minimum(same_pages * pages.size // TILE, jnp.minimum(tiles[:, None], tiles))
    best = jnp.where(is_self, 0, common).max(axis=1)
    together = (common == best[:, None]) & (common == best) | is_self
    # A block takes its rows' own tiles in turn. Those may not outnumber the shared ones, or it
    # would end long after the other blocks.
    own = jnp.where(together, tiles + 1 - best, 0).max(axis=1)
    size = jnp.clip(best // own, 1, most)
    rank = (together & (ids < ids[:, None])).sum(axis=1, dtype=jnp.int32)
    behind = rank - rank[:, None]
    follows = together & (rank % size == 0)[:, None] & (behind < size)
    is_member = follows[..., None] & (behind[..., None] == lax.iota(jnp.int32, most))
    rows = jnp.where(is_member, ids[:, None], batch).min(axis=1)
    return rows, jnp.where(rows[:, 1] < batch, best, tiles)
