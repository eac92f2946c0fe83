"""A mixture of experts, in place of a layer's MLP."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.dispatch import Matrices, run_chosen
from jaxspec.models.network.layer_config import ExpertsConfig
from jaxspec.models.network.layers import MLP, Linear, Norm
from jaxspec.ops.layers.linear import normalise
from jaxspec.ops.layers.parts import ACTIVATIONS, Normalisation


class StackedLinear(nnx.Module):
    """A `Linear` for each expert."""

    def __init__(
        self, shape: tuple[int, int, int], bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.weight = nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, dtype))
        self.bias = nnx.Param(jnp.zeros(shape[:2], dtype)) if bias else None

    def matrices(self) -> Matrices:
        return Matrices(self.weight[...], None if self.bias is None else self.bias[...])


class Experts(nnx.Module):
    """Gated MLPs behind a router. As in `MLP`, the first rows alternate gate and value."""

    def __init__(
        self, own: ExpertsConfig, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.settings, self.activation = own, config.activation
        count, width, bias = own.num_experts, config.width, config.mlp_bias
        self.router = Linear(width, count, bias, dtype, rngs)
        self.up = StackedLinear((count, 2 * own.width, width), bias, dtype, rngs)
        self.down = StackedLinear((count, width, own.width), bias, dtype, rngs)
        self.shared = MLP(own.shared_width, config, dtype, rngs) if own.shared_width else None
        is_gated = own.shared_width and not own.normed_branches
        self.shared_gate = Linear(width, 1, False, dtype, rngs) if is_gated else None

    def __call__(self, hidden: Array, norm: Normalisation | None, residual: Array | None) -> Array:
        """`residual` plus the mixture for the `norm` of `hidden`."""
        output = self._mixture(hidden, norm)
        return (output if residual is None else residual + output).astype(hidden.dtype)

    def _mixture(self, hidden: Array, norm: Normalisation | None) -> Array:
        inputs = hidden if norm is None else normalise(hidden, norm)
        output = self._routed(inputs, *self._choose(self.router(inputs, dtype=jnp.float32)))
        if self.shared is None or self.shared_gate is None:
            return output
        gate = jax.nn.sigmoid(self.shared_gate(inputs, dtype=jnp.float32))
        return output + gate * self.shared(inputs, None, None)

    def _choose(self, scores: Array) -> tuple[Array, Array]:
        """The routing weights of the chosen experts, and their indices."""
        best, chosen = jax.lax.top_k(scores, self.settings.num_chosen)
        among = best if self.settings.renormalise else scores
        return jnp.exp(best - jax.nn.logsumexp(among, axis=-1, keepdims=True)), chosen

    def _routed(self, inputs: Array, shares: Array, chosen: Array) -> Array:
        rows, choices = inputs.reshape(-1, inputs.shape[-1]), chosen.reshape(-1, chosen.shape[-1])
        outputs = run_chosen(
            rows, choices, self.up.matrices(), self._activate, self.down.matrices()
        )
        return (shares[..., None] * outputs.reshape(*chosen.shape, -1)).sum(axis=-2)

    def _activate(self, inner: Array) -> Array:
        pairs = inner.reshape(*inner.shape[:-1], -1, 2)
        gate, value, clamp = pairs[..., 0], pairs[..., 1], self.settings.clamp
        if clamp is None:
            return ACTIVATIONS[self.activation](gate) * value
        gate, value = jnp.minimum(gate, clamp), jnp.clip(value, -clamp, clamp)
        return gate * jax.nn.sigmoid(self.settings.sharpness * gate) * (value + 1)


class NormedExperts(Experts):
    """Gemma 4's experts: each has a gain, and the layer's norm serves only the shared MLP."""

    def __init__(
        self, own: ExpertsConfig, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        super().__init__(own, config, dtype, rngs)
        self.router_norm, self.input_norm, self.output_norm, self.shared_norm = (
            Norm(config.width, config, dtype) for _ in range(4)
        )
        self.gains = nnx.Param(jnp.ones(own.num_experts, dtype))

    def _mixture(self, hidden: Array, norm: Normalisation | None) -> Array:
        assert self.shared is not None
        scores = self.router(hidden, norm=self.router_norm.fused(), dtype=jnp.float32)
        shares, chosen = self._choose(scores * hidden.shape[-1] ** -0.5)
        routed = self._routed(self.input_norm(hidden), shares * self.gains[...][chosen], chosen)
        shared = self.shared(hidden, norm, None)
        return self.output_norm(routed.astype(hidden.dtype)) + self.shared_norm(shared)
