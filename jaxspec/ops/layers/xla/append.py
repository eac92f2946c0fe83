"""Writes chosen nodes into a cache, with a scatter for each array."""

from collections.abc import Sequence

import jax
from jaxtyping import Array

from jaxspec.core.jax_utils.rows import gather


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
