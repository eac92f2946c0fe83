"""From logits to weights and log-probs, given a row's cutoff."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.params import SamplingParams
from jaxspec.ops.types import Cutoff
from jaxspec.ops.vocabulary import WHOLE, Vocabulary


def valid_params(params: SamplingParams) -> Bool[Array, "..."]:
    """The run-time twin of `SamplingParams`' own checks, for broadcast parameters."""
    return (
        (params.temperature >= 0)
        & (params.temperature < jnp.inf)
        & (params.top_p >= 0)
        & (params.top_p <= 1)
        & (params.min_p >= 0)
        & (params.min_p <= 1)
    )


def log_weights(
    logits: Float[Array, "*R n"], peak: Float[Array, "*R"], temperature: object
) -> Float[Array, "*R n"]:
    """`(logits - peak) / temperature`, with 1 standing in for a temperature of 0."""
    temperature = per_row("temperature", temperature, peak.shape, jnp.float32)
    # The bound keeps the inverse from being flushed to 0, which -inf would turn into NaN.
    inverse = 1 / jnp.where(temperature > 0, jnp.minimum(temperature, 2.0**120), 1)
    logits, peak = logits.astype(jnp.float32), peak[..., None]
    at_infinite_peak = (logits == peak) & jnp.isinf(peak)
    return jnp.where(at_infinite_peak, 0, logits - peak) * inverse[..., None]


def kept_weights(
    logits: Float[Array, "*R n"], ids: Int[Array, "..."], cutoff: Cutoff, temperature: object
) -> Float[Array, "*R n"]:
    """The weights of the tokens `ids`, whose logits are given; 0 for those not kept."""
    weights = jnp.exp(log_weights(logits, cutoff.peak, temperature))
    return jnp.where(cutoff.keeps(logits, ids) & cutoff.ok[..., None], weights, 0)


def drawn_logprobs(
    logits: Float[Array, "*R V"],
    tokens: Int[Array, "*R"],
    cutoff: Cutoff,
    temperature: object,
    vocab: Vocabulary = WHOLE,
) -> dict[str, Float[Array, "*R"]]:
    """The three log-probs of tokens known to be kept, from a cutoff with its details."""
    assert cutoff.total is not None
    assert cutoff.raw_total is not None
    chosen = vocab.take(logits, jnp.maximum(tokens, 0)[..., None], jnp.nan)
    tempered = log_weights(chosen, cutoff.peak, temperature)[..., 0]
    greedy = per_row("temperature", temperature, tokens.shape) == 0
    values = {
        "logprobs": tempered - jnp.log(cutoff.mass),
        "tempered_logprobs": jnp.where(greedy, 0, tempered - jnp.log(cutoff.total)),
        "raw_logprobs": log_weights(chosen, cutoff.peak, 1.0)[..., 0] - jnp.log(cutoff.raw_total),
    }
    return {name: jnp.where(cutoff.ok, value, jnp.nan) for name, value in values.items()}
