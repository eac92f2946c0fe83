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
    masses: Float[Array, "*R chunks"] | None = None,
) -> Int[Array, "*R A"]:
    """For each attempt, draws an id in proportion to `weigh(ids, *values)`; 0 if all weigh 0.

    `values` are the entries of `rows` at `ids`, and must weigh 0 where they are -inf. Weights are
    computed where they are used, and never stored. Splitting the vocabulary between devices does
    not change the result.

    Args:
        masses: Each chunk's weight, if that is known.
    """
    size = vocab.width(rows[0])
    width = min(CHUNK, size)
    if size <= CHUNK:
        numbers, masses = jnp.zeros(0, jnp.int32), None
    elif masses is None or vocab.axis is not None:  # A shard's chunks are not the row's.
        numbers, masses = _chunk_weights(weigh(vocab.ids(rows[0]), *rows), vocab)
    else:
        numbers = jnp.arange(masses.shape[-1], dtype=jnp.int32)
    offsets = jnp.arange(width, dtype=jnp.int32)

    # One hash serves both races: that of the chunks, then that of the tokens.
    levels = np.add.outer(2 * np.array(attempts), [0] * len(numbers) + [1] * width)
    bits = derive(words[..., None, None, :], levels, jnp.concatenate([numbers, offsets]), size=1)
    of_chunks, of_tokens = jnp.split(bits[..., 0], [len(numbers)], axis=-1)

    def winner(bits: Array, weights: Array, numbers: Array) -> Array:
        # An unlikely entry wins by a tiny time, and near 0 this uniform keeps all 32 bits.
        uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
        scores = jnp.where(weights > 0, weights / -jnp.log1p(-uniform), -1)
        if vocab.axis is None:
            return jnp.argmax(scores, axis=-1).astype(jnp.int32)
        wins = scores == vocab.max(scores)[..., None]
        return vocab.min(jnp.where(wins, numbers, size))

    first = jnp.zeros((*words.shape[:-1], len(attempts)), jnp.int32)
    if masses is not None:
        first = CHUNK * winner(of_chunks, masses[..., None, :], numbers)
    ids = (first[..., None] + offsets).reshape(*first.shape[:-1], len(attempts) * width)
    weights = weigh(ids, *(vocab.take_here(row, ids, -jnp.inf) for row in rows))
    return first + winner(of_tokens, weights.reshape(*first.shape, width), offsets)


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
