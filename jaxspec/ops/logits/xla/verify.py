"""Rejection sampling along a chain of drafts, token by token or as a block."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.keys import Role, draw_tag, uniform
from jaxspec.core.verifier import Verdict
from jaxspec.ops.logits.chain import chain_verdict, walk_chain, with_bonus_slot
from jaxspec.ops.logits.types import Chain, Cutoff, Rows, Seeds
from jaxspec.ops.logits.xla.distributions import Distributions, left_over
from jaxspec.ops.logits.xla.race import draw_words, race


def verify_chain(
    target: Rows, draft: Rows, chain: Chain, seeds: Seeds, *, as_block: bool, details: bool
) -> tuple[Verdict, Cutoff | None]:
    rows, length, tokens = target.shape[:-1], chain.tokens.shape[-1], chain.tokens
    p, q = Distributions.of(target, target.size, details), Distributions.of(draft, target.size)
    if chain.threshold is None:
        nodes = jnp.arange(length + 1).reshape((1,) * len(rows) + (length + 1,))
        bars = uniform(draw_words(seeds, rows, draw_tag(Role.ACCEPT, nodes)))
    else:
        bars = per_row("threshold", chain.threshold, (*rows, length + 1))
    wanted, offered = p.of_tokens(with_bonus_slot(tokens, 0))[..., :-1], q.of_tokens(tokens)

    count, bar = per_row("num_drafts", chain.count, rows), bars[..., :-1]
    sound = q.cutoff.ok & (tokens >= 0) & (tokens < target.size) & (bar >= 0) & (bar <= 1)
    end, ok = walk_chain(as_block | (bar * offered < wanted), sound, p.cutoff.ok, count)
    node, weight, rejected = end, jnp.ones(rows, jnp.float32), end < count
    if as_block:
        node, weight = _last_to_pass(p, q, _weights(wanted, offered), bars, end)
        rejected = node < end
        ok |= rejected

    here, drafted = p.at(node), q.at(node)

    def weigh(ids: Array, logits: Array, draft_logits: Array) -> Array:
        taken = jnp.where(rejected[..., None], drafted.probs(ids, draft_logits), 0)
        return left_over(weight[..., None] * here.probs(ids, logits), taken)

    words = draw_words(seeds, rows, draw_tag(Role.RESIDUAL, node))
    last = race(words, weigh, [here.logits, drafted.logits], target.vocab)[..., 0]
    return chain_verdict(tokens, node, last, ok), p.cutoff if details else None


def _weights(p: Float[Array, "*R K"], q: Float[Array, "*R K"]) -> Float[Array, "*R K1"]:
    """The chance that the drafts up to each node are kept: a running `p / q`, capped at 1."""

    def extend(weight: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        offered = weight * step[0]
        return jnp.where(offered > 0, jnp.minimum(offered / step[1], 1), 0), weight

    steps = jnp.moveaxis(p, -1, 0), jnp.moveaxis(q, -1, 0)
    last, earlier = scan(extend, jnp.ones_like(p[..., 0]), steps, unroll=8)
    return jnp.concatenate([jnp.moveaxis(earlier, 0, -1), last[..., None]], axis=-1)


def _last_to_pass(
    p: Distributions,
    q: Distributions,
    weights: Float[Array, "*R K1"],
    bars: Float[Array, "*R K1"],
    end: Int[Array, "*R"],
) -> tuple[Int[Array, "*R"], Float[Array, "*R"]]:
    """Block verification's node, and its weight. The chain stops at the node `end`."""
    nodes, end = jnp.arange(weights.shape[-1], dtype=jnp.int32), end[..., None]
    scaled = (weights[..., None] * p.whole())[..., :-1, :]
    surplus = with_bonus_slot(p.vocab.sum(jnp.maximum(scaled - q.whole(), 0)), 0)
    chances = jnp.where((nodes == end) | (weights == 1), weights, surplus / (surplus + 1 - weights))
    node = jnp.max(jnp.where((bars < chances) & (nodes <= end), nodes, 0), axis=-1)
    return node, jnp.take_along_axis(weights, node[..., None], axis=-1)[..., 0]
