"""Probabilities and log-probs. These are differentiable in the logits, with the kept set fixed."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxspec.core.checks import as_logits, per_row, require, setting
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.pytree import pytree
from jaxspec.ops.vocabulary import WHOLE, Vocabulary
from jaxspec.ops.weights import log_weights
from jaxspec.sampling.arguments import checked_rows, checked_vocab_size, row_setting
from jaxspec.sampling.filters import mask_logits


@pytree
@dataclass(frozen=True)
class TokenLogprobs:
    """The log-probs of given tokens: the three kinds that `Sample` describes."""

    logprobs: Float[Array, "*R"]
    tempered_logprobs: Float[Array, "*R"]
    raw_logprobs: Float[Array, "*R"]


def probs(
    logits: Any,
    params: Any = None,
    *,
    vocab_size: Any = None,
    vocab_axis: Any = None,
    backend: str = "auto",
) -> Float[Array, "... V"]:
    """The distribution that `sample` draws from, in float32; NaN in a row that it would flag."""
    logits, params, size = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    masked = mask_logits(logits, params, vocab_size=size, vocab_axis=vocab_axis, backend=backend)
    return _softmax(masked, params.temperature, Vocabulary(vocab_axis))


def token_logprobs(
    logits: Any,
    tokens: Any,
    params: Any = None,
    *,
    vocab_size: Any = None,
    vocab_axis: Any = None,
    backend: str = "auto",
) -> TokenLogprobs:
    """Scores one token a row.

    A token that the filters drop has a `logprobs` of -inf. Padding, -1, scores 0. An invalid row
    or a traced id outside the vocabulary scores NaN.
    """
    logits, params, size = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    tokens = setting("tokens", tokens, int)
    if jnp.shape(tokens) != logits.shape[:-1]:
        raise ValueError(f"tokens must have shape {logits.shape[:-1]}; got {jnp.shape(tokens)}")
    require("tokens", tokens, lambda t: (t >= -1) & (t < size), f"ids below {size}, or -1")
    masked = mask_logits(logits, params, vocab_size=size, vocab_axis=vocab_axis, backend=backend)
    return _token_logprobs(logits, masked, tokens, params, Vocabulary(vocab_axis), size)


def softmax(
    logits: Any,
    bias: Any = None,
    *,
    finished: Any = None,
    eos: Any = None,
    vocab_size: Any = None,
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
    if bias is not None:
        bias = setting("bias", bias, float)
        shapes = {(*leading, last) for leading in ((), rows) for last in (size, width)}
        if jnp.shape(bias) not in shapes:
            raise ValueError(f"bias must have a shape in {sorted(shapes)}; got {jnp.shape(bias)}")
    if finished is not None:
        if eos is None:
            raise ValueError("eos must be given with finished: the id that finished rows emit")
        finished, eos = row_setting("finished", finished, bool, rows), setting("eos", eos, int)
        require("eos", eos, lambda t: (t >= 0) & (t < size), f"an id below {size}")
    return _biased_softmax(logits, bias, finished, None if finished is None else eos, size)


@jit_on_mesh(["logits"], static_argnames="size")
def _biased_softmax(logits: Array, bias: Any, finished: Any, eos: Any, size: int) -> Array:
    rows, biased = logits.shape[:-1], logits[..., :size].astype(jnp.float32)
    if bias is not None:
        biased += bias[..., :size]
    if finished is not None:
        only_eos = jnp.where(jnp.arange(size) == per_row("eos", eos, rows)[..., None], 0, -jnp.inf)
        biased = jnp.where(per_row("finished", finished, rows)[..., None], only_eos, biased)
    return WHOLE.fit(_softmax(biased, 1.0, WHOLE), logits.shape[-1], 0)


def _exponents(logits: Array, temperature: Any, vocab: Vocabulary) -> Array:
    peak = vocab.max(lax.stop_gradient(logits)).astype(jnp.float32)
    return log_weights(logits, jnp.where(peak > -jnp.inf, peak, jnp.nan), temperature)


@jit_on_mesh(["logits"], static_argnames="vocab")
def _softmax(logits: Array, temperature: Any, vocab: Vocabulary) -> Array:
    weights = jnp.exp(_exponents(logits, temperature, vocab))
    return weights / vocab.sum(weights)[..., None]


@jit_on_mesh(["logits"], static_argnames=("vocab", "size"))
def _token_logprobs(
    logits: Array,
    masked: Array,
    tokens: Array,
    params: SamplingParams,
    vocab: Vocabulary,
    size: int,
) -> TokenLogprobs:
    ids = jnp.where((tokens < 0) | (tokens >= size), vocab.width(logits), tokens)[..., None]
    padding = tokens == -1

    def score(logits: Array, temperature: Any) -> Array:
        # Whatever the padded rows hold must not reach the gradient.
        logits = vocab.blank(jnp.where(padding[..., None], 0, logits), size, -jnp.inf)
        exponents = _exponents(logits, temperature, vocab)
        chosen = vocab.take(exponents, ids, jnp.nan)[..., 0]
        return jnp.where(padding, 0, chosen - jnp.log(vocab.sum(jnp.exp(exponents))))

    filtered = score(masked, params.temperature)
    greedy = per_row("temperature", params.temperature, tokens.shape) == 0
    tempered = jnp.where(greedy, filtered, score(logits, params.temperature))
    return TokenLogprobs(filtered, tempered, score(logits, 1.0))
