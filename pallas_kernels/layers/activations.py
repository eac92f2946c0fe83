"""The activations, in float32 registers."""

import math

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.floats import LOG2_E
from pallas_kernels.layers.matrix.rounding import exp2, fma, reciprocal

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + exp2(x * -LOG2_E))


def _gelu(x: Array) -> Array:
    half = 0.5 * x
    return fma(lax.erf(x * math.sqrt(0.5)), half, half)


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: jnp.maximum(x, 0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * sigmoid(x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE)),
}
