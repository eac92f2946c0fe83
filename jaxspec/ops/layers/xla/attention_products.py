"""Attention's two products, for `R` queries to each head of `K` keys.

A matrix product needs its operands in memory, so pages, a part of a row and int8 would be copied
first. For few queries, `fuse` writes the products as sums instead. XLA fuses those with whatever
gathers, cuts or widens the keys, and so reads the cache once, where it lies.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.xla.linear import contract

# On a CPU, a product of fewer terms takes less time than the call of a matrix library.
_FEW_TERMS = 2**14
_FEW_QUERIES = 8
# A sum is taken in two steps. The first is so short that the compiler unrolls it, and can then use
# vectors along the last axis.
_STEP = 8


def key_products(
    queries: Float[Array, "B H R D"], keys: Float[Array, "B H K D"], *, fuse: bool
) -> Float[Array, "B H R K"]:
    """`queries @ keys.mT`, in float32."""
    if _is_tiny(queries, keys):
        return (_wide(queries, keys)[..., None, :] * keys[:, :, None]).sum(axis=4)
    if not (fuse and _can_fuse(queries)):
        return contract("bhrd,bhkd->bhrk", queries, keys)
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
    batch, heads, _, size = values.shape
    split = weights.reshape(*weights.shape[:3], -1, _STEP, 1)
    return _fused(split, values.reshape(batch, heads, -1, _STEP, size), last_step=2)


def _is_tiny(rows: Array, entries: Array) -> bool:
    return on_cpu() and rows.shape[2] * entries.size <= _FEW_TERMS


def _can_fuse(rows: Array) -> bool:
    return on_cpu() and rows.shape[2] <= _FEW_QUERIES and rows.shape[3] % _STEP == 0


def _wide(rows: Array, entries: Array) -> Array:
    """In float32, but rounded as a matrix product would have them."""
    return rows.astype(entries.dtype).astype(jnp.float32)


def _fused(rows: Array, entries: Array, last_step: int) -> Array:
    """Each of the `R` rows times `entries`, summed over axis 3 and then over axis `last_step`."""
    if rows.shape[2] == 1:  # A CPU would hand a single sum to a library, which fuses no gather.
        return _fused(jnp.repeat(rows, 2, axis=2), entries, last_step).mean(axis=2, keepdims=True)
    # The barrier keeps what made the rows out of the inner loop.
    rows = jax.lax.optimization_barrier(_wide(rows, entries))
    terms = [row * entries.astype(jnp.float32) for row in jnp.unstack(rows, axis=2)]
    return jnp.stack(_sums(_sums(terms, 3), last_step), axis=2)


def _sums(terms: Sequence[Array], axis: int) -> Sequence[Array]:
    """Each one's sum over `axis`. As one reduction, they read their common operand once."""

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [*map(jnp.add, left, right)]

    return jax.lax.reduce([*terms], [np.float32(0)] * len(terms), add, (axis,))
