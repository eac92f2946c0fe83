"""Merges the nodes of a draft that spell the same tokens, so that the target runs each once."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import flag, per_row, require, setting
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import IntArrayLike, PerRowBool, PerRowInt
from jaxspec.speculation.inputs import check_tree


class MergedTree(NamedTuple):
    """A tree in which no two siblings hold the same token.

    Attributes:
        tree: As wide as the input. Unused nodes have token 0 and parent -1.
        indices: The node of `tree` that each entry of the input became, or -1 if it was left out.
    """

    tree: DraftTree
    indices: Int[Array, "B ..."]


def merge_prefixes(
    tree: DraftTree, *, keep: PerRowBool | None = None, depth_first: bool = False
) -> MergedTree:
    """Merges the nodes that have the same tokens all the way from the root.

    The result has no `logits`: merged drafts no longer follow the distribution they came from.

    Args:
        tree: A `DraftTree`.
        keep: `[B, N]` booleans. A false node is left out, with its descendants.
        depth_first: Whether to list each node's descendants right after it. By default, nodes
            stay in the order of their first appearance; siblings do so either way.
    """
    check_tree(tree)
    keep = per_row("keep", setting("keep", True if keep is None else keep, bool), tree.tokens.shape)
    bare = DraftTree(tree.tokens, tree.parents, tree.num_nodes, tree.max_depth)
    return _merge(bare, keep, flag("depth_first", depth_first))


def merge_paths(paths: IntArrayLike, lengths: PerRowInt | None = None) -> MergedTree:
    """The tree of candidate paths, its nodes numbered path by path. `indices` is `[B, K, M]`.

    Args:
        paths: `[B, K, M]`: `K` paths of `M` tokens, each of which starts with its row's root.
        lengths: The tokens in each path, root included: a scalar, `[B]` or `[B, K]`.
    """
    paths = jnp.asarray(setting("paths", paths, int))
    if paths.ndim != 3 or 0 in paths.shape[1:]:
        raise ValueError(f"paths must have shape [B, K, M] with K, M >= 1; got {paths.shape}")
    batch_size, count, size = paths.shape
    require("paths", paths[..., 0], lambda x: x == x[:, :1], "led by one root in each row")
    lengths = setting("lengths", size if lengths is None else lengths, int)
    require("lengths", lengths, lambda n: (n >= 0) & (n <= size), f"from 0 to M = {size}")
    return _merge_paths(paths, per_row("lengths", lengths, (batch_size, count)))


@jit
def _merge_paths(paths: Int[Array, "B K M"], lengths: Int[Array, "B K"]) -> MergedTree:
    batch_size, count, size = paths.shape
    drafts = 1 + jnp.arange(count * (size - 1), dtype=jnp.int32).reshape(count, size - 1)
    nodes = jnp.pad(drafts, ((0, 0), (1, 0)))
    inside = jnp.arange(size) < lengths[..., None]

    def flatten(root: Array, values: Array) -> Array:
        return jnp.column_stack([root, values[..., 1:].reshape(batch_size, drafts.size)])

    tokens = flatten(paths[:, 0, 0], paths)
    parents = jnp.broadcast_to(jnp.append(-1, nodes[:, :-1]), tokens.shape)
    tree = DraftTree(tokens, parents, jnp.full(batch_size, tokens.shape[1]), size - 1)
    merged = _merge(tree, flatten(inside.any(axis=(1, 2)), inside), False)
    return MergedTree(merged.tree, jnp.where(inside, merged.indices[:, nodes], -1))


@functools.partial(jit, static_argnames="depth_first")
def _merge(tree: DraftTree, keep: Bool[Array, "B N"], depth_first: bool) -> MergedTree:
    nodes, lineages = jnp.arange(tree.tokens.shape[1]), tree.lineages
    on_path = lineages >= 0
    kept = tree.in_use & (lineages[..., 0] == 0) & jnp.all(gather(keep, lineages) | ~on_path, -1)

    spelling, depths = jnp.where(on_path, gather(tree.tokens, lineages), 0), on_path.sum(axis=-1)
    same = jnp.all(spelling[:, :, None] == spelling[:, None], axis=-1)
    same &= (depths[:, :, None] == depths[:, None]) & kept[:, None]
    first = jnp.argmax(same, axis=-1)
    survives = kept & (first == nodes)

    if depth_first:
        columns = jnp.moveaxis(jnp.where(on_path, gather(first, lineages), -1), -1, 0)
        order = jnp.lexsort([*columns[::-1], ~survives])
        ranks = jnp.argsort(order)
    else:
        ranks = jnp.cumsum(survives, axis=1) - 1
        order = jnp.argmax(ranks[:, None] == nodes[:, None], axis=-1)

    indices = jnp.where(kept, gather(ranks, first), -1).astype(jnp.int32)
    num_nodes = survives.sum(axis=1, dtype=jnp.int32)
    in_use = nodes < num_nodes[:, None]
    tokens = jnp.where(in_use, gather(tree.tokens, order), 0)
    parents = jnp.where(in_use & (nodes > 0), gather(indices, gather(tree.parents, order)), -1)
    return MergedTree(DraftTree(tokens, parents, num_nodes, tree.max_depth), indices)
