"""What the drafters that copy from a text share: finding where a row's last tokens stood before."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.drafter import TargetPass
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.shared.settings import HasLength, static


@dataclass(frozen=True)
class Lookup(HasLength):
    """It drafts a chain from the tokens alone, and so keeps no state."""

    length: int = static(4)

    @property
    def reads_prompt_states(self) -> bool:
        return False

    def init(self, target: Model, sequences: Sequences) -> tuple[()]:
        return ()

    def prefill(self, state: tuple[()], target: Model, seen: TargetPass) -> tuple[()]:
        return state

    def update(
        self, state: tuple[()], target: Model, tree: DraftTree, seen: TargetPass
    ) -> tuple[()]:
        return state


LONGEST_NGRAM = 64


def match_lengths(text: Int[Array, "B T"], suffix: Int[Array, "B M"]) -> Int[Array, "B T"]:
    """How many of the last tokens of `suffix` are also the last up to each position."""
    lengths = jnp.zeros_like(text)
    for token in suffix.T:
        lengths = extend_matches(lengths, text, token)
    return lengths


def extend_matches(
    lengths: Int[Array, "B T"], text: Int[Array, "B T"], token: Int[Array, " B"]
) -> Int[Array, "B T"]:
    """`match_lengths`, once the suffix has one more token. A -1 matches nothing."""
    before = jnp.pad(lengths[:, :-1], ((0, 0), (1, 0)))
    return jnp.where((text == token[:, None]) & (text >= 0), before + 1, 0)
