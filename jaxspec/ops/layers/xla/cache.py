"""Writes chosen nodes into a cache, and reads and copies the pages of a pool, in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.types import AnyArray
from jaxspec.ops.layers.operands import PackedPages, Pages


def append(
    stored: Sequence[Array], fresh: Sequence[Array], nodes: Array, slots: Array
) -> list[Array]:
    return [_write(old, new, nodes, slots) for old, new in zip(stored, fresh, strict=True)]


@jax.jit  # Traced once, not twice a layer.
def _write(stored: Array, fresh: Array, nodes: Array, slots: Array) -> Array:
    def write_head(head: Array, slots: Array, entries: Array) -> Array:
        return head.at[slots].set(entries.astype(head.dtype), mode="drop")

    # Mapped over heads: were they a slice, XLA would transpose the cache around the scatter.
    write_row = jax.vmap(write_head, in_axes=(0, None, 1))
    return jax.vmap(write_row)(stored, slots, gather(fresh, nodes))


@jit  # Traced once, not twice a layer.
def read_pages(pool: Array, pages: Pages, places: Array, fresh: Array | None = None) -> Array:
    """`[B, H, P * pages.size, D]`: the pages at `[B, P]` places of the table.

    Slots past a row's end, or of a page that it lacks, hold whatever others left there.

    Args:
        fresh: The block's own `[B, N, H, D]`, for `PackedPages`.
    """
    chosen = gather(pages.table, places)
    tiles, index = _tiles(pool, chosen, pages.size)
    # Tied to the index, or JAX 0.10's CPU compiler widens a whole bfloat16 pool ahead of a loop.
    tiles, index = jax.lax.optimization_barrier((tiles, index))
    rows = tiles.at[index].get(mode="clip")
    if isinstance(pages, PackedPages):
        assert fresh is not None
        maker = chosen - pool.shape[2] // pages.size
        made = fresh.astype(pool.dtype).at[maker].get(mode="clip").transpose(0, 3, 1, 2, 4)
        rows = jnp.where((maker >= 0)[:, None, :, None, None], made, rows)
    return rows.reshape(*index.shape[:2], -1, tiles.shape[-1])


def copy_pages(pool: Array, sources: AnyArray, targets: AnyArray, page_size: int) -> Array:
    tiles, (old, new) = _tiles(pool, jnp.stack([sources, targets]), page_size)
    # Fused with the write, the read would make XLA copy the whole pool.
    return tiles.at[new].set(jax.lax.optimization_barrier(tiles[old])).reshape(pool.shape)


def _tiles(pool: Array, pages: Array, page_size: int) -> tuple[Array, Array]:
    """The pool as `[tiles, page_size, D]`, and `[..., H, W]` tiles for `[..., W]` pages."""
    _, heads, slots, head_dim = pool.shape
    first = jnp.arange(heads, dtype=jnp.int32)[:, None] * (slots // page_size)
    return pool.reshape(-1, page_size, head_dim), first + pages[..., None, :]
