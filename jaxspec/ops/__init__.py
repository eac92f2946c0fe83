"""The few hot operations, each as a Pallas kernel and as its XLA twin.

`find_cutoff`, `draw`, `select_sorted` and `verify` take checked arguments. Rows may have any
leading shape, with which parameters and seeds line up from the left.
"""

from jaxspec.ops.backend import BackendInfo, backend_info
from jaxspec.ops.dispatch import run
from jaxspec.ops.types import Candidates, Cutoff, Drafts, Sample, Seeds
from jaxspec.ops.vocabulary import Vocabulary

__all__ = [
    "BackendInfo",
    "Candidates",
    "Cutoff",
    "Drafts",
    "Sample",
    "Seeds",
    "Vocabulary",
    "backend_info",
    "run",
]
