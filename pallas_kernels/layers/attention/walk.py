"""The one order in which a query meets its keys.

A tile holds 64 positions of the sequence, wherever their keys are stored. Tile `t` belongs to lane
`t % 8`. Each lane takes its tiles in order, and the lanes are joined in order. So one block may
walk all lanes, or eight blocks one each, with the same bits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

TILE = 64
LANES = 8


class Step(NamedTuple):
    tile: Array
    path: Array


class Walk(NamedTuple):
    """The tiles `first` to `last`. Those from `tail` on hold nodes, and come once for each path.

    The paths are those of `range(first_path, paths, stride)`.
    """

    first: Array
    tail: Array
    last: Array
    paths: Array
    first_path: Array | int = 0
    stride: int = 1

    @classmethod
    def of(cls, length: Array, start: Array, stop: Array, paths: Array) -> "Walk":
        """Over the positions from `start` to before `stop`, of which `length` are in the cache."""
        first = jnp.maximum(start, 0) // TILE
        return cls(first, jnp.maximum(length // TILE, first), (stop - 1) // TILE, paths)

    @property
    def lanes(self) -> Array:
        """How many lanes have a tile."""
        return jnp.minimum(self.last - self.first + 1, LANES)

    def steps(self, lane: Array | None = None) -> Array:
        """The number of steps in one lane, or in all."""

        def tiles(start: Array) -> Array:
            if lane is None:
                return self.last + 1 - start
            return (self.last + LANES - _from(start, lane)) // LANES

        paths = (self.paths - self.first_path + self.stride - 1) // self.stride
        return tiles(self.first) + (paths - 1) * tiles(self.tail)

    def steps_before_nodes(self, step: Step) -> Array:
        """How many steps of its lane, from `step` on, read only the cache."""
        return jnp.maximum(self.tail - step.tile + LANES - 1, 0) // LANES

    def enter(self, lane: Array | int) -> Step:
        """The first step of `lane`, or if that is empty, of the next lane that is not."""
        tile = _from(self.first, lane)
        return Step(jnp.where(tile <= self.last, tile, self.first), jnp.int32(self.first_path))

    def after(self, step: Step) -> Step:
        again = (step.tile >= self.tail) & (step.path + self.stride < self.paths)
        onward = step.tile + LANES
        tile = jnp.where(onward <= self.last, onward, self.enter(step.tile + 1).tile)
        path = jnp.where(again, step.path + self.stride, self.first_path)
        return Step(jnp.where(again, step.tile, tile), path)


def _from(tile: Array, lane: Array | int) -> Array:
    """The first tile of `lane` that is not before `tile`."""
    return tile + ((lane - tile) & (LANES - 1))
