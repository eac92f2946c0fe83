"""Token Recycling (Luo et al., arXiv 2408.08696): drafts from what the target ranked before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import flag, require, setting, static_int
from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import MAX_DEPTH, MAX_NODES
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import IntArrayLike, IntLike
from jaxspec.drafters.shared.medusa_tree import (
    TreeLayout,
    amended_tree,
    as_rank_tuples,
    best_medusa_tree,
)
from jaxspec.drafters.shared.sampled import best_tokens
from jaxspec.drafters.shared.settings import static
from jaxspec.speculation.trees import merge_prefixes

# A rough guess at how often each rank is right, which shapes the trees that are given by size.
_HIT_RATES = (0.5, 0.14, 0.07, 0.04, 0.03, 0.02, 0.015, 0.01)
_DEEPEST = 6
_MOST_RANKS = 256
# Prefill holds logits for this many positions of each prompt at a time.
_POSITIONS_AT_ONCE = 32


@pytree
@dataclass(frozen=True)
class RecyclingDrafter:
    """Keeps the target's last best guesses after each token, and grows a tree from that table.

    Every node that the target runs, accepted or not, refreshes its token's entry. The drafter's
    state is each row's own table, `[B, V, ranks]`.

    Attributes:
        tree: A node count, root included. Or rank tuples: `(1, 0)` is the root's second successor,
            then that token's first.
        table: `[V, ranks]`: the successors to start from, best first, with -1 for none.
            By default it is empty. See `seeded`.
        from_prompt: Whether to fill in the prompt's tokens during prefill, which runs the target's
            output head over the whole prompt.
    """

    tree: tuple[tuple[int, ...], ...] = static(32)
    table: Array | None = None
    from_prompt: bool = static(True)

    if TYPE_CHECKING:

        def __init__(
            self,
            tree: IntLike | Sequence[Sequence[IntLike]] = 32,
            table: IntArrayLike | None = None,
            from_prompt: bool = True,
        ) -> None: ...

    def __post_init__(self) -> None:
        tree = self.tree
        if isinstance(tree, int | np.integer):
            tree = best_medusa_tree([_HIT_RATES] * _DEEPEST, static_int("tree", tree, 2, MAX_NODES))
        vars(self)["tree"] = as_rank_tuples(tree)
        static_int("the depth of tree", self.max_depth, 1, MAX_DEPTH)
        static_int("each rank in tree", self._ranks - 1, 0, _MOST_RANKS - 1)
        vars(self)["from_prompt"] = flag("from_prompt", self.from_prompt)
        if self.table is not None:
            table = setting("table", self.table, int)
            if jnp.ndim(table) != 2 or table.shape[1] < self._ranks:
                raise ValueError(
                    f"table must have shape [V, ranks], with at least the tree's {self._ranks} "
                    f"ranks; got {jnp.shape(table)}"
                )
            size = len(table)
            require("table", table, lambda t: (t >= -1) & (t < size), f"ids below {size}, or -1")
            vars(self)["table"] = jnp.asarray(table)

    @property
    def max_depth(self) -> int:
        return len(self.tree[-1])

    @property
    def reads_prompt_states(self) -> bool:
        return self.from_prompt

    def seeded(self, tables: IntArrayLike) -> "RecyclingDrafter":
        """A copy that starts from what a run of this drafter learnt.

        Args:
            tables: The run's final `drafter_state`. Each entry comes from the last row that
                changed it.
        """
        tables = jnp.asarray(setting("tables", tables, int))
        if tables.ndim != 3 or (self.table is not None and tables.shape[1:] != self.table.shape):
            wanted = "V, ranks" if self.table is None else str(self.table.shape)[1:-1]
            raise ValueError(f"tables must have shape [B, {wanted}]; got {tables.shape}")
        changed = jnp.any(tables != (-1 if self.table is None else self.table), axis=-1)
        rows = jnp.max(jnp.where(changed, jnp.arange(len(tables))[:, None], 0), axis=0)
        return replace(self, table=gather(tables.swapaxes(0, 1), rows))

    def shortened(self, length: int) -> "RecyclingDrafter":
        """The same drafter with fewer drafts in a path, for `Adaptive`."""
        return replace(self, tree=[path for path in self.tree if len(path) <= length])

    def init(self, target: Model, sequences: Sequences) -> Int[Array, "B V R"]:
        size, table = target.vocab_size, self.table
        if table is None:
            table = jnp.full((size, max(self._ranks, len(_HIT_RATES))), -1, jnp.int32)
        if len(table) != size:
            raise ValueError(
                f"table must have a row for each of the target's {size} ids; got {len(table)}"
            )
        table = jnp.where(table < size, table, -1)
        return jnp.broadcast_to(table, (len(sequences.tokens), *table.shape))

    def prefill(self, state: Array, target: Model, seen: TargetPass) -> Int[Array, "B V R"]:
        if not self.from_prompt:
            return state

        def successors(column: tuple[Array, Array]) -> Array:
            hidden, next_tokens = column
            logits = target.head(hidden)[..., : target.vocab_size]
            # Answers copy from their prompts, so the token that really followed is ranked first.
            # This needs XLA, because the kernel would list only the infinite logit.
            followed = jnp.arange(target.vocab_size) == next_tokens[:, None]
            return best_tokens(jnp.where(followed, jnp.inf, logits), state.shape[-1], "xla")

        columns = (seen.hidden.swapaxes(0, 1), seen.next_tokens.T)
        best = jax.lax.map(successors, columns, batch_size=_POSITIONS_AT_ONCE).swapaxes(0, 1)
        return _store(state, seen.tokens, best, seen.path < seen.count[:, None], seen.path)

    def propose(self, state: Array, context: DraftContext) -> DraftTree:
        layout, tokens = TreeLayout.of(self.tree), context.root[:, None]
        rows = jnp.arange(len(tokens))[:, None]
        for level in range(self.max_depth):
            parents, ranks = (x[layout.heads == level] for x in (layout.parents[1:], layout.ranks))
            tokens = jnp.column_stack([tokens, state[rows, tokens[:, parents], ranks]])
        parents = jnp.broadcast_to(layout.parents, tokens.shape)
        full = DraftTree(tokens, parents, jnp.full(len(tokens), tokens.shape[1]), self.max_depth)
        full = amended_tree(context, full)
        return merge_prefixes(full, keep=full.tokens >= 0).tree

    def update(
        self, state: Array, target: Model, tree: DraftTree, seen: TargetPass
    ) -> Int[Array, "B V R"]:
        assert seen.logits is not None
        nodes = jnp.arange(tree.tokens.shape[1])
        committed = jnp.arange(seen.path.shape[1]) < seen.count[:, None]
        on_path = jnp.any((seen.path[:, None] == nodes[:, None]) & committed[:, None], axis=-1)
        # Of several nodes with one token, a committed one wins, and otherwise the first.
        priority = jnp.where(on_path, nodes, -nodes)
        fresh = tree.in_use & (seen.count > 0)[:, None]
        best = best_tokens(seen.logits, state.shape[-1], seen.backend)
        return _store(state, seen.tokens, best, fresh, priority)

    @property
    def _ranks(self) -> int:
        return 1 + max(path[-1] for path in self.tree)


def _store(
    tables: Int[Array, "B V R"],
    tokens: Int[Array, "B N"],
    successors: Int[Array, "B N R"],
    fresh: Bool[Array, "B N"],
    priority: Int[Array, "B N"],
) -> Int[Array, "B V R"]:
    """Writes the `successors` of the `fresh` nodes into the tables, at their `tokens`.

    Only a token's node of highest `priority` is written, because on a GPU a scatter to one place
    twice has no defined winner.
    """
    rivals = (tokens[:, None] == tokens[..., None]) & fresh[:, None]
    outranked = jnp.any(rivals & (priority[:, None] > priority[..., None]), axis=-1)
    entries = jnp.where(fresh & ~outranked, tokens, tables.shape[1])
    return tables.at[jnp.arange(len(tables))[:, None], entries].set(successors, mode="drop")
