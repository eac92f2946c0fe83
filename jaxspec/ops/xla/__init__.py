"""The operations in plain JAX, for any device."""

from jaxspec.ops.xla.candidates import select_sorted
from jaxspec.ops.xla.cutoff import find_cutoff
from jaxspec.ops.xla.draw import draw
from jaxspec.ops.xla.entropy import entropies
from jaxspec.ops.xla.siblings import verify_tree
from jaxspec.ops.xla.verify import verify_chain

__all__ = ["draw", "entropies", "find_cutoff", "select_sorted", "verify_chain", "verify_tree"]
