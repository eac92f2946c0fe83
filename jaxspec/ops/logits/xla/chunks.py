"""Two-level views of a row, which keep scans, sorts and noise far shorter than the vocabulary."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxspec.ops.logits.vocabulary import WHOLE, Vocabulary

CHUNK = 128
_PART = 2048  # Of a row, in the first of two steps that sum it.


def chunked(
    row: Shaped[Array, "*R V"], fill: float = 0, width: int = CHUNK
) -> Shaped[Array, "*R chunks width"]:
    """The row cut into chunks, the last one padded with `fill`."""
    width = min(width, row.shape[-1])
    chunks = -(-row.shape[-1] // width)
    return WHOLE.fit(row, chunks * width, fill).reshape(*row.shape[:-1], chunks, width)


def chunk_sums(row: Shaped[Array, "*R V"]) -> Shaped[Array, "*R chunks"]:
    # XLA would merge this with a sum that follows, and read the row again for any other use.
    return lax.optimization_barrier(chunked(row).sum(-1))


def in_whole_parts(logits: Shaped[Array, "*R V"], vocab: Vocabulary) -> Shaped[Array, "*R _"]:
    """Pads what the terms of `row_sums` are made from, or each would be padded by itself."""
    size = vocab.width(logits)
    return vocab.fit(logits, size + -size % min(_PART, size), -jnp.inf)


def row_sums(terms: Sequence[Array], vocab: Vocabulary) -> Shaped[Array, "*R n"]:
    """The sum of each term. On an accelerator they share one pass, one launch and one exchange."""
    if len(terms) == 1:
        return vocab.sum(terms[0])[..., None]
    parts = [chunked(term, width=_PART).sum(-1) for term in terms]
    return vocab.sum(jnp.stack(lax.optimization_barrier(parts), axis=-2))


def take_chunks(
    chunks: Shaped[Array, "*R chunks width"], index: Int[Array, "*R n"]
) -> Shaped[Array, "*R n width"]:
    return jnp.take_along_axis(chunks, index[..., None], axis=-2, mode="clip")


def take_chunk(
    chunks: Shaped[Array, "*R chunks width"], index: Int[Array, "*R"]
) -> Shaped[Array, "*R width"]:
    return take_chunks(chunks, index[..., None])[..., 0, :]


def nth_true(
    flags: Bool[Array, "*R V"], n: Int[Array, "*R"], vocab: Vocabulary
) -> Int[Array, "*R"]:
    """The id of each row's `n`-th true flag, counting from 1; past the last id if there is none."""
    chunks = chunked(flags)
    counts = chunks.sum(-1, dtype=jnp.int32)
    if vocab.axis is None:
        return _nth_true(chunks, counts, n)
    # For some short shards, XLA's GPU compiler fails as it fuses this sum with the scan below.
    counts = lax.optimization_barrier(counts)
    count = counts.sum(-1, dtype=jnp.int32)
    by_shard = lax.all_gather(count, vocab.axis, axis=count.ndim)
    earlier = jnp.arange(by_shard.shape[-1]) < lax.axis_index(vocab.axis)
    left = n - jnp.where(earlier, by_shard, 0).sum(-1, dtype=jnp.int32)
    found = vocab.start(flags) + _nth_true(chunks, counts, left)
    return lax.pmin(jnp.where(left <= count, found, vocab.width(flags)), vocab.axis)


def _nth_true(
    chunks: Bool[Array, "*R chunks width"], counts: Int[Array, "*R chunks"], n: Int[Array, "*R"]
) -> Int[Array, "*R"]:
    passed = jnp.cumsum(counts, -1) < n[..., None]
    chunk = passed.sum(-1, dtype=jnp.int32)
    left = n - jnp.where(passed, counts, 0).sum(-1, dtype=jnp.int32)
    within = jnp.cumsum(take_chunk(chunks, chunk), -1, dtype=jnp.int32) < left[..., None]
    return chunk * chunks.shape[-1] + within.sum(-1, dtype=jnp.int32)
