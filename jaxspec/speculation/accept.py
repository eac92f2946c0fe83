"""Verifies a chain of drafts against the target's logits."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.checks import as_logits, flag, require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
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
from jaxspec.ops import Chain, Rows, Seeds
from jaxspec.ops.logits.weights import logprobs_of
from jaxspec.sampling.arguments import checked_rows, checked_seeds, row_setting
from jaxspec.speculation.chains import either, judge_chain, only_where
from jaxspec.speculation.inputs import draft_rows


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
    target: Rows,
    draft: Rows | None,
    by_id: PerRowBool | None,
    active: PerRowBool | None,
    details: bool,
) -> Verdict:
    chain = Chain(*drafts)
    judge = functools.partial(judge_chain, as_block=False, details=details)
    verdict, cutoff = judge(seeds, chain, target, draft)
    if by_id is not None and (draft is not None or chain.threshold is not None):
        matched, _ = judge(seeds, replace(chain, threshold=None), target, None)
        verdict = either(by_id, matched, verdict)
    if details:
        assert cutoff is not None
        scores = logprobs_of(jax.lax.stop_gradient(target), verdict.tokens, cutoff)
        verdict = replace(verdict, **scores)
    return verdict if active is None else only_where(active, verdict)
