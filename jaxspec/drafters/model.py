"""Drafting with a smaller model."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.model import Block, Model, ModelOutput
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PyTree
from jaxspec.drafters.shared.sampled import sampled_chain
from jaxspec.drafters.shared.settings import HasLength, static


class _DraftModelState(NamedTuple):
    cache: PyTree
    # The draft model never runs its last draft. If that is accepted, the cache is one token
    # `behind`, and the next round runs the token `before_root` together with the root.
    behind: Bool[Array, " B"]
    before_root: Int[Array, " B"]


@pytree
@dataclass(frozen=True)
class ModelDrafter(HasLength):
    """Samples a chain of drafts from a smaller model, with the target's parameters and processors.

    Attributes:
        model: A model whose ids mean the same as the target's. It may have more or fewer, and a
            shorter context.
        length: The number of drafts a round, each at the cost of one pass of `model`.
    """

    model: Model
    length: int = static(4)

    reads_prompt_states = False

    def __post_init__(self) -> None:
        check_protocol("model", self.model, Model)
        vars(self)["length"] = static_int("length", self.length, 1, MAX_DEPTH)

    def init(self, target: Model, sequences: Sequences) -> _DraftModelState:
        batch_size, capacity = len(sequences.tokens), sequences.total_capacity
        capacity = min(capacity, self.model.context_length or capacity)
        cache = self.model.init_cache(batch_size, capacity)
        return _DraftModelState(
            cache, jnp.zeros(batch_size, bool), jnp.zeros(batch_size, jnp.int32)
        )

    def prefill(self, state: _DraftModelState, target: Model, seen: TargetPass) -> _DraftModelState:
        # A row that ended its last turn one token behind stays so.
        behind = state.behind[:, None]
        earlier = jnp.column_stack([state.before_root, seen.tokens[:, :-1]])
        tokens = self._known(jnp.where(behind, earlier, seen.tokens))
        output = self.model.forward(state.cache, Block(tokens, seen.positions - behind, seen.mask))
        cache = self.model.commit(state.cache, output.pending, seen.path, seen.count)
        return _DraftModelState(cache, state.behind, _before_root(state, seen))

    def propose(self, state: _DraftModelState, context: DraftContext) -> DraftTree:
        # Slot 0 of the pending nodes is the token before the root; slot d + 1 is depth d.
        slots = jnp.arange(self.length + 1)
        in_use = state.behind[:, None] | (slots > 0)

        def follow(pending: PyTree, token: Array, depth: Array) -> tuple[PyTree, Array]:
            seen = jnp.column_stack([in_use & (slots <= depth), jnp.ones_like(state.behind)])
            positions = context.root_position + depth
            block = Block(self._known(token[:, None]), positions[:, None], seen[:, None])
            output = self.model.forward(state.cache, block, pending)
            pending = jax.tree.map(
                lambda old, new: old.at[:, depth + 1].set(new[:, 0]), pending, output.pending
            )
            return pending, self._logits(output, context.target.vocab_size)

        output = self.model.forward(state.cache, self._first_block(state, context))
        logits = self._logits(output, context.target.vocab_size)
        pending = jax.tree.map(lambda leaf: _pad_nodes(leaf, len(slots)), output.pending)
        tree, pending = sampled_chain(context, self.length, logits, follow, pending)
        return replace(tree, scratch=pending)

    def update(
        self, state: _DraftModelState, target: Model, tree: DraftTree, seen: TargetPass
    ) -> _DraftModelState:
        moved = seen.count > 0
        nodes = jnp.minimum(jnp.arange(self.length + 1) + ~state.behind[:, None], self.length)
        count = jnp.where(moved, state.behind + jnp.minimum(seen.count, self.length), 0)
        cache = self.model.commit(state.cache, tree.scratch, nodes, count)
        behind = jnp.where(moved, seen.count > self.length, state.behind)
        return _DraftModelState(cache, behind, _before_root(state, seen))

    def _first_block(self, state: _DraftModelState, context: DraftContext) -> Block:
        """A round's first block: the token before the root, then the root.

        The root attends to that token only in the rows whose cache lacks it.
        """
        positions = context.root_position[:, None] - state.behind[:, None] * jnp.array([1, 0])
        mask = jnp.eye(2, dtype=bool) | (state.behind[:, None, None] & jnp.tri(2, dtype=bool))
        return Block(self._known(context.sequences.last(2)), positions, mask)

    def _logits(self, output: ModelOutput, vocab_size: int) -> Float[Array, "B V"]:
        """The logits after the last node, cut or padded to the target's vocabulary."""
        logits = self.model.head(output.hidden[:, -1])[:, : min(vocab_size, self.model.vocab_size)]
        missing = vocab_size - logits.shape[1]
        return jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf)

    def _known(self, tokens: Int[Array, "B N"]) -> Int[Array, "B N"]:
        """`tokens`, with 0 for the ids that the draft model lacks. That only lowers acceptance."""
        return jnp.where((tokens >= 0) & (tokens < self.model.vocab_size), tokens, 0)


def _before_root(state: _DraftModelState, seen: TargetPass) -> Int[Array, " B"]:
    """The last token that `seen` committed, which precedes the next root."""
    latest = gather(seen.tokens, gather(seen.path, seen.count - 1))
    return jnp.where(seen.count > 0, latest, state.before_root)


def _pad_nodes(leaf: Array, size: int) -> Array:
    return jnp.zeros((len(leaf), size, *leaf.shape[2:]), leaf.dtype).at[:, :2].set(leaf)
