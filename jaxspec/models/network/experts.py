"""A mixture of experts, in place of a layer's MLP."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import ExpertsConfig
from jaxspec.models.network.lora import Adaptable
from jaxspec.models.network.modules import MLP, Linear, Norm, rounded
from jaxspec.ops.layers.experts import grouped_linear, mix, route
from jaxspec.ops.layers.linear import normalise
from jaxspec.ops.layers.parts import ClampedGate, Normalisation, Projection


class StackedLinear(Adaptable):
    """A `Linear` for each expert."""

    def __init__(
        self, shape: tuple[int, int, int], bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.weight = nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, dtype))
        self.bias = nnx.Param(jnp.zeros(shape[:2], dtype)) if bias else None

    def __call__(
        self, inputs: Array, chosen: Array, *, gate: str | ClampedGate | None = None
    ) -> Array:
        """See `grouped_linear`. With a `gate`, the weight's rows alternate gate and value."""
        bias = None if self.bias is None else self.bias[...]
        experts = Projection(self.weight[...], bias, None, gate, gate is not None, self.adapter())
        return grouped_linear(inputs, chosen, experts)


class Experts(nnx.Module):
    """Gated MLPs behind a router. As in `MLP`, the first rows alternate gate and value."""

    def __init__(
        self, settings: ExpertsConfig, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.settings, self.activation = settings, config.activation
        count, width, bias = settings.num_experts, config.width, config.mlp_bias
        self.router = Linear(width, count, bias, dtype, rngs)
        self.up = StackedLinear((count, 2 * settings.width, width), bias, dtype, rngs)
        self.down = StackedLinear((count, width, settings.width), bias, dtype, rngs)
        shared_width = settings.shared_width
        self.shared = MLP(shared_width, config, dtype, rngs) if shared_width else None
        is_gated = shared_width and not settings.normed_branches
        self.shared_gate = Linear(width, 1, False, dtype, rngs) if is_gated else None

    def __call__(
        self,
        hidden: Array,
        norm: Normalisation | None,
        residual: Array | None,
        in_use: Array | None = None,
    ) -> Array:
        """`residual` plus the mixture for the `norm` of `hidden`, in the rows `in_use`."""
        inputs = hidden if norm is None else normalise(hidden, norm)
        shares, chosen = self._route(self.router(inputs, dtype=jnp.float32), in_use)
        terms = [(shares, self._run(inputs, chosen))]
        if self.shared is not None and self.shared_gate is not None:
            gate = jax.nn.sigmoid(self.shared_gate(inputs, dtype=jnp.float32))
            terms.append((gate, self.shared(inputs, None, None)[..., None, :]))
        return mix(terms, residual)

    def _route(self, scores: Array, in_use: Array | None) -> tuple[Array, Array]:
        """The shares of the chosen experts, and their indices."""
        count, renormalise = self.settings.num_chosen, self.settings.renormalise
        return route(
            scores, in_use, count=count, renormalise=renormalise, dtype=self.up.weight.dtype
        )

    def _run(self, inputs: Array, chosen: Array) -> Array:
        """The output of each chosen expert."""
        limit = self.settings.clamp
        gate = self.activation if limit is None else ClampedGate(limit, self.settings.sharpness)
        return self.down(self.up(inputs[..., None, :], chosen, gate=gate), chosen)


class NormedExperts(Experts):
    """Gemma 4's experts: each has a gain, and the layer's norm serves only the shared MLP."""

    def __init__(
        self, settings: ExpertsConfig, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        super().__init__(settings, config, dtype, rngs)
        self.router_norm, self.input_norm, self.output_norm, self.shared_norm = (
            Norm(config.width, config, dtype) for _ in range(4)
        )
        self.gains = nnx.Param(jnp.ones(settings.num_experts, dtype))

    def __call__(
        self,
        hidden: Array,
        norm: Normalisation | None,
        residual: Array | None,
        in_use: Array | None = None,
    ) -> Array:
        assert self.shared is not None
        scores = self.router(hidden, norm=self.router_norm.fused(), dtype=jnp.float32)
        shares, chosen = self._route(scores * hidden.shape[-1] ** -0.5, in_use)
        outputs = self._run(self.input_norm(hidden), chosen)
        routed = mix([(shares * self.gains[...][chosen], outputs)], None)
        both = rounded(self.output_norm(routed) + self.shared_norm(self.shared(hidden, norm, None)))
        return both if residual is None else rounded(residual + both)
