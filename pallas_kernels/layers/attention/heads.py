"""Turns a projection into queries, keys and values: their norms and rotary encoding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.attention import int8
from pallas_kernels.layers.matrix.panels import LINE
from pallas_kernels.layers.matrix.rounding import along, fma
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.layers.norm import FusedNorm
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import WARPS
from pallas_kernels.support import target


class HeadShape(NamedTuple):
    nodes: int
    heads: int  # Of keys and values.
    group: int  # The queries that share each.
    head_dim: int
    int8: bool = False  # Whether keys and values are rounded as an int8 cache would round them.

    @property
    def width(self) -> int:
        """Of a head in shared memory."""
        return self.head_dim + -self.head_dim % LINE

    @property
    def value_width(self) -> int:
        """Of the values that one block takes."""
        return target().attention_sizes(self.head_dim)[0]

    @property
    def splits(self) -> int:
        """How many blocks share out a head's values. Each computes the same scores."""
        return self.width // self.value_width


class Heads(NamedTuple):
    """`[B, N * H * G, D]` and twice `[B, N * H, D]`: arrays, or inside a kernel their refs."""

    queries: Ref
    keys: Ref
    values: Ref


class Projected(NamedTuple):
    """Arrays, or inside a kernel their refs."""

    groups: Ref  # `[B, N * H * (G + 2), D]`: each group's queries, its key and its value.
    query_norm: FusedNorm | None
    key_norm: FusedNorm | None
    rotation: tuple[Ref, Ref] | None  # Cosines and sines, `[B, N, pairs]`.

    def shapes(self, shape: HeadShape) -> Heads:
        (batch, _, size), dtype = self.groups.shape, self.groups.dtype
        counts = [shape.nodes * shape.heads * each for each in (shape.group, 1, 1)]
        return Heads(*(jax.ShapeDtypeStruct((batch, count, size), dtype) for count in counts))

    def prepare(
        self,
        into: Heads,
        shape: HeadShape,
        row: Array | int,
        head: Array,
        node_at: Callable[[Array], Array],
        count: int,
    ) -> None:
        """Writes one group's heads for `node_at(0)` to `node_at(count - 1)`, if they exist."""
        source, parts, group = self.groups.at[row], shape.group + 2, shape.group
        whole, writes = Columns(0, source.shape[1]), []
        for start in range(0, count * group, WARPS):
            place, member = divide(start + simt.iota(WARPS), group)
            node = node_at(place)
            index = node * shape.heads + head
            for part in self._rotated(row, index * parts + member, node, self.query_norm):
                writes.append((into.queries, index * group + member, *part))
        for start in range(0, count, WARPS):
            node = node_at(start + simt.iota(WARPS))
            index = node * shape.heads + head
            value = load_rows(source, index * parts + group + 1, whole).astype(jnp.float32)
            # 0 * NaN is NaN, so a bad value's damage moves to its key, where the mask can stop it.
            damage = value * 0
            value = jnp.where(damage == 0, value, 0)
            damage = damage.sum(axis=1)
            rotated = self._rotated(row, index * parts + group, node, self.key_norm)
            cuts, keys = zip(*rotated, strict=True)
            if shape.int8:
                (value,), keys = (int8.rounded(each, source.dtype) for each in ([value], keys))
            writes.append((into.values, index, whole, value))
            for columns, key in zip(cuts, keys, strict=True):
                key = jnp.where(along(damage, key) == 0, key, jnp.nan)
                writes.append((into.keys, index, columns, key))
        for ref, *what in writes:  # No load may pass a store, so these come last.
            store_rows(ref.at[row], *what)

    def _rotated(
        self, row: Array | int, rows: Array, nodes: Array, norm: FusedNorm | None
    ) -> list[tuple[Columns, Array]]:
        """The parts of some heads, normalised and then rotated."""
        size = self.groups.shape[2]
        pairs = 0 if self.rotation is None else self.rotation[0].shape[2]
        cuts = Columns(0, pairs), Columns(pairs, pairs), Columns(2 * pairs, size - 2 * pairs)
        parts = [part for part in cuts if part.size]

        @functools.cache
        def read(part: Columns) -> Array:
            return load_rows(self.groups.at[row], rows, part).astype(jnp.float32)

        values = list(map(read if norm is None else norm.of(read, parts), parts))
        if self.rotation is not None:
            cos, sin = (load_rows(table.at[row], nodes, parts[0]) for table in self.rotation)
            x, y = values[:2]
            values[:2] = fma(x, cos, -(y * sin)), fma(y, cos, x * sin)
        return list(zip(parts, values, strict=True))


def prepare(projected: Projected, shape: HeadShape) -> Heads:
    """`Projected.prepare` as a launch of its own, for when that is quicker than fusing it."""
    runs = -(-shape.nodes // WARPS)

    def body(place: Place, projected: Projected, into: Heads) -> None:
        rest, head = divide(place.row, shape.heads)
        row, run = divide(rest, runs)
        projected.prepare(into, shape, row, head, lambda place: run * WARPS + place, WARPS)

    blocks = len(projected.groups) * runs * shape.heads
    return launch_in_layer(body, projected, projected.shapes(shape), name="prepare", rows=blocks)
