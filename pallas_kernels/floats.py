"""Arithmetic on logits: their weights, and their order as integers."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels import simt

LOWEST = float(np.finfo(np.float32).min)
LOG2_E = math.log2(math.e)


def scale_of(temperature: Array) -> Array:
    """What turns a difference of logits into a power of two; a temperature of 0 counts as 1."""
    # The bounds keep the result finite and above 0, so that neither 0 nor -inf gives NaN.
    return LOG2_E / jnp.where(temperature > 0, jnp.clip(temperature, 2.0**-120, 2.0**120), 1.0)


def exponent(logits: Array, peak: Array, scale: Array | float) -> Array:
    """The base-2 log of the weight. It is 0 at the peak, even at an infinite one."""
    return simt.fmin(logits - peak, 0.0) * scale


def finite_exponent(logits: Array, peak: Array, scale: Array) -> Array:
    """Raised where the weight is 0 in any case, so that their product is 0 and not NaN."""
    return jnp.maximum(exponent(logits, peak, scale), -200.0)


def weight(logits: Array, peak: Array, scale: Array | float) -> Array:
    return lax.exp2(exponent(logits, peak, scale))


def to_key(values: Array) -> Array:
    """An int32 with the order of the floats, in which both zeros are 0."""
    return _flip_negatives(lax.bitcast_convert_type(values, jnp.int32))


def from_key(keys: Array) -> Array:
    return lax.bitcast_convert_type(_flip_negatives(keys), jnp.float32)


def key_grain(dtype: DTypeLike) -> int:
    """How many low bits are zero in the key of every value of `dtype`."""
    return np.finfo(np.float32).nmant - jnp.finfo(dtype).nmant


def _flip_negatives(bits: Array) -> Array:
    sign = bits >> 31
    return ((bits & 0x7FFFFFFF) ^ sign) - sign
