"""A layer's norms, rotations and activations, which the product and attention kernels fuse."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.ops.layers.quantized import Weight

ACTIVATIONS = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


@pytree
@dataclass(frozen=True)
class Normalisation:
    """RMS normalisation of the last axis or, with a bias, layer normalisation.

    Attributes:
        offset: Added to the weight, in float32.
    """

    weight: Array
    bias: Array | None = None
    eps: float = field(default=1e-6, metadata={"static": True})
    offset: float = field(default=0.0, metadata={"static": True})

    def apply(self, inputs: Array) -> Array:
        """In plain XLA, computed in float32."""
        x = inputs.astype(jnp.float32)
        if self.bias is not None:
            x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps)
        x *= self.weight.astype(jnp.float32) + self.offset if self.offset else self.weight
        return (x if self.bias is None else x + self.bias).astype(inputs.dtype)


class Rotation(NamedTuple):
    """The cosines and sines at some positions, `[B, N, 1, pairs]`, in float32."""

    cos: Array
    sin: Array

    def apply(self, heads: Array) -> Array:
        """Rotates `[B, N, heads, head_dim]`: entry `i < pairs` with entry `i + pairs`."""
        pairs = self.cos.shape[-1]
        x, y, rest = jnp.split(heads, [pairs, 2 * pairs], axis=-1)
        rotated = [x * self.cos - y * self.sin, y * self.cos + x * self.sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(heads.dtype)


class Stream(NamedTuple):
    """The rows that go into a product, and those that its results are added to."""

    inputs: Array
    residual: Array | None


class ClampedGate(NamedTuple):
    """gpt-oss's gated activation: `g * sigmoid(sharpness * g) * (v + 1)`, within `limit`."""

    limit: float
    sharpness: float

    def apply(self, gate: Array, value: Array) -> Array:
        gate, value = jnp.minimum(gate, self.limit), jnp.clip(value, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.sharpness * gate) * (value + 1)


@pytree
@dataclass(frozen=True)
class Projection:
    """`activation(norm(inputs) @ weight.T + bias)`.

    Attributes:
        gated: Whether the weight's rows alternate between gates, which alone are activated, and
            the values that they multiply.
        adapter: The factors `a` and `b`, in the weight's dtype, which add `b @ a` to it. The
            product with `a` is rounded to that dtype too.
    """

    weight: Weight
    bias: Array | None = None
    norm: Normalisation | None = None
    activation: str | ClampedGate | None = field(default=None, metadata={"static": True})
    gated: bool = field(default=False, metadata={"static": True})
    adapter: tuple[Array, Array] | None = None

    def activate(self, products: Array) -> Array:
        """In plain XLA."""
        if self.activation is None:
            return products
        return activated(products, self.activation, self.gated)


def activated(products: Array, activation: str | ClampedGate, gated: bool) -> Array:
    """The `activation` of `products`. If `gated`, they alternate between gates and values."""
    if isinstance(activation, str) and not gated:
        return ACTIVATIONS[activation](products)
    pairs = products.reshape(*products.shape[:-1], products.shape[-1] // 2, 2)
    if isinstance(activation, ClampedGate):
        return activation.apply(pairs[..., 0], pairs[..., 1])
    return ACTIVATIONS[activation](pairs[..., 0]) * pairs[..., 1]
