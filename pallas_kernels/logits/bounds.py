"""Bounds on a token's probability, from the summary alone."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.logits.row import MARGIN, Row


def bound_probability(row: Row, logit: Array) -> tuple[Array, Array]:
    """The least and the most that a token of the row with this logit can have, once filtered."""
    weight, best, greedy = row.weight(logit), row.weight(row.maxima), row.top_k == 1
    least_ahead = jnp.sum(jnp.where(row.maxima > logit, best, 0.0)) * (1 - MARGIN)
    most_ahead = jnp.sum(jnp.where(row.maxima >= logit, row.masses, 0.0)) * (1 + MARGIN) - weight
    top_k, by_mass = row.top_k.astype(jnp.float32), (row.top_p < 1) & ~greedy

    def surely_left() -> Array:
        # Fewer than `top_k` tokens can have over one part in `top_k` of the mass.
        heavy = (best * top_k > row.total * (1 + MARGIN)) | (row.top_k == 0)
        return jnp.sum(jnp.where(heavy & (row.maxima >= row.floor), best, 0.0))

    # At least this much is left by top-k and min-p, and then by top-p.
    left = simt.cond((row.top_k > 1) | (row.floor > LOWEST), surely_left, lambda: row.total)
    nucleus, widest = row.top_p * left * (1 - MARGIN), row.top_p * row.total

    kept = (logit >= row.floor) & ((row.top_k == 0) | (most_ahead < top_k * weight))
    kept &= ~by_mass | (most_ahead < nucleus)
    dropped = (logit < row.floor) | (greedy & (logit < row.peak))
    dropped |= by_mass & (least_ahead >= widest)
    least_mass = jnp.where(greedy, 1.0, jnp.maximum(nucleus, least_ahead + weight))
    most_mass = jnp.where(greedy, 1.0, jnp.minimum(row.total, widest + weight))
    return (
        jnp.where(kept, weight * ((1 - MARGIN) / most_mass), 0.0),
        jnp.where(dropped, 0.0, weight * ((1 + MARGIN) / jnp.maximum(least_mass, 1.0))),
    )
