"""The operations on logits in plain JAX, for any device."""

from jaxspec.ops.logits.xla.candidates import entropies, select_sorted
from jaxspec.ops.logits.xla.cutoff import find_cutoff
from jaxspec.ops.logits.xla.draw import draw
from jaxspec.ops.logits.xla.verify import verify_chain, verify_tree

__all__ = ["draw", "entropies", "find_cutoff", "select_sorted", "verify_chain", "verify_tree"]
