"""A mixture of experts, in place of a layer's MLP.

Each row runs through the experts that it chose, and through no others. `jax.lax.ragged_dot` would
be shorter, but on a CPU it multiplies every row by every expert.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.gradients import scan_with_float32_gradients
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import ExpertsConfig
from jaxspec.models.network.modules import MLP, Linear, Norm
from jaxspec.ops.layers.linear import linear, normalise
from jaxspec.ops.layers.parts import ACTIVATIONS, Normalisation

_LARGEST_TILE = 256
# On an accelerator: how many choices an expert may average before sorting them pays, and how many
# tiles run at once.
_FEW_CHOICES = 4
_TILES_AT_ONCE = 16


class Matrices(NamedTuple):
    """One projection of every expert."""

    weight: Float[Array, "E O I"]
    bias: Float[Array, "E O"] | None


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
        is_few = choices.size <= _FEW_CHOICES * self.settings.num_experts
        run = one_by_one if is_few and jax.default_backend() != "cpu" else in_tiles
        outputs = run(rows, choices, self.up.matrices(), self._activate, self.down.matrices())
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
        self, settings: ExpertsConfig, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        super().__init__(settings, config, dtype, rngs)
        self.router_norm, self.input_norm, self.output_norm, self.shared_norm = (
            Norm(config.width, config, dtype) for _ in range(4)
        )
        self.gains = nnx.Param(jnp.ones(settings.num_experts, dtype))

    def _mixture(self, hidden: Array, norm: Normalisation | None) -> Array:
        assert self.shared is not None
        scores = self.router(hidden, norm=self.router_norm.fused(), dtype=jnp.float32)
        shares, chosen = self._choose(scores * hidden.shape[-1] ** -0.5)
        routed = self._routed(self.input_norm(hidden), shares * self.gains[...][chosen], chosen)
        shared = self.shared(hidden, norm, None)
        return self.output_norm(routed.astype(hidden.dtype)) + self.shared_norm(shared)


def one_by_one(
    rows: Float[Array, "R D"],
    chosen: Int[Array, "R K"],
    up: Matrices,
    activate: Callable[[Array], Array],
    down: Matrices,
) -> Float[Array, "R K D"]:
    """`down[e](activate(up[e](rows[r])))` for each `e` in `chosen[r]`, in float32.

    It takes sums and not matrix products, so that XLA reads the chosen weights where they lie.
    """

    def project(inputs: Array, matrices: Matrices) -> Array:
        weight, bias = jax.tree.map(lambda x: _take(x, chosen).astype(jnp.float32), matrices)
        products = (weight * inputs[..., None, :]).sum(axis=-1)
        return products if bias is None else products + bias

    return project(activate(project(rows[:, None], up)).astype(rows.dtype), down)


def in_tiles(
    rows: Array, chosen: Array, up: Matrices, activate: Callable[[Array], Array], down: Matrices
) -> Array:
    """The result of `one_by_one`, from equal tiles of one expert's rows, with a product a tile."""
    choices, experts = chosen.ravel(), len(up.weight)
    size = min(len(rows), 2 * -(-len(choices) // experts), _LARGEST_TILE)
    places, owners = _lay_out(choices, experts, size)
    sources = jnp.arange(len(choices), dtype=jnp.int32) // chosen.shape[1]
    tiles = jnp.zeros(len(owners) * size, jnp.int32).at[places].set(sources).reshape(-1, size)

    def project(inputs: Array, matrices: Matrices, owner: Array) -> Array:
        weight, bias = jax.tree.map(lambda x: _take(x, owner), matrices)
        return linear(inputs, weight, bias=bias, dtype=jnp.float32, backend="xla")

    def run(inputs: Array, owner: Array) -> Array:
        return project(activate(project(inputs, up, owner)).astype(rows.dtype), down, owner)

    work, step = (rows[tiles], owners), run
    if jax.default_backend() != "cpu":
        work, step = jax.tree.map(_in_batches, work), jax.vmap(run)
    _, outputs = scan_with_float32_gradients(lambda _, tile: (None, step(*tile)), None, work)
    return outputs.reshape(-1, outputs.shape[-1])[places].reshape(*chosen.shape, -1)


def _in_batches(tiles: Array) -> Array:
    size = min(len(tiles), _TILES_AT_ONCE)
    padding = [(0, -len(tiles) % size)] + [(0, 0)] * (tiles.ndim - 1)
    return jnp.pad(tiles, padding).reshape(-1, size, *tiles.shape[1:])


def _lay_out(choices: Array, experts: int, size: int) -> tuple[Array, Array]:
    """Each choice's place among the rows of all tiles, and each tile's expert."""
    counts = jnp.zeros(experts, jnp.int32).at[choices].add(1)
    padding = -counts % size
    order = jnp.argsort(choices)
    sorted_places = jnp.arange(len(choices)) + (jnp.cumsum(padding) - padding)[choices[order]]
    # At worst, each expert in use has a last tile with one row.
    in_use = min(experts, len(choices))
    starts = size * jnp.arange(in_use + (len(choices) - in_use) // size)
    owners = (starts[:, None] >= jnp.cumsum(counts + padding)[:-1]).sum(axis=1)
    return jnp.zeros_like(sorted_places).at[order].set(sorted_places), owners


def _take(stacked: Array, index: Array) -> Array:
    return stacked.at[index].get(mode="promise_in_bounds")
