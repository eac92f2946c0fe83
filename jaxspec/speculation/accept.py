"""Verifies a chain of drafts against the target's logits."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec import ops
from jaxspec.core.checks import as_logits, flag, per_row, require, setting
from jaxspec.core.keys import request_words
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams, as_params, check_params
from jaxspec.core.verdict import LOGPROB_FIELDS, Verdict
from jaxspec.ops import Drafts, Seeds, Vocabulary
from jaxspec.ops.chain import chain_verdict, walk_chain
from jaxspec.ops.weights import drawn_logprobs
from jaxspec.sampling.arguments import checked_rows, checked_seeds, row_setting
from jaxspec.speculation.inputs import draft_width


def accept_drafts(
    key: Any,
    target_logits: Any,
    draft_tokens: Any,
    draft_logits: Any = None,
    params: Any = None,
    num_drafts: Any = None,
    *,
    draft_params: Any = None,
    by_id: Any = None,
    threshold: Any = None,
    position: Any = 0,
    active: Any = None,
    logprobs: Any = False,
    vocab_size: Any = None,
    vocab_axis: Any = None,
    backend: str = "auto",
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
    logits, params, size = checked_rows(
        target_logits, params, vocab_size, backend, vocab_axis, "target_"
    )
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

    draft_size = size
    if draft_logits is not None:
        draft_logits = as_logits("draft_logits", draft_logits)
        _check_chain_shape("draft_logits", draft_logits.shape[:-1], logits)
        width = draft_width("draft_logits", draft_logits, logits, vocab_axis)
        draft_size = width if vocab_size is None else min(width, size)
    if draft_params is not None:
        check_params(as_params("draft_params", draft_params), (*rows, length))

    return _accept_drafts(
        logits,
        params,
        (tokens, count, draft_logits, threshold),
        draft_params,
        checked_seeds(key, position, rows, vocab_axis),
        row_setting("by_id", by_id, bool, rows),
        row_setting("active", active, bool, rows),
        draft_vocab_size=draft_size,
        vocab_size=size,
        vocab_axis=vocab_axis,
        details=flag("logprobs", logprobs),
        backend=backend,
    )


def _check_chain_shape(name: str, shape: tuple[int, ...], logits: Array) -> None:
    wanted = (*logits.shape[:-2], logits.shape[-2] - 1)
    if shape != wanted:
        raise ValueError(
            f"{name} must have one slot fewer than target_logits {logits.shape}, so [B, K] = "
            f"{wanted}; got {shape}"
        )


@jit_on_mesh(
    ["logits"],
    static_argnames=("draft_vocab_size", "vocab_size", "vocab_axis", "details", "backend"),
)
def _accept_drafts(
    logits: Array,
    params: SamplingParams,
    chain: tuple[Array, Array, Array | None, Array | None],
    draft_params: SamplingParams | None,
    seeds: Seeds,
    by_id: Array | None,
    active: Array | None,
    *,
    draft_vocab_size: int,
    **options: Any,
) -> Verdict:
    tokens, count, draft_logits, threshold = chain
    rows, length = tokens.shape[:-1], tokens.shape[-1]
    vocab = Vocabulary(options["vocab_axis"])
    match = functools.partial(_match, logits, params, tokens, count, seeds, **options)

    if draft_logits is None and threshold is not None:
        draft_logits = jnp.log((vocab.ids(logits) == tokens[..., None]).astype(logits.dtype))
        draft_params = SamplingParams()
    if draft_logits is None or length == 0:
        verdict = match()
    else:
        if draft_params is None:
            draft_params = jax.tree.map(
                lambda value: value[..., :length] if value.ndim > len(rows) else value, params
            )
        drafts = Drafts(tokens, count, draft_logits, threshold)
        verdict, cutoff = ops.run(
            "verify",
            *(logits, params, drafts, draft_params, seeds),
            draft_vocab_size=draft_vocab_size,
            **options,
        )
        if options["details"]:
            logits = jax.lax.stop_gradient(logits)
            scores = drawn_logprobs(logits, verdict.tokens, cutoff, params.temperature, vocab)
            verdict = _with_logprobs(verdict, scores)
        if by_id is not None:
            verdict = _choose(by_id, match(), verdict)

    return verdict if active is None else _choose(active, verdict, _silent(verdict))


def _match(
    logits: Array, params: SamplingParams, tokens: Array, count: Array, seeds: Seeds, **options: Any
) -> Verdict:
    """Samples the target at every slot, and follows the drafts while they agree."""
    rows, slots = tokens.shape[:-1], jnp.arange(logits.shape[-2], dtype=jnp.int32)
    positions = per_row("position", seeds.position, rows)[..., None] + slots
    seeds = Seeds(request_words(seeds.words, rows), positions, by_index=False)
    drawn = ops.run("draw", logits, params, seeds, **options)

    in_range = (tokens >= 0) & (tokens < options["vocab_size"])
    agrees = drawn.tokens[..., :-1] == tokens
    node, ok = walk_chain(agrees, in_range, drawn.ok, per_row("num_drafts", count, rows))
    last = jnp.take_along_axis(drawn.tokens, node[..., None], axis=-1)[..., 0]
    verdict = chain_verdict(tokens, node, last, ok)
    if not options["details"]:
        return verdict
    return _with_logprobs(verdict, {name: getattr(drawn, name) for name in LOGPROB_FIELDS})


def _with_logprobs(verdict: Verdict, scores: dict[str, Array]) -> Verdict:
    emitted = verdict.tokens >= 0
    return dataclasses.replace(
        verdict, **{name: jnp.where(emitted, score, 0) for name, score in scores.items()}
    )


def _silent(verdict: Verdict) -> Verdict:
    """The verdict of inactive rows."""
    nothing = jnp.full_like(verdict.tokens, -1)
    zeros = jax.tree.map(jnp.zeros_like, verdict)
    return dataclasses.replace(zeros, tokens=nothing, path=nothing, ok=~zeros.ok)


def _choose(rows: Array, chosen: Verdict, other: Verdict) -> Verdict:
    return jax.tree.map(lambda a, b: jnp.where(per_row("rows", rows, a.shape), a, b), chosen, other)
