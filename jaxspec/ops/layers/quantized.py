"""A product's weight in 8 or 4 bits: int8, FP8 or MXFP4."""

from dataclasses import dataclass, field
from types import EllipsisType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.jax_utils.gradients import with_derivative_of
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.pytree import pytree

MXFP4_GROUP = 32
_INT8_PEAK = 127
_DOUBLED_E2M1 = np.uint32(0xC8643210)  # Digit `i`, from the right, is twice the 4-bit float `i`.


@pytree
@dataclass(frozen=True)
class Quantized:
    """A weight `[*experts, outputs, inputs]`, as narrow values and their scales.

    Without a `group`, each output has one scale, which multiplies its float32 sum. With one, the
    values are scaled and rounded to `dtype` before the product, so they give the bits of `widen`.

    Attributes:
        values: int8 or float8_e4m3fn. For MXFP4, uint8 with two 4-bit floats each, low half first.
        scales: `[*experts, outputs, groups]`, in float32. For MXFP4, uint8 exponents plus 127.
        dtype: What the product runs in.
        group: How many inputs share a scale, or None for all. The last group may be partial.
        source: The weight that was rounded, if it takes the gradient. Its numbers are never read.
    """

    values: Array
    scales: Array
    dtype: np.dtype = field(metadata={"static": True})
    group: int | None = field(default=None, metadata={"static": True})
    source: Array | None = None

    @property
    def is_mxfp4(self) -> bool:
        return self.values.dtype == jnp.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, columns = self.values.shape
        return *rows, columns * (1 + self.is_mxfp4)

    @property
    def size(self) -> int:
        return self.values.size * (1 + self.is_mxfp4)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, _: EllipsisType) -> "Quantized":
        """Itself, as with an array: `weight[...]` reads any weight of a model."""
        return self

    def in_float32(self) -> Array:
        """The weight that a product applies."""
        values, scales = jax.lax.stop_gradient((self.values, self.scales))
        if self.is_mxfp4:
            values, scales = _from_e2m1(values), (scales.astype(jnp.uint32) << 23).view(jnp.float32)
        weight = values.astype(jnp.float32)
        if self.group is None:
            weight *= scales
        else:
            weight *= jnp.repeat(scales, self.group, axis=-1)[..., : weight.shape[-1]]
            weight = weight.astype(self.dtype).astype(jnp.float32)
        return weight if self.source is None else with_derivative_of(self.source, weight)

    def widen(self) -> Array:
        """That weight, in `dtype`."""
        return self.in_float32().astype(self.dtype)


Weight: TypeAlias = Array | Quantized


def widened(weight: Weight) -> Array:
    """`weight` as a plain array."""
    return weight.widen() if isinstance(weight, Quantized) else weight


@jit
def to_int8(weight: Array) -> Quantized:
    """`weight`, rounded so that the largest magnitude of each output is 127.

    The barriers keep XLA from rewriting the arithmetic, so every program gets the same values.
    """
    barrier = jax.lax.optimization_barrier
    weight = barrier(weight)
    peaks = jnp.abs(weight).max(axis=-1, keepdims=True).astype(jnp.float32)
    scales = barrier(peaks * (1 / _INT8_PEAK))
    steps = jnp.round(weight.astype(jnp.float32) / jnp.where(scales > 0, scales, 1))
    values = barrier(jnp.clip(steps, -_INT8_PEAK, _INT8_PEAK).astype(jnp.int8))
    return Quantized(values, scales, weight.dtype)


def _from_e2m1(pairs: Array) -> Array:
    codes = jax.lax.collapse(jnp.stack([pairs & 15, pairs >> 4], axis=-1), -2).astype(jnp.uint32)
    doubled = (_DOUBLED_E2M1 >> 4 * (codes & 7) & 15).astype(jnp.float32)
    return jnp.where(codes < 8, doubled, -doubled) / 2
