"""Tools for draft trees: merging paths, compacting a cache, printing, and other libraries' masks.

Merging joins the nodes that spell the same tokens, so that the target runs each prefix once.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import flag, per_row, require, setting, static_int
from jaxspec.core.jax_utils.modes import jit, standard_promotion
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import append, check_batch_first, gather
from jaxspec.core.model import Block
from jaxspec.core.tree import DraftTree, check_tree, has_children
from jaxspec.core.types import BoolArrayLike, IntArrayLike, IntLike, PerRowBool, PerRowInt
from jaxspec.core.verifier import Verdict

T = TypeVar("T")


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
    """Keeps the first of each set of nodes with the same tokens from the root, and renumbers."""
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


@pytree
@dataclass(frozen=True)
class ExplicitDrafts:
    """`K` paths of `M` tokens a row, as a tree of up to `N = 1 + K (M - 1)` distinct nodes.

    Attributes:
        tree: The flat tokens, numbered path by path, with their parents and count.
        indices: The node that each token of each path became; -1 past a path's length.
        positions: Each node's index in its sequence.
    """

    tree: DraftTree
    indices: Int[Array, "B K M"]
    positions: Int[Array, "B N"]

    @staticmethod
    def from_paths(
        paths: IntArrayLike, root_position: PerRowInt, lengths: PerRowInt | None = None
    ) -> "ExplicitDrafts":
        """Merges the prefixes that paths share.

        Args:
            paths: `[B, K, M]`. Each path starts with its row's last token, the root.
            root_position: A scalar or `[B]`: the number of tokens before the root.
            lengths: The tokens in each path, root included: a scalar, `[B]` or `[B, K]`.
        """
        start = setting("root_position", root_position, int)
        require("root_position", start, lambda n: n >= 0, "at least 0")
        tree, indices = merge_paths(paths, lengths)
        start = per_row("root_position", start, tree.num_nodes.shape)
        return ExplicitDrafts(tree, indices, start[:, None] + tree.depths)

    @property
    def block(self) -> Block:
        """The tokens, positions and ancestor masks, for `Model.forward`."""
        return Block(self.tree.tokens, self.positions, self.tree.mask)

    def packed(self) -> tuple[Int[Array, " BN"], Int[Array, " BN"], Int[Array, " B1"]]:
        """All rows' tokens and positions without gaps, then -1; and `[B + 1]` offsets into them."""
        in_use = self.tree.in_use.ravel()
        slots = jnp.where(in_use, jnp.cumsum(in_use) - 1, in_use.size)
        tokens, positions = (
            jnp.full(in_use.size, -1, jnp.int32).at[slots].set(values.ravel(), mode="drop")
            for values in (self.tree.tokens, self.positions)
        )
        offsets = jnp.cumulative_sum(self.tree.num_nodes, dtype=jnp.int32, include_initial=True)
        return tokens, positions, offsets

    def best_path(self, verdict: Verdict) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
        """The first path that holds all accepted drafts, and their number plus one for the root.

        Args:
            verdict: From `verify_match` on `tree`. An inactive row gets path 0 and length 0.
        """
        if not isinstance(verdict, Verdict):
            raise TypeError(f"verdict must be a Verdict; got {type(verdict).__name__}")
        if verdict.path.shape != (shape := self.indices[:, 0].shape):
            raise ValueError(f"verdict must have a path of shape {shape}; got {verdict.path.shape}")
        last = gather(verdict.path, verdict.num_accepted)
        passes_through = (
            jnp.any(self.indices == last[:, None, None], axis=-1) & (last >= 0)[:, None]
        )
        return jnp.argmax(passes_through, axis=1), verdict.num_emitted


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


