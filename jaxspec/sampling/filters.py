"""`mask_logits` and its relatives: mask the tokens that the filters drop, or list the kept."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec import ops
from jaxspec.core.checks import as_logits, per_row, require, setting, static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.rows import put
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import (
    Backend,
    FloatArrayLike,
    IntArrayLike,
    IntLike,
    PerRow,
    PerRowInt,
    VocabAxis,
)
from jaxspec.ops import Candidates
from jaxspec.ops.logits.weights import valid_params
from jaxspec.sampling.arguments import checked_rows, checked_vocab_size, row_setting


def mask_logits(
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Float[Array, "... V"]:
    """The logits with dropped tokens and padding at -inf, and the others unchanged.

    The temperature decides what is kept, but is not applied. Sample the result with
    `params.without_filters()`, because top-p would cut it again.

    A row with a NaN logit comes back unmasked, and one with an invalid traced parameter as NaN.
    Either way the next step flags it.
    """
    return masked(checked_rows(logits, params, vocab_size, backend, vocab_axis))


def top_k(
    logits: FloatArrayLike,
    k: PerRowInt | None,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Float[Array, "... V"]:
    """Masks all but the `k` best tokens of each row, preferring the lower id on a tie."""
    return masked(checked_rows(logits, SamplingParams(top_k=k), vocab_size, backend, vocab_axis))


def top_p(
    logits: FloatArrayLike,
    p: PerRow | None,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Float[Array, "... V"]:
    """Masks all but the fewest best tokens whose probability reaches `p`."""
    return masked(checked_rows(logits, SamplingParams(top_p=p), vocab_size, backend, vocab_axis))


def min_p(
    logits: FloatArrayLike,
    p: PerRow | None,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Float[Array, "... V"]:
    """Masks the tokens less than `p` times as likely as the best one."""
    return masked(checked_rows(logits, SamplingParams(min_p=p), vocab_size, backend, vocab_axis))


def keep_tokens(
    logits: FloatArrayLike,
    tokens: IntArrayLike,
    count: PerRowInt | None = None,
    *,
    vocab_size: IntLike | None = None,
) -> Float[Array, "... V"]:
    """Masks all but the listed tokens of each row.

    Args:
        logits: `[B, V]`, or any leading shape.
        tokens: `[B, n]` ids, or `[n]` for all rows. A list ends at its first -1, as those of
            `sorted_candidates` do. A traced id outside the vocabulary keeps nothing.
        count: A scalar or `[B]`: how many ids of each list to use. A count of 0 sets no limit:
            a list with a -1 still ends there, and one without keeps the whole row.
        vocab_size: The number of real ids, if the logits are padded.
    """
    logits = as_logits("logits", logits)
    size, rows = checked_vocab_size(vocab_size, logits), logits.shape[:-1]
    ids = setting("tokens", tokens, int)
    if jnp.ndim(ids) == 0 or ids.shape[:-1] not in ((), rows):
        raise ValueError(f"tokens must have shape [n] or {[*rows, 'n']}; got {jnp.shape(ids)}")
    require("tokens", ids, lambda t: (t >= -1) & (t < size), f"ids below {size}, or -1")
    length = row_setting("count", count, int, rows)
    if length is not None:
        require("count", length, lambda n: n >= 0, "at least 0")
    return _keep_tokens(logits, ids, length, size)


@jit_on_mesh(["rows.logits"])
def masked(rows: ops.LogitRows) -> Array:
    """`mask_logits`, with its arguments already checked."""
    cutoff, ids = ops.find_cutoff(rows, details=False), rows.vocab.ids(rows.logits)
    kept = (cutoff.keeps(rows.logits, ids) | ~cutoff.ok[..., None]) & (ids < rows.size)
    valid = valid_params(rows.params.broadcast(rows.shape))
    return jnp.where(valid[..., None], jnp.where(kept, rows.logits, -jnp.inf), jnp.nan)


@jit_on_mesh(["logits"], static_argnames="vocab_size")
def _keep_tokens(logits: Array, tokens: Array, count: Array | None, vocab_size: int) -> Array:
    rows, width = logits.shape[:-1], logits.shape[-1]
    tokens = jnp.broadcast_to(tokens, (*rows, tokens.shape[-1]))
    listed = jnp.cumsum(tokens == -1, axis=-1) == 0
    whole = False
    if count is not None:
        count = per_row("count", count, rows)[..., None]
        whole = (count == 0) & jnp.all(listed, axis=-1, keepdims=True)
        listed &= (count == 0) | (jnp.arange(tokens.shape[-1]) < count)
    ids = jnp.where(listed & (tokens >= 0), tokens, width)
    kept = put(jnp.zeros_like(logits, bool), ids, True)
    return jnp.where((kept | whole) & (jnp.arange(width) < vocab_size), logits, -jnp.inf)


def sorted_candidates(
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    limit: IntLike = 64,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Candidates:
    """The first `limit` kept tokens of each row in rank order, with their probabilities.

    Without filters, the logs of these are the top-N log-probs. `limit` is static, and may exceed
    the vocabulary. The probabilities carry no gradient.
    """
    rows = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    return _select_sorted(rows, limit=static_int("limit", limit, 1))


_select_sorted = jit_on_mesh(["rows.logits"], static_argnames="limit")(ops.select_sorted)
