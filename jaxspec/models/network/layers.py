"""The parts of a transformer layer, as Flax NNX modules."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.model import Block
from jaxspec.models.network.attention import packed_attention
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.kv_cache import LayerCache, PendingKV
from jaxspec.ops.linear import linear, normalise
from jaxspec.ops.operands import HeadSettings
from jaxspec.ops.parts import Normalisation, Rotation


def random_matrix(rows: int, columns: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    """A matrix of small random weights."""
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), (rows, columns), dtype))


class Linear(nnx.Module):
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
    ) -> Array:
        return linear(
            inputs,
            self.weight[...],
            bias=None if self.bias is None else self.bias[...],
            norm=norm,
            activation=activation,
            gated=gated,
            residual=residual,
        )


class Norm(nnx.Module):
    """RMS or layer normalisation, computed in float32."""

    def __init__(self, size: int, config: TransformerConfig, dtype: DTypeLike) -> None:
        self.eps = config.norm_eps
        self.weight = nnx.Param(jnp.ones(size, dtype))
        self.bias = nnx.Param(jnp.zeros(size, dtype)) if config.norm == "layer" else None

    def fused(self) -> Normalisation:
        """This norm, for a product or attention to apply."""
        bias = None if self.bias is None else self.bias[...]
        return Normalisation(self.weight[...], bias, self.eps)

    def __call__(self, inputs: Array) -> Array:
        return normalise(inputs, self.fused())


class Attention(nnx.Module):
    """Grouped-query attention.

    One matrix makes queries, keys and values. Its rows go group by group (the group's queries, its
    key, its value), so that cutting it between devices leaves each with whole groups.
    """

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.num_kv_heads, self.head_dim = config.num_kv_heads, config.head_dim
        queries, keys = config.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.qkv = Linear(config.width, queries + 2 * keys, config.qkv_bias, dtype, rngs)
        self.output = Linear(queries, config.width, config.attention_output_bias, dtype, rngs)
        self.query_norm = Norm(self.head_dim, config, dtype) if config.qk_norm else None
        self.key_norm = Norm(self.head_dim, config, dtype) if config.qk_norm else None

    def __call__(
        self,
        hidden: Array,
        norm: Normalisation,
        cache: LayerCache,
        block: Block,
        pending: PendingKV | None,
        rotation: Rotation | None,
        sink_rotation: Rotation | None,
    ) -> tuple[Array, PendingKV]:
        """`hidden` plus the attention of its norm, and the nodes' keys and values."""
        nodes = hidden.shape[:2]
        groups = self.qkv(hidden, norm=norm).reshape(*nodes, self.num_kv_heads, -1, self.head_dim)
        settings = HeadSettings(
            query_norm=None if self.query_norm is None else self.query_norm.fused(),
            key_norm=None if self.key_norm is None else self.key_norm.fused(),
            scale=self.head_dim**-0.5,
        )
        mixed, own = packed_attention(
            groups, cache, block, pending, settings, rotation=rotation, sink_rotation=sink_rotation
        )
        return self.output(mixed.reshape(*nodes, -1), residual=hidden), own


class MLP(nnx.Module):
    """Two projections around an activation. If gated, the first's rows alternate gate and value."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        inner = config.mlp_width * (2 if self.gated else 1)
        self.up = Linear(config.width, inner, config.mlp_bias, dtype, rngs)
        self.down = Linear(config.mlp_width, config.width, config.mlp_bias, dtype, rngs)

    def __call__(self, hidden: Array, norm: Normalisation) -> Array:
        """`hidden` plus the MLP of its norm."""
        inner = self.up(hidden, norm=norm, activation=self.activation, gated=self.gated)
        return self.down(inner, residual=hidden)


class Layer(nnx.Module):
    """Attention and an MLP, each behind a norm and added to the residual stream."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.attention_norm = Norm(config.width, config, dtype)
        self.attention = Attention(config, dtype, rngs)
        self.mlp_norm = Norm(config.width, config, dtype)
        self.mlp = MLP(config, dtype, rngs)

    @jax.jit  # Layers of one shape are then traced once, however many there are.
    def run(
        self,
        hidden: Array,
        cache: LayerCache,
        block: Block,
        pending: PendingKV | None,
        rotations: tuple[Rotation | None, Rotation | None],
    ) -> tuple[Array, PendingKV]:
        norm = self.attention_norm.fused()
        hidden, own = self.attention(hidden, norm, cache, block, pending, *rotations)
        return self.mlp(hidden, self.mlp_norm.fused()), own
