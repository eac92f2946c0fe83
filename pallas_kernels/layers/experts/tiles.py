"""Sorts the choices into tiles of one expert each. A choice is one row's use of one expert."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.simt import Ref

_AT_ONCE = 16 * simt.THREADS


class ExpertTiles(NamedTuple):
    """Arrays, or inside a kernel their refs.

    Attributes:
        experts: Each tile's expert. The spare tiles come last, and have -1.
        choices: `[T, height]`: the indices of a tile's choices, in any order, and then the number
            of all choices. None if tile `t` holds just choice `t`.
    """

    experts: Ref
    choices: Ref | None

    @classmethod
    def of(cls, chosen: Array, experts: int, height: int) -> "ExpertTiles":
        """For `[R, K]` choices, in tiles of up to `height`."""
        if len(chosen) == 1:  # One row's experts all differ.
            return cls(chosen[0], None)
        return _counting_sort(chosen.ravel(), experts, height)

    def choices_at(self, tile: Array, places: Array) -> Array:
        """A place without a choice gets an index past the end of every operand."""
        if self.choices is None:
            return tile + self.experts.shape[0] * places
        tiles, height = self.choices.shape
        return simt.gather(self.choices, tile * height + places, places < height, tiles * height)


# With one lowering for a layer's two products, XLA sees that one launch serves both.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _counting_sort(chosen: Array, experts: int, height: int) -> ExpertTiles:
    size, in_use = len(chosen), min(experts, len(chosen))
    count = in_use + (size - in_use) // height  # At worst, each expert's last tile has one choice.

    def body(place: Place, source: Ref, tiles: ExpertTiles) -> None:
        def sort(counters: Ref) -> None:
            def tally(ids: Array, exists: Array) -> None:
                simt.scatter(counters, simt.gather(source, ids, exists), 1, exists, add=True)

            def store(ids: Array, exists: Array) -> None:
                expert = simt.gather(source, ids, exists)
                slot = simt.fetch_and_increment(counters, expert, exists)
                simt.scatter(tiles.choices, slot, ids, exists)
                simt.scatter(tiles.experts, divide(slot, height)[0], expert, exists)

            every_expert = simt.iota(counters.shape[0])
            simt.scatter(counters, every_expert, 0)
            simt.sync()
            _for_all(size, tally)
            _for_all(count, lambda ids, exists: simt.scatter(tiles.experts, ids, -1, exists))
            _for_all(count * height, lambda i, exists: simt.scatter(tiles.choices, i, size, exists))
            simt.sync()
            needed, _ = divide(simt.gather(counters, every_expert) + (height - 1), height)
            simt.scatter(counters, every_expert, (simt.cumsum(needed)[0] - needed) * height)
            simt.sync()
            _for_all(size, store)

        place.with_shared(sort, plgpu.SMEM((simt.padded(experts),), jnp.int32))

    shapes = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((count,), (count, height)))
    return launch_in_layer(body, chosen, ExpertTiles(*shapes), name="tiles", rows=1)


def _for_all(count: int, visit: Callable[[Array, Array], None]) -> None:
    """Calls `visit` with vectors of the indices under `count`, and with which of them are."""
    step = min(simt.padded(count), _AT_ONCE)

    @pl.loop(0, -(-count // step))
    def _(turn: Array) -> None:
        ids = turn * step + simt.iota(step)
        visit(ids, ids < count)
