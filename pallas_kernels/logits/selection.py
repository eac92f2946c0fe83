"""Finds the last logit that top-k and top-p keep, by radix selection.

It starts from a floor: a logit that the chunks' summary shows to lie under the cutoff. Chunks whose
maximum is below the floor are never read.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, LOWEST, from_key, key_grain, to_key
from pallas_kernels.launch import Place
from pallas_kernels.logits.histogram import BINS, Bins, count_bins, weigh_bins
from pallas_kernels.logits.row import MARGIN, Row
from pallas_kernels.logits.shortlist import CAPACITY
from pallas_kernels.simt import CHUNK

_BISECTIONS, _GUESSES = 6, 3
_TOP_K_REACH = 32.0  # How far under the peak a bound for top-k is looked for.
_USUAL_CROWD = 8  # The `crowd` of `_raise_floor` that most rows stay within.
_ROUNDING = 2.0**-18  # The most that rounding adds to a share of the mass.
_MOST_CHUNKS_LEFT = 0.75  # A guessed floor must skip the rest, as a wrong guess costs a pass.


def first_floor(row: Row) -> Array:
    """A floor under the cutoff of the first filter that is on."""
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


def _likely_floor(row: Row, safe: Array) -> Array:
    """A floor above `safe` that is seldom above top-p's cutoff; or `safe`, if little is gained."""

    def chunks_at(floor: Array) -> Array:
        return jnp.sum((row.maxima >= floor).astype(jnp.int32)).astype(jnp.float32)

    def guess(needed: Array) -> Array:
        # With a crowd that is n times smaller, the floor can be a token n times heavier.
        highest = jnp.minimum(safe + math.log2(CHUNK / _USUAL_CROWD) / row.scale, row.peak)
        floor = _raise_floor(row, safe, (safe, highest), _GUESSES, _USUAL_CROWD)
        return jnp.where(chunks_at(floor) < _MOST_CHUNKS_LEFT * needed, floor, safe)

    def unless_flat() -> Array:
        needed = chunks_at(safe)
        return simt.cond(needed < row.logits.size // CHUNK, lambda: guess(needed), lambda: safe)

    return simt.cond((row.top_k == 0) & (row.top_p < 1), unless_flat, lambda: safe)


def fewest_above(row: Row, floor: Array) -> Array:
    """A lower bound on the number of tokens at or above `floor`."""
    least = row.weight(floor)
    unexplained = row.masses * (1 - MARGIN) - CHUNK * least
    tokens = unexplained / jnp.maximum(row.weight(row.maxima) - least, 2.0**-100)
    tokens = jnp.clip(tokens, 1.0, CHUNK) * (1 - simt.greater(floor, row.maxima))
    return jnp.sum(simt.thread_sums(tokens).astype(jnp.int32))


def _raise_floor(
    row: Row, safe: Array, among: tuple[Array, Array], steps: Array | int, crowd: int
) -> Array:
    """The highest floor `among` two logits that a bisection finds safe, or else `safe`.

    For top-p it assumes that a chunk's tokens under the floor weigh no more than `crowd` tokens at
    the floor.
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


# The histograms' masses are rounded down, so they bound a count only with a margin, and not at all
# for tokens that are a smaller share of the row than this.
_FEW = CAPACITY - 16
_LEAST_SHARE = 2.0**-33
_FEW_TIED = 96  # Sixteen-bit logits need just one more pass, which beats a longer list.


class LastKept(NamedTuple):
    """All logits above `value` are kept, and at most `ties` of those equal to it.

    If `low` is lower, the cutoff lies among the tokens from `low` to `value`, which fit a
    shortlist, and `ties` is 0.
    """

    value: Array
    ties: Array
    low: Array


class _Range(NamedTuple):
    """The keys from `top` down to `top - span`, and how much of their count or mass is needed."""

    top: Array
    span: Array
    target: Array
    few: Array  # Whether their tokens fit a shortlist.
    first_pass: Array


def select_last(place: Place, row: Row, floor: Array) -> LastKept:
    """Applies the row's filters in their order. The first one's cutoff is at `floor` or above."""
    everything = jnp.int32(row.logits.size)

    # Top-k and top-p share one copy of the code.
    def apply(stage: Array, last: LastKept) -> LastKept:
        found = _select(place, row, last, by_mass=stage == 1)
        same = found.value == last.value
        return found._replace(ties=jnp.where(same, jnp.minimum(found.ties, last.ties), found.ties))

    stages = jnp.where(row.top_k > 0, 0, 1), jnp.where(row.top_p < 1, 2, 1)
    last = lax.fori_loop(*stages, apply, LastKept(floor, everything, floor))
    by_min_p = LastKept(row.floor, everything, row.floor)
    return jax.tree.map(lambda *either: jnp.where(row.floor > last.value, *either), by_min_p, last)


def _select(place: Place, row: Row, last: LastKept, by_mass: Array) -> LastKept:
    """Narrows a range of keys, eight bits a pass, to where the count or mass meets its target.

    A key is an integer with the order of the logits.
    """
    grain = key_grain(row.logits.ref.dtype)
    step = jnp.uint32(1 << grain)

    # After top-k, the range ends at its last logit, whose ties are not all to be counted: they are
    # left out of the histogram and put back as `rim`. The first pass tells the mass that it kept.
    after_top_k = by_mass & (row.top_k > 0)
    rim = jnp.minimum(last.ties.astype(jnp.float32) * row.weight(last.value), row.total)
    only_stage = (row.top_k == 0) | (row.top_p >= 1)
    mass = jnp.where(after_top_k, rim, row.total)
    target = jnp.where(by_mass, row.top_p * mass, row.top_k.astype(jnp.float32))

    def narrow(state: _Range) -> _Range:
        top, span, target, _, first_pass = state
        low, ids = top - span.astype(jnp.int32), simt.iota(BINS)
        has_rim = after_top_k & (low == to_key(last.value))
        # Only once by value: ties at 0 would take a pass for each eight bits of the exponent.
        by_key = Bins.by_key(top, span, grain)
        bins = simt.cond(first_pass & (row.top_k == 0), by_key.by_value, lambda: by_key)
        counted_bins = bins._replace(span=jnp.where(has_rim, span - step, bins.span))

        def lowest_key(index: Array) -> Array:
            return (to_key(bins.lowest(index)) + ((1 << grain) - 1)) & -(1 << grain)

        def counted() -> Array:
            each = row.weight(from_key(top - (ids << grain)))
            return count_bins(place, row, counted_bins) * jnp.where(by_mass, each, 1.0)

        # Where a bin holds a single value, its count gives its mass.
        weigh = by_mass & ((bins.shift > grain) | (bins.offset > 0))
        amounts = simt.cond(
            weigh,
            lambda: weigh_bins(place, row, counted_bins),
            lambda: simt.full((BINS,), 0.0, jnp.float32),
        )
        amounts = simt.cond(~weigh, counted, lambda: amounts)
        amounts += jnp.where(has_rim & (ids == (span >> bins.shift).astype(jnp.int32)), rim, 0.0)

        reached, total = simt.cumsum(amounts)
        target = jnp.where(after_top_k & first_pass, row.top_p * total, target)
        lightest = jnp.where(by_mass, row.weight(from_key(lowest_key(ids))), 1.0)
        # A bin that cannot spare a token is kept whole, which ends the search. Top-p after top-k
        # needs the true last logit, though.
        whole = (reached - target < lightest) & (by_mass | (row.top_p >= 1))
        few = only_stage & (amounts <= (_FEW_TIED if grain else _FEW) * lightest)
        few &= ~by_mass | (lightest >= _LEAST_SHARE * row.total)
        index, few = _crossing(amounts, reached >= target, few)
        needed = jnp.where(whole, jnp.inf, jnp.minimum(target - (reached - amounts), amounts))
        left, end = simt.pick(needed, index), lowest_key(index)
        start = jnp.where(index > 0, lowest_key(index - 1) - (1 << grain), top)
        start = jnp.where(left == jnp.inf, end, start)
        narrower = _Range(start, (start - end).astype(jnp.uint32), left, few, jnp.bool_(False))
        # Where the guess was too high, the search goes on under it.
        low = lowest_key(jnp.int32(BINS - 1))
        missed, under = first_pass & (total < target) & (low > bottom), low - (1 << grain)
        lower = _Range(under, (under - bottom).astype(jnp.uint32), target - total, ~missed, ~missed)
        return jax.tree.map(lambda *either: jnp.where(missed, *either), lower, narrower)

    def span_to(floor: Array) -> Array:
        return (to_key(row.peak) - to_key(floor)).astype(jnp.uint32) & ~(step - 1)

    bottom = to_key(row.peak) - span_to(last.value).astype(jnp.int32)
    span = span_to(_likely_floor(row, last.value))
    span = jnp.where(span > 0, span, span_to(last.value))
    start = _Range(to_key(row.peak), span, target, jnp.bool_(False), jnp.bool_(True))
    top, span, left, *_ = lax.while_loop(lambda each: (each.span > 0) & ~each.few, narrow, start)

    value = from_key(top)
    ties = jnp.clip(left / jnp.where(by_mass, row.weight(value), 1.0), 1.0, row.logits.size)
    whole = ties.astype(jnp.int32)
    ties = whole + jnp.where(whole.astype(jnp.float32) < ties, 1, 0)
    return LastKept(value, jnp.where(span > 0, 0, ties), from_key(top - span.astype(jnp.int32)))


def _crossing(amounts: Array, reaches: Array, flags: Array) -> tuple[Array, Array]:
    """The first bin that `reaches` the target, or the last that holds anything; and its flag."""
    ids = simt.iota(BINS)
    preference = 2 * jnp.where(reaches, 2 * BINS - 1 - ids, ids) + jnp.where(flags, 1, 0)
    best = jnp.max(jnp.where(amounts > 0, preference, 0))
    best, flag = best >> 1, (best & 1) == 1
    return jnp.where(best >= BINS, 2 * BINS - 1 - best, best), flag
