"""What the drafters that copy from a text share: finding earlier matches of the last tokens."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.rows import count_leading
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.shared.settings import HasLength, static

LONGEST_NGRAM = 64


@dataclass(frozen=True)
class Lookup(HasLength):
    """The base of drafters that draft a chain from the tokens alone, and so keep no state."""

    length: int = static(4)

    reads_prompt_states = False

    def init(self, target: Model, sequences: Sequences) -> tuple[()]:
        return ()

    def prefill(self, state: tuple[()], target: Model, seen: TargetPass) -> tuple[()]:
        return state

    def update(
        self, state: tuple[()], target: Model, tree: DraftTree, seen: TargetPass
    ) -> tuple[()]:
        return state


def match_lengths(text: Int[Array, "B T"], suffix: Int[Array, "B M"]) -> Int[Array, "B T"]:
    """For each position, how many tokens that end there match the end of `suffix`."""
    lengths = jnp.zeros_like(text)
    for token in suffix.T:
        lengths = extend_matches(lengths, text, token)
    return lengths


def extend_matches(
    lengths: Int[Array, "B T"], text: Int[Array, "B T"], token: Int[Array, " B"]
) -> Int[Array, "B T"]:
    """Updates `match_lengths` for a suffix that has gained `token`. A -1 matches nothing."""
    before = jnp.pad(lengths[:, :-1], ((0, 0), (1, 0)))
    return jnp.where((text == token[:, None]) & (text >= 0), before + 1, 0)


def amended_chain(context: DraftContext, drafts: Int[Array, "B K"]) -> DraftTree:
    """The chain of `drafts` with the tokens that a constraint forces, up to the first -1."""
    drafts = context.amend(drafts)
    return DraftTree.chain(context.root, jnp.maximum(drafts, 0), count_leading(drafts >= 0))
