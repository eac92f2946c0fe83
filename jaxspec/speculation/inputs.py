"""The checks that tree verifiers and tree tools share."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import as_logits, per_row, setting
from jaxspec.core.keys import request_keys
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.tree import DraftTree


def check_tree(tree: Any) -> None:
    """Raises unless the argument `tree` is one."""
    if not isinstance(tree, DraftTree):
        raise TypeError(f"tree must be a DraftTree; got {type(tree).__name__}")


def node_logits(tree: Any, logits: Any) -> Float[Array, "B N V"]:
    """The argument `logits`, checked to have a row for each node of `tree`."""
    check_tree(tree)
    logits = as_logits("logits", logits)
    if logits.shape[:-1] != tree.tokens.shape:
        batch_size, size = tree.tokens.shape
        raise ValueError(
            f"logits must have a row for each node, shape ({batch_size}, {size}, V); "
            f"got {logits.shape}"
        )
    return logits


def verifier_arguments(
    key: Any, tree: Any, logits: Any, params: Any, position: Any
) -> tuple[Any, DraftTree, Float[Array, "B N V"], SamplingParams, Int[Array, " B"]]:
    """A verifier's arguments, checked, with a key and a position for each row."""
    logits, params = node_logits(tree, logits), as_params("params", params)
    params.check_rows(logits.shape[:-1])
    position = per_row("position", setting("position", position, int), (len(logits),), jnp.int32)
    # The drafter's scratch may be anything, and is not for `jit`.
    return request_keys(key, len(logits)), replace(tree, scratch=None), logits, params, position


def has_unknown_child(tree: DraftTree, vocab_size: int) -> Bool[Array, "B N"]:
    """Which nodes are followed by a draft that is not an id."""
    unknown = tree.in_use & ((tree.tokens < 0) | (tree.tokens >= vocab_size))
    nodes = jnp.arange(tree.tokens.shape[1])
    return jnp.any((tree.parents[:, None] == nodes[:, None]) & unknown[:, None], axis=-1)
