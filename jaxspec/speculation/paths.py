"""Paths through a draft tree: all of them, and what a cache keeps of the accepted one."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.checks import per_row, require, setting, static_int
from jaxspec.core.jax_utils.modes import jit, standard_promotion
from jaxspec.core.jax_utils.rows import append, check_batch_first, gather
from jaxspec.core.tree import DraftTree, has_children
from jaxspec.core.types import IntArrayLike, IntLike, PerRowInt
from jaxspec.speculation.inputs import check_tree

T = TypeVar("T")


def leaf_paths(tree: DraftTree) -> Int[Array, "B N K1"]:
    """The nodes from the root to each leaf, left to right. Short paths and spare rows hold -1."""
    check_tree(tree)
    return _leaf_paths(tree)


@jit
def _leaf_paths(tree: DraftTree) -> Int[Array, "B N K1"]:
    nodes = jax.lax.broadcasted_iota(jnp.int32, tree.tokens.shape, 1)
    is_leaf = tree.in_use & ~has_children(tree, nodes)
    paths = jnp.where(is_leaf[..., None], tree.lineages, -1)
    return gather(paths, jnp.lexsort([*jnp.moveaxis(paths, -1, 0)[::-1], ~is_leaf]))


@standard_promotion
def compact_cache(cache: T, start: PerRowInt, path: IntArrayLike, *, axis: IntLike = 1) -> T:
    """Moves the accepted nodes together, in a cache to which a whole tree was written.

    Entry `start + path[t]` goes to `start + t`, so the row's new length is `start` plus the length
    of its path. A `Model` needs none of this: its `commit` stores only the accepted nodes.

    Args:
        cache: Any pytree whose leaves have the batch first.
        start: Where each row's root is stored, with node `n` at `start + n`; a scalar or `[B]`.
        path: `[B, M]`: the accepted nodes, then -1, as in `Verdict.path`.
        axis: The leaves' axis of positions.
    """
    path = jnp.asarray(setting("path", path, int))
    if path.ndim != 2:
        raise ValueError(f"path must have shape [B, M]; got {path.shape}")
    check_batch_first("cache", cache, len(path))
    start = per_row("start", setting("start", start, int), (len(path),))
    require("start", start, lambda n: n >= 0, "at least 0")
    sources = jnp.where(path >= 0, start[:, None] + path, 0)

    def compact(leaf: Array) -> Array:
        entries = jnp.moveaxis(leaf, static_int("axis", axis, 1, leaf.ndim - 1), 1)
        size = entries.shape[1]
        require("start + path", sources, lambda n: n < size, f"below the cache's size, {size}")
        moved = append(entries, start, gather(entries, sources), jnp.sum(path >= 0, axis=1))
        return jnp.moveaxis(moved, 1, int(axis))

    return jax.tree.map(compact, cache)
