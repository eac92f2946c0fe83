"""Rejection sampling along a chain of drafts, as a verifier."""

from typing import Any

import jax.numpy as jnp

from jaxspec.core.verdict import Verdict
from jaxspec.speculation.accept import accept_drafts
from jaxspec.speculation.inputs import node_logits


def verify_rejection(
    key: Any,
    tree: Any,
    logits: Any,
    params: Any = None,
    *,
    position: Any = 0,
    backend: Any = "auto",
) -> Verdict:
    """`accept_drafts` on a `DraftTree.chain`. The arguments are those of `verify_match`."""
    logits = node_logits(tree, logits)
    if not tree.is_chain:
        raise ValueError(
            "verifier='rejection' is exact only for a chain of drafts, made by DraftTree.chain; "
            "got a tree. Use verifier='match'"
        )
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
        backend=backend,
    )
