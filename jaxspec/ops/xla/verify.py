"""Rejection sampling along a chain of drafts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.keys import Role, draw_tag, uniform
from jaxspec.core.params import SamplingParams
from jaxspec.core.verdict import Verdict
from jaxspec.ops.chain import chain_verdict, walk_chain, with_bonus_slot
from jaxspec.ops.types import Cutoff, Drafts, Seeds
from jaxspec.ops.vocabulary import WHOLE, Vocabulary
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
    vocab: Vocabulary = WHOLE,
) -> tuple[Verdict, Cutoff]:
    """The verdict, without log-probs, and the target's cutoffs, which give them."""
    rows, length = drafts.tokens.shape[:-1], drafts.tokens.shape[-1]
    target = _Distributions(logits, params, vocab, vocab_size, details)
    draft = _Distributions(drafts.logits, draft_params, vocab, draft_vocab_size, details=False)

    if drafts.threshold is None:
        nodes = jnp.arange(length).reshape((1,) * len(rows) + (length,))
        bars = uniform(draw_words(seeds, rows, draw_tag(Role.ACCEPT, nodes)))
    else:
        bars = per_row("threshold", drafts.threshold, (*rows, length))
    p = target.of_tokens(with_bonus_slot(drafts.tokens, 0))[..., :-1]
    passes = bars * draft.of_tokens(drafts.tokens) < p

    sound = draft.cutoff.ok & (drafts.tokens >= 0) & (drafts.tokens < vocab_size) & (bars >= 0)
    count = per_row("num_drafts", drafts.count, rows)
    node, ok = walk_chain(passes, sound, target.cutoff.ok, count)

    p = target.at_node(node, vocab_size)
    q = draft.at_node(jnp.minimum(node, length - 1), vocab_size)
    residual = jnp.maximum(p - jnp.where((node < count)[..., None], q, 0), 0)
    # Only rounding or a constant threshold rejects a draft when nothing is left over.
    residual = jnp.where(vocab.any(residual > 0)[..., None], residual, p)
    last = draw_index(draw_words(seeds, rows, draw_tag(Role.RESIDUAL, node)), residual, vocab)
    return chain_verdict(drafts.tokens, node, last, ok), target.cutoff


class _Distributions:
    """The filtered distribution at each node of a chain."""

    def __init__(
        self, logits: Array, params: SamplingParams, vocab: Vocabulary, size: int, details: bool
    ) -> None:
        self.vocab, self.logits = vocab, vocab.fit(logits, size, -jnp.inf)
        self.temperature = per_row("temperature", params.temperature, logits.shape[:-1])
        self.cutoff = find_cutoff(logits, params, vocab_size=size, details=details, vocab=vocab)

    def of_tokens(self, tokens: Int[Array, "*R N"]) -> Float[Array, "*R N"]:
        """The probability of one token at each node."""
        ids = tokens[..., None]
        logits = self.vocab.take(self.logits, ids, -jnp.inf)
        return kept_weights(logits, ids, self.cutoff, self.temperature)[..., 0] / self.cutoff.mass

    def at_node(self, node: Int[Array, "*R"], width: int) -> Float[Array, "*R _"]:
        """The probabilities of the first `width` ids at one node a row."""

        def take(values: Array) -> Array:
            index = jnp.expand_dims(node, range(node.ndim, values.ndim))
            return jnp.take_along_axis(values, index, axis=node.ndim).squeeze(node.ndim)

        logits, cutoff, temperature = jax.tree.map(
            take, (self.logits, self.cutoff, self.temperature)
        )
        weights = kept_weights(logits, self.vocab.ids(logits), cutoff, temperature)
        return self.vocab.fit(weights / cutoff.mass[..., None], width, 0)