def format_tree(
    tree: DraftTree,
    verdict: Verdict | None = None,
    *,
    row: IntLike = 0,
    decode: Callable[[list[int]], str] | None = None,
) -> str:
    """One row's tree, a node a line, with `*` on the accepted path and `->` before the last draw.

    Args:
        tree: A `DraftTree`, not traced.
        verdict: Its `Verdict`, if any.
        row: Which row of the batch.
        decode: Such as a tokenizer's `decode`, to show text rather than ids.
    """
    check_tree(tree)
    if verdict is not None and not isinstance(verdict, Verdict):
        raise TypeError(f"verdict must be a Verdict or None; got {type(verdict).__name__}")
    row = static_int("row", row, 0, len(tree.tokens) - 1)
    tokens, parents = np.asarray(tree.tokens)[row], np.asarray(tree.parents)[row]
    size = min(int(tree.num_nodes[row]), len(tokens))

    def show(token: IntLike) -> str:
        return str(token) if decode is None else repr(decode([int(token)]))

    marks = {}
    if verdict is not None:
        path = [node for node in np.asarray(verdict.path)[row].tolist() if node >= 0]
        marks = dict.fromkeys(path, " *")
        if path:
            marks[path[-1]] += f" -> {show(np.asarray(verdict.tokens)[row, len(path) - 1])}"

    def lines(node: int, branch: str, indent: str) -> Iterator[str]:
        yield branch + show(tokens[node]) + marks.get(node, "")
        children = [child for child in range(node + 1, size) if parents[child] == node]
        for child in children:
            fork, trunk = ("└─ ", "   ") if child == children[-1] else ("├─ ", "│  ")
            yield from lines(child, indent + fork, indent + trunk)

    return "\n".join(lines(0, "", "")) if size > 0 else ""


_WORD_BITS = 32


@standard_promotion
def pack_mask(mask: BoolArrayLike) -> Int[Array, "... W"]:
    """Packs booleans `[..., N]` into int32 words: column `j` is bit `j % 32` of word `j // 32`."""
    mask = _at_least_1d("mask", mask, bool)
    *rows, size = mask.shape
    words = -(-size // _WORD_BITS)
    padded = jnp.pad(mask, [(0, 0)] * len(rows) + [(0, words * _WORD_BITS - size)])
    bits = padded.reshape(*rows, words, _WORD_BITS).astype(jnp.int32)
    return jnp.sum(bits << jnp.arange(_WORD_BITS, dtype=jnp.int32), axis=-1, dtype=jnp.int32)


@standard_promotion
def unpack_mask(words: IntArrayLike, size: IntLike) -> Bool[Array, "... N"]:
    """The first `size` columns of a mask that `pack_mask` packed."""
    words = _at_least_1d("words", words, int)
    columns = jnp.arange(static_int("size", size, 0, words.shape[-1] * _WORD_BITS))
    return (words[..., columns // _WORD_BITS] >> columns % _WORD_BITS) & 1 == 1


@standard_promotion
def parents_from_positions(positions: IntArrayLike) -> Int[Array, "B N"]:
    """The parents of nodes listed depth first, from their position ids `[B, N]`.

    A node's parent is the nearest earlier node with a smaller position, or -1 if there is none.
    Concrete positions are checked to be exactly one past their parents'.
    """
    positions = jnp.asarray(setting("positions", positions, int))
    if positions.ndim != 2 or positions.shape[1] == 0:
        raise ValueError(f"positions must have shape [B, N] with N >= 1; got {positions.shape}")
    parents = nearest_smaller(positions)
    steps = jnp.where(parents >= 0, positions - gather(positions, parents), 1)
    require("each step from a parent's entry in positions", steps, lambda n: n == 1, "1")
    return parents


def mask_from_positions(positions: IntArrayLike) -> Bool[Array, "B N N"]:
    """Which nodes are each node's ancestors, or itself, under `parents_from_positions`."""
    return _ancestors(parents_from_positions(positions))


@jit
def nearest_smaller(values: Int[Array, "B N"]) -> Int[Array, "B N"]:
    """The index of the last smaller value before each one, or -1."""
    index = jnp.arange(values.shape[1], dtype=jnp.int32)
    smaller = (values[:, None] < values[..., None]) & (index < index[:, None])
    return jnp.max(jnp.where(smaller, index, -1), axis=-1)


@jit
def _ancestors(parents: Int[Array, "B N"]) -> Bool[Array, "B N N"]:
    # In a depth-first listing, a subtree ends at the first node that hangs from above it.
    index = jnp.arange(parents.shape[1])
    leaves_subtree = (index[:, None] > index) & (parents[..., None] < index)
    return (index[:, None] >= index) & (jnp.cumsum(leaves_subtree, axis=1) == 0)


def _at_least_1d(name: str, value: object, kind: type) -> Array:
    array = jnp.asarray(setting(name, value, kind))
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis; got a scalar")
    return array
