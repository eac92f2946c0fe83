"""What the kernel and its twin both take, and the layouts that they work in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.model import Block
from jaxspec.models.kv_cache import LayerCache, PendingKV


class Operands(NamedTuple):
    query: Array
    sink_query: Array | None
    own: PendingKV
    pending: PendingKV | None
    cache: LayerCache
    block: Block

    def nodes(self) -> PendingKV:
        """The pending nodes, then the block's own."""
        if self.pending is None:
            return self.own
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), self.pending, self.own)


def group(query: Array, num_kv_heads: int) -> Array:
    """`[B, N, heads, D]` as `[B, num_kv_heads, R, D]`, with `R` running over heads, then nodes."""
    return query.swapaxes(1, 2).reshape(len(query), num_kv_heads, -1, query.shape[-1])


def ungroup(output: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `group`, for a query of this shape."""
    batch, count, heads, head_dim = shape
    return output.reshape(batch, heads, count, head_dim).swapaxes(1, 2)


def by_head(nodes: PendingKV) -> tuple[Array, Array]:
    """Keys and values `[B, H, N, D]`."""
    keys, values = nodes.keys.swapaxes(1, 2), nodes.values.swapaxes(1, 2)
    # 0 * NaN is NaN, so a bad value's damage moves to its key, where the mask can stop it.
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
