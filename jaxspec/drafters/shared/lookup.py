"""What the drafters that copy from a text have in common."""

from dataclasses import dataclass

from jaxspec.core.drafter import TargetPass
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.shared.fields import static
from jaxspec.drafters.shared.length import HasLength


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
