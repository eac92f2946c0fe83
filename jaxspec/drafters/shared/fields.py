"""The fields of a drafter that decide shapes."""

from dataclasses import field
from typing import Any


def static(default: object) -> Any:
    """A field that is no leaf. `default` is what the constructor takes, not what it stores."""
    return field(default=default, metadata={"static": True})
