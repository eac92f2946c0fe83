"""A logit under a row's cutoff, from the summary alone. Chunks that lie below it are not read."""

import math

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, LOWEST, from_key, to_key
from pallas_kernels.logits.row import MARGIN, Row
from pallas_kernels.simt import CHUNK

_BISECTIONS, _GUESSES = 6, 3
_TOP_K_REACH = 32.0  # How far under the peak a bound for top-k is looked for.
_USUAL_CROWD = 8
_ROUNDING = 2.0**-18  # The most that it adds to a share of the mass.
_WORTH = 0.75  # A wrong guess costs a pass, so it must leave at most this share of the chunks.


def first_floor(row: Row) -> Array:
    """For the first filter that is on."""
    by_mass, chunks = row.top_k == 0, -(-row.logits.size // CHUNK)
    # Even a whole vocabulary of tokens this light would weigh less than top-p drops.
    spare = (1 - row.top_p) * row.total
    light = row.peak + (lax.log(spare / row.logits.size) * LOG2_E - 0.1) / row.scale
    light = from_key(to_key(light) - 1)
    only_min_p = by_mass & (row.top_p >= 1)
    floor = _raise_floor(
        row,
        safe=jnp.where(by_mass, light, LOWEST),
        among=(jnp.where(by_mass, light, row.peak - _TOP_K_REACH), row.peak),
        steps=jnp.where(only_min_p | (row.top_k > chunks), 0, _BISECTIONS),
        crowd=CHUNK - 1,
    )
    floor = jnp.where(only_min_p, row.floor, jnp.where(floor > LOWEST, floor, LOWEST))
    return jnp.where(row.peak == jnp.inf, row.peak, floor)


def likely_floor(row: Row, safe: Array) -> Array:
    """A guess above the `safe` floor, which top-p's cutoff seldom lies under; or else that."""

    def chunks_at(floor: Array) -> Array:
        return jnp.sum((row.maxima >= floor).astype(jnp.int32)).astype(jnp.float32)

    def guess(needed: Array) -> Array:
        # A token there weighs as much more as the crowd is smaller.
        highest = jnp.minimum(safe + math.log2(CHUNK / _USUAL_CROWD) / row.scale, row.peak)
        floor = _raise_floor(row, safe, (safe, highest), _GUESSES, _USUAL_CROWD)
        return jnp.where(chunks_at(floor) < _WORTH * needed, floor, safe)

    def unless_flat() -> Array:
        needed = chunks_at(safe)
        return simt.cond(needed < row.logits.size // CHUNK, lambda: guess(needed), lambda: safe)

    return simt.cond((row.top_k == 0) & (row.top_p < 1), unless_flat, lambda: safe)


def fewest_above(row: Row, floor: Array) -> Array:
    """At least this many tokens reach `floor`."""
    least = row.weight(floor)
    unexplained = row.masses * (1 - MARGIN) - CHUNK * least
    tokens = unexplained / jnp.maximum(row.weight(row.maxima) - least, 2.0**-100)
    tokens = jnp.clip(tokens, 1.0, CHUNK) * (1 - simt.greater(floor, row.maxima))
    return jnp.sum(simt.thread_sums(tokens).astype(jnp.int32))


def _raise_floor(
    row: Row, safe: Array, among: tuple[Array, Array], steps: Array | int, crowd: int
) -> Array:
    """The highest floor that a bisection finds to be safe, or else the `safe` one.

    For top-p, it takes a chunk's tokens under the floor to weigh no more than a `crowd` at it.
    """
    by_mass = row.top_k == 0
    # In integers, which a warp adds in one instruction. Top-k counts the chunks.
    unit = jnp.where(by_mass, 2.0**30 / row.total, 0.0)
    best, masses = jnp.where(by_mass, row.weight(row.maxima) * unit, 1.0), row.masses * unit
    wanted = jnp.where(by_mass, ((row.top_p + _ROUNDING) * 2.0**30).astype(jnp.int32), row.top_k)

    def is_safe(floor: Array) -> Array:
        least_above = jnp.maximum(best, masses - crowd * unit * row.weight(floor))
        least_above *= 1 - simt.greater(floor, row.maxima)
        return jnp.sum(simt.thread_sums(least_above).astype(jnp.int32)) >= wanted

    def halve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, safe = state
        middle = 0.5 * low + 0.5 * high
        holds = is_safe(middle)
        return (
            jnp.where(holds, middle, low),
            jnp.where(holds, high, middle),
            jnp.where(holds, middle, safe),
        )

    return lax.fori_loop(0, steps, halve, (*among, safe))[2]
