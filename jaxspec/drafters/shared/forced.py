"""Puts the text that a constraint forces into drafts that were chosen without it."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.drafter import DraftContext
from jaxspec.core.jax_utils.rows import count_leading, gather
from jaxspec.core.tree import DraftTree


def amended_chain(context: DraftContext, drafts: Int[Array, "B K"]) -> DraftTree:
    """The chain of the amended `drafts`, up to the first that is still -1."""
    drafts = context.amend(drafts)
    return DraftTree.chain(context.root, jnp.maximum(drafts, 0), count_leading(drafts >= 0))


def amended_tree(context: DraftContext, tree: DraftTree) -> DraftTree:
    """`tree`, with each node's token amended along its own path."""
    paths = gather(tree.tokens, tree.lineages[..., 1:])
    amended = context.amend(paths)
    if amended is paths:
        return tree
    own = jnp.take_along_axis(amended, jnp.maximum(tree.depths - 1, 0)[..., None], axis=-1)
    return replace(tree, tokens=jnp.where(tree.depths > 0, own[..., 0], tree.tokens))
