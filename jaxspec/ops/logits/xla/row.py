"""Prepares rows for the XLA operations: one read gives each chunk's maximum and mass."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.ops.logits.types import LogitRows
from jaxspec.ops.logits.vocabulary import Vocabulary
from jaxspec.ops.logits.weights import inverse_temperature, valid_params
from jaxspec.ops.logits.xla.chunks import chunk_sums, chunked, take_chunk

# Rounding must not undo a boundary that is met exactly, such as top_p = 0.75 on
# (0.5, 0.25, ...), so a mass or a ratio this close to its threshold counts as reaching it.
SLACK = 2.0**-22
LOWEST = float(np.finfo(np.float32).min)


class KeptPrefix(NamedTuple):
    """The first tokens in rank order: those above `value`, and its ties up to `last_id`.

    `mass` is their weight, and `size` their number if they were counted.
    """

    value: Float[Array, "*R"]
    last_id: Int[Array, "*R"]
    mass: Float[Array, "*R"]
    size: Int[Array, "*R"] | None


def _number(index: int, doc: str) -> property:
    return property(lambda row: row.numbers[..., index], doc=doc)


@pytree
@dataclass(frozen=True)
class SummarisedRows:
    """Rows of logits, their filters and a summary of their chunks.

    A token's weight is `exp((logit - peak) * scale)`, so the best weighs 1. A mass is a sum of
    weights.

    Attributes:
        logits: As stored, with -inf for any padding.
        maxima: Each chunk's largest logit.
        masses: Each chunk's mass.
        best: The first token with the largest logit.
        numbers: The properties below, in their order. A CPU compiles a kernel for each array that
            enters a branch, so they travel as one.
    """

    logits: Float[Array, "*R V"]
    maxima: Float[Array, "*R chunks"]
    masses: Float[Array, "*R chunks"]
    best: Int[Array, "*R"]
    ok: Bool[Array, "*R"]
    numbers: Float[Array, "*R 7"]
    size: int = field(metadata={"static": True})
    vocab: Vocabulary = field(metadata={"static": True})

    peak = _number(0, "The largest logit.")
    total = _number(1, "The mass of the row.")
    temperature = _number(2, "As it was given.")
    scale = _number(3, "The inverse of the temperature.")
    top_p = _number(4, "Reduced by `SLACK`; 1 if off.")
    floor = _number(5, "The lowest logit that min-p keeps; `LOWEST` if off.")
    top_k = _number(6, "0 if off, and 1 for every kind of greedy row, an invalid one included.")

    def weights(self, logits: Float[Array, "*R n"]) -> Float[Array, "*R n"]:
        return _weights(logits, self.peak, self.scale)


def _weights(logits: Array, peak: Array, scale: Array) -> Array:
    """The exponential of `log_weights`, more cheaply, since it needs no derivative at the peak."""
    logits, peak = logits.astype(jnp.float32), peak[..., None]
    return jnp.exp(jnp.where(logits == peak, 0, logits - peak) * scale[..., None])


def load(rows: LogitRows) -> SummarisedRows:
    """Summarises `rows`."""
    vocab, params = rows.vocab, rows.params.broadcast(rows.shape)
    logits = vocab.fit(rows.logits, rows.size, -jnp.inf)
    maxima = lax.optimization_barrier(chunked(logits, -jnp.inf).max(-1))
    peak = vocab.max(maxima).astype(jnp.float32)
    scale = inverse_temperature(params.temperature, rows.shape)
    masses = chunk_sums(_weights(logits, peak, scale))
    total = vocab.sum(masses)
    # Some CPU reductions drop NaNs, so the maximum cannot be trusted to carry them.
    ok = valid_params(params) & (peak > -jnp.inf) & ~jnp.isnan(total)

    top_p = jnp.where(params.top_p < 1, params.top_p * (1 - SLACK), 1)
    peak_suffices = (top_p < 1) & (top_p * total <= 1)
    top_k = jnp.where((params.top_k > 0) & (params.top_k < rows.size), params.top_k, 0)
    top_k = jnp.where(~ok | (params.temperature == 0) | peak_suffices, 1, top_k)

    reach = jnp.log(params.min_p) * (1 + SLACK) * params.temperature
    floor = peak + reach
    floor = jnp.where(floor - peak < reach, jnp.nextafter(floor, peak), floor)
    floor = jnp.where(peak == jnp.inf, peak, jnp.where(floor > LOWEST, floor, LOWEST))
    numbers = jnp.stack([peak, total, params.temperature, scale, top_p, floor, top_k], axis=-1)
    numbers = lax.optimization_barrier(numbers)  # Or each reader would compute them again.
    best = jnp.where(ok, _best(logits, maxima, peak, rows.size, vocab), 0)
    return SummarisedRows(logits, maxima, masses, best, ok, numbers, rows.size, vocab)


def _best(logits: Array, maxima: Array, peak: Array, size: int, vocab: Vocabulary) -> Array:
    """The first token with the logit `peak`."""
    chunks, chunk = chunked(logits, -jnp.inf), jnp.argmax(maxima, axis=-1)
    within = jnp.argmax(take_chunk(chunks, chunk), axis=-1)
    best = (vocab.start(logits) + chunk * chunks.shape[-1] + within).astype(jnp.int32)
    if vocab.axis is None:
        return best
    return vocab.min(jnp.where(maxima.max(-1) == peak, best, size - 1)[..., None])
