"""`accept_drafts`: verifies a chain of drafts against the target's logits.

There are two exact ways. Drafts that were sampled from known logits go through rejection sampling.
Any other drafts are matched: the target is sampled at each position, and a draft is accepted if it
is the token drawn.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec import ops
from jaxspec.core.checks import as_logits, flag, per_row, require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.keys import request_words
from jaxspec.core.params import SamplingParams, as_params, check_params
from jaxspec.core.types import (
    Backend,
    FloatArrayLike,
    IntArrayLike,
    IntLike,
    KeyLike,
    PerRow,
    PerRowBool,
    PerRowInt,
    PyTree,
    VocabAxis,
)
from jaxspec.core.verifier import Verdict
from jaxspec.ops import ChainDrafts, Cutoff, LogitRows, Sample, Seeds
from jaxspec.ops.logits.weights import logprobs_of
from jaxspec.ops.logits.xla.verify import chain_verdict, walk_chain
from jaxspec.sampling.arguments import checked_rows, checked_seeds, row_setting


def accept_drafts(
    key: KeyLike,
    target_logits: FloatArrayLike,
    draft_tokens: IntArrayLike,
    draft_logits: FloatArrayLike | None = None,
    params: SamplingParams | None = None,
    num_drafts: PerRowInt | None = None,
    *,
    draft_params: SamplingParams | None = None,
    by_id: PerRowBool | None = None,
    threshold: PerRow | None = None,
    position: PerRowInt | None = 0,
    active: PerRowBool | None = None,
    logprobs: bool = False,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Verdict:
    """Accepts a prefix of each row's drafts and draws one more token, exactly as the target would.

    With `draft_logits`, this is rejection sampling (Leviathan et al., arXiv 2211.17192): a draft
    `x` passes with probability `min(1, p(x) / q(x))`, and the first that fails is redrawn from
    `max(p - q, 0)`. Without them, or in rows marked `by_id`, the target is sampled at each slot as
    `sample` would at `position + slot`, and a draft passes if it is that token.

    Args:
        key: One key, or one a request. It may be the key that sampled the drafts.
        target_logits: `[B, K + 1, V]`: before each draft, and after the last.
        draft_tokens: `[B, K]`.
        draft_logits: `[B, K, V]` that the drafts were sampled from, of any width; or None for
            drafts chosen any other way.
        params: The target's `SamplingParams`, with scalar, `[B]` or `[B, K + 1]` fields.
        num_drafts: A scalar or `[B]`, from 0 to `K`. Slots past it are ignored.
        draft_params: What the drafts were sampled under, if not `params`.
        by_id: `[B]` booleans: the rows whose `draft_logits` are to be ignored.
        threshold: **Changes the output's distribution.** A scalar or `[B]`, from 0 to 1: a draft
            passes if `p(x) > threshold * q(x)`, with `q(x) = 1` if there are no `draft_logits`.
        position: Where in its output each row's round starts; a scalar or `[B]`.
        active: `[B]` booleans. An inactive row emits only -1 and stays `ok`.
        logprobs: Whether to fill in the verdict's log-probs.
        vocab_size: The number of real ids, if the logits are padded.
        vocab_axis: Inside `shard_map`, the mesh axis that the vocabulary is split along.
        backend: "auto", "xla" or "pallas"; see `backend_info`.
    """
    target = checked_rows(target_logits, params, vocab_size, backend, vocab_axis, "target_")
    logits = target.logits
    if logits.ndim < 2 or logits.shape[-2] == 0:
        raise ValueError(f"target_logits must have shape [B, K + 1, V]; got {logits.shape}")
    rows, length = logits.shape[:-2], logits.shape[-2] - 1

    tokens = setting("draft_tokens", draft_tokens, int)
    _check_chain_shape("draft_tokens", jnp.shape(tokens), logits)
    count = row_setting("num_drafts", length if num_drafts is None else num_drafts, int, rows)
    require("num_drafts", count, lambda n: (n >= 0) & (n <= length), f"from 0 to K = {length}")
    threshold = row_setting("threshold", threshold, float, rows)
    if threshold is not None:
        require("threshold", threshold, lambda t: (t >= 0) & (t <= 1), "from 0 to 1")

    if draft_params is not None:
        check_params(as_params("draft_params", draft_params), (*rows, length))
    draft = None
    if draft_logits is not None:
        draft_logits = as_logits("draft_logits", draft_logits)
        _check_chain_shape("draft_logits", draft_logits.shape[:-1], logits)
        draft = draft_rows("draft_logits", draft_logits, draft_params, target)
        if vocab_size is not None:
            draft = replace(draft, size=min(draft.size, target.size))

    return _accept_drafts(
        checked_seeds(key, position, rows, vocab_axis),
        (tokens, count, threshold),
        target,
        draft,
        row_setting("by_id", by_id, bool, rows),
        row_setting("active", active, bool, rows),
        flag("logprobs", logprobs),
    )


def _check_chain_shape(name: str, shape: tuple[int, ...], logits: Array) -> None:
    wanted = (*logits.shape[:-2], logits.shape[-2] - 1)
    if shape != wanted:
        raise ValueError(
            f"{name} must have one slot fewer than target_logits {logits.shape}, so [B, K] = "
            f"{wanted}; got {shape}"
        )


@jit_on_mesh(["target.logits"], static_argnames="details")
def _accept_drafts(
    seeds: Seeds,
    drafts: PyTree,
    target: LogitRows,
    draft: LogitRows | None,
    by_id: PerRowBool | None,
    active: PerRowBool | None,
    details: bool,
) -> Verdict:
    """`accept_drafts`, with its arguments already checked."""
    chain = ChainDrafts(*drafts)
    accept = functools.partial(accept_chain, as_block=False, details=details)
    verdict, cutoff = accept(seeds, chain, target, draft)
    if by_id is not None and (draft is not None or chain.threshold is not None):
        matched, _ = accept(seeds, replace(chain, threshold=None), target, None)
        verdict = _select_rows(by_id, matched, verdict)
    if details:
        assert cutoff is not None
        scores = logprobs_of(jax.lax.stop_gradient(target), verdict.tokens, cutoff)
        verdict = replace(verdict, **scores)
    return verdict if active is None else only_active(active, verdict)


def accept_chain(
    seeds: Seeds,
    chain: ChainDrafts,
    target: LogitRows,
    draft: LogitRows | None,
    *,
    as_block: bool,
    details: bool,
) -> tuple[Verdict, Cutoff | None]:
    """Verifies a chain by rejection sampling if it has a `draft` distribution, or else by match.

    With `details`, it also returns the cutoffs of the target's nodes.
    """
    # Block verification and a threshold compare probabilities, so they need a draft distribution.
    if draft is None and (as_block or chain.threshold is not None):
        draft = one_hot_rows(chain.tokens, target)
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


def match_drafts(
    seeds: Seeds,
    tokens: Int[Array, "*R N"],
    parents: Int[Array, "*R N"],
    depths: Int[Array, "*R N"],
    target: LogitRows,
    details: bool,
) -> tuple[Sample, Bool[Array, "*R N"], Cutoff | None]:
    """Draws at each node with the key that plain sampling uses at its position.

    Returns the draws, whether each node's token is the one drawn at its parent, and with `details`
    the cutoffs.
    """
    rows = tokens.shape[:-1]
    positions = per_row("position", seeds.position, rows)[..., None] + depths
    seeds = Seeds(request_words(seeds.words, rows), positions, by_index=False)
    drawn, cutoff = ops.draw(target, seeds, details=details)
    wanted, valid = (
        jnp.take_along_axis(each, jnp.maximum(parents, 0), axis=-1, mode="clip")
        for each in (drawn.tokens, drawn.ok)
    )
    return drawn, (tokens == wanted) & valid, cutoff


def draft_rows(
    name: str, logits: Array, params: SamplingParams | None, target: LogitRows
) -> LogitRows:
    """The draft's distributions at the first few nodes; by default, with the target's params."""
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
    return LogitRows(logits, own, target.vocab.width(logits), target.backend, target.vocab_axis)


def one_hot_rows(tokens: Int[Array, "..."], target: LogitRows) -> LogitRows:
    """Distributions with all their mass on `tokens`, for drafts that were not sampled."""
    is_token = target.vocab.ids(target.logits) == tokens[..., None]
    logits = jnp.log(is_token.astype(target.logits.dtype))
    return replace(target, logits=logits, params=SamplingParams(), summary=None)


def only_active(active: PerRowBool, verdict: Verdict) -> Verdict:
    """`verdict`, in which the rows that are not `active` emit nothing and stay `ok`."""
    nothing, zeros = jnp.full_like(verdict.tokens, -1), jax.tree.map(jnp.zeros_like, verdict)
    silent = replace(zeros, tokens=nothing, path=nothing, ok=~zeros.ok)
    return _select_rows(active, verdict, silent)


def _select_rows(rows: PerRowBool, chosen: Verdict, other: Verdict) -> Verdict:
    def choose(first: Array, second: Array) -> Array:
        return jnp.where(per_row("rows", rows, first.shape), first, second)

    return jax.tree.map(choose, chosen, other)
