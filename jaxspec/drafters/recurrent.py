"""Drafting with a recurrent head: a beam search over it, merged into a tree."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.mesh import vary_alike
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import MAX_DEPTH, MAX_NODES
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.shared.hidden_states import blank_hidden, last_hidden
from jaxspec.drafters.shared.sampled import best_tokens
from jaxspec.drafters.shared.settings import HasLength, static
from jaxspec.speculation.trees import merge_paths

if TYPE_CHECKING:
    from jaxspec.models.drafting.heads import RecurrentHead


class _Beams(NamedTuple):
    tokens: Int[Array, "B K M"]
    states: Float[Array, "B K D"]
    scores: Float[Array, "B K"]


@pytree
@dataclass(frozen=True)
class RecurrentDrafter(HasLength):
    """Drafts the likeliest paths of a `RecurrentHead`. Shared prefixes are verified once.

    Attributes:
        head: Made for the target.
        paths: The width of the beam search.
        length: The drafts in each path. The target runs `1 + paths * length` nodes a round.
    """

    head: "RecurrentHead"
    paths: int = static(4)
    length: int = static(4)

    reads_prompt_states = False

    def __post_init__(self) -> None:
        from jaxspec.models.drafting import heads  # Late: `import jaxspec` loads no Flax.

        if not isinstance(self.head, heads.RecurrentHead):
            raise TypeError(f"head must be a RecurrentHead; got {type(self.head).__name__}")
        vars(self)["length"] = static_int("length", self.length, 1, MAX_DEPTH)
        vars(self)["paths"] = static_int("paths", self.paths, 1, (MAX_NODES - 1) // self.length)

    def init(self, target: Model, sequences: Sequences) -> Array:
        self.head.profile.check_sizes("head", target)
        return blank_hidden(target, sequences)

    def prefill(self, state: Array, target: Model, seen: TargetPass) -> Array:
        return last_hidden(state, seen)

    def propose(self, state: Array, context: DraftContext) -> DraftTree:
        shape = (len(state), self.paths)
        # All beams start alike, so only the first may have children.
        beams = _Beams(
            tokens=jnp.broadcast_to(context.root[:, None, None], (*shape, self.length + 1)),
            states=jnp.repeat(state[:, None], self.paths, axis=1),
            scores=jnp.full(shape, -jnp.inf, jnp.float32).at[:, 0].set(0),
        )
        beams = jax.lax.fori_loop(
            0,
            self.length,
            lambda depth, beams: self._extend(beams, depth, context),
            vary_alike(beams),
        )
        return merge_paths(beams.tokens.at[..., 1:].set(context.amend(beams.tokens[..., 1:]))).tree

    def update(self, state: Array, target: Model, tree: DraftTree, seen: TargetPass) -> Array:
        return last_hidden(state, seen)

    def _extend(self, beams: _Beams, depth: int | Array, context: DraftContext) -> _Beams:
        """The best continuations of the paths that end at `depth`."""
        target, rows = context.target, len(beams.tokens)
        states = self.head(beams.states, target.embed(beams.tokens[..., depth]))
        logits = target.head(states)[..., : target.vocab_size].astype(jnp.float32)
        # No beam can give more than `paths` of the winners.
        guesses = best_tokens(logits, self.paths, context.backend)
        possible, guesses = guesses >= 0, jnp.maximum(guesses, 0)
        normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        logprobs = jnp.take_along_axis(logits, guesses, axis=-1) - normaliser
        totals = jnp.where(possible, beams.scores[..., None] + logprobs, -jnp.inf)
        scores, best = jax.lax.top_k(totals.reshape(rows, -1), self.paths)
        tokens, states = gather((beams.tokens, states), best // self.paths)
        drafts = gather(guesses.reshape(rows, -1), best)
        return _Beams(tokens.at[..., depth + 1].set(drafts), states, scores)
