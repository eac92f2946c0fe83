"""Finds the last logit that top-k and top-p keep, by radix selection."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, LOWEST, from_key, key_grain, to_key
from pallas_kernels.histogram import BIN_BITS, BINS, Bins, count_bins, weigh_bins
from pallas_kernels.launch import Place
from pallas_kernels.row import Row
from pallas_kernels.simt import CHUNK

_BISECTIONS = 5
_TOP_K_REACH = 32.0  # How far under the peak a bound for top-k is looked for.


class Last(NamedTuple):
    """All logits above `value` are kept, and at most `ties` of those equal to it."""

    value: Array
    ties: Array
    mass: Array  # Theirs, if the search has learnt it and every tie is kept; otherwise 0.


def select_last(place: Place, row: Row) -> Last:
    """Applies the row's filters in their order. Top-k and top-p share one copy of the code."""
    everything = jnp.int32(row.logits.size)
    last = Last(jnp.where(row.peak == jnp.inf, row.peak, LOWEST), everything, jnp.float32(0))

    def apply(stage: Array, last: Last) -> Last:
        found = _select(place, row, last, by_mass=stage == 1)
        same = found.value == last.value
        return found._replace(ties=jnp.where(same, jnp.minimum(found.ties, last.ties), found.ties))

    first = jnp.where(row.top_k > 0, 0, 1)
    last = lax.fori_loop(first, jnp.where(row.top_p < 1, 2, 1), apply, last)
    by_min_p = Last(row.floor, everything, jnp.float32(0))
    return jax.tree.map(lambda *either: jnp.where(row.floor > last.value, *either), by_min_p, last)


def _select(place: Place, row: Row, last: Last, by_mass: Array) -> Last:
    """Narrows a range of keys, eight bits a pass, to where the count or mass meets its target."""
    grain = key_grain(row.logits.ref.dtype)
    step = jnp.uint32(1 << grain)

    # After top-k, the range ends at its last logit, whose ties are not all to be counted: they are
    # left out of the histogram and put back as `rim`. The first pass tells the mass that it kept.
    after_top_k = by_mass & (last.ties < row.logits.size)
    rim = jnp.minimum(last.ties.astype(jnp.float32) * row.weight(last.value), row.total)
    floor = simt.cond(~after_top_k, lambda: _floor(row, by_mass), lambda: last.value)
    floor = jnp.where(floor > last.value, floor, last.value)
    mass = jnp.where(after_top_k, rim, row.total)
    target = jnp.where(by_mass, row.top_p * mass, row.top_k.astype(jnp.float32))

    def narrow(state: tuple[Array, ...]) -> tuple[Array, ...]:
        top, span, target, _, first_pass = state
        width = 32 - lax.clz(span).astype(jnp.int32)
        shift = jnp.maximum(width - BIN_BITS, grain).astype(jnp.uint32)
        has_rim = after_top_k & (top - span.astype(jnp.int32) == to_key(last.value))
        bins = Bins(top, jnp.where(has_rim, span - step, span), shift)
        ids = simt.iota(BINS)

        def counted() -> Array:
            each = row.weight(from_key(top - (ids << grain)))
            return count_bins(place, row, bins) * jnp.where(by_mass, each, 1.0)

        # Where a bin holds a single value, its count gives its mass.
        weigh = by_mass & (shift > grain)
        amounts = simt.cond(
            weigh,
            lambda: weigh_bins(place, row, bins),
            lambda: simt.full((BINS,), 0.0, jnp.float32),
        )
        amounts = simt.cond(~weigh, counted, lambda: amounts)
        amounts += jnp.where(has_rim & (ids == (span >> shift).astype(jnp.int32)), rim, 0.0)

        reached, total = simt.cumsum(amounts)
        target = jnp.where(after_top_k & first_pass, row.top_p * total, target)
        bin_span = (jnp.uint32(1) << shift) - step
        depths = jnp.minimum((ids.astype(jnp.uint32) << shift) + bin_span, span)
        lightest = jnp.where(by_mass, row.weight(from_key(top - depths.astype(jnp.int32))), 1.0)
        # A bin that cannot spare a token is kept whole, which ends the search. Top-p after top-k
        # needs the true last logit, though.
        whole = (reached - target < lightest) & (by_mass | (row.top_p >= 1))
        index, left = _crossing(amounts, reached, target, whole)
        skipped = jnp.minimum(index.astype(jnp.uint32) << shift, span)
        rest = jnp.minimum(bin_span, span - skipped)
        passed = jnp.where(left == jnp.inf, rest, jnp.uint32(0))
        surplus = (
            jnp.float32(0) if grain else jnp.sum(jnp.where(ids == index, reached - target, 0.0))
        )
        top -= (skipped + passed).astype(jnp.int32)
        return top, rest - passed, left, surplus, jnp.bool_(False)

    top = to_key(row.peak)
    span = (top - to_key(floor)).astype(jnp.uint32) & ~(step - 1)
    start = top, span, target, jnp.float32(0), jnp.bool_(True)
    top, _, left, surplus, _ = lax.while_loop(lambda state: state[1] > 0, narrow, start)

    value = from_key(top)
    ties = jnp.clip(left / jnp.where(by_mass, row.weight(value), 1.0), 1.0, row.logits.size)
    whole = ties.astype(jnp.int32)
    ties = whole + jnp.where(whole.astype(jnp.float32) < ties, 1, 0)
    if grain:  # Sixteen-bit logits tie so often that few searches end on a whole bin.
        return Last(value, ties, jnp.float32(0))
    knows_mass = by_mass & ~after_top_k & (left == jnp.inf)
    return Last(value, ties, jnp.where(knows_mass, target + surplus, 0.0))


