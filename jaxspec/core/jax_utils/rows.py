"""Row by row operations on arrays and pytrees whose first axis is the batch."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import jit_is_disabled
from jaxspec.core.types import PyTree

T = TypeVar("T")


@jit_on_mesh(["tree", "index"], inline=True)
def gather(tree: T, index: Int[Array, "B ..."]) -> T:
    """`leaf[b, index[b]]` of every leaf. Indices out of range read the nearest entry."""

    def take(leaf: Array) -> Array:
        return jax.vmap(lambda row, i: row[i])(leaf, jnp.clip(index, 0, leaf.shape[1] - 1))

    return jax.tree.map(take, tree)


@jit_on_mesh()
def take_row(tree: T, row: int | Array) -> T:
    """One row of every leaf, as a batch of one."""
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, row, 1), tree)


def put(rows: Array, index: Int[Array, "..."], values: Array | float) -> Array:
    """Writes `values` at `index`, along its last axis, skipping indices past the end.

    Unlike `jnp.put_along_axis`, this keeps each row's indices on the device that has the row.
    """

    def write(row: Array, index: Array, values: Array) -> Array:
        return row.at[index].set(values, mode="drop")

    for _ in index.shape[:-1]:
        write = jax.vmap(write)
    return write(rows, index, jnp.full(index.shape + rows.shape[index.ndim :], values, rows.dtype))


def append(buffer: Array, start: Int[Array, " B"], block: Array, count: Int[Array, " B"]) -> Array:
    """Writes `block[b, :count[b]]` into `buffer[b]` from `start[b]` on."""
    offsets = jnp.arange(block.shape[1])
    index = jnp.where(offsets < count[:, None], start[:, None] + offsets, buffer.shape[1])
    return put(buffer, index, block)


def select(rows: Bool[Array, "..."], new: T, old: T) -> T:
    """`new` in the chosen rows and `old` in the others. A leaf that both share is not copied."""

    def choose(changed: Array, kept: Array) -> Array:
        if changed is kept:
            return kept
        return jnp.where(jnp.expand_dims(rows, range(rows.ndim, kept.ndim)), changed, kept)

    return jax.tree.map(choose, new, old)


def count_leading(flags: Bool[Array, "B K"]) -> Int[Array, " B"]:
    """How many of each row's flags are true before its first false one."""
    size = flags.shape[1]
    return jnp.where(flags, size, jnp.arange(size)).min(axis=1, initial=size)


def flatten_rows(tree: T, rows: tuple[int, ...]) -> T:
    """Joins the leading axes of every leaf, whose shape is `rows`, into one."""
    return jax.tree.map(lambda x: x.reshape(math.prod(rows), *x.shape[len(rows) :]), tree)


def unflatten_rows(tree: T, rows: tuple[int, ...]) -> T:
    """Undoes `flatten_rows`."""
    return jax.tree.map(lambda x: x.reshape(rows + x.shape[1:]), tree)


def map_nodes(function: Callable[..., T], *trees: PyTree) -> T:
    """`function`, mapped over axis 1 of every leaf.

    Under `jax.disable_jit` it is a Python loop, so that a processor sees values and not tracers.
    """
    if not jit_is_disabled():
        return jax.vmap(function, in_axes=1, out_axes=1)(*trees)
    results = [
        function(*jax.tree.map(lambda leaf, node=node: leaf[:, node], trees))
        for node in range(jax.tree.leaves(trees)[0].shape[1])
    ]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis=1), *results)


def check_batch_first(name: str, tree: PyTree, batch_size: int) -> None:
    """Raises unless every leaf is an array with one entry a row."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.shape(leaf)[:1] != (batch_size,):
            raise ValueError(
                f"every leaf of {name} must have the batch, {batch_size}, as its first axis; "
                f"got shape {jnp.shape(leaf)} at {jax.tree_util.keystr(path) or 'the top'}"
            )
