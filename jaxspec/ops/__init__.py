"""The few hot operations, each as a Pallas kernel and in plain XLA, which is its "twin"."""

from jaxspec.ops.backend import BackendInfo, backend_info
from jaxspec.ops.logits.dispatch import (
    differentiable,
    draw,
    entropies,
    find_cutoff,
    select_sorted,
    summarised,
    verify_chain,
    verify_tree,
)
from jaxspec.ops.logits.types import (
    Candidates,
    ChainDrafts,
    Cutoff,
    LogitRows,
    Sample,
    Seeds,
    TreeDrafts,
)
from jaxspec.ops.logits.vocabulary import Vocabulary

__all__ = [
    "BackendInfo",
    "Candidates",
    "ChainDrafts",
    "Cutoff",
    "LogitRows",
    "Sample",
    "Seeds",
    "TreeDrafts",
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
