"""What attention's kernel and its twin both take, and the layouts that they work in."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.model import Block


class WindowRule(Protocol):
    """What attention asks of a layer's `Window`."""

    @property
    def sinks(self) -> int: ...

    def reaches(self, query: Array, key: Array) -> Array: ...

    def position(self, slot: Array, length: Array) -> Array: ...


class Nodes(NamedTuple):
    """Keys and values `[B, N, H, D]`, and under a window their positions."""

    keys: Array
    values: Array
    positions: Array | None


class Operands(NamedTuple):
    query: Array
    sink_query: Array | None
    own: Nodes
    pending: Nodes | None
    keys: Array  # The cache's, `[B, H, slots, D]`.
    values: Array
    lengths: Array
    block: Block

    def nodes(self) -> Nodes:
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


def by_head(nodes: Nodes) -> tuple[Array, Array]:
    """Keys and values `[B, H, N, D]`."""
    keys, values = nodes.keys.swapaxes(1, 2), nodes.values.swapaxes(1, 2)
    # 0 * NaN is NaN, so a bad value's damage moves to its key, where the mask can stop it.
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
