"""Writes chosen nodes into a cache, and reads and copies the pages of a pool, in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.types import AnyArray
from jaxspec.ops.layers.int8_heads import Int8Heads, Stored, quantize_heads, widen_heads
from jaxspec.ops.layers.operands import PackedPages, Pages


def append(
    stored: Sequence[Stored], fresh: Sequence[Array], nodes: Array, slots: Array
) -> list[Stored]:
    return [_write(old, new, nodes, slots) for old, new in zip(stored, fresh, strict=True)]


@jit  # Traced once, not twice a layer.
def _write(stored: Stored, fresh: Array, nodes: Array, slots: Array) -> Stored:
    def write_head(head: Array, slots: Array, entries: Array) -> Array:
        return head.at[slots].set(entries, mode="drop")

    # Mapped over heads: were they a slice, XLA would transpose the cache around the scatter.
    write_row = jax.vmap(write_head, in_axes=(0, None, 1))
    chosen = gather(fresh, nodes).astype(stored.dtype)
    entries = quantize_heads(chosen) if isinstance(stored, Int8Heads) else chosen
    return jax.tree.map(lambda old, new: jax.vmap(write_row)(old, slots, new), stored, entries)


@jit  # Traced once, not twice a layer.
def read_pages(pool: Stored, pages: Pages, places: Array, fresh: Array | None = None) -> Array:
    """`[B, H, P * pages.size, D]`: the pages at `[B, P]` places of the table.

    Slots past a row's end, or of a page that it lacks, hold whatever others left there.

    Args:
        fresh: The block's own `[B, N, H, D]`, for `PackedPages`.
    """
    chosen = gather(pages.table, places)
    rows = widen_heads(jax.tree.map(lambda leaf: _take_pages(leaf, chosen, pages.size), pool))
    if isinstance(pages, PackedPages):
        assert fresh is not None
        maker = chosen - pool.shape[2] // pages.size
        made = fresh.astype(pool.dtype).at[maker].get(mode="clip").transpose(0, 3, 1, 2, 4)
        rows = jnp.where((maker >= 0)[:, None, :, None, None], made, rows)
    return jax.lax.collapse(rows, 2, 4)


def copy_pages(pool: Array, sources: AnyArray, targets: AnyArray, page_size: int) -> Array:
    # Fused with the write, the read would make XLA copy the whole pool.
    (read,) = jax.lax.optimization_barrier(_take_pages(pool, jnp.stack([sources]), page_size))
    write = jax.vmap(lambda head, pages: head.at[targets].set(pages))
    return write(_by_page(pool, page_size), read).reshape(pool.shape)


def _take_pages(pool: Array, pages: Array, page_size: int) -> Array:
    """`[B, H, P, page_size, D]` for `[B, P]` pages."""
    tiles = _by_page(pool, page_size)
    index = jnp.broadcast_to(pages[:, None, :, None], (len(pages), len(tiles), pages.shape[1], 1))
    # Tied to the index, or JAX 0.10's CPU compiler widens a whole bfloat16 pool ahead of a loop.
    tiles, index = jax.lax.optimization_barrier((tiles, index))
    # The heads are a batch axis, so that XLA neither transposes the pool nor moves it on a mesh.
    axes = jax.lax.GatherDimensionNumbers(
        offset_dims=(3, 4),
        collapsed_slice_dims=(1,),
        start_index_map=(1,),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(1,),
    )
    return jax.lax.gather(tiles, index, axes, (1, 1, *tiles.shape[2:]), mode="clip")


def _by_page(pool: Array, page_size: int) -> Array:
    """The pool as `[H, pages, page_size, D]`."""
    return pool.reshape(pool.shape[1], -1, page_size, pool.shape[3])
