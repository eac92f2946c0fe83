"""Drafting with DFlash or DSpark: a whole block of drafts from one pass."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
from jaxtyping import Array

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import IntLike
from jaxspec.drafters.shared.hidden_states import committed_features, path_steps
from jaxspec.drafters.shared.sampled import sampled_chain
from jaxspec.drafters.shared.settings import HasLength, static
from jaxspec.models.caches.kv_cache import KVCache

if TYPE_CHECKING:
    from jaxspec.models.drafting.block import BlockNetwork


@pytree
@dataclass(frozen=True)
class BlockDrafter(HasLength):
    """Samples a chain from the logits that one pass of a `BlockNetwork` gives for a whole block.

    Attributes:
        network: A network that was made for the target.
        length: The number of drafts a round; by default, all of the block's. The network runs the
            whole block in any case.
    """

    network: "BlockNetwork"
    length: int = static(None)

    if TYPE_CHECKING:

        def __init__(self, network: "BlockNetwork", length: IntLike | None = None) -> None: ...

    def __post_init__(self) -> None:
        from jaxspec.models.drafting import block  # Late: `import jaxspec` loads no Flax.

        if not isinstance(self.network, block.BlockNetwork):
            raise TypeError(f"network must be a BlockNetwork; got {type(self.network).__name__}")
        length = self.max_length if self.length is None else self.length
        vars(self)["length"] = static_int("length", length, 1, self.max_length)

    @property
    def max_length(self) -> int:
        """The greatest `length`."""
        return self.network.num_drafts

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The target's layers whose outputs it reads."""
        return self.network.target_layers

    def init(self, target: Model, sequences: Sequences) -> KVCache:
        self.network.check(target)
        return self.network.init_cache(len(sequences.tokens), sequences.total_capacity)

    def prefill(self, state: KVCache, target: Model, seen: TargetPass) -> KVCache:
        features, steps = committed_features(self.network, target, seen), path_steps(seen)
        entries = self.network.read(features, state.lengths[:, None] + steps)
        return state.commit(entries, steps, seen.count)

    def propose(self, state: KVCache, context: DraftContext) -> DraftTree:
        network = self.network
        root = context.root[:, None], state.lengths[:, None]
        states = network.blocks(context.target, state, *root)[:, 0, : self.length]
        unbiased = network.unbiased(context.target, states)

        def follow(_: None, token: Array, depth: Array | int) -> tuple[None, Array]:
            return None, network.vocabulary.widen(network.biased(unbiased[:, depth], token))

        _, logits = follow(None, context.root, 0)
        tree, _ = sampled_chain(context, self.length, logits, follow, None, is_quick=True)
        return replace(tree, scratch=states)

    def confidences(self, tree: DraftTree) -> Array | None:
        """Each draft's chance if those before it pass, from the confidence head, for `Adaptive`."""
        logits = self.network.confidence(tree.scratch, tree.tokens[:, :-1])
        return None if logits is None else jax.nn.sigmoid(logits)

    def update(self, state: KVCache, target: Model, tree: DraftTree, seen: TargetPass) -> KVCache:
        return self.prefill(state, target, seen)
