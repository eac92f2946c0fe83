"""Fixed trees of ranked guesses, as Medusa and Token Recycling draft them.

A node is a rank tuple: `(1, 0)` is head 0's second guess, then head 1's first.
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxspec.core.checks import require, setting, static_int
from jaxspec.core.drafter import DraftContext
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import MAX_NODES
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import FloatArrayLike, IntLike

RankTuples: TypeAlias = tuple[tuple[int, ...], ...]
"""A tree's drafts, each as the ranks of the guesses that lead to it."""


class TreeLayout(NamedTuple):
    """A tree's parents, root included, and the head and rank that give each draft's token."""

    parents: np.ndarray
    heads: np.ndarray
    ranks: np.ndarray

    @staticmethod
    def of(tree: RankTuples) -> "TreeLayout":
        """The layout of a tree from `as_rank_tuples`."""
        nodes = {path: node for node, path in enumerate([(), *tree])}
        return TreeLayout(
            parents=np.array([-1, *(nodes[path[:-1]] for path in tree)], np.int32),
            heads=np.array([len(path) - 1 for path in tree], np.int32),
            ranks=np.array([path[-1] for path in tree], np.int32),
        )


def best_medusa_tree(accuracy: FloatArrayLike, num_nodes: IntLike) -> list[tuple[int, ...]]:
    """The tree with the most accepted drafts to expect, if the heads hit independently.

    Args:
        accuracy: `[heads, ranks]`: how often each guess of each head is right, as in
            `MedusaHeads.accuracy`.
        num_nodes: The size of the tree, root included.
    """
    accuracy = np.asarray(setting("accuracy", accuracy, float), np.float64)
    if accuracy.ndim != 2 or not accuracy.size:
        raise ValueError(f"accuracy must have shape [heads, ranks]; got {accuracy.shape}")
    require("accuracy", accuracy, lambda share: (share >= 0) & (share <= 1), "from 0 to 1")
    num_heads, num_ranks = accuracy.shape
    full = sum(num_ranks**depth for depth in range(num_heads + 1))
    num_nodes = static_int("num_nodes", num_nodes, 2, min(full, MAX_NODES))
    # No node is likelier than its parent, so taking the likeliest in reach is optimal.
    chosen: list[tuple[int, ...]] = []
    frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    while len(chosen) < num_nodes:
        negated_chance, path = heapq.heappop(frontier)
        chosen.append(path)
        for rank, share in enumerate(accuracy[len(path)] if len(path) < num_heads else ()):
            heapq.heappush(frontier, (negated_chance * share, (*path, rank)))
    return list(as_rank_tuples(chosen[1:]))


def as_rank_tuples(tree: object) -> RankTuples:
    """A checked tree in the order of its nodes: by depth, then by ranks."""
    if not isinstance(tree, Sequence) or not all(isinstance(path, list | tuple) for path in tree):
        raise TypeError(
            f"tree must be a node count or rank tuples, as in [(0,), (0, 1)]; got {tree!r:.80}"
        )
    static_int("the number of rank tuples in tree", len(tree), 1, MAX_NODES - 1)
    paths: set[tuple[int, ...]] = set()
    for given in sorted(tree, key=len):
        path = tuple(static_int("each rank in tree", rank, 0, 2**31 - 1) for rank in given)
        if not path or path in paths:
            raise ValueError(f"tree must list each draft once, and not the root; got {path}")
        if len(path) > 1 and path[:-1] not in paths:
            raise ValueError(f"tree must hold each node's parent; got {path} without {path[:-1]}")
        paths.add(path)
    return tuple(sorted(paths, key=lambda path: (len(path), path)))


def amended_tree(context: DraftContext, tree: DraftTree) -> DraftTree:
    """`tree`, with the tokens that a constraint forces along each node's own path."""
    paths = gather(tree.tokens, tree.lineages[..., 1:])
    amended = context.amend(paths)
    if amended is paths:
        return tree
    own = jnp.take_along_axis(amended, jnp.maximum(tree.depths - 1, 0)[..., None], axis=-1)
    return replace(tree, tokens=jnp.where(tree.depths > 0, own[..., 0], tree.tokens))
