"""Drafting with Medusa heads: a fixed tree of each head's best guesses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import concrete, per_row, require, setting, static_int
from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.limits import MAX_NODES
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import AnyArray, IntLike, PerRowInt
from jaxspec.drafters.shared.hidden_states import blank_hidden, last_hidden
from jaxspec.drafters.shared.medusa_tree import (
    TreeLayout,
    amended_tree,
    as_rank_tuples,
    best_medusa_tree,
)
from jaxspec.drafters.shared.sampled import best_tokens
from jaxspec.drafters.shared.settings import static

if TYPE_CHECKING:
    from jaxspec.models.drafting.heads import MedusaHeads

# The default of `active_nodes`. The tree's own size would cut off a larger tree after `replace`.
_ALL_NODES = MAX_NODES


class _MedusaState(NamedTuple):
    hidden: Float[Array, "B D"]
    active_nodes: Int[Array, " B"]


@pytree
@dataclass(frozen=True)
class MedusaDrafter:
    """Fills a tree with the best guesses of `MedusaHeads`, all in one pass.

    Attributes:
        heads: Made for the target.
        tree: Rank tuples, in any order: `(1, 0)` is head 0's second guess, then head 1's first.
            Or a node count, root included, for the best tree by the heads' measured accuracy.
        active_nodes: A scalar or `[B]`: how many nodes a request uses, root included, counted by
            depth and then by ranks. By default all; with 1, a request drafts nothing.
    """

    heads: "MedusaHeads"
    tree: tuple[tuple[int, ...], ...] = static(16)
    active_nodes: int | AnyArray | None = None

    reads_prompt_states = False

    if TYPE_CHECKING:

        def __init__(
            self,
            heads: "MedusaHeads",
            tree: IntLike | Sequence[Sequence[IntLike]] = 16,
            active_nodes: PerRowInt | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        from jaxspec.models.drafting import heads  # Late: `import jaxspec` loads no Flax.

        if not isinstance(self.heads, heads.MedusaHeads):
            raise TypeError(f"heads must be MedusaHeads; got {type(self.heads).__name__}")
        is_count = isinstance(self.tree, int | np.integer)
        vars(self)["tree"] = as_rank_tuples(self._best_tree() if is_count else self.tree)
        if self.max_depth > self.heads.num_heads:
            raise ValueError(
                f"tree must be no deeper than the {self.heads.num_heads} heads; got {self.tree[-1]}"
            )
        highest = max(path[-1] for path in self.tree)
        static_int("each rank in tree", highest, 0, self.heads.profile.vocab_size - 1)
        size = len(self.tree) + 1
        count = _ALL_NODES if self.active_nodes is None else self.active_nodes
        count = vars(self)["active_nodes"] = setting("active_nodes", count, int)

        def fits(count: np.ndarray) -> np.ndarray | np.bool_:
            return (count == _ALL_NODES) | (count >= 1) & (count <= size)

        require("active_nodes", count, fits, f"from 1 to {size}")

    @property
    def max_depth(self) -> int:
        return len(self.tree[-1])

    def shortened(self, length: int) -> "MedusaDrafter":
        """The same drafter with fewer drafts in a path, for `Adaptive`."""
        tree = [path for path in self.tree if len(path) <= length]
        return replace(self, tree=tree, active_nodes=None)  # The state holds each row's count.

    def init(self, target: Model, sequences: Sequences) -> _MedusaState:
        self.heads.profile.check_sizes("heads", target)
        count = per_row("active_nodes", self.active_nodes, sequences.lengths.shape, jnp.int32)
        return _MedusaState(blank_hidden(target, sequences), jnp.clip(count, 1, len(self.tree) + 1))

    def prefill(self, state: _MedusaState, target: Model, seen: TargetPass) -> _MedusaState:
        return state._replace(hidden=last_hidden(state.hidden, seen))

    def propose(self, state: _MedusaState, context: DraftContext) -> DraftTree:
        target, layout = context.target, TreeLayout.of(self.tree)
        guesses = self.heads(state.hidden, target.embed(context.root))[:, : self.max_depth]
        logits = target.head(guesses)[..., : target.vocab_size]
        best = jnp.maximum(best_tokens(logits, int(layout.ranks.max()) + 1, context.backend), 0)
        tokens = jnp.column_stack([context.root, best[:, layout.heads, layout.ranks]])
        parents = jnp.broadcast_to(layout.parents, tokens.shape)
        count = jnp.minimum(state.active_nodes, tokens.shape[1])
        return amended_tree(context, DraftTree(tokens, parents, count, self.max_depth))

    def update(
        self, state: _MedusaState, target: Model, tree: DraftTree, seen: TargetPass
    ) -> _MedusaState:
        return self.prefill(state, target, seen)

    def _best_tree(self) -> list[tuple[int, ...]]:
        """The best tree for the node count in `tree`, by the heads' measured accuracy."""
        accuracy = concrete(self.heads.accuracy[...])
        if accuracy is None or not accuracy.any():
            raise ValueError(
                "tree must be rank tuples if the heads are traced or have no measured accuracy; "
                f"got {self.tree}"
            )
        size = static_int("tree", self.tree, 2)
        return best_medusa_tree(accuracy[:, : self.heads.profile.vocab_size], size)
