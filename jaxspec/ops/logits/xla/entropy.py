"""Each row's entropy, with its filters and without."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.core.checks import per_row
from jaxspec.ops.logits.types import Cutoff, Rows
from jaxspec.ops.logits.weights import finite_log_weights


def entropies(rows: Rows, cutoff: Cutoff) -> tuple[Float[Array, "*R"], Float[Array, "*R"]]:
    """Differentiable, with the kept set fixed."""
    vocab, temperature = rows.vocab, rows.params.temperature
    logits = vocab.fit(rows.logits, rows.size, -jnp.inf)
    exponents = finite_log_weights(logits, cutoff, temperature)

    def entropy(weights: Array) -> Array:
        mass, moment = vocab.sum(weights), vocab.sum(weights * exponents)
        return jnp.where(cutoff.ok, jnp.log(mass) - moment / mass, jnp.nan)

    weights = jnp.exp(exponents)
    filtered = entropy(jnp.where(cutoff.keeps(logits, vocab.ids(logits)), weights, 0))
    greedy = per_row("temperature", temperature, rows.shape) == 0
    return filtered, jnp.where(greedy, filtered, entropy(weights))
