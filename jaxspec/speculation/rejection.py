"""Rejection sampling as a verifier."""

from typing import Any

import jax.numpy as jnp

from jaxspec.core.verdict import Verdict
from jaxspec.speculation.accept import accept_drafts
from jaxspec.speculation.inputs import node_logits, verifier_arguments
from jaxspec.speculation.siblings import reject_siblings


def verify_rejection(
    key: Any,
    tree: Any,
    logits: Any,
    params: Any = None,
    *,
    position: Any = 0,
    vocab_axis: Any = None,
    backend: Any = "auto",
) -> Verdict:
    """Rejection sampling: `accept_drafts` on a `DraftTree.chain`, and its extension to trees.

    In a tree, each node's children must have been drawn from its `tree.logits` and be listed in
    the order drawn. Draw them without replacement: a repeat is wasted. The arguments are those of
    `verify_match`.
    """
    logits = node_logits(tree, logits)
    if not tree.is_chain:
        if tree.logits is None:
            raise ValueError(
                "verifier='rejection' is exact only for a chain of drafts, or a tree that was "
                "sampled; got a tree without logits. Use verifier='match'"
            )
        arguments = verifier_arguments(key, tree, logits, params, position, vocab_axis)
        return reject_siblings(*arguments, vocab_axis, backend)
    return accept_drafts(
        key,
        logits,
        tree.tokens[:, 1:],
        None if tree.logits is None else tree.logits[:, : tree.max_depth],
        params=params,
        draft_params=tree.params,
        num_drafts=jnp.maximum(tree.num_nodes - 1, 0),
        position=position,
        active=tree.num_nodes > 0,
        vocab_axis=vocab_axis,
        backend=backend,
    )
