"""The few hot operations, each as a Pallas kernel and as its XLA twin."""

from jaxspec.ops.backend import BackendInfo
from jaxspec.ops.layers.bits import backend_info
from jaxspec.ops.logits.dispatch import summarised
from jaxspec.ops.logits.steps import (
    differentiable,
    draw,
    entropies,
    find_cutoff,
    select_sorted,
    verify_chain,
    verify_tree,
)
from jaxspec.ops.logits.types import Candidates, Chain, Cutoff, Rows, Sample, Seeds, Tree
from jaxspec.ops.logits.vocabulary import Vocabulary

__all__ = [
    "BackendInfo",
    "Candidates",
    "Chain",
    "Cutoff",
    "Rows",
    "Sample",
    "Seeds",
    "Tree",
    "Vocabulary",
    "backend_info",
    "differentiable",
    "draw",
    "entropies",
    "find_cutoff",
    "select_sorted",
    "summarised",
    "verify_chain",
    "verify_tree",
]