def _crossing(amounts: Array, reached: Array, target: Array, whole: Array) -> tuple[Array, Array]:
    """The first bin that reaches `target`, or the last that holds anything; and how much of it
    is needed, which is infinite if it is among those kept `whole`."""
    ids = simt.iota(BINS)
    preference = jnp.where(reached >= target, 2 * BINS - 1 - ids, ids)
    best = jnp.max(jnp.where(amounts > 0, preference, 0))
    index = jnp.where(best >= BINS, 2 * BINS - 1 - best, best)
    needed = jnp.where(whole, jnp.inf, jnp.minimum(target - (reached - amounts), amounts))
    return index, from_key(jnp.max(jnp.where(ids == index, to_key(needed), 0)))


def _floor(row: Row, by_mass: Array) -> Array:
    """A logit under the cutoff, from the summary alone. Chunks that lie below it are not read."""
    spare = (1 - row.top_p) * row.total
    others = row.masses - row.weight(row.maxima)

    def is_safe(floor: Array) -> Array:
        reaches = row.maxima >= floor
        most_below = jnp.where(
            reaches, jnp.minimum(others, (CHUNK - 1) * row.weight(floor)), row.masses
        )
        amount = jnp.sum(jnp.where(by_mass, most_below, jnp.where(reaches, 1.0, 0.0)))
        return jnp.where(by_mass, amount <= spare, amount >= row.top_k.astype(jnp.float32))

    # Even a whole vocabulary of tokens this light would weigh less than top-p drops.
    light = row.peak + (lax.log(spare / row.logits.size) * LOG2_E - 0.1) / row.scale
    light = from_key(to_key(light) - 1)
    return _bisect(
        is_safe,
        jnp.where(by_mass, light, row.peak - _TOP_K_REACH),
        row.peak,
        jnp.where(by_mass, light, LOWEST),
    )


def _bisect(is_safe: Callable[[Array], Array], low: Array, high: Array, safe: Array) -> Array:
    def halve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, safe = state
        middle = 0.5 * low + 0.5 * high
        holds = is_safe(middle)
        return (
            jnp.where(holds, middle, low),
            jnp.where(holds, high, middle),
            jnp.where(holds, middle, safe),
        )

    return lax.fori_loop(0, _BISECTIONS, halve, (low, high, safe))[2]
