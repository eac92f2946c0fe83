"""A verdict on a chain of drafts, by whichever rule suits how they were made."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec import ops
from jaxspec.core.checks import per_row
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PerRowBool
from jaxspec.core.verifier import Verdict
from jaxspec.ops import Chain, Cutoff, Rows, Seeds
from jaxspec.ops.logits.chain import chain_verdict, walk_chain
from jaxspec.speculation.inputs import certain_rows, sampled_rows
from jaxspec.speculation.match import match_drafts


def judge_chain(
    seeds: Seeds, chain: Chain, target: Rows, draft: Rows | None, *, as_block: bool, details: bool
) -> tuple[Verdict, Cutoff | None]:
    """With `details`, also the cutoffs of the target's nodes."""
    if draft is None and (as_block or chain.threshold is not None):
        draft = certain_rows(chain.tokens, target)
    if draft is not None and chain.tokens.shape[-1]:
        return ops.verify_chain(target, draft, chain, seeds, as_block=as_block, details=details)

    nodes = jnp.broadcast_to(jnp.arange(target.shape[-1], dtype=jnp.int32), target.shape)
    tokens = jnp.concatenate([nodes[..., :1], chain.tokens], axis=-1)
    drawn, agrees, cutoff = match_drafts(seeds, tokens, nodes - 1, nodes, target, details)
    in_range = (chain.tokens >= 0) & (chain.tokens < target.size)
    count = per_row("num_drafts", chain.count, target.shape[:-1])
    node, ok = walk_chain(agrees[..., 1:], in_range, drawn.ok, count)
    last = jnp.take_along_axis(drawn.tokens, node[..., None], axis=-1)[..., 0]
    return chain_verdict(chain.tokens, node, last, ok), cutoff


def judge_chain_tree(
    seeds: Seeds, tree: DraftTree, target: Rows, *, as_block: bool, details: bool
) -> tuple[Verdict, Cutoff | None]:
    """`judge_chain`, for a `DraftTree.chain`."""
    chain = Chain(tree.tokens[:, 1:].astype(jnp.int32), jnp.maximum(tree.num_nodes - 1, 0))
    length = chain.tokens.shape[1]
    draft = sampled_rows(tree, target, length)
    if draft is not None and draft.shape[1] < length:
        # A draft that was left without its distribution flags the rows that reach it.
        missing = (0, 0), (0, length - draft.shape[1])
        logits = jnp.pad(draft.logits, (*missing, (0, 0)), constant_values=jnp.nan)
        params = jax.tree.map(lambda x: jnp.pad(x, missing), draft.params.broadcast(draft.shape))
        draft = dataclasses.replace(draft, logits=logits, params=params)
    verdict, cutoff = judge_chain(seeds, chain, target, draft, as_block=as_block, details=details)
    return only_where(tree.num_nodes > 0, verdict), cutoff


def only_where(active: PerRowBool, verdict: Verdict) -> Verdict:
    """The other rows emit nothing, and stay `ok`."""
    nothing, zeros = jnp.full_like(verdict.tokens, -1), jax.tree.map(jnp.zeros_like, verdict)
    silent = dataclasses.replace(zeros, tokens=nothing, path=nothing, ok=~zeros.ok)
    return either(active, verdict, silent)


def either(rows: PerRowBool, chosen: Verdict, other: Verdict) -> Verdict:
    def choose(first: Array, second: Array) -> Array:
        return jnp.where(per_row("rows", rows, first.shape), first, second)

    return jax.tree.map(choose, chosen, other)
