"""Attention's tasks for trees: a block takes a run of one row's nodes, and one group of heads.

`find_paths` lays each node's ancestors out in the slots that they would have in the cache. It is
plain XLA. Every layer asks for the same paths, and the compiler computes them once. From a constant
mask it folds most of them away, if the ranges here are NumPy's.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.launch import divide
from pallas_kernels.layers.attention.block import Queries, Task
from pallas_kernels.layers.attention.division import Division
from pallas_kernels.layers.attention.heads import Heads, HeadShape
from pallas_kernels.layers.attention.tiles import AttentionOperands, KeysAndValues, Sources
from pallas_kernels.layers.attention.walk import TILE, Walk
from pallas_kernels.layers.matrix.panels import Warpgroups
from pallas_kernels.simt import Ref


class Paths(NamedTuple):
    """For `R` runs of `n` nodes. A node whose path begins another's in its run travels with that.

    Arrays, or inside the kernel their refs.
    """

    columns: Ref  # `[B, R * n, C]`: the columns that a node sees, in order, and then -1.
    nodes: Ref  # `[B, 2, R * n]`: how many it sees, and which of its run's paths it travels on.
    runs: Ref  # `[B, R, 3]`: a run's number of paths, and the fewest and most that its nodes see.
    # `[B, R, n, 2]`: the node at a path's end, and its length if its columns are 0, 1, 2, ...
    ends: Ref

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
        runs = self.runs.shape[1]
        # A prefill's last runs are its longest, so they start first.
        rest, head = divide(index, shape.heads)
        row, run = divide(rest, runs)
        run = runs - 1 - run
        length = refs.lengths[row] if refs.cache else jnp.int32(0)
        length = length if window else jnp.minimum(length, refs.capacity)
        made = KeysAndValues(own.keys, own.values)
        stores = *refs.cache_of(row, head), refs.pending and refs.pending.at(row), made.at(row)
        all_rows = made if refs.pages and refs.pages.packed else None
        ends, columns = self.ends.at[row, run], self.columns.at[row]
        first_end = ends[0, 0], ends[0, 1]  # Read ahead, since most runs have no other.

        def column_at(path: Array, depth: Array) -> Array:
            """A chain's columns are known without a wait for memory."""
            end, straight = (
                simt.gather(ends, 2 * path + index, path > 0, first)
                for index, first in enumerate(first_end)
            )
            is_listed = (straight == 0) & (depth >= 0) & (depth < columns.shape[1])
            known = jnp.where(depth < straight, depth, simt.full(depth.shape, -1, jnp.int32))
            return simt.gather(columns.at[end], depth, is_listed, known)

        def sources(path: Array) -> Sources:
            in_order = jnp.where(path == 0, first_end[1], 0) if shape.nodes >= TILE else None
            about = length, head, shape.heads, window, functools.partial(column_at, path)
            return Sources(*stores, *about, in_order, all_rows)

        def node_at(place: Array) -> Array:
            node = (run * team.size + team.rank) * division.nodes + place
            return jnp.where(place < division.nodes, node, place + shape.nodes)

        def stop_and_path(place: Array) -> tuple[Array, Array]:
            node = node_at(place)
            seen, path = (
                simt.gather(self.nodes.at[row, i], node, node < shape.nodes) for i in (0, 1)
            )
            return length + seen, path

        def prepare() -> None:
            refs.projected.prepare(own, shape, row, head, lambda node: node, shape.nodes)

        about = shape, head, division.query_rows(shape.group), refs.sink_scores
        queries = Queries.of(own.queries.at[row], *about, node_at, stop_and_path)
        count, fewest, most = (self.runs[row, run, index] for index in range(3))
        stops = length + fewest, length + jnp.maximum(most, 1)
        walk = Walk.of(length, stops[0] - window if window else jnp.int32(0), stops[1], count)
        fused = prepare if division.prepares else None
        return Task(queries, outputs.at[row], walk, stops, sources, fused)


def find_paths(mask: Array, run: int) -> Paths:
    """From `[B, N, C]`, for runs of `run` nodes."""
    batch, count, width = mask.shape
    mask = jnp.pad(mask, ((0, 0), (0, -count % run), (0, 0)), mode="edge")
    columns, ids = visible_columns(mask), np.arange(width, dtype=np.int32)

    seen = mask.reshape(batch, -1, run, width)
    lengths, lasts = seen.sum(axis=3, dtype=jnp.int32), jnp.where(seen, ids + 1, 0).max(axis=3)
    # Node i's path begins node j's if they agree up to i's last column.
    words, compared = _as_bits(seen), _as_bits(lasts[..., None] > ids)
    differ = (words[:, :, :, None] ^ words[:, :, None]) & compared[:, :, :, None] != 0
    differ = lax.optimization_barrier(differ)  # Fused with `any`, it takes XLA minutes to tune.
    own = np.arange(run, dtype=np.int32)
    end = jnp.where(differ.any(axis=4), -1, lengths[:, :, None] * run + own).max(axis=3) % run
    is_end = (end == own)[:, :, None]
    number = (is_end & (own < end[..., None])).sum(axis=3, dtype=jnp.int32)

    def of_ends(values: Array | np.ndarray) -> Array:
        chosen = is_end & (number[:, :, None] == own[:, None])
        return jnp.where(chosen, values[:, :, None], 0).max(axis=3)

    index = np.arange(mask.shape[1], dtype=np.int32).reshape(1, -1, run)
    return Paths(
        columns,
        jnp.stack([lengths, number], axis=1).reshape(batch, 2, -1),
        jnp.stack([number.max(axis=2) + 1, lengths.min(axis=2), lengths.max(axis=2)], axis=2),
        jnp.stack([of_ends(index), of_ends(jnp.where(lasts == lengths, lengths, 0))], axis=3),
    )


def visible_columns(mask: Array) -> Array:
    """For each node of `[B, N, C]`, the columns that it sees, in order, and then -1."""
    width = mask.shape[2]
    ids = np.arange(width, dtype=np.int32)
    slots = jnp.where(mask, jnp.cumsum(mask, axis=2, dtype=jnp.int32) - 1, width)
    none = jnp.full(mask.shape, -1, jnp.int32)
    return jnp.put_along_axis(none, slots, ids, axis=2, inplace=False, mode="drop")


def _as_bits(mask: Array) -> Array:
    """32 columns to a word."""
    mask = jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, -mask.shape[-1] % 32)])
    bits = mask.reshape(*mask.shape[:-1], -1, 32).astype(jnp.uint32)
    places = lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return (bits << places).sum(axis=-1, dtype=jnp.uint32)
