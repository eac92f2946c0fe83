"""One step for candidate paths that were drafted elsewhere, for use in your own loop."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Block
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import IntArrayLike, PerRowInt
from jaxspec.core.verifier import Verdict
from jaxspec.speculation.merging import merge_paths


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
