"""The operations in plain JAX, for any device."""

from jaxspec.ops.logits.xla.candidates import select_sorted
from jaxspec.ops.logits.xla.cutoff import find_cutoff
from jaxspec.ops.logits.xla.draw import draw
from jaxspec.ops.logits.xla.entropy import entropies
from jaxspec.ops.logits.xla.siblings import verify_tree
from jaxspec.ops.logits.xla.verify import verify_chain

__all__ = ["draw", "entropies", "find_cutoff", "select_sorted", "verify_chain", "verify_tree"]
