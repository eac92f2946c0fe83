"""Draws by exponential races: one among the chunks, then one among the winner's tokens."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxspec.core.checks import per_row
from jaxspec.core.keys import Role, derive, draw_tag, request_words
from jaxspec.core.params import SamplingParams
from jaxspec.ops.types import Sample, Seeds
from jaxspec.ops.weights import drawn_logprobs, kept_weights
from jaxspec.ops.xla.chunks import chunked, take_chunk
from jaxspec.ops.xla.cutoff import find_cutoff


def draw(
    logits: Float[Array, "*R V"],
    params: SamplingParams,
    seeds: Seeds,
    *,
    vocab_size: int,
    details: bool,
) -> Sample:
    cutoff = find_cutoff(logits, params, vocab_size=vocab_size, details=details)
    ids = jnp.arange(vocab_size)
    weights = kept_weights(logits[..., :vocab_size], ids, cutoff, params.temperature)
    tokens = draw_index(draw_words(seeds, logits.shape[:-1], draw_tag(Role.TOKEN)), weights)
    if not details:
        return Sample(tokens, cutoff.ok)
    logprobs = drawn_logprobs(logits, tokens, cutoff, params.temperature)
    return Sample(tokens, cutoff.ok, kept=cutoff.kept, **logprobs)


def draw_words(seeds: Seeds, rows: tuple[int, ...], tag: Array) -> UInt32[Array, "... 2"]:
    """The key of each row's draw. `tag` may have one more axis than the rows."""
    words = request_words(seeds.words, rows) if seeds.by_index else seeds.words
    rows += tag.shape[len(rows) :]
    words = jnp.stack([per_row("key", words[..., half], rows) for half in (0, 1)], axis=-1)
    return derive(words, tag, per_row("position", seeds.position, rows))


def draw_index(words: UInt32[Array, "*R 2"], weights: Float[Array, "*R V"]) -> Int[Array, "*R"]:
    """An index in proportion to `weights`; 0 if all are 0."""
    chunks = chunked(weights)
    chunk = _race(words, 0, chunks.sum(-1))
    return chunk * chunks.shape[-1] + _race(words, 1, take_chunk(chunks, chunk))


def _race(
    words: UInt32[Array, "*R 2"], level: int, weights: Float[Array, "*R n"]
) -> Int[Array, "*R"]:
    if weights.shape[-1] == 1:
        return jnp.zeros_like(weights[..., 0], jnp.int32)
    bits = derive(words[..., None, :], level, jnp.arange(weights.shape[-1]))[..., 0]
    # An unlikely entry wins by a tiny time, and near 0 this uniform keeps all 32 bits.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
    scores = jnp.where(weights > 0, weights / -jnp.log1p(-uniform), -1)
    return jnp.argmax(scores, axis=-1).astype(jnp.int32)
