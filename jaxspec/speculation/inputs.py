"""The checks that tree verifiers and tree tools share."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import as_logits, per_row, require, setting
from jaxspec.core.jax_utils.mesh import vary_alike
from jaxspec.core.keys import check_key_in_shards, key_words, request_words
from jaxspec.core.params import SamplingParams, as_params, check_params
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import Backend, FloatArrayLike, KeyLike, PerRowInt, PyTree, VocabAxis
from jaxspec.ops import Rows, Seeds
from jaxspec.sampling.arguments import checked_rows


def check_tree(tree: object) -> None:
    """Raises unless the argument `tree` is one."""
    if not isinstance(tree, DraftTree):
        raise TypeError(f"tree must be a DraftTree; got {type(tree).__name__}")


def node_logits(tree: DraftTree, logits: FloatArrayLike) -> Float[Array, "B N V"]:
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
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None,
    position: PerRowInt,
    vocab_axis: VocabAxis,
    backend: Backend,
) -> tuple[Seeds, DraftTree, Rows]:
    """A verifier's arguments, checked, with a key and a position for each row."""
    target = checked_rows(node_logits(tree, logits), params, None, backend, vocab_axis)
    rows, words, start = target.shape[:1], key_words(key), setting("position", position, int)
    require("position", start, lambda p: p >= 0, "at least 0")
    check_key_in_shards(words, rows, vocab_axis)
    seeds = Seeds(request_words(words, rows), per_row("position", start, rows, jnp.int32), False)
    # The drafter's scratch may be anything, and is not for `jit`.
    return vary_alike((seeds, replace(tree, scratch=None), target), vocab_axis)


def draft_rows(name: str, logits: Array, params: SamplingParams | None, target: Rows) -> Rows:
    """The distributions at the first few nodes. Without `params`, they have the target's."""
    if target.vocab_axis is not None and logits.shape[-1] != target.logits.shape[-1]:
        raise ValueError(
            f"{name} must be as wide as the target's logits along vocab_axis, "
            f"{target.logits.shape[-1]} a device; got {logits.shape[-1]}. Pad the narrower with "
            "-inf before splitting"
        )

    def of_these_nodes(value: PyTree) -> PyTree:
        return value[..., : logits.shape[-2]] if jnp.ndim(value) == logits.ndim - 1 else value

    own = jax.tree.map(of_these_nodes, target.params if params is None else params)
    check_params(own, logits.shape[:-1])
    return Rows(logits, own, target.vocab.width(logits), target.backend, target.vocab_axis)


def sampled_rows(tree: DraftTree, target: Rows, most: int) -> Rows | None:
    """What the children of up to `most` nodes were drawn from, if they were sampled."""
    if tree.logits is None:
        return None
    logits, (batch_size, size) = as_logits("tree.logits", tree.logits), target.shape
    if logits.ndim != 3 or len(logits) != batch_size or logits.shape[1] > size:
        raise ValueError(
            f"tree.logits must have shape ({batch_size}, M, V) with M at most {size}; "
            f"got {logits.shape}"
        )
    params = None if tree.params is None else as_params("tree.params", tree.params)
    return draft_rows("tree.logits", logits[:, :most], params, target)


def certain_rows(tokens: Int[Array, "..."], target: Rows) -> Rows:
    """The distributions of drafts that were chosen outright."""
    is_token = target.vocab.ids(target.logits) == tokens[..., None]
    logits = jnp.log(is_token.astype(target.logits.dtype))
    return replace(target, logits=logits, params=SamplingParams(), summary=None)


def has_unknown_child(tree: DraftTree, vocab_size: int) -> Bool[Array, "B N"]:
    """Which nodes are followed by a draft that is not an id."""
    unknown = tree.in_use & ((tree.tokens < 0) | (tree.tokens >= vocab_size))
    nodes = jnp.arange(tree.tokens.shape[1])
    return jnp.any((tree.parents[:, None] == nodes[:, None]) & unknown[:, None], axis=-1)
