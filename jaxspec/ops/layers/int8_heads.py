"""Keys and values in int8, with a scale for each token and head.

Attention to such a cache is ordinary attention to the numbers that it stands for. Nodes that are
not in the cache yet, and the tokens of a training pass, are rounded to those same numbers. Rounding
twice changes nothing, so a node keeps its value when it is committed.
"""

from dataclasses import dataclass, field
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.jax_utils.pytree import pytree

_LEAST_SCALE = 2.0**-100  # That of a head of zeros.


@pytree
@dataclass(frozen=True)
class Int8Heads:
    """A layer's keys or values in an int8 cache: the array `(integers * scales).astype(dtype)`.

    Attributes:
        integers: `[..., head_dim]`, in int8.
        scales: `[..., 1]`, in float32.
        dtype_name: Of the array that it stands for.
    """

    integers: Array
    scales: Array
    dtype_name: str = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the array that it stands for."""
        return self.integers.shape

    @property
    def size(self) -> int:
        """Of the array that it stands for."""
        return self.integers.size

    @property
    def dtype(self) -> np.dtype:
        """Of the array that it stands for."""
        return jnp.dtype(self.dtype_name)


Stored: TypeAlias = Array | Int8Heads
"""One layer's keys or values, as a cache holds them."""


def int8_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Int8Heads:
    scales = jnp.zeros((*shape[:-1], 1), jnp.float32)
    return Int8Heads(jnp.zeros(shape, jnp.int8), scales, jnp.dtype(dtype).name)


@jax.custom_vjp
def quantize_heads(heads: Array) -> Int8Heads:
    """The nearest to `heads`. A head with an entry that is not finite becomes NaN."""
    wide = heads.astype(jnp.float32)
    scales = jnp.abs(wide).max(axis=-1, keepdims=True) * (1 / 127)
    # With bfloat16's precision, a scale's multiples are exact in float32. The largest entry still
    # becomes 127, and gives the same scale again after its rounding to 16 bits.
    scales = jax.lax.reduce_precision(jnp.maximum(scales, _LEAST_SCALE), 8, 7)
    return Int8Heads(jnp.rint(wide / scales).astype(jnp.int8), scales, heads.dtype.name)


def _refuse_gradient(*_: Int8Heads | None) -> NoReturn:
    raise TypeError(
        "keys and values that are committed to an int8 cache have no gradient; "
        "differentiate js.score or model(tokens), which round them alike"
    )


# A backward rule runs only if a loss depends on the cache, which a loss of drawn tokens does not.
quantize_heads.defvjp(lambda heads: (quantize_heads(heads), None), _refuse_gradient)


def widen_heads(stored: Stored) -> Array:
    """The array that `stored` is, or stands for."""
    if not isinstance(stored, Int8Heads):
        return stored
    return (stored.integers.astype(jnp.float32) * stored.scales).astype(stored.dtype)


@jax.custom_jvp
def round_to_int8(heads: Array) -> Array:
    """What an int8 cache would give back for `heads`. Derivatives pass straight through."""
    return widen_heads(quantize_heads(heads))


round_to_int8.defjvp(lambda at, along: (round_to_int8(*at), *along))
