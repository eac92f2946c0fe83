"""A key-value cache whose rows are lists of pages in one pool, which several rows may share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Model
from jaxspec.core.protocols import SupportsPages, implements
from jaxspec.core.types import AnyArray, Backend
from jaxspec.models.caches.kv_cache import NOWHERE, KVCache, LayerCache, cache_parts
from jaxspec.models.caches.window import Window
from jaxspec.ops.layers.attention import append, kernel_reads
from jaxspec.ops.layers.int8_heads import Stored
from jaxspec.ops.layers.operands import PackedPages, Pages
from jaxspec.ops.layers.xla.cache import copy_pages


@pytree
@dataclass(frozen=True)
class PagedCache(KVCache):
    """Its `keys` and `values` are pools: `[1, num_kv_heads, pages * page_size, head_dim]`.

    To `commit` a pool is one long row. A page that a row writes to must be in no other row.

    The layers with one window are a *group*, which has its own pages, and a table of them.

    Attributes:
        tables: `[B, W]` for each group: each row's pages in order, or -1. Nothing reads or writes
            the pages that a window has passed, so a table may list one again further on.
        packed: Whether the tables are those of `PackedPages`.
    """

    tables: tuple[Array, ...]
    page_size: int = field(metadata={"static": True})
    packed: bool = field(default=False, metadata={"static": True})

    @staticmethod
    def without_pages(model: Model, page_size: int) -> "PagedCache | None":
        """Pools of no pages for `model`, or None if it cannot run on pages."""
        declared: object = model
        if not (implements(declared, SupportsPages) and declared.supports_pages):
            return None
        cache, _ = cache_parts(jax.eval_shape(lambda: model.init_cache(1, 1)))
        if type(cache) is not KVCache:
            return None
        zeros = functools.cache(jnp.zeros)
        keys, values = jax.tree.map(
            lambda leaf: zeros((1, leaf.shape[1], 0, leaf.shape[3]), leaf.dtype),
            (cache.keys, cache.values),
        )
        return PagedCache(keys, values, jnp.zeros(0, jnp.int32), cache.windows, (), page_size)

    @property
    def groups(self) -> tuple[Window | None, ...]:
        """Each group's window. The first has none, and may have no layers."""
        return tuple(dict.fromkeys((None, *self.windows)))

    def num_pages(self, window: Window | None) -> int:
        """Of the group with this window."""
        return max((pool.shape[2] for pool in self._pools(window)), default=0) // self.page_size

    def page_bytes(self, window: Window | None) -> int:
        """Of one page, over the layers with this window."""
        return sum(self._page_entries(pool) * pool.itemsize for pool in self._pools(window))

    def most_pages(self, window: Window | None) -> int:
        """As many as 32-bit offsets can address."""
        return (NOWHERE - 1) // max(map(self._page_entries, self._pools(window)), default=1)

    def is_on_kernels(self, backend: Backend) -> bool:
        """Whether the kernel attends to every layer of it, at a cost that follows the lengths."""
        has_sinks = any(window and window.sinks for window in self.windows)
        reads = [kernel_reads(pool, backend) for pool in self.keys]
        return bool(reads) and all(reads) and not has_sinks

    def grown(self, sizes: Sequence[int]) -> "PagedCache":
        """With blank pages at the end of each group's pools, up to its size."""
        slots = tuple(sizes[group] * self.page_size for group in self._layer_groups)
        keys, values = _pad((self.keys, self.values), slots)
        return replace(self, keys=keys, values=values)

    def with_rows(self, tables: np.ndarray, lengths: np.ndarray) -> "PagedCache":
        """The same pools, for other rows. `tables` is `[groups, B, W]`."""
        rows = {"tables": tuple(tables), "lengths": lengths}
        # Across processes, `device_put` would have all of them compare the arrays.
        return replace(self, **jax.make_array_from_process_local_data(self.lengths.sharding, rows))

    def copied(self, sources: AnyArray, targets: AnyArray) -> "PagedCache":
        """With the pages `[groups, P]` `sources` written over `targets`. It consumes the pools."""
        pools, groups = (self.keys, self.values), self._layer_groups
        keys, values = _copy(pools, sources, targets, groups, self.page_size)
        return replace(self, keys=keys, values=values)

    def layer(self, index: int) -> LayerCache:
        """The part that layer `index` attends to: its pool, and its group's table."""
        table = self.tables[self._layer_groups[index]]
        pages = (PackedPages if self.packed else Pages)(table, self.page_size)
        return replace(super().layer(index), pages=pages)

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
        table, lengths = self.tables[self.groups.index(window)], lengths[:, None]
        places, offsets = jnp.divmod(positions, self.page_size)
        pages = gather(table, places)
        kept = (positions < lengths) & (places < table.shape[1]) & (pages >= 0)
        if window:  # Whole pages are kept, since the kernel reads whole tiles.
            start, stop = window.passed_pages(lengths, self.page_size)
            kept &= (places < start) | (places >= stop)
        slots = jnp.where(kept, pages * self.page_size + offsets, NOWHERE)
        rows, count = fresh[0].shape[:2]
        nodes = jnp.clip(nodes, 0, count - 1) + count * jnp.arange(rows, dtype=jnp.int32)[:, None]
        fresh = [each.reshape(1, -1, *each.shape[2:]) for each in fresh]
        return append(stored, fresh, nodes.reshape(1, -1), slots.reshape(1, -1), backend=backend)

    @property
    def _layer_groups(self) -> tuple[int, ...]:
        return tuple(map(self.groups.index, self.windows))

    def _pools(self, window: Window | None) -> list[Array]:
        pools = zip((*self.keys, *self.values), 2 * self.windows, strict=True)
        return jax.tree.leaves([pool for pool, own in pools if own == window])

    def _page_entries(self, pool: Array) -> int:
        return pool.shape[1] * self.page_size * pool.shape[3]


_Pools = tuple[tuple[Stored, ...], tuple[Stored, ...]]


@functools.partial(jit, static_argnames="slots")
def _pad(pools: _Pools, slots: tuple[int, ...]) -> _Pools:
    def pad(pool: Array, slots: int) -> Array:
        return jnp.pad(pool, ((0, 0), (0, 0), (0, slots - pool.shape[2]), (0, 0)))

    return jax.tree.map(pad, pools, jax.tree.broadcast((slots, slots), pools))


@functools.partial(jit, static_argnames=("groups", "page_size"), donate_argnames="pools")
def _copy(
    pools: _Pools, sources: AnyArray, targets: AnyArray, groups: tuple[int, ...], page_size: int
) -> _Pools:
    def copy(pool: Array, group: int) -> Array:
        return copy_pages(pool, sources[group], targets[group], page_size)

    return jax.tree.map(copy, pools, jax.tree.broadcast((groups, groups), pools))
