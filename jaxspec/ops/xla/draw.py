"""Draws by exponential races: one among the chunks, then one among the winner's tokens."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxspec.core.checks import per_row
from jaxspec.core.keys import Role, derive, draw_tag, request_words
from jaxspec.core.params import SamplingParams
from jaxspec.ops.types import Sample, Seeds
from jaxspec.ops.vocabulary import WHOLE, Vocabulary
from jaxspec.ops.weights import drawn_logprobs, kept_weights
from jaxspec.ops.xla.chunks import CHUNK, chunked, take_chunk
from jaxspec.ops.xla.cutoff import find_cutoff


def draw(
    logits: Float[Array, "*R V"],
    params: SamplingParams,
    seeds: Seeds,
    *,
    vocab_size: int,
    details: bool,
    vocab: Vocabulary = WHOLE,
) -> Sample:
    cutoff = find_cutoff(logits, params, vocab_size=vocab_size, details=details, vocab=vocab)
    real = vocab.fit(logits, vocab_size, -jnp.inf)
    weights = kept_weights(real, vocab.ids(real), cutoff, params.temperature)
    tokens = draw_index(draw_words(seeds, logits.shape[:-1], draw_tag(Role.TOKEN)), weights, vocab)
    if not details:
        return Sample(tokens, cutoff.ok)
    logprobs = drawn_logprobs(logits, tokens, cutoff, params.temperature, vocab)
    return Sample(tokens, cutoff.ok, kept=cutoff.kept, **logprobs)


def draw_words(seeds: Seeds, rows: tuple[int, ...], tag: Array) -> UInt32[Array, "... 2"]:
    """The key of each row's draw. `tag` may have one more axis than the rows."""
    words = request_words(seeds.words, rows) if seeds.by_index else seeds.words
    rows += tag.shape[len(rows) :]
    words = jnp.stack([per_row("key", words[..., half], rows) for half in (0, 1)], axis=-1)
    return derive(words, tag, per_row("position", seeds.position, rows))


def draw_index(
    words: UInt32[Array, "*R 2"], weights: Float[Array, "*R V"], vocab: Vocabulary
) -> Int[Array, "*R"]:
    """An id in proportion to `weights`; 0 if all are 0. Splitting them does not change it."""
    if vocab.axis is None:
        chunks = chunked(weights)
        chunk = _race(words, 0, chunks.sum(-1))
        return chunk * chunks.shape[-1] + _race(words, 1, take_chunk(chunks, chunk))
    numbers, sums = _chunks_begun_here(weights, vocab)
    scores = _scores(words, 0, sums, numbers)
    wins = scores == vocab.max(scores)[..., None]
    first = CHUNK * vocab.min(jnp.where(wins, numbers, vocab.width(weights)))
    return first + _race(words, 1, vocab.take(weights, first[..., None] + jnp.arange(CHUNK), 0))


def _chunks_begun_here(
    weights: Float[Array, "*R V"], vocab: Vocabulary
) -> tuple[Int[Array, " n"], Float[Array, "*R n"]]:
    """The numbers and weights of the whole row's chunks that begin in this shard, then zeros."""
    start, width = vocab.start(weights), weights.shape[-1]
    # The shard's own chunks are out of step with the row's, so each ends one and begins the next.
    chunks = chunked(weights)
    begins = jnp.arange(chunks.shape[-1]) >= -start % CHUNK
    ends, beginnings = (jnp.where(part, chunks, 0).sum(-1) for part in (~begins, begins))
    sums = beginnings + WHOLE.fit(ends[..., 1:], ends.shape[-1], 0)
    numbers = -(-start // CHUNK) + jnp.arange(sums.shape[-1], dtype=jnp.int32)

    # Its last chunk may go on in later shards.
    last = (start + width - 1) // CHUNK
    heads = lax.all_gather(ends[..., 0], vocab.axis, axis=ends.ndim - 1)
    goes_on = jnp.arange(heads.shape[-1]) * width // CHUNK == last
    rest = jnp.where(goes_on, heads, 0).sum(-1, keepdims=True)
    return numbers, sums + jnp.where(numbers == last, rest, 0)


def _race(
    words: UInt32[Array, "*R 2"], level: int, weights: Float[Array, "*R n"]
) -> Int[Array, "*R"]:
    if weights.shape[-1] == 1:
        return jnp.zeros_like(weights[..., 0], jnp.int32)
    scores = _scores(words, level, weights, jnp.arange(weights.shape[-1]))
    return jnp.argmax(scores, axis=-1).astype(jnp.int32)


def _scores(
    words: UInt32[Array, "*R 2"],
    level: int,
    weights: Float[Array, "*R n"],
    numbers: Int[Array, " n"],
) -> Float[Array, "*R n"]:
    bits = derive(words[..., None, :], level, numbers)[..., 0]
    # An unlikely entry wins by a tiny time, and near 0 this uniform keeps all 32 bits.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
    return jnp.where(weights > 0, weights / -jnp.log1p(-uniform), -1)
