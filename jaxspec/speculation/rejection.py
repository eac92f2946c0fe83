"""Rejection sampling as a verifier."""

import jax.numpy as jnp

from jaxspec import ops
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import Backend, FloatArrayLike, KeyLike, PerRowInt, VocabAxis
from jaxspec.core.verifier import Verdict
from jaxspec.ops import Cutoff, Rows, Seeds
from jaxspec.speculation.chains import judge_chain_tree
from jaxspec.speculation.inputs import certain_rows, sampled_rows, verifier_arguments
from jaxspec.speculation.match import verdict_at


def verify_rejection(
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    position: PerRowInt = 0,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Verdict:
    """Rejection sampling: `accept_drafts` on a `DraftTree.chain`, and its extension to trees.

    In a tree, each node's children must have been drawn from its `tree.logits` and be listed in
    the order drawn. Draw them without replacement: a repeat is wasted. The arguments are those of
    `verify_match`.
    """
    arguments = verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    return rejection_rule(*arguments, False)[0]


@jit_on_mesh(["target.logits"], static_argnames="details")
def rejection_rule(
    seeds: Seeds, tree: DraftTree, target: Rows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    if tree.is_chain:
        return judge_chain_tree(seeds, tree, target, as_block=False, details=details)
    draft = sampled_rows(tree, target, target.shape[1])
    if draft is None:
        raise ValueError(
            "verifier='rejection' is exact only for a chain of drafts, or a tree that was "
            "sampled; got a tree without logits. Use verifier='match'"
        )
    if not draft.shape[1]:  # Then every draft counts as chosen outright.
        draft = certain_rows(jnp.zeros_like(tree.tokens[:, :1]), target)
    testable = tree.in_use & (tree.lineages[..., 0] == 0)
    drafts = tree.tokens, jnp.where(testable, tree.parents, -1)
    drafts = ops.Tree(*(each.astype(jnp.int32) for each in drafts))
    ending, cutoff = ops.verify_tree(target, draft, drafts, seeds, details=details)
    return verdict_at(tree, ending.node, ending.token, ending.ok), cutoff
