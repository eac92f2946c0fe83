"""The checks that tree verifiers and tree tools share."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import as_logits, per_row, require, setting
from jaxspec.core.keys import check_key_in_shards, key_words, request_words
from jaxspec.core.mesh import vary_alike
from jaxspec.core.params import SamplingParams, as_params, check_params
from jaxspec.core.tree import DraftTree
from jaxspec.ops import Vocabulary
from jaxspec.sampling.arguments import check_vocab_axis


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
    key: Any, tree: Any, logits: Any, params: Any, position: Any, vocab_axis: Any
) -> tuple[Any, DraftTree, Float[Array, "B N V"], SamplingParams, Int[Array, " B"]]:
    """A verifier's arguments, checked, with a key and a position for each row."""
    logits, params = node_logits(tree, logits), as_params("params", params)
    check_params(params, logits.shape[:-1])
    check_vocab_axis(vocab_axis, logits)
    rows, words, position = (len(logits),), key_words(key), setting("position", position, int)
    require("position", position, lambda p: p >= 0, "at least 0")
    check_key_in_shards(words, rows, vocab_axis)
    keys, position = request_words(words, rows), per_row("position", position, rows, jnp.int32)
    # The drafter's scratch may be anything, and is not for `jit`.
    return vary_alike((keys, replace(tree, scratch=None), logits, params, position), vocab_axis)


def draft_width(name: str, draft: Array, target: Array, vocab_axis: Any) -> int:
    """The number of ids in the draft's logits, whose shards must hold the same as the target's."""
    if vocab_axis is not None and draft.shape[-1] != target.shape[-1]:
        raise ValueError(
            f"{name} must be as wide as the target's logits along vocab_axis, {target.shape[-1]} "
            f"a device; got {draft.shape[-1]}. Pad the narrower with -inf before splitting"
        )
    return Vocabulary(vocab_axis).width(draft)


def has_unknown_child(tree: DraftTree, vocab_size: int) -> Bool[Array, "B N"]:
    """Which nodes are followed by a draft that is not an id."""
    unknown = tree.in_use & ((tree.tokens < 0) | (tree.tokens >= vocab_size))
    nodes = jnp.arange(tree.tokens.shape[1])
    return jnp.any((tree.parents[:, None] == nodes[:, None]) & unknown[:, None], axis=-1)
