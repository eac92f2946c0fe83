"""One row as a block sees it: its logits, its filters and the summary of its chunks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, LOWEST, from_key, scale_of, to_key, weight
from pallas_kernels.launch import Place
from pallas_kernels.logits.sources import Filters, Logits, Source, locate
from pallas_kernels.logits.summary import Summary, summary_of
from pallas_kernels.simt import Ref

# Rounding must not undo a boundary that is met exactly, such as top_p = 0.75 on
# (0.5, 0.25, ...), so a mass or a ratio this close to its threshold counts as reaching it.
SLACK = 2.0**-22
MARGIN = 2.0**-12  # Far more than rounding can add to a sum of weights, or take from it.


class Row(NamedTuple):
    """A row and its filters. Vectors have an entry for each chunk, and the best token weighs 1."""

    logits: Logits
    summary: Summary
    maxima: Array
    masses: Array
    peak: Array
    total: Array
    temperature: Array
    scale: Array
    ok: Array
    top_k: Array  # 0 if off, and 1 for every kind of greedy row.
    top_p: Array  # Reduced by SLACK; 1 if off.
    floor: Array  # The lowest logit that min-p keeps; LOWEST if off.
    raw_total: Array | None = None  # The total at temperature 1. Only with details.
    finite: Array | None = None  # How many logits are above -inf. Likewise.

    def weight(self, logits: Array) -> Array:
        return weight(logits, self.peak, self.scale)

    def lone(self, floor: Array) -> Array:
        """The chunks too light to hold a second token at `floor`, which so need not be read."""
        return self.masses < (self.weight(self.maxima) + self.weight(floor)) * (1 - MARGIN)


def load_chunks(ref: Ref, fill: float = 0.0) -> Array:
    """One row of a summary, as a vector."""
    chunks = simt.iota(simt.padded(ref.shape[0]))
    return simt.gather(ref, chunks, chunks < ref.shape[0], fill)


def load_row(
    place: Place, sources: Sequence[Source], summary: Summary, size: int, details: bool = False
) -> Row:
    """The row that this block works on."""
    return read_row(*locate(sources, place.row, size), summary_of([summary], place.row), details)


def read_row(logits: Logits, filters: Filters, summary: Summary, details: bool = False) -> Row:
    """Builds a `Row`. An invalid one is made greedy, so that later work is short and in bounds."""
    temperature, top_k, top_p, min_p = filters
    # All loads come first, so that they are waited for together.
    maxima, sums = load_chunks(summary.maxima, -jnp.inf), load_chunks(summary.sums)
    extras = [load_chunks(ref) for ref in (summary.raw_sums, summary.counts) if details]
    peak, scale = simt.max_or_nan(maxima), scale_of(temperature)
    masses = sums * weight(maxima, peak, scale)
    total = jnp.sum(masses)

    ok = (peak > -jnp.inf) & (temperature >= 0) & (temperature < jnp.inf)
    ok &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    top_p = jnp.where(top_p < 1, top_p * (1 - SLACK), 1.0)
    peak_suffices = (top_p < 1) & (top_p * total <= 1)
    top_k = jnp.where((top_k > 0) & (top_k < logits.size), top_k, 0)
    top_k = jnp.where(~ok | (temperature == 0) | peak_suffices, 1, top_k)
    floor = _min_p_floor(peak, scale, min_p)
    row = Row(
        logits, summary, maxima, masses, peak, total, temperature, scale, ok, top_k, top_p, floor
    )
    if not details:
        return row
    raw_total = jnp.sum(extras[0] * weight(maxima, peak, LOG2_E))
    return row._replace(raw_total=raw_total, finite=jnp.sum(extras[1].astype(jnp.int32)))


def _min_p_floor(peak: Array, scale: Array, min_p: Array) -> Array:
    # The hardware's log is good to 2**-22 absolutely, not relatively, hence the second slack.
    reach = jnp.where(min_p < 1, (lax.log(min_p) / math.log(2) * (1 + SLACK) - SLACK) / scale, 0.0)
    floor = peak + reach
    floor = from_key(to_key(floor) + jnp.where(floor - peak < reach, 1, 0))
    return jnp.where(peak == jnp.inf, peak, jnp.where(floor > LOWEST, floor, LOWEST))
