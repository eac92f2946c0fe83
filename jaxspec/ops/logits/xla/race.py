"""Draws tokens by exponential races, which is the Gumbel-max trick without the logarithms.

One race chooses a chunk and another a token in it, so a draw needs far less noise than the row has
tokens.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxspec.core.checks import per_row
from jaxspec.core.keys import derive, request_words
from jaxspec.ops.logits.types import Seeds
from jaxspec.ops.logits.vocabulary import WHOLE, Vocabulary
from jaxspec.ops.logits.xla.chunks import CHUNK, chunked


def draw_words(seeds: Seeds, rows: tuple[int, ...], tag: Array) -> UInt32[Array, "... 2"]:
    """The key of each row's draw. `tag` may have one more axis than the rows."""
    words = request_words(seeds.words, rows) if seeds.by_index else seeds.words
    rows += tag.shape[len(rows) :]
    words = jnp.stack([per_row("key", words[..., half], rows) for half in (0, 1)], axis=-1)
    return derive(words, tag, per_row("position", seeds.position, rows))


def race(
    words: UInt32[Array, "*R 2"],
    weigh: Callable[..., Array],
    rows: Sequence[Array],
    vocab: Vocabulary,
    attempts: range = range(1),
) -> Int[Array, "*R A"]:
    """For each attempt, draws an id in proportion to `weigh(ids, *values)`; 0 if all weigh 0.

    `values` are the entries of `rows` at `ids`, and must weigh 0 where they are -inf. Weights are
    computed where they are used, and never stored. Splitting the vocabulary between devices does
    not change the result.
    """
    levels = 2 * (attempts.start + jnp.arange(len(attempts), dtype=jnp.uint32))[:, None]
    words, width = words[..., None, None, :], min(CHUNK, vocab.width(rows[0]))

    def winner(level: Array, weights: Array, numbers: Array) -> Array:
        bits = derive(words, level, numbers)[..., 0]
        # An unlikely entry wins by a tiny time, and near 0 this uniform keeps all 32 bits.
        uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
        scores = jnp.where(weights > 0, weights / -jnp.log1p(-uniform), -1)
        if vocab.axis is None:
            return jnp.argmax(scores, axis=-1).astype(jnp.int32)
        wins = scores == vocab.max(scores)[..., None]
        return vocab.min(jnp.where(wins, numbers, vocab.width(rows[0])))

    first = jnp.zeros((*words.shape[:-3], len(attempts)), jnp.int32)
    if vocab.width(rows[0]) > CHUNK:
        numbers, sums = _chunk_weights(weigh(vocab.ids(rows[0]), *rows), vocab)
        first = CHUNK * winner(levels, sums[..., None, :], numbers)
    offsets = jnp.arange(width, dtype=jnp.int32)
    ids = (first[..., None] + offsets).reshape(*first.shape[:-1], len(attempts) * width)
    weights = weigh(ids, *(vocab.take_here(row, ids, -jnp.inf) for row in rows))
    return first + winner(levels + 1, weights.reshape(*first.shape, width), offsets)


def _chunk_weights(
    weights: Float[Array, "*R V"], vocab: Vocabulary
) -> tuple[Int[Array, " n"], Float[Array, "*R n"]]:
    """The numbers and weights of the whole row's chunks that begin in this shard, then zeros."""
    start, width, chunks = vocab.start(weights), weights.shape[-1], chunked(weights)
    numbers = -(-start // CHUNK) + jnp.arange(chunks.shape[-2], dtype=jnp.int32)
    if vocab.axis is None:
        return numbers, chunks.sum(-1)
    # The shard's own chunks are out of step with the row's, so each ends one and begins the next.
    begins = jnp.arange(chunks.shape[-1]) >= -start % CHUNK
    ends, beginnings = (jnp.where(part, chunks, 0).sum(-1) for part in (~begins, begins))
    sums = beginnings + WHOLE.fit(ends[..., 1:], ends.shape[-1], 0)

    # Its last chunk may go on in later shards.
    last = (start + width - 1) // CHUNK
    heads = lax.all_gather(ends[..., 0], vocab.axis, axis=ends.ndim - 1)
    goes_on = jnp.arange(heads.shape[-1]) * width // CHUNK == last
    rest = jnp.where(goes_on, heads, 0).sum(-1, keepdims=True)
    return numbers, sums + jnp.where(numbers == last, rest, 0)
