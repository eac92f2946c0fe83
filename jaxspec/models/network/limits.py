"""The largest sizes that a config may state.

They are far above any real model's, and low enough that a damaged config costs no time or memory.
"""

from jaxspec.core.checks import static_int
from jaxspec.core.types import IntLike

MAX_CONTEXT = 2**31 - 1
"""Positions are int32."""
MAX_LAYERS = 2**16
MAX_WIDTH = 2**24
MAX_HEADS = 2**16
"""Bounds the number of heads or experts, and the size of a head."""


def bounded_size(name: str, value: IntLike, largest: int, smallest: int = 1) -> int:
    """`value` as a Python integer."""
    size = static_int(name, value, smallest)
    if size > largest:
        raise ValueError(f"{name} must be at most {largest}; got {size}")
    return size
