"""Probabilities and log-probs, which are differentiable in the logits with the kept set fixed."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxspec import ops
from jaxspec.core.checks import as_logits, per_row, require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import (
    Backend,
    FloatArrayLike,
    IntArrayLike,
    IntLike,
    PerRow,
    PerRowBool,
    PerRowInt,
    VocabAxis,
)
from jaxspec.ops.logits.vocabulary import WHOLE, Vocabulary
from jaxspec.ops.logits.weights import log_weights, logprobs_of
from jaxspec.sampling.arguments import checked_rows, checked_vocab_size, row_setting
from jaxspec.sampling.filters import masked


@pytree
@dataclass(frozen=True)
class TokenLogprobs:
    """The log-probs of given tokens: the three kinds that `Sample` describes."""

    logprobs: Float[Array, "*R"]
    tempered_logprobs: Float[Array, "*R"]
    raw_logprobs: Float[Array, "*R"]


def probs(
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Float[Array, "... V"]:
    """The distribution that `sample` draws from, in float32; NaN in a row that it would flag."""
    rows = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    return _softmax(masked(rows), rows.params.temperature, rows.vocab)


def token_logprobs(
    logits: FloatArrayLike,
    tokens: IntArrayLike,
    params: SamplingParams | None = None,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> TokenLogprobs:
    """Scores one token a row.

    A token that the filters drop has a `logprobs` of -inf. Padding, -1, scores 0. An invalid row
    or a traced id outside the vocabulary scores NaN.
    """
    rows = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    ids, size = setting("tokens", tokens, int), rows.size
    if jnp.shape(ids) != rows.shape:
        raise ValueError(f"tokens must have shape {rows.shape}; got {jnp.shape(ids)}")
    require("tokens", ids, lambda t: (t >= -1) & (t < size), f"ids below {size}, or -1")
    return _token_logprobs(rows, ids)


def softmax(
    logits: FloatArrayLike,
    bias: FloatArrayLike | None = None,
    *,
    finished: PerRowBool | None = None,
    eos: PerRowInt | None = None,
    vocab_size: IntLike | None = None,
) -> Float[Array, "... V"]:
    """The float32 softmax of `logits + bias`, in which padding gets nothing.

    Args:
        logits: `[B, V]`, or any leading shape.
        bias: `[V]` or shaped like the logits, with or without their padding.
        finished: `[B]` booleans. A finished row ignores its logits and puts all on `eos`.
        eos: A scalar or `[B]`; needed with `finished`.
        vocab_size: The number of real ids, if the logits are padded.
    """
    logits = as_logits("logits", logits)
    size, rows, width = checked_vocab_size(vocab_size, logits), logits.shape[:-1], logits.shape[-1]
    offsets = None if bias is None else setting("bias", bias, float)
    if offsets is not None:
        shapes = {(*leading, last) for leading in ((), rows) for last in (size, width)}
        if jnp.shape(offsets) not in shapes:
            raise ValueError(
                f"bias must have a shape in {sorted(shapes)}; got {jnp.shape(offsets)}"
            )
    if finished is not None:
        if eos is None:
            raise ValueError("eos must be given with finished: the id that finished rows emit")
        finished, eos = row_setting("finished", finished, bool, rows), setting("eos", eos, int)
        require("eos", eos, lambda t: (t >= 0) & (t < size), f"an id below {size}")
    return _biased_softmax(logits, offsets, finished, None if finished is None else eos, size)


@jit_on_mesh(["logits"], static_argnames="size")
def _biased_softmax(
    logits: Array, bias: Array | None, finished: PerRowBool | None, eos: PerRowInt | None, size: int
) -> Array:
    rows, biased = logits.shape[:-1], logits[..., :size].astype(jnp.float32)
    if bias is not None:
        biased += bias[..., :size]
    if finished is not None:
        only_eos = jnp.where(jnp.arange(size) == per_row("eos", eos, rows)[..., None], 0, -jnp.inf)
        biased = jnp.where(per_row("finished", finished, rows)[..., None], only_eos, biased)
    return WHOLE.fit(_softmax(biased, 1.0, WHOLE), logits.shape[-1], 0)


@jit_on_mesh(["logits"], static_argnames="vocab")
def _softmax(logits: Array, temperature: PerRow, vocab: Vocabulary) -> Array:
    peak = vocab.max(lax.stop_gradient(logits)).astype(jnp.float32)
    weights = jnp.exp(log_weights(logits, jnp.where(peak > -jnp.inf, peak, jnp.nan), temperature))
    return weights / vocab.sum(weights)[..., None]


@jit_on_mesh(["rows.logits"])
def _token_logprobs(rows: ops.LogitRows, tokens: Array) -> TokenLogprobs:
    cutoff = ops.differentiable(ops.find_cutoff(rows, details=True), rows)
    unknown = (tokens < -1) | (tokens >= rows.size)
    scores = logprobs_of(rows, tokens, cutoff)
    return TokenLogprobs(**{name: jnp.where(unknown, jnp.nan, x) for name, x in scores.items()})
