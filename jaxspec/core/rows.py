"""Row by row operations on arrays and pytrees whose first axis is the batch."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.mesh import jit_on_mesh

T = TypeVar("T")


@jit_on_mesh(["tree", "index"], inline=True)
def gather(tree: T, index: Int[Array, "B ..."]) -> T:
    """`leaf[b, index[b]]` of every leaf. Indices out of range read the nearest entry."""

    def take(leaf: Array) -> Array:
        return jax.vmap(lambda row, i: row[i])(leaf, jnp.clip(index, 0, leaf.shape[1] - 1))

    return jax.tree.map(take, tree)


def append(buffer: Array, start: Int[Array, " B"], block: Array, count: Int[Array, " B"]) -> Array:
    """Writes `block[b, :count[b]]` into `buffer[b]` from `start[b]` on."""
    offsets = jnp.arange(block.shape[1])
    index = jnp.where(offsets < count[:, None], start[:, None] + offsets, buffer.shape[1])
    write = jax.vmap(lambda row, i, values: row.at[i].set(values, mode="drop"))
    return write(buffer, index, block.astype(buffer.dtype))


def select(rows: Bool[Array, "..."], new: T, old: T) -> T:
    """`new` in the chosen rows and `old` in the others. A leaf that both share is not copied."""

    def choose(changed: Any, kept: Any) -> Any:
        if changed is kept:
            return kept
        return jnp.where(jnp.expand_dims(rows, range(rows.ndim, kept.ndim)), changed, kept)

    return jax.tree.map(choose, new, old)


def check_batch_first(name: str, tree: Any, batch_size: int) -> None:
    """Raises unless every leaf is an array with one entry a row."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.shape(leaf)[:1] != (batch_size,):
            raise ValueError(
                f"every leaf of {name} must have the batch, {batch_size}, as its first axis; "
                f"got shape {jnp.shape(leaf)} at {jax.tree_util.keystr(path) or 'the top'}"
            )
