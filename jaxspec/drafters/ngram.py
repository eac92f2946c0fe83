"""Drafting by copying from the text so far, also known as prompt lookup."""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import DraftContext
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.shared.lookup import LONGEST_NGRAM, Lookup, amended_chain, match_lengths
from jaxspec.drafters.shared.settings import static


@pytree
@dataclass(frozen=True)
class NgramDrafter(Lookup):
    """Finds the last few tokens earlier in the prompt or output, and drafts what followed there.

    The longest match wins, then the most recent. A row without a match drafts nothing.

    Attributes:
        length: The number of drafts a round.
        max_ngram: The longest match to look for.
        min_ngram: The shortest match to draft from.
    """

    max_ngram: int = static(4)
    min_ngram: int = static(1)

    def __post_init__(self) -> None:
        vars(self)["length"] = static_int("length", self.length, 1, MAX_DEPTH)
        vars(self)["max_ngram"] = static_int("max_ngram", self.max_ngram, 1, LONGEST_NGRAM)
        vars(self)["min_ngram"] = static_int("min_ngram", self.min_ngram, 1, self.max_ngram)

    def propose(self, state: tuple[()], context: DraftContext) -> DraftTree:
        history, end = context.sequences.history(), context.root_position[:, None]
        positions = jnp.arange(history.shape[1])
        matched = match_lengths(history, context.sequences.last(self.max_ngram))
        matched = jnp.where(positions < end, matched, 0)
        longest = matched.max(axis=1, keepdims=True)
        found = jnp.max(jnp.where(matched == longest, positions, 0), axis=1, keepdims=True)
        # A copy that reaches the root wraps around, so that a short cycle fills all the drafts.
        sources = found + 1 + jnp.arange(self.length) % jnp.maximum(end - found, 1)
        drafts = jnp.where(longest >= self.min_ngram, gather(history, sources), -1)
        return amended_chain(context, drafts)
