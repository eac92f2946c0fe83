"""Which thread holds which element. An array's shape decides its layout."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

T = TypeVar("T")

THREADS = 128
CHUNK = 128  # Tokens that share a summary.
TILE = 32  # Chunks that a block reads at once, four threads to each.
WARPS = 4  # A matrix of this height has a warp to each row.
PRODUCT_ROWS = 64  # A matrix of this height lies as the tensor cores want it.
WARP_ROWS = PRODUCT_ROWS // WARPS  # Each warp holds so many of its rows.


def layout_of(shape: tuple[int, ...]) -> Any:
    """Scalars are held by all threads, vectors dealt out in turn, and each row of a matrix is
    split among four threads, or among a warp."""
    if not shape:
        return plgpu.Layout.WG_SPLAT(())
    if shape in ((TILE,), (WARPS,), (PRODUCT_ROWS,)):
        return layout_of((*shape, CHUNK)).reduce(1)
    if len(shape) == 1:
        return plgpu.Layout.WG_STRIDED(shape, vec_size=1)
    if shape[0] == PRODUCT_ROWS:
        return plgpu.Layout.WGMMA
    if shape[0] == WARPS:
        run = min(8, shape[1] // 32)
        tiling = plgpu.Tiling(((WARPS, 32 * run), (run,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    run = min(8, shape[1] // 4)
    tiling = plgpu.Tiling(((TILE, 4 * run), (8, 4 * run), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def laid_out(values: Array) -> Array:
    return plgpu.layout_cast(values, layout_of(values.shape)) if values.shape else values


def padded(size: int) -> int:
    """The length of the shortest vector with room for `size` elements."""
    return size + -size % THREADS


def iota(shape: int | tuple[int, ...], axis: int = 0) -> Array:
    shape = (shape,) if isinstance(shape, int) else shape
    return laid_out(lax.broadcasted_iota(jnp.int32, shape, axis))


def lanes(shape: tuple[int, ...]) -> Array:
    """For each element of a vector or a tile, its thread's place in the warp."""
    if len(shape) == 1:
        return iota(shape) & 31
    return (iota(shape, 0) & 7) * 4 + ((iota(shape, 1) >> 3) & 3)


def full(shape: tuple[int, ...], value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    return laid_out(jnp.full(shape, value, dtype))


def across(values: Array) -> Array:
    """Spreads one value a chunk across that chunk's tokens."""
    return laid_out(lax.broadcast_in_dim(values, (TILE, CHUNK), (0,)))


def pick(values: Array, index: Array) -> Array:
    """One element of an int32 or float32 vector, in every thread; 0 if there is none."""
    # A warp adds integers in one instruction.
    bits = lax.bitcast_convert_type(values, jnp.int32)
    chosen = jnp.sum(jnp.where(iota(values.size) == index, bits, 0))
    return lax.bitcast_convert_type(chosen, values.dtype)


def cond(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, with results in one layout. Mosaic lowers `if_false` twice: keep it short."""
    return lax.cond(
        condition,
        lambda: jax.tree.map(laid_out, if_true()),
        lambda: jax.tree.map(laid_out, if_false()),
    )
