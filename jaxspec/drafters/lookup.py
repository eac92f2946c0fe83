"""What the drafters that copy from a text have in common."""

from dataclasses import dataclass, replace
from typing import TypeVar

from jaxspec.core.drafter import TargetPass
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.fields import static

Same = TypeVar("Same", bound="Lookup")  # Run-time shape checks cannot read `typing.Self`.


@dataclass(frozen=True)
class Lookup:
    """It drafts a chain from the tokens alone, and so keeps no state."""

    length: int = static(4)

    @property
    def max_depth(self) -> int:
        return self.length

    @property
    def reads_prompt_states(self) -> bool:
        return False

    def shortened(self: Same, length: int) -> Same:
        """The same drafter with fewer drafts in a path, for `Adaptive`."""
        return replace(self, length=length)

    def init(self, target: Model, sequences: Sequences) -> tuple[()]:
        return ()

    def prefill(self, state: tuple[()], target: Model, seen: TargetPass) -> tuple[()]:
        return state

    def update(
        self, state: tuple[()], target: Model, tree: DraftTree, seen: TargetPass
    ) -> tuple[()]:
        return state
