"""Views a row as chunks of tokens, so that scans, sorts and noise are far shorter than the row."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxspec.ops.logits.vocabulary import WHOLE, Vocabulary
from jaxspec.ops.logits.xla import control

CHUNK = 128
_PART = 2048  # `row_sums` first sums parts of this many tokens.


def chunked(
    row: Shaped[Array, "*R V"], fill: float = 0, width: int = CHUNK
) -> Shaped[Array, "*R chunks width"]:
    """The row cut into chunks, the last one padded with `fill`."""
    width = min(width, row.shape[-1])
    chunks = -(-row.shape[-1] // width)
    return WHOLE.fit(row, chunks * width, fill).reshape(*row.shape[:-1], chunks, width)


def chunk_sums(row: Shaped[Array, "*R V"]) -> Shaped[Array, "*R chunks"]:
    """The sum of each chunk."""
    # XLA would merge this with a sum that follows, and read the row again for any other use.
    return lax.optimization_barrier(chunked(row).sum(-1))


def in_whole_parts(logits: Shaped[Array, "*R V"], vocab: Vocabulary) -> Shaped[Array, "*R _"]:
    """Pads logits so that `row_sums` need not pad each term that is made from them."""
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
    """The chunks at `index` in each row."""
    return jnp.take_along_axis(chunks, index[..., None], axis=-2, mode="clip")


def take_chunk(
    chunks: Shaped[Array, "*R chunks width"], index: Int[Array, "*R"]
) -> Shaped[Array, "*R width"]:
    """One chunk of each row."""
    return take_chunks(chunks, index[..., None])[..., 0, :]


def running_sums(values: Float[Array, "*R n"], are_falling: bool = False) -> Float[Array, "*R n"]:
    """`cumsum` of short rows. A CPU compiles four kernels for that, and none for a product."""
    if not control.on_cpu():
        return jnp.cumsum(values, axis=-1)
    if values.ndim == 1:  # It does compile one for a single row's, but not for this sum.
        return (values * np.tri(len(values), dtype=np.float32)).sum(-1)
    order = slice(None, None, -1 if are_falling else 1)  # Small terms are best added first.
    triangle = np.tri(values.shape[-1], dtype=np.float32).T[order]
    return jnp.matmul(values[..., order], triangle, precision=lax.Precision.HIGHEST)


def nth_true(
    flags: Bool[Array, "*R V"], n: Float[Array, "*R"], vocab: Vocabulary
) -> Int[Array, "*R"]:
    """The id of each row's `n`-th true flag, counting from 1; past the last id if there is none."""
    # Chunks about as wide as they are many keep both of a CPU's running sums short.
    width = 1 << flags.shape[-1].bit_length() // 2 if control.on_cpu() else CHUNK
    chunks, missing = chunked(flags.astype(jnp.float32), width=width), vocab.width(flags)
    counts = chunks.sum(-1)
    if vocab.axis is not None:
        # For some short shards, XLA's GPU compiler fails as it fuses this sum with the scan below.
        counts = lax.optimization_barrier(counts)
        by_shard = lax.all_gather(counts.sum(-1), vocab.axis, axis=n.ndim)
        earlier = jnp.arange(by_shard.shape[-1]) < lax.axis_index(vocab.axis)
        n -= jnp.where(earlier, by_shard, 0).sum(-1)

    ends, n = running_sums(counts), n[..., None]
    chunk = jnp.argmax(ends >= n, axis=-1)
    left = n - jnp.take_along_axis(ends - counts, chunk[..., None], axis=-1, mode="clip")
    within = jnp.argmax(running_sums(take_chunk(chunks, chunk)) >= left, axis=-1)
    index = (vocab.start(flags) + chunk * chunks.shape[-1] + within).astype(jnp.int32)
    return vocab.min(jnp.where(ends[..., -1:] >= n, index[..., None], missing))
