"""Two-level views of a row, which keep scans and noise far shorter than the vocabulary."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxspec.ops.vocabulary import Vocabulary

CHUNK = 128


def chunked(row: Shaped[Array, "*R V"]) -> Shaped[Array, "*R chunks width"]:
    """The row cut into chunks, the last one padded with zeros."""
    width = min(CHUNK, row.shape[-1])
    padded = jnp.pad(row, [(0, 0)] * (row.ndim - 1) + [(0, -row.shape[-1] % width)])
    return padded.reshape(*row.shape[:-1], padded.shape[-1] // width, width)


def take_chunk(
    chunks: Shaped[Array, "*R chunks width"], index: Int[Array, "*R"]
) -> Shaped[Array, "*R width"]:
    return jnp.take_along_axis(chunks, index[..., None, None], axis=-2, mode="clip")[..., 0, :]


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
