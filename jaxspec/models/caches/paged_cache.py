"""A key-value cache whose rows are lists of pages in one pool, which several rows may share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxspec.core.jax_utils.mesh import mesh_of
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Model
from jaxspec.core.protocols import SupportsPages, implements
from jaxspec.core.types import AnyArray, Backend
from jaxspec.models.caches.kv_cache import NOWHERE, KVCache, LayerCache
from jaxspec.ops.layers.attention import append, kernel_reads
from jaxspec.ops.layers.operands import PackedPages, Pages
from jaxspec.ops.layers.xla.cache import copy_pages


@pytree
@dataclass(frozen=True)
class PagedCache(KVCache):
    """Its `keys` and `values` are the pool: `[1, num_kv_heads, pages * page_size, head_dim]`.

    To `commit` that is one long row. A page that a row writes to must be in no other row.

    Attributes:
        table: `[B, W]`: each row's pages in order, then -1.
        packed: Whether the table is one of `PackedPages`.
    """

    table: Array
    page_size: int = field(metadata={"static": True})
    packed: bool = field(default=False, metadata={"static": True})

    @staticmethod
    def without_pages(model: Model, page_size: int) -> "PagedCache | None":
        """A pool of no pages for `model`, or None if it cannot run on pages."""
        declared: object = model
        supports = implements(declared, SupportsPages) and declared.supports_pages
        if not supports or mesh_of(model).size > 1:
            return None
        cache = jax.eval_shape(lambda: model.init_cache(1, 1))
        if type(cache) is not KVCache or any(cache.windows):
            return None
        zeros = functools.cache(jnp.zeros)
        keys, values = jax.tree.map(
            lambda leaf: zeros((1, leaf.shape[1], 0, leaf.shape[3]), leaf.dtype),
            (cache.keys, cache.values),
        )
        lengths, table = jnp.zeros(0, jnp.int32), jnp.zeros((0, 0), jnp.int32)
        return PagedCache(keys, values, lengths, cache.windows, table, page_size)

    @property
    def num_pages(self) -> int:
        return self.keys[0].shape[2] // self.page_size

    @property
    def page_bytes(self) -> int:
        """Of one page, over all layers."""
        return sum(self._page_entries(each) * each.itemsize for each in (*self.keys, *self.values))

    @property
    def most_pages(self) -> int:
        """As many as 32-bit offsets can address."""
        return (NOWHERE - 1) // max(map(self._page_entries, self.keys))

    def is_on_kernels(self, backend: Backend) -> bool:
        """Whether the kernel attends to every layer of it, at a cost that follows the lengths."""
        return all(kernel_reads(pool, backend) for pool in self.keys)

    def grown(self, num_pages: int) -> "PagedCache":
        """The pool with blank pages at its end, up to `num_pages`."""
        slots = (num_pages - self.num_pages) * self.page_size
        keys, values = _pad((self.keys, self.values), slots)
        return replace(self, keys=keys, values=values)

    def with_rows(self, table: np.ndarray, lengths: np.ndarray) -> "PagedCache":
        """The same pool, for other rows."""
        on_device = jax.device_put({"table": table, "lengths": lengths})
        return replace(self, **on_device)

    def copied(self, sources: AnyArray, targets: AnyArray) -> "PagedCache":
        """With the pages `sources` written over `targets`. It consumes the pool."""
        keys, values = _copy((self.keys, self.values), sources, targets, self.page_size)
        return replace(self, keys=keys, values=values)

    def layer(self, index: int) -> LayerCache:
        """The part that layer `index` attends to: its pool, and the table."""
        pages = (PackedPages if self.packed else Pages)(self.table, self.page_size)
        return replace(super().layer(index), pages=pages)

    def _append(
        self,
        stored: Sequence[Array],
        fresh: Sequence[Array],
        nodes: Int[Array, "B M"],
        slots: Int[Array, "B M"],
        backend: Backend,
    ) -> list[Array]:
        places, offsets = jnp.divmod(slots, self.page_size)
        pages = gather(self.table, places)
        exists = (places < self.table.shape[1]) & (pages >= 0)
        slots = jnp.where(exists, pages * self.page_size + offsets, NOWHERE)
        rows, count = fresh[0].shape[:2]
        nodes = jnp.clip(nodes, 0, count - 1) + count * jnp.arange(rows, dtype=jnp.int32)[:, None]
        fresh = [each.reshape(1, -1, *each.shape[2:]) for each in fresh]
        return append(stored, fresh, nodes.reshape(1, -1), slots.reshape(1, -1), backend=backend)

    def _page_entries(self, pool: Array) -> int:
        return pool.shape[1] * self.page_size * pool.shape[3]


_Pools = tuple[tuple[Array, ...], tuple[Array, ...]]


@functools.partial(jit, static_argnames="slots")
def _pad(pools: _Pools, slots: int) -> _Pools:
    return jax.tree.map(lambda pool: jnp.pad(pool, ((0, 0), (0, 0), (0, slots), (0, 0))), pools)


@functools.partial(jit, static_argnames="page_size", donate_argnames="pools")
def _copy(pools: _Pools, sources: AnyArray, targets: AnyArray, page_size: int) -> _Pools:
    return jax.tree.map(lambda pool: copy_pages(pool, sources, targets, page_size), pools)
