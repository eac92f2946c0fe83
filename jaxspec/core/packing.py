"""Rows of tokens, packed so that padding and repeated prefixes cost no arithmetic.

Rows are laid end to end in a *stream*, without their padding, and without any prefix that they
share with the row before. The used slots then come first, and loops stop where they end. There is
one stream on one device. A mesh has several, so that it can still split the batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.jax_utils.chunks import map_chunks
from jaxspec.core.jax_utils.gradients import look_up
from jaxspec.core.jax_utils.mesh import compiler_devices
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import flatten_rows, gather, put
from jaxspec.core.limits import bucket
from jaxspec.core.types import PyTree

T = TypeVar("T")

# Slots that run at once. Each chunk adds to the gradient of a whole layer, so it must not be small.
_CHUNK, _CPU_CHUNK = 4096, 512
# Attention copies a row's keys for each of its tiles, so longer rows take wider tiles.
_TILES_A_ROW, _NARROWEST_TILE, _WIDEST_TILE = 16, 64, 1024


class Groups(NamedTuple):
    """A promise that each run of `size` rows takes at most `capacity` slots."""

    size: int
    capacity: int


def num_streams(num_groups: int, arrays: PyTree) -> int:
    """How many streams to pack into, for the devices that `arrays` may be spread over."""
    return math.gcd(num_groups, compiler_devices(arrays))


@pytree
@dataclass(frozen=True)
class Packing:
    """`S` streams of `N` slots, each for `R` rows of up to `T` tokens.

    Attributes:
        tokens: The id in each slot.
        sources: Each slot's index among the `R * T` tokens of its rows.
        slots: Where each token of a row is. `N` stands for padding.
        shared: How many tokens each row has in common with the one before.
        lengths: Each row's length; 0 for one that did not fit.
        chunk: How many slots of a stream run at once. It divides `N`, and 64 divides it.
        tile: How many tokens of one row attend at once. It divides `chunk`.
    """

    tokens: Int[Array, "S N"]
    sources: Int[Array, "S N"]
    slots: Int[Array, "S R T"]
    shared: Int[Array, "S R"]
    lengths: Int[Array, "S R"]
    chunk: int = field(metadata={"static": True})
    tile: int = field(metadata={"static": True})

    @staticmethod
    def of(
        tokens: Int[Array, "B T"], lengths: Int[Array, " B"], groups: Groups, streams: int
    ) -> "Packing":
        rows, width = len(tokens) // streams, tokens.shape[1]
        capacity, chunk, tile = _sizes(rows // groups.size * groups.capacity, width)
        tokens, lengths = tokens.reshape(streams, rows, width), lengths.reshape(streams, rows)
        inside = jnp.arange(width) < lengths[..., None]
        same = (tokens[:, 1:] == tokens[:, :-1]) & inside[:, 1:] & inside[:, :-1]
        same = jnp.pad(same, ((0, 0), (1, 0), (0, 0)))
        shared = jnp.where(same, width, jnp.arange(width)).min(axis=2)
        is_new = inside & (jnp.arange(width) >= shared[..., None])
        counts = jnp.cumsum(is_new.reshape(streams, -1), axis=1).reshape(tokens.shape)
        fits = counts[..., -1:] <= capacity
        # Slots grow with the row, so the greatest so far is that of the row that holds a token.
        slots = jax.lax.cummax(jnp.where(is_new, counts - 1, -1), axis=1)
        sources = put(
            jnp.zeros((streams, capacity), jnp.int32),
            jnp.where(is_new, slots, capacity).reshape(streams, -1),
            jnp.arange(rows * width, dtype=jnp.int32),
        )
        slots, lengths = jnp.where(inside & fits, slots, capacity), lengths * fits[..., 0]
        packed = gather(tokens.reshape(streams, -1), sources)
        return Packing(packed, sources, slots, shared, lengths, chunk, tile)

    @property
    def positions(self) -> Int[Array, "S N"]:
        """Each slot's index in its row."""
        return self.sources % self.slots.shape[2]

    @property
    def ends(self) -> Int[Array, "S N"]:
        """For each slot, the one after the last whose row holds it; 0 if it is unused."""
        size = self.tokens.shape[1]
        row_ends = jnp.where(self.slots < size, self.slots + 1, 0).max(axis=2, keepdims=True)
        spread = jax.vmap(lambda ends, slots, row_ends: ends.at[slots].max(row_ends, mode="drop"))
        return spread(jnp.zeros_like(self.sources, row_ends.dtype), self.slots, row_ends)

    def pack(self, rows: Array) -> Array:
        """`[B, T, ...]` as `[S, N, ...]`."""
        return gather(rows.reshape(len(self.slots), -1, *rows.shape[2:]), self.sources)

    def unpack(self, packed: Array) -> Array:
        """`[S, N, ...]` as `[B, T, ...]`, with zeros for padding."""
        rows = jax.vmap(look_up)(packed, self.slots)
        is_used = jnp.expand_dims(self.slots < packed.shape[1], range(3, rows.ndim))
        return flatten_rows(jnp.where(is_used, rows, 0), self.lengths.shape)

    def map(self, function: Callable[..., T], *packed: Array | None) -> T:
        """`function(*packed)`, which treats all tokens alike, on the chunks that are in use."""
        used = jnp.maximum(self.lengths - self.shared, 0).sum(axis=1, keepdims=True)
        needed = jnp.arange(self.tokens.shape[1]) < used
        return map_chunks(lambda _, chunk: function(*chunk), packed, needed, self.chunk)

    def loop_over_tiles(self, step: Callable[["Tiles", T], T], carry: T) -> T:
        """Passes `carry` through `step` with a chunk's worth of tiles at a time."""
        (streams, _, width), count = self.slots.shape, self.chunk // self.tile
        starts = self.shared[..., None] + jnp.arange(0, width, self.tile)
        per_row = starts.shape[2]
        starts = jnp.where(starts < self.lengths[..., None], starts, -1).reshape(streams, -1)
        starts = jnp.pad(starts, ((0, 0), (0, -starts.shape[1] % count)), constant_values=-1)
        # Tiles that run together then see about as many keys, and the empty ones come last.
        order = jnp.argsort(-starts, axis=1)

        def run(index: Array, carry: T) -> T:
            chosen = jax.lax.dynamic_slice_in_dim(order, index * count, count, axis=1)
            first, rows = gather(starts, chosen), chosen // per_row
            stops = jnp.minimum(first + self.tile, gather(self.lengths, rows)) * (first >= 0)
            spans = gather(self.slots, rows), jnp.maximum(first, 0), stops
            sizes = streams, self.tokens.shape[1], self.tile
            return step(Tiles(*flatten_rows(spans, chosen.shape), *sizes), carry)

        return jax.lax.fori_loop(0, -(-(starts >= 0).sum(axis=1).max() // count), run, carry)


@dataclass(frozen=True)
class Tiles:
    """A batch of `M` tiles. Each is the positions from `starts` to `stops` of some row.

    Attributes:
        slots: Those of each tile's whole row.
    """

    slots: Int[Array, "M T"]
    starts: Int[Array, " M"]
    stops: Int[Array, " M"]
    streams: int
    capacity: int
    width: int

    @property
    def positions(self) -> Int[Array, "M W"]:
        """The tiles' own positions. Those from `stops` on are padding."""
        return self.starts[:, None] + jnp.arange(self.width)

    def holds(self, positions: Int[Array, "M K"]) -> Bool[Array, "M K"]:
        """Whether each position is in its tile's row, and not after the tile."""
        return (positions >= 0) & (positions < self.stops[:, None])

    def read(self, packed: T, positions: Int[Array, "M K"]) -> T:
        """`[M, K, ...]` from `[S, N, ...]`, with zeros at the positions that are not held."""
        read = jax.vmap(lambda stream, slots: stream.at[slots].get(mode="fill", fill_value=0))
        slots = self._slots_at(positions)
        return flatten_rows(jax.tree.map(lambda x: read(x, slots), packed), slots.shape[:2])

    def add(self, packed: Array, positions: Int[Array, "M K"], values: Array) -> Array:
        """`packed`, with `[M, K, ...]` added where `read` would read."""
        add = jax.vmap(lambda stream, slots, values: stream.at[slots].add(values, mode="drop"))
        slots = self._slots_at(positions)
        return add(packed, slots, values.reshape(slots.shape + packed.shape[2:]))

    def write(self, packed: Array, values: Array) -> Array:
        """`packed`, with `[M, W, ...]` in the tiles' own slots. That is quicker than `add`."""

        def write(stream: Array, slots: Array, values: Array) -> Array:
            # Told that no two indices are equal, XLA writes whole vectors, and not atomically.
            slots = jnp.where(slots < self.capacity, slots, self.capacity + jnp.arange(len(slots)))
            return stream.at[slots].set(values, mode="drop", unique_indices=True)

        slots = self._slots_at(self.positions).reshape(self.streams, -1)
        return jax.vmap(write)(packed, slots, values.reshape(slots.shape + packed.shape[2:]))

    def _slots_at(self, positions: Array) -> Array:
        slots = jnp.where(self.holds(positions), gather(self.slots, positions), self.capacity)
        return slots.reshape(self.streams, -1, slots.shape[1])


def _sizes(capacity: int, width: int) -> tuple[int, int, int]:
    """The slots of a stream, of a chunk and of a tile, for rows of `width`."""
    most = _CPU_CHUNK if jax.default_backend() == "cpu" else _CHUNK
    tile = bucket(max(width // _TILES_A_ROW, min(width, _NARROWEST_TILE)))
    tile, count = min(tile, _WIDEST_TILE, most), -(-capacity // most)
    unit = max(tile, _NARROWEST_TILE)
    chunk = unit * -(-capacity // (count * unit))
    return count * chunk, chunk, tile
