"""A key-value cache in which every row has its own length, and any layer may be a ring."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import flag, static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.types import Backend, IntLike, PyTree
from jaxspec.models.caches.window import Window, as_windows
from jaxspec.ops.backend import check_backend
from jaxspec.ops.layers.attention import append
from jaxspec.ops.layers.int8_heads import Int8Heads, Stored, int8_zeros
from jaxspec.ops.layers.operands import Pages

NOWHERE = 2**31 - 1
"""A slot past the end of any cache."""


@pytree
@dataclass(frozen=True)
class PendingKV:
    """One layer's keys and values for nodes that are not committed yet.

    Attributes:
        positions: The nodes' positions. Only a layer with a window keeps them.
    """

    keys: Float[Array, "B N H D"]
    values: Float[Array, "B N H D"]
    positions: Int[Array, "B N"] | None = None


@pytree
@dataclass(frozen=True)
class LayerCache:
    """One layer's view of a `KVCache`: what `tree_attention` reads.

    Attributes:
        pages: Only under a `Scheduler`. `keys` and `values` then have one row, which is its pool.
    """

    keys: Float[Array, "#B H C D"] | Int8Heads
    values: Float[Array, "#B H C D"] | Int8Heads
    lengths: Int[Array, " B"]
    window: Window | None = field(default=None, metadata={"static": True})
    pages: Pages | None = None

    @property
    def int8(self) -> bool:
        """Whether it stores keys and values in int8."""
        return isinstance(self.keys, Int8Heads)


@pytree
@dataclass(frozen=True)
class KVCache:
    """The keys and values of committed tokens.

    Each layer has arrays of its own, which attention reads and `commit` writes where they lie.

    Attributes:
        keys: `[B, num_kv_heads, slots, head_dim]` for each layer: an array, or `Int8Heads`.
        values: Likewise.
        lengths: How many tokens each row has committed, counting those that left a window.
        windows: Each layer's window, or None where it sees every token.
    """

    keys: tuple[Stored, ...]
    values: tuple[Stored, ...]
    lengths: Int[Array, " B"]
    windows: tuple[Window | None, ...] = field(metadata={"static": True})

    @classmethod
    def empty(
        cls,
        batch_size: IntLike,
        capacity: IntLike,
        *,
        num_layers: IntLike,
        num_kv_heads: IntLike,
        head_dim: IntLike,
        dtype: DTypeLike = jnp.float32,
        window: IntLike | Sequence[IntLike | None] | None = None,
        sinks: IntLike = 0,
        int8: bool = False,
    ) -> "KVCache":
        """A cache with room for at least `capacity` tokens a row.

        Args:
            window: How many tokens a query sees, itself and the sinks included: one number, or
                one for each layer. None means all. Such a layer keeps `window` slots at most.
            sinks: How many tokens from the start of the sequence stay in every window.
            int8: Whether to store int8, with a scale for each token and head. `tree_attention`
                then rounds the nodes' keys and values alike, and computes in `dtype`.
        """
        rows = static_int("batch_size", batch_size, 0)
        capacity = static_int("capacity", capacity, 0)
        heads = static_int("num_kv_heads", num_kv_heads, 1)
        head_dim = static_int("head_dim", head_dim, 1)
        windows = as_windows(window, sinks, static_int("num_layers", num_layers, 1))
        sizes = [min(capacity, window.size) if window else capacity for window in windows]
        blank = int8_zeros if flag("int8", int8) else jnp.zeros

        def zeros() -> tuple[Stored, ...]:
            return tuple(blank((rows, heads, size, head_dim), dtype) for size in sizes)

        return cls(zeros(), zeros(), jnp.zeros(rows, jnp.int32), windows)

    def layer(self, index: int) -> LayerCache:
        """The part that layer `index` attends to."""
        return LayerCache(self.keys[index], self.values[index], self.lengths, self.windows[index])

    @jit_on_mesh(["self.keys"], static_argnames="backend", inline=True)
    def commit(
        self,
        pending: Sequence[PendingKV],
        nodes: Int[Array, "B M"],
        count: Int[Array, " B"],
        *,
        backend: Backend = "auto",
    ) -> "KVCache":
        """Appends the nodes `nodes[b, :count[b]]` to each row `b`, in that order.

        `pending` has one entry a layer. Tokens past the capacity are dropped. `backend` is as in
        `tree_attention`; this kernel takes any 16-bit cache on one GPU.
        """
        check_backend(backend)
        if len(pending) != len(self.keys):
            raise ValueError(
                f"pending must have one entry a layer, {len(self.keys)}; got {len(pending)}"
            )
        positions = self.lengths[:, None] + jnp.arange(nodes.shape[1])
        lengths = self.lengths + count.astype(jnp.int32)
        stored = [*self.keys, *self.values]
        fresh = [each.keys for each in pending] + [each.values for each in pending]
        alike = defaultdict(list)  # The kernel writes all arrays of one kind in one launch.
        for index, (array, window) in enumerate(zip(stored, 2 * self.windows, strict=True)):
            alike[window, type(array), array.shape, array.dtype].append(index)
        for (window, *_), indices in alike.items():
            old, new = [stored[i] for i in indices], [fresh[i] for i in indices]
            written = self._append(old, new, nodes, window, positions, lengths, backend)
            for index, array in zip(indices, written, strict=True):
                stored[index] = array
        keys, values = tuple(stored[: len(pending)]), tuple(stored[len(pending) :])
        return replace(self, keys=keys, values=values, lengths=lengths)

    def _append(
        self,
        stored: Sequence[Stored],
        fresh: Sequence[Array],
        nodes: Int[Array, "B M"],
        window: Window | None,
        positions: Int[Array, "B M"],
        lengths: Int[Array, " B"],
        backend: Backend,
    ) -> Sequence[Stored]:
        """Writes the nodes at those `positions` that are still needed at the new `lengths`."""
        return append(stored, fresh, nodes, _slots(window, positions, lengths), backend=backend)


@pytree
@dataclass(frozen=True)
class HybridCache:
    """The cache of a model with recurrent layers. Each part counts only the layers of its kind."""

    attention: KVCache
    states: tuple[PyTree, ...]

    @property
    def lengths(self) -> Int[Array, " B"]:
        """How many tokens each row has committed."""
        return self.attention.lengths


def cache_parts(cache: PyTree) -> tuple[PyTree, PyTree]:
    """A cache without its recurrent states, and those states, or None if it has none."""
    return (cache.attention, cache.states) if isinstance(cache, HybridCache) else (cache, None)


def with_states(cache: KVCache, states: PyTree) -> KVCache | HybridCache:
    """Undoes `cache_parts`."""
    return HybridCache(cache, states) if states else cache


def _slots(window: Window | None, positions: Array, lengths: Array) -> Array:
    """Where each position goes, or `NOWHERE` if it is not to be kept."""
    last = lengths[:, None] - 1
    if window is None:
        return jnp.where(positions <= last, positions, NOWHERE)
    # A block may be longer than the ring. Writing only its survivors keeps the slots distinct.
    kept = (positions <= last) & window.reaches(last, positions)
    return jnp.where(kept, window.slot(positions), NOWHERE)
