"""Attention to some keys, in a form that more keys can join. Keys of weight 0 change no bit."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.layers.matrix.rounding import along, exp2, fma, reciprocal
from pallas_kernels.simt.layouts import PRODUCT_ROWS


class Softmax(NamedTuple):
    """A key's weight is `2 ** ((score - peak) * rate)`."""

    peak: Array
    total: Array
    weighted: Array

    @classmethod
    def empty(cls, width: int, height: int = PRODUCT_ROWS) -> "Softmax":
        rows = (height,)
        zeros = simt.full((*rows, width), 0, jnp.float32)
        return cls(simt.full(rows, LOWEST, jnp.float32), simt.full(rows, 0, jnp.float32), zeros)

    def add(self, scores: Array, weigh: Callable[[Array, Array], Array], rate: float) -> "Softmax":
        """Takes in a tile of keys. `weigh(sums, weights)` adds its weighted values to the sums."""
        peak = jnp.maximum(self.peak, scores.max(axis=1))
        decay = exp2((self.peak - peak) * rate)
        weights = exp2((scores - along(peak, scores)) * rate)
        total = fma(self.total, decay, weights.sum(axis=1))
        weighted = weigh(self.weighted * along(decay, self.weighted), weights)
        return Softmax(peak, total, weighted)

    def join(self, other: "Softmax", rate: float) -> "Softmax":
        peak = jnp.maximum(self.peak, other.peak)
        mine, theirs = (exp2((each.peak - peak) * rate) for each in (self, other))

        def mix(own: Array, others: Array) -> Array:
            return fma(own, along(mine, own), others * along(theirs, own))

        return Softmax(peak, mix(self.total, other.total), mix(self.weighted, other.weighted))

    def spread(self, like: Array) -> "Softmax":
        """With a peak and a total for each entry of `like`."""
        return self._replace(peak=along(self.peak, like), total=along(self.total, like))

    def output(self) -> Array:
        """0 for a row that saw nothing. Any other has a total of at least 1."""
        return self.weighted * along(reciprocal(jnp.maximum(self.total, 1)), self.weighted)
