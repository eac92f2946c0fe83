"""Attention's two products, for `R` queries to each head of `K` keys.

A matrix product needs its operands in memory, so pages, a part of a row and int8 would be copied
first. For few queries, `fuse` writes the products as sums instead. XLA fuses those with whatever
gathers, cuts or widens the keys, and so reads the cache once, where it lies.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxspec.ops.backend import on_cpu, on_gpu
from jaxspec.ops.layers.xla.linear import contract

# On a CPU, a product of fewer terms takes less time than the call of a matrix library.
_FEW_TERMS = 2**14
_FEW_QUERIES, _FEW_GPU_QUERIES = 8, 4
# A sum is taken in two steps. The first is so short that it is unrolled, and the compiler can then
# use vectors along the last axis.
_STEP, _GPU_STEP = 8, 32


def key_products(
    queries: Float[Array, "B H R D"], keys: Float[Array, "B H K D"], *, fuse: bool
) -> Float[Array, "B H R K"]:
    """`queries @ keys.mT`, in float32."""
    if _is_tiny(queries, keys):
        return (_wide(queries, keys)[..., None, :] * keys[:, :, None]).sum(axis=4)
    if not (fuse and _can_fuse(queries)):
        return contract("bhrd,bhkd->bhrk", queries, keys)
    if on_gpu():  # A warp sums along the last axis well.
        return jnp.stack(_sums(_terms(queries[:, :, :, None], keys), 3), axis=2)
    split = queries.reshape(*queries.shape[:3], 1, _STEP, -1)
    return _fused(split, keys.reshape(*keys.shape[:3], _STEP, -1), last_step=3)


def weighted_values(
    weights: Float[Array, "B H R K"], values: Float[Array, "B H K D"], *, fuse: bool
) -> Float[Array, "B H R D"]:
    """`weights @ values`, in float32."""
    if _is_tiny(weights, values):
        return (_wide(weights, values)[..., None] * values[:, :, None]).sum(axis=3)
    if not (fuse and _can_fuse(weights)):
        return contract("bhrk,bhkd->bhrd", weights, values)
    if on_gpu():
        return _unrolled(weights, values)
    batch, heads, _, size = values.shape
    split = weights.reshape(*weights.shape[:3], -1, _STEP, 1)
    return _fused(split, values.reshape(batch, heads, -1, _STEP, size), last_step=2)


def _is_tiny(rows: Array, entries: Array) -> bool:
    return on_cpu() and rows.shape[2] * entries.size <= _FEW_TERMS


def _can_fuse(rows: Array) -> bool:
    count, size = rows.shape[2:]
    if on_gpu():
        return count <= _FEW_GPU_QUERIES and size % _GPU_STEP == 0
    return on_cpu() and count <= _FEW_QUERIES and size % _STEP == 0


def _wide(rows: Array, entries: Array) -> Array:
    """In float32, but rounded as a matrix product would have them."""
    return rows.astype(entries.dtype).astype(jnp.float32)


def _fused(rows: Array, entries: Array, last_step: int) -> Array:
    """Each of the `R` rows times `entries`, summed over axis 3 and then over axis `last_step`."""
    if rows.shape[2] == 1:  # A CPU would hand a single sum to a library, which fuses no gather.
        return _fused(jnp.repeat(rows, 2, axis=2), entries, last_step).mean(axis=2, keepdims=True)
    return jnp.stack(_sums(_sums(_terms(rows, entries), 3), last_step), axis=2)


def _unrolled(weights: Array, values: Array) -> Array:
    """`weighted_values` for a GPU, whose compiler would transpose them to reduce along the keys."""
    batch, heads, count, _ = weights.shape
    weights = jax.lax.optimization_barrier(_wide(weights, values))
    weights = weights.reshape(batch, heads, count, -1, _GPU_STEP, 1).swapaxes(2, 3)
    terms = weights * values.reshape(batch, heads, -1, 1, _GPU_STEP, values.shape[3])
    steps = functools.reduce(jnp.add, jnp.unstack(terms, axis=4))
    return jax.lax.optimization_barrier(steps).sum(axis=2)


def _terms(rows: Array, entries: Array) -> list[Array]:
    # The barrier keeps what made the rows out of the inner loop.
    rows = jax.lax.optimization_barrier(_wide(rows, entries))
    return [row * entries.astype(jnp.float32) for row in jnp.unstack(rows, axis=2)]


def _sums(terms: Sequence[Array], axis: int) -> Sequence[Array]:
    """Each one's sum over `axis`. As one reduction, they read their common operand once."""

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [*map(jnp.add, left, right)]

    return jax.lax.reduce([*terms], [np.float32(0)] * len(terms), add, (axis,))
