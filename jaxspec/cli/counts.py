"""Integer flags with a range, so that an error names the flag and not what it becomes."""

import argparse
from collections.abc import Callable


def count(low: int, high: int | None = None) -> Callable[[str], int]:
    """A `type=` for `add_argument`."""

    def integer(text: str) -> int:
        value = int(text)
        if value < low or (high is not None and value > high):
            allowed = f"at least {low}" if high is None else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {allowed}; got {value}")
        return value

    return integer
