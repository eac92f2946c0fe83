"""Rejection sampling along a chain of drafts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.keys import Role, draw_tag, uniform
from jaxspec.core.params import SamplingParams
from jaxspec.core.verdict import Verdict
from jaxspec.ops.types import Cutoff, Drafts, Seeds
from jaxspec.ops.weights import kept_weights
from jaxspec.ops.xla.cutoff import find_cutoff
from jaxspec.ops.xla.draw import draw_index, draw_words


def verify(
    logits: Float[Array, "*R K1 V"],
    params: SamplingParams,
    drafts: Drafts,
    draft_params: SamplingParams,
    seeds: Seeds,
    *,
    vocab_size: int,
    draft_vocab_size: int,
    details: bool,
) -> tuple[Verdict, Cutoff]:
    """The verdict, without log-probs, and the target's cutoffs, which give them."""
    rows, length = drafts.tokens.shape[:-1], drafts.tokens.shape[-1]
    target = _Distributions(logits, params, vocab_size, details)
    draft = _Distributions(drafts.logits, draft_params, draft_vocab_size, details=False)

    if drafts.threshold is None:
        nodes = jnp.arange(length).reshape((1,) * len(rows) + (length,))
        bars = uniform(draw_words(seeds, rows, draw_tag(Role.ACCEPT, nodes)))
    else:
        bars = per_row("threshold", drafts.threshold, (*rows, length))
    p = target.of_tokens(_with_bonus_slot(drafts.tokens, 0))[..., :-1]
    passes = bars * draft.of_tokens(drafts.tokens) < p

    sound = draft.cutoff.ok & (drafts.tokens >= 0) & (drafts.tokens < vocab_size) & (bars >= 0)
    count = per_row("num_drafts", drafts.count, rows)
    node, ok = walk_chain(passes, sound, target.cutoff.ok, count)

    p = target.at_node(node, vocab_size)
    q = draft.at_node(jnp.minimum(node, length - 1), vocab_size)
    residual = jnp.maximum(p - jnp.where((node < count)[..., None], q, 0), 0)
    # Only rounding or a constant threshold rejects a draft when nothing is left over.
    residual = jnp.where(jnp.any(residual > 0, axis=-1, keepdims=True), residual, p)
    last = draw_index(draw_words(seeds, rows, draw_tag(Role.RESIDUAL, node)), residual)
    return chain_verdict(drafts.tokens, node, last, ok), target.cutoff


def walk_chain(
    passes: Bool[Array, "*R K"],
    sound_drafts: Bool[Array, "*R K"],
    sound_targets: Bool[Array, "*R K1"],
    count: Int[Array, "*R"],
) -> tuple[Int[Array, "*R"], Bool[Array, "*R"]]:
    """The node at which each row stops, and whether that node is sound."""
    length = passes.shape[-1]
    drafted = jnp.arange(length + 1) < count[..., None]
    sound = sound_targets & (_with_bonus_slot(sound_drafts, True) | ~drafted)
    sound &= ((count >= 0) & (count <= length))[..., None]
    goes_on = drafted & sound & _with_bonus_slot(passes, False)
    node = jnp.argmin(goes_on, axis=-1).astype(jnp.int32)
    return node, jnp.take_along_axis(sound, node[..., None], axis=-1)[..., 0]


def chain_verdict(
    drafts: Int[Array, "*R K"],
    node: Int[Array, "*R"],
    last: Int[Array, "*R"],
    ok: Bool[Array, "*R"],
) -> Verdict:
    """Emits the drafts before `node`, then `last`."""
    slots, stop = jnp.arange(drafts.shape[-1] + 1, dtype=jnp.int32), node[..., None]
    tokens = jnp.where(slots < stop, _with_bonus_slot(drafts, -1), last[..., None])
    return Verdict(
        tokens=jnp.where(slots <= stop, tokens, -1),
        num_accepted=node,
        ok=ok,
        path=jnp.where(slots <= stop, slots, -1),
    )


def _with_bonus_slot(values: Array, fill: int) -> Array:
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 1)], constant_values=fill)


class _Distributions:
    """The filtered distribution at each node of a chain."""

    def __init__(self, logits: Array, params: SamplingParams, size: int, details: bool) -> None:
        self.logits = logits[..., :size]
        self.temperature = per_row("temperature", params.temperature, logits.shape[:-1])
        self.cutoff = find_cutoff(logits, params, vocab_size=size, details=details)

    def of_tokens(self, tokens: Int[Array, "*R N"]) -> Float[Array, "*R N"]:
        """The probability of one token at each node."""
        ids = tokens[..., None]
        logits = jnp.take_along_axis(self.logits, ids, axis=-1, mode="fill", fill_value=-jnp.inf)
        return kept_weights(logits, ids, self.cutoff, self.temperature)[..., 0] / self.cutoff.mass

    def at_node(self, node: Int[Array, "*R"], width: int) -> Float[Array, "*R width"]:
        """The probabilities of the first `width` ids at one node a row."""

        def take(values: Array) -> Array:
            index = jnp.expand_dims(node, range(node.ndim, values.ndim))
            return jnp.take_along_axis(values, index, axis=node.ndim).squeeze(node.ndim)

        logits, cutoff, temperature = jax.tree.map(
            take, (self.logits[..., :width], self.cutoff, self.temperature)
        )
        size = logits.shape[-1]
        probs = kept_weights(logits, jnp.arange(size), cutoff, temperature) / cutoff.mass[..., None]
        return jnp.pad(probs, [(0, 0)] * node.ndim + [(0, width - size)])
