"""Counts or weighs the tokens of a range of logits, in 256 bins.

The sums are integers, so they do not depend on the order of the atomics or on the cluster's size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.floats import from_key, to_key
from pallas_kernels.launch import Place
from pallas_kernels.logits.row import Row
from pallas_kernels.logits.sweep import sweep
from pallas_kernels.simt import Ref

BIN_BITS = 8
BINS = 1 << BIN_BITS
_COPIES = 16  # Of each bin, so that at most two threads of a warp contend, even for equal logits.
_CROWD = 12  # With more tokens than this under the cutoff, a chunk is seldom `lone`.
_ROUNDER = np.float32(1.5 * 2**23)  # Floats this large are integers, and count in their low bits.
_EXPONENT = 0x7F800000
_WIDE = 2 << 23  # Keys this far apart differ by a factor of four, or in sign.
_LARGEST_KEY = int(np.float32(2.0**20).view(np.int32))  # Further out, a range is mostly empty.


class Bins(NamedTuple):
    """The keys of `logit + offset` from `top` down to `top - span`, in bins of `1 << shift`.

    Half of all keys belong to logits under 2. An offset spaces the bins evenly by value.
    """

    top: Array
    span: Array  # Unsigned, as is `shift`: keys can lie further apart than an int32 holds.
    shift: Array
    offset: Array

    @staticmethod
    def by_key(top: Array, span: Array, grain: int = 0) -> "Bins":
        """Bins that are evenly spaced by key, for keys whose low `grain` bits are 0."""
        shift = jnp.maximum(32 - lax.clz(span).astype(jnp.int32) - BIN_BITS, grain)
        return Bins(top, span, shift.astype(jnp.uint32), jnp.float32(0))

    def by_value(self) -> "Bins":
        """Bins that are evenly spaced by value, if the range is wide enough to gain from that.

        They cover the same logits and a few lower ones.
        """
        ends = from_key(self.top), from_key(self.top - self.span.astype(jnp.int32))
        largest = jnp.maximum(*(to_key(jnp.abs(end)) for end in ends))
        # With this offset all sums have one exponent, so subtracting it again is exact.
        offset = 6 * from_key(largest & _EXPONENT)
        high, low = (to_key(simt.add_down(end, offset)) for end in ends)
        even = Bins.by_key(high, (high - low).astype(jnp.uint32))._replace(offset=offset)
        worth = (self.span >= _WIDE) & (largest < _LARGEST_KEY)
        return Bins(*(jnp.where(worth, *either) for either in zip(even, self, strict=True)))

    def lowest(self, index: Array) -> Array:
        """The lowest float in each bin."""
        last = (index.astype(jnp.uint32) << self.shift) + ((jnp.uint32(1) << self.shift) - 1)
        edge = from_key(self.top - jnp.minimum(last, self.span).astype(jnp.int32))
        return jnp.where(self.offset > 0, edge - self.offset, edge)  # A CPU would flush subnormals.


def count_bins(place: Place, row: Row, bins: Bins) -> Array:
    """The number of tokens in each bin. The bins must have no offset."""

    def fill(table: Ref) -> None:
        def visit(_: Array, tile: Array) -> None:
            simt.scatter(table, _slots(bins, tile), 1, add=True)

        sweep(place, [row.logits], row.maxima >= bins.lowest(jnp.int32(BINS - 1)), visit)

    return _accumulate(place, fill, limbs=1)[0]


def weigh_bins(place: Place, row: Row, bins: Bins) -> Array:
    """The mass in each bin.

    Weights are summed in fixed point, in two limbs. Rounding loses under 2**-20 of the row's mass
    at the largest vocabulary, and 2**-26 of it at 131,072 tokens.
    """
    unit, lowest = 2.0**30 / row.total, bins.lowest(jnp.int32(BINS - 1))
    fine = 2.0 ** min(30 - (row.logits.size - 1).bit_length(), 14)  # So that no sum overflows.

    def fill(wholes: Ref, fractions: Ref) -> None:
        def add(logits: Array) -> None:
            slots = _slots(bins, simt.add_down(logits, bins.offset))
            # Conversions are as slow as the exponential, so additions do the rounding.
            units = lax.exp2((logits - row.peak) * row.scale) * unit
            whole = (units + _ROUNDER) - _ROUNDER
            fraction = lax.bitcast_convert_type((units - whole) * fine + _ROUNDER, jnp.int32)
            simt.scatter(wholes, slots, whole.astype(jnp.int32), add=True)
            simt.scatter(fractions, slots, fraction - _ROUNDER.view(np.int32), add=True)

        def add_lone() -> Array:
            lone = row.lone(lowest)
            simt.sync()

            @pl.when(place.rank == place.blocks - 1)  # The last block has the fewest tiles.
            def _() -> None:
                add(jnp.where(lone, row.maxima, -jnp.inf))

            return jnp.where(lone, -jnp.inf, row.maxima)

        # Few chunks are lone if what top-p drops would fill each with many such tokens.
        dropped = (1 - row.top_p) * row.total / row.maxima.size
        sparse = (row.top_k == 0) & (dropped < _CROWD * row.weight(lowest))
        maxima = simt.cond(sparse, add_lone, lambda: row.maxima)
        sweep(place, [row.logits], maxima >= lowest, lambda _, tile: add(tile))

    whole, fraction = _accumulate(place, fill, limbs=2)
    return (whole + fraction * (1 / fine)) * (row.total * 2.0**-30)


def _slots(bins: Bins, values: Array) -> Array:
    """The place in the table of each value's bin."""
    depth, lanes = (bins.top - to_key(values)).astype(jnp.uint32), simt.lanes(values.shape)
    slots = (depth >> bins.shift).astype(jnp.int32) * _COPIES + (lanes & (_COPIES - 1))
    # Other tokens go to spare slots, since an atomic under a condition costs a branch.
    return jnp.where(depth <= bins.span, slots, BINS * _COPIES + lanes)


def _accumulate(place: Place, fill: Callable[..., None], limbs: int) -> list[Array]:
    """The cluster's sums of what `fill` adds to a table for each limb."""
    shape = (BINS, _COPIES)

    def run(tables: list[Ref], folded: list[Ref]) -> list[Array]:
        for table in tables:
            table[:BINS] = jnp.zeros(shape, jnp.int32)
        fill(*tables)
        for table, sums in zip(tables, folded, strict=True):
            copies = plgpu.load(table.at[:BINS], layout=simt.layout_of(shape), optimized=False)
            sums[...] = jnp.sum(copies, axis=1)
        return _cluster_sum(place, folded)

    return simt.with_shared(
        run,
        [plgpu.SMEM((BINS + 2, _COPIES), jnp.int32)] * limbs,
        [plgpu.SMEM((BINS,), jnp.int32)] * limbs,
    )


def _cluster_sum(place: Place, refs: Sequence[Ref]) -> list[Array]:
    blocks = range(place.blocks) if place.blocks > 1 else [None]
    simt.sync(place.blocks)
    parts = [[simt.gather(ref, simt.iota(BINS), block=block) for block in blocks] for ref in refs]
    simt.sync(place.blocks)
    return [sum(part[1:], part[0]).astype(jnp.float32) for part in parts]
