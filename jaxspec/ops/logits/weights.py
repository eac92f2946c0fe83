"""Turns logits into weights and log-probs. A weight is a probability before normalising."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.params import SamplingParams
from jaxspec.ops.logits.types import Cutoff, LogitRows

_UNDERFLOW = -200.0  # Its exponential is 0 in float32.


def valid_params(params: SamplingParams) -> Bool[Array, "..."]:
    """Which rows of broadcast parameters pass the checks of `SamplingParams`, even if traced."""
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
    scale = inverse_temperature(temperature, peak.shape)
    logits, peak = logits.astype(jnp.float32), peak[..., None]
    at_infinite_peak = (logits == peak) & jnp.isinf(peak)  # It is at no distance from itself.
    return jnp.where(at_infinite_peak, 0, logits - peak) * scale[..., None]


def inverse_temperature(temperature: object, rows: tuple[int, ...]) -> Float[Array, "..."]:
    """`1 / temperature` for each row; 1 where the temperature is 0."""
    temperature = per_row("temperature", temperature, rows, jnp.float32)
    # The bound keeps the inverse from being flushed to 0, which -inf would turn into NaN.
    return 1 / jnp.where(temperature > 0, jnp.minimum(temperature, 2.0**120), 1)


def kept_weights(
    logits: Float[Array, "*R n"], ids: Int[Array, "..."], cutoff: Cutoff, temperature: object
) -> Float[Array, "*R n"]:
    """The weights of the tokens `ids`, whose logits are given; 0 for those not kept."""
    weights = jnp.exp(log_weights(logits, cutoff.peak, temperature))
    return jnp.where(cutoff.keeps(logits, ids) & cutoff.ok[..., None], weights, 0)


def finite_log_weights(
    logits: Float[Array, "*R n"], cutoff: Cutoff, temperature: object
) -> Float[Array, "*R n"]:
    """`log_weights`, with no infinity or NaN to reach a product or a derivative.

    A weight of 0 stays 0. In a row that is not `ok`, all are 1.
    """
    logits, ok = logits.astype(jnp.float32), cutoff.ok[..., None]
    peak = jnp.where(jnp.isfinite(cutoff.peak), cutoff.peak, 0)
    exponents = lax.stop_gradient(log_weights(logits, cutoff.peak, temperature))
    smooth = ok & jnp.isfinite(logits) & (exponents > _UNDERFLOW)
    inside = log_weights(jnp.where(smooth, logits, peak[..., None]), peak, temperature)
    return jnp.where(smooth, inside, jnp.where(ok, jnp.maximum(exponents, _UNDERFLOW), 0))


def logprobs_of(rows: LogitRows, tokens: Int[Array, "*R"], cutoff: Cutoff) -> dict[str, Array]:
    """The three log-probs of one token a row, from a detailed cutoff; 0 for the id -1."""
    ids = jnp.maximum(tokens, 0)[..., None]
    logits = rows.vocab.take(rows.logits, ids, jnp.nan)
    scores = logprobs_at(logits, ids, cutoff, rows.params.temperature)
    return {name: jnp.where(tokens < 0, 0, score[..., 0]) for name, score in scores.items()}


def logprobs_at(
    logits: Float[Array, "*R n"], ids: Int[Array, "*R n"], cutoff: Cutoff, temperature: object
) -> dict[str, Array]:
    """The three log-probs of the tokens `ids`, whose logits are given."""
    assert cutoff.total is not None
    assert cutoff.raw_total is not None

    def score(exponents: Array, mass: Array) -> Array:
        log_mass = jnp.log(jnp.where(cutoff.ok, mass, 1))
        return jnp.where(cutoff.ok[..., None], exponents - log_mass[..., None], jnp.nan)

    tempered = log_weights(logits, cutoff.peak, temperature)
    filtered = score(jnp.where(cutoff.keeps(logits, ids), tempered, -jnp.inf), cutoff.mass)
    greedy = per_row("temperature", temperature, ids.shape) == 0
    return {
        "logprobs": filtered,
        "tempered_logprobs": jnp.where(greedy, filtered, score(tempered, cutoff.total)),
        "raw_logprobs": score(log_weights(logits, cutoff.peak, 1.0), cutoff.raw_total),
    }
