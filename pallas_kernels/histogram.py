"""Counts or weighs the tokens of a range of logits, in 256 bins.

The sums are integers, so they do not depend on the order of the atomics or on the cluster's size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.floats import from_key, to_key
from pallas_kernels.launch import Place
from pallas_kernels.row import Row
from pallas_kernels.simt import CHUNK, TILE, Ref
from pallas_kernels.sweep import sweep

BIN_BITS = 8
BINS = 1 << BIN_BITS
_COPIES = 16  # Of each bin, so that at most two threads of a warp contend, even for equal logits.
_ROUNDER = np.float32(1.5 * 2**23)  # Floats this large are integers, and count in their low bits.


class Bins(NamedTuple):
    """The keys from `top` down to `top - span`, in bins of `1 << shift`, the highest first."""

    top: Array
    span: Array  # Unsigned, as is `shift`: keys can lie further apart than an int32 holds.
    shift: Array


def count_bins(place: Place, row: Row, bins: Bins) -> Array:
    (counts,) = _accumulate(place, row, bins, lambda _: [1], limbs=1)
    return counts


def weigh_bins(place: Place, row: Row, bins: Bins) -> Array:
    """Weights are in fixed point, in two limbs; all that is rounded off is under 2**-20 of the
    row's mass at the largest vocabulary, and 2**-26 of it at 131,072 tokens."""
    unit = 2.0**30 / row.total
    fine = 2.0 ** min(30 - (row.logits.size - 1).bit_length(), 14)  # So that no sum overflows.

    def limbs(tile: Array) -> list[Array]:
        # Conversions are as slow as the exponential, so additions do the rounding.
        units = lax.exp2((tile - row.peak) * row.scale) * unit
        whole = (units + _ROUNDER) - _ROUNDER
        fraction = lax.bitcast_convert_type((units - whole) * fine + _ROUNDER, jnp.int32)
        return [whole.astype(jnp.int32), fraction - _ROUNDER.view(np.int32)]

    whole, fraction = _accumulate(place, row, bins, limbs, limbs=2)
    return (whole + fraction * (1 / fine)) * (row.total * 2.0**-30)


def _accumulate(
    place: Place, row: Row, bins: Bins, amounts: Callable[[Array], Sequence], limbs: int
) -> list[Array]:
    shape = (BINS, _COPIES)
    lane = (simt.iota((TILE, CHUNK), 0) & 7) * 4 + ((simt.iota((TILE, CHUNK), 1) >> 3) & 3)

    def run(tables: list[Ref], folded: list[Ref]) -> list[Array]:
        def visit(_: Array, tile: Array) -> None:
            depth = (bins.top - to_key(tile)).astype(jnp.uint32)
            slots = (depth >> bins.shift).astype(jnp.int32) * _COPIES + (lane & (_COPIES - 1))
            # Other tokens go to spare slots, since an atomic under a condition costs a branch.
            slots = jnp.where(depth <= bins.span, slots, BINS * _COPIES + lane)
            for table, amount in zip(tables, amounts(tile), strict=True):
                simt.scatter(table, slots, amount, add=True)

        for table in tables:
            table[:BINS] = jnp.zeros(shape, jnp.int32)
        lowest = from_key(bins.top - bins.span.astype(jnp.int32))
        sweep(place, [row.logits], row.maxima >= lowest, visit)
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
