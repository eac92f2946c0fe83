"""Every draft is a tree: a chain has one path, and plain decoding is the root alone."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row, static_int
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import MAX_DEPTH, MAX_NODES
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import PerRowInt, PyTree


@pytree
@dataclass(frozen=True)
class DraftTree:
    """Up to `N` nodes a row. Node 0, the root, is the sequence's last token.

    Attributes:
        tokens: Each node's token.
        parents: Each node's parent, which comes before it; -1 for the root.
        num_nodes: How many nodes each row uses, the root included. The rest are ignored, and a
            row with none is inactive.
        max_depth: A static bound on the number of drafts along a path.
        logits: Only for drafts that were sampled, with siblings in the order drawn and none pruned
            by value: `logits[b, n]` are those from which node `n`'s children were drawn. Leaves
            at the end may be left out.
        params: The parameters of those draws, `[B]` or `[B, M]`, if not the target's.
        scratch: Whatever the drafter wants back in `update`.
        is_chain: Whether each node's parent is the node before it; set by `chain`.
    """

    tokens: Int[Array, "B N"]
    parents: Int[Array, "B N"]
    num_nodes: Int[Array, " B"]
    max_depth: int = field(metadata={"static": True})
    logits: Float[Array, "B M V"] | None = None
    params: SamplingParams | None = None
    scratch: PyTree = None
    is_chain: bool = field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        shapes = tuple(map(jnp.shape, (self.tokens, self.parents, self.num_nodes)))
        if len(shapes[0]) != 2 or shapes[1:] != (shapes[0], shapes[0][:1]):
            raise ValueError(
                f"tokens, parents and num_nodes must have shapes [B, N], [B, N] and [B]; "
                f"got {shapes}"
            )
        static_int("the number of nodes", shapes[0][1], 1, MAX_NODES)
        static_int("max_depth", self.max_depth, 0, MAX_DEPTH)

    @staticmethod
    def chain(
        root: Int[Array, " B"],
        drafts: Int[Array, "B K"] | None = None,
        num_drafts: PerRowInt | None = None,
        *,
        logits: Float[Array, "B K V"] | None = None,
        params: SamplingParams | None = None,
        scratch: PyTree = None,
    ) -> "DraftTree":
        """The tree with one path: `root`, then the first `num_drafts` of `drafts`."""
        tokens = root[:, None] if drafts is None else jnp.column_stack([root, drafts])
        depth = tokens.shape[1] - 1
        count = per_row("num_drafts", depth if num_drafts is None else num_drafts, root.shape)
        parents = jnp.broadcast_to(jnp.arange(-1, depth, dtype=jnp.int32), tokens.shape)
        num_nodes = 1 + jnp.clip(count, 0, depth).astype(jnp.int32)
        return DraftTree(tokens, parents, num_nodes, depth, logits, params, scratch, is_chain=True)

    @property
    def in_use(self) -> Bool[Array, "B N"]:
        """Which nodes are among their row's `num_nodes`."""
        return jnp.arange(self.tokens.shape[1]) < self.num_nodes[:, None]

    @property
    def depths(self) -> Int[Array, "B N"]:
        """Each node's number of ancestors."""
        return jnp.sum(self._upwards() >= 0, axis=-1, dtype=jnp.int32) - 1

    @property
    def mask(self) -> Bool[Array, "B N N"]:
        """`mask[b, n, m]` is whether `m` is `n` or one of its ancestors."""
        return jnp.any(self._upwards()[..., None] == jnp.arange(self.tokens.shape[1]), axis=2)

    @property
    def lineages(self) -> Int[Array, "B N K1"]:
        """The nodes from the root down to each node, then -1: `[B, N, max_depth + 1]`."""
        steps_up = self.depths[..., None] - jnp.arange(self.max_depth + 1)
        nodes = jnp.take_along_axis(self._upwards(), jnp.maximum(steps_up, 0), axis=-1)
        return jnp.where(steps_up >= 0, nodes, -1)

    def _upwards(self) -> Int[Array, "B N K1"]:
        """Each node, its parent, its grandparent and so on, then -1."""
        nodes = jax.lax.broadcasted_iota(jnp.int32, self.tokens.shape, 1)
        if self.is_chain:
            return jnp.maximum(nodes[..., None] - jnp.arange(self.max_depth + 1), -1)
        parents = jnp.where(self.in_use & (self.parents < nodes), self.parents, -1)
        generations = [nodes]
        for _ in range(self.max_depth):
            below = generations[-1]
            generations.append(jnp.where(below >= 0, gather(parents, below), -1))
        return jnp.stack(generations, axis=-1)


def has_children(tree: DraftTree, nodes: Int[Array, "B M"]) -> Bool[Array, "B M"]:
    """Whether a draft follows each of `nodes`."""
    is_child = (tree.parents[:, None] == nodes[..., None]) & tree.in_use[:, None]
    return jnp.any(is_child, axis=-1) & (nodes >= 0)


def check_tree(tree: object) -> None:
    """Raises TypeError unless the argument `tree` is a `DraftTree`."""
    if not isinstance(tree, DraftTree):
        raise TypeError(f"tree must be a DraftTree; got {type(tree).__name__}")
