"""The plain parts of a layer, as Flax NNX modules."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.lora import Adaptable
from jaxspec.ops.layers.linear import linear, normalise
from jaxspec.ops.layers.parts import Normalisation

rounded = jax.lax.optimization_barrier
"""Keeps XLA from fusing a result into the next operation, which could change its rounding."""


def random_matrix(rows: int, columns: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    """A matrix of small random weights."""
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), (rows, columns), dtype))


class Linear(Adaptable):
    """Like `nnx.Linear`, but stored `[outputs, inputs]`, which a CPU streams much faster."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.weight = random_matrix(outputs, inputs, dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(
        self,
        inputs: Array,
        *,
        norm: Normalisation | None = None,
        activation: str | None = None,
        gated: bool = False,
        residual: Array | None = None,
        dtype: DTypeLike | None = None,
    ) -> Array:
        return linear(
            inputs,
            self.weight[...],
            bias=None if self.bias is None else self.bias[...],
            adapter=self.adapter(),
            norm=norm,
            activation=activation,
            gated=gated,
            residual=residual,
            dtype=dtype,
        )


class Norm(nnx.Module):
    """RMS or layer normalisation, computed in float32."""

    def __init__(
        self, size: int, config: TransformerConfig, dtype: DTypeLike, *, plain: bool = False
    ) -> None:
        """A `plain` one multiplies by its weight, whatever `config.norm_offset` is."""
        self.eps, self.offset = config.norm_eps, float(config.norm_offset and not plain)
        self.weight = nnx.Param(jnp.full(size, 1 - self.offset, dtype))
        self.bias = nnx.Param(jnp.zeros(size, dtype)) if config.norm == "layer" else None

    def fused(self) -> Normalisation:
        """This norm, for a product or attention to apply."""
        bias = None if self.bias is None else self.bias[...]
        return Normalisation(self.weight[...], bias, self.eps, self.offset)

    def __call__(self, inputs: Array) -> Array:
        return normalise(inputs, self.fused())


class MLP(nnx.Module):
    """Two projections around an activation. If gated, the first's rows alternate gate and value."""

    def __init__(
        self, width: int, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        inner = width * (2 if self.gated else 1)
        self.up = Linear(config.width, inner, config.mlp_bias, dtype, rngs)
        self.down = Linear(width, config.width, config.mlp_bias, dtype, rngs)

    def __call__(self, hidden: Array, norm: Normalisation | None, residual: Array | None) -> Array:
        """`residual` plus the MLP of the `norm` of `hidden`."""
        inner = self.up(hidden, norm=norm, activation=self.activation, gated=self.gated)
        return self.down(inner, residual=residual)
