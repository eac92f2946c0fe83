"""Reductions and look-ups along the vocabulary, which may be split between devices."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, Shaped

from jaxspec.core.types import VocabAxis


@dataclass(frozen=True)
class Vocabulary:
    """The ids along the last axis of an array: all of them, or one of several equal shards.

    Ids and sizes are those of the whole vocabulary, and every shard gets the same reduction.

    Attributes:
        axis: The name of the mapped axis that runs over the shards, in order; None if it is whole.
    """

    axis: VocabAxis = None

    def width(self, values: Array) -> int:
        """The number of ids in all shards together."""
        return values.shape[-1] * (1 if self.axis is None else lax.axis_size(self.axis))

    def start(self, values: Array) -> Array | int:
        """The first id of this shard."""
        return 0 if self.axis is None else lax.axis_index(self.axis) * values.shape[-1]

    def ids(self, values: Array) -> Int[Array, " V"]:
        """The id of each entry of this shard."""
        ids = jnp.arange(values.shape[-1], dtype=jnp.int32)
        return ids if self.axis is None else self.start(values) + ids

    def fit(self, values: Shaped[Array, "*R V"], size: int, fill: float) -> Shaped[Array, "*R _"]:
        """Cuts or pads to `size` ids. A shard keeps its shape, and holds `fill` past them."""
        if self.axis is not None:
            fits = size >= self.width(values)
            return values if fits else jnp.where(self.ids(values) < size, values, fill)
        if size <= values.shape[-1]:
            return values[..., :size]
        padding = [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])]
        return jnp.pad(values, padding, constant_values=fill)

    def sum(
        self, values: Shaped[Array, "*R V"], dtype: DTypeLike | None = None
    ) -> Shaped[Array, "*R"]:
        return self._across(lax.psum, jnp.sum(values, axis=-1, dtype=dtype))

    def max(self, values: Shaped[Array, "*R V"]) -> Shaped[Array, "*R"]:
        return self._across(lax.pmax, jnp.max(values, axis=-1))

    def min(self, values: Shaped[Array, "*R V"]) -> Shaped[Array, "*R"]:
        return self._across(lax.pmin, jnp.min(values, axis=-1))

    def any(self, flags: Bool[Array, "*R V"]) -> Bool[Array, "*R"]:
        found = jnp.any(flags, axis=-1)
        return found if self.axis is None else lax.psum(found.astype(jnp.int32), self.axis) > 0

    def take(
        self, values: Shaped[Array, "*R V"], ids: Int[Array, "*R n"], fill: float
    ) -> Shaped[Array, "*R n"]:
        """The values at `ids`; `fill` past the last id, and nothing meaningful below 0."""
        if self.axis is None:
            return self.take_here(values, ids, fill)
        own = lax.psum(self.take_here(values, ids, 0), self.axis)
        return jnp.where(ids < self.width(values), own, fill)

    def take_here(
        self, values: Shaped[Array, "*R V"], ids: Int[Array, "*R n"], fill: float
    ) -> Shaped[Array, "*R n"]:
        """`take` within this shard, with `fill` for the ids of other shards."""
        index = ids - self.start(values)
        here = (index >= 0) & (index < values.shape[-1])
        return jnp.where(here, jnp.take_along_axis(values, index, axis=-1, mode="clip"), fill)

    def _across(self, collective: Callable[[Array, VocabAxis], Array], values: Array) -> Array:
        return values if self.axis is None else collective(values, self.axis)


WHOLE = Vocabulary()
