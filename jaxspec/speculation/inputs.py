"""The argument check that all tree verifiers share."""

from typing import Any

from jaxtyping import Array, Float

from jaxspec.core.checks import as_logits
from jaxspec.core.tree import DraftTree


def node_logits(tree: Any, logits: Any) -> Float[Array, "B N V"]:
    """The argument `logits`, checked to have a row for each node of `tree`."""
    if not isinstance(tree, DraftTree):
        raise TypeError(f"tree must be a DraftTree; got {type(tree).__name__}")
    logits = as_logits("logits", logits)
    if logits.shape[:-1] != tree.tokens.shape:
        batch_size, size = tree.tokens.shape
        raise ValueError(
            f"logits must have a row for each node, shape ({batch_size}, {size}, V); "
            f"got {logits.shape}"
        )
    return logits
