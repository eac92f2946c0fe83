"""A logit under a row's cutoff, from the summary alone. Chunks that lie below it are not read."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, LOWEST, from_key, to_key
from pallas_kernels.row import Row
from pallas_kernels.simt import CHUNK

_BISECTIONS = 6
_TOP_K_REACH = 32.0  # How far under the peak a bound for top-k is looked for.
_USUAL_CROWD = 8
_WORTH = 0.75  # A wrong guess costs a pass, so it must leave at most this share of the chunks.


def first_floor(row: Row, crowd: int = CHUNK - 1) -> Array:
    """For the first filter that is on.

    For top-p, it takes a chunk's tokens under the floor to weigh no more than a `crowd` at it.
    """
    by_mass, spare = row.top_k == 0, (1 - row.top_p) * row.total
    others = row.masses - row.weight(row.maxima)

    def is_safe(floor: Array) -> Array:
        reaches = row.maxima >= floor
        most_below = jnp.where(reaches, jnp.minimum(others, crowd * row.weight(floor)), row.masses)
        amount = jnp.sum(jnp.where(by_mass, most_below, jnp.where(reaches, 1.0, 0.0)))
        return jnp.where(by_mass, amount <= spare, amount >= row.top_k.astype(jnp.float32))

    def halve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, safe = state
        middle = 0.5 * low + 0.5 * high
        holds = is_safe(middle)
        return (
            jnp.where(holds, middle, low),
            jnp.where(holds, high, middle),
            jnp.where(holds, middle, safe),
        )

    # Even a whole vocabulary of tokens this light would weigh less than top-p drops.
    light = row.peak + (lax.log(spare / row.logits.size) * LOG2_E - 0.1) / row.scale
    light = from_key(to_key(light) - 1)
    low, safe = (
        jnp.where(by_mass, light, row.peak - _TOP_K_REACH),
        jnp.where(by_mass, light, LOWEST),
    )
    only_min_p = by_mass & (row.top_p >= 1)
    *_, floor = lax.fori_loop(
        0, jnp.where(only_min_p, 0, _BISECTIONS), halve, (low, row.peak, safe)
    )
    floor = jnp.where(only_min_p, row.floor, jnp.where(floor > LOWEST, floor, LOWEST))
    return jnp.where(row.peak == jnp.inf, row.peak, floor)


def likely_floor(row: Row, safe: Array) -> Array:
    """A guess above the `safe` floor, which top-p's cutoff seldom lies under; or else that."""

    def chunks_at(floor: Array) -> Array:
        return jnp.sum(jnp.where(row.maxima >= floor, 1.0, 0.0))

    def guess() -> Array:
        floor = first_floor(row, _USUAL_CROWD)
        return jnp.where(chunks_at(floor) < _WORTH * needed, floor, safe)

    needed = chunks_at(safe)
    is_flat = needed >= row.logits.size // CHUNK
    return simt.cond((row.top_k == 0) & (row.top_p < 1) & ~is_flat, guess, lambda: safe)


def fewest_above(row: Row, floor: Array) -> Array:
    """At least this many tokens reach `floor`."""
    unexplained = row.masses - CHUNK * row.weight(floor)
    tokens = unexplained / jnp.maximum(row.weight(row.maxima), 2.0**-100)
    return jnp.sum(jnp.where(row.maxima >= floor, jnp.maximum(tokens, 1.0), 0.0))
