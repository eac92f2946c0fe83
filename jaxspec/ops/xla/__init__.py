"""The operations in plain JAX, for any device."""

from jaxspec.ops.xla.candidates import select_sorted
from jaxspec.ops.xla.cutoff import find_cutoff
from jaxspec.ops.xla.draw import draw
from jaxspec.ops.xla.verify import verify

__all__ = ["draw", "find_cutoff", "select_sorted", "verify"]
