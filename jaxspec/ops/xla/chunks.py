"""Two-level views of a row, which keep scans and noise far shorter than the vocabulary."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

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


def nth_true(flags: Bool[Array, "*R V"], n: Int[Array, "*R"]) -> Int[Array, "*R"]:
    """The index of each row's `n`-th true flag, counting from 1."""
    chunks = chunked(flags)
    counts = chunks.sum(-1, dtype=jnp.int32)
    passed = jnp.cumsum(counts, -1) < n[..., None]
    chunk = passed.sum(-1, dtype=jnp.int32)
    left = n - jnp.where(passed, counts, 0).sum(-1, dtype=jnp.int32)
    within = jnp.cumsum(take_chunk(chunks, chunk), -1, dtype=jnp.int32) < left[..., None]
    return chunk * chunks.shape[-1] + within.sum(-1, dtype=jnp.int32)
