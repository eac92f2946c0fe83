"""What follows from a drafter's `length`."""

from dataclasses import Field, replace
from typing import TYPE_CHECKING, ClassVar, TypeVar

Same = TypeVar("Same", bound="HasLength")  # Run-time shape checks cannot read `typing.Self`.


class HasLength:
    """For a dataclass whose field `length` alone sets the depth of its drafts."""

    length: int
    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Field[object]]]

    @property
    def max_depth(self) -> int:
        return self.length

    def shortened(self: Same, length: int) -> Same:
        """The same drafter with fewer drafts in a path, for `Adaptive`."""
        return replace(self, length=length)
