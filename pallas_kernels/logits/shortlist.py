"""Collects a few of a row's tokens in shared memory, and sorts them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.launch import Place
from pallas_kernels.logits.sources import Logits
from pallas_kernels.logits.sweep import sweep
from pallas_kernels.simt import Ref

CAPACITY = 256  # The most tokens in a list that ends the search for a cutoff.
_UNROLL = 8


class Shortlist(NamedTuple):
    """`size` tokens in rank order. If they did not fit, the vectors mean nothing."""

    logits: Array
    ids: Array
    size: Array

    @staticmethod
    def empty() -> "Shortlist":
        blank = simt.full((CAPACITY,), -jnp.inf, jnp.float32), simt.full((CAPACITY,), 0, jnp.int32)
        return Shortlist(*blank, jnp.int32(0))


def shortlist(
    place: Place,
    row: Logits,
    chosen: Array,
    wanted: Callable[[Array, Array], Array],
    size: int = CAPACITY,
) -> Shortlist:
    """The tokens of the `chosen` chunks for which `wanted(logits, ids)` is 1.0 and not 0.0.

    Each block makes the whole list by itself: so few chunks are not worth a cluster's barriers.
    """

    def run(pairs: Ref) -> Shortlist:
        slots, counter = simt.iota(size), pairs.shape[0] - 1

        def store(places: Array, logits: Array, ids: Array, where: Array | bool) -> None:
            simt.scatter(pairs, 2 * places, lax.bitcast_convert_type(logits, jnp.int32), where)
            simt.scatter(pairs, 2 * places + 1, ids, where)

        def load() -> tuple[Array, Array]:
            return _as_float(simt.gather(pairs, 2 * slots)), simt.gather(pairs, 2 * slots + 1)

        def visit(chunks: Array, tile: Array) -> None:
            ids = simt.token_ids(chunks)
            simt.append_pairs(pairs, (tile, ids), wanted(tile, ids))

        store(slots, simt.full((size,), -jnp.inf, jnp.float32), slots, True)
        pairs[counter] = 0
        sweep(place.alone(), [row], chosen, visit)
        count, (logits, ids) = pairs[counter], load()
        listed, places = jnp.where(count > size, 0, count), ids.astype(jnp.float32)

        def count_betters(step: Array, ranks: Array) -> Array:
            for offset in range(0, 2 * _UNROLL, 2):
                logit, token = (pairs[2 * _UNROLL * step + offset + half] for half in (0, 1))
                logit = _as_float(logit)
                earlier = simt.greater(places, token)
                ranks += simt.greater(logit, logits) + simt.equal(logit, logits) * earlier
            return ranks

        steps = lax.div(listed + _UNROLL - 1, jnp.int32(_UNROLL))
        ranks = lax.fori_loop(0, steps, count_betters, simt.full((size,), 0, jnp.float32))
        simt.sync()
        store(ranks.astype(jnp.int32), logits, ids, slots < listed)
        simt.sync()
        return Shortlist(*load(), count)

    return simt.with_shared(run, simt.pair_list(size))


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
