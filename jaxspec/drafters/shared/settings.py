"""The settings of a drafter that decide shapes, such as its draft length."""

from dataclasses import Field, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar


def static(default: object) -> Any:
    """A dataclass field that is static under `jit`. `__post_init__` may convert its `default`."""
    return field(default=default, metadata={"static": True})


Same = TypeVar("Same", bound="HasLength")  # Run-time shape checks cannot read `typing.Self`.


class HasLength:
    """The base of drafter dataclasses whose field `length` alone sets the depth of their drafts."""

    length: int
    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Field[object]]]

    @property
    def max_depth(self) -> int:
        return self.length

    def shortened(self: Same, length: int) -> Same:
        """The same drafter with fewer drafts in a path, for `Adaptive`."""
        return replace(self, length=length)
