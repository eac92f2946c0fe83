"""The parts of a transformer layer, as Flax NNX modules."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.model import Block
from jaxspec.models.network.attention import tree_attention
from jaxspec.models.network.config import ACTIVATIONS, TransformerConfig
from jaxspec.models.network.kv_cache import LayerCache, PendingKV
from jaxspec.models.network.matmul import project
from jaxspec.models.network.rotary import Rotation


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

    def __call__(self, inputs: Array) -> Array:
        outputs = project(inputs, self.weight[...], inputs.dtype)
        return outputs if self.bias is None else outputs + self.bias[...]


class Norm(nnx.Module):
    """RMS or layer normalisation, computed in float32."""

    def __init__(self, size: int, config: TransformerConfig, dtype: DTypeLike) -> None:
        self.eps = config.norm_eps
        self.weight = nnx.Param(jnp.ones(size, dtype))
        self.bias = nnx.Param(jnp.zeros(size, dtype)) if config.norm == "layer" else None

    def __call__(self, inputs: Array) -> Array:
        x = inputs.astype(jnp.float32)
        if self.bias is not None:
            x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps)
        x *= self.weight[...]
        return (x if self.bias is None else x + self.bias[...]).astype(inputs.dtype)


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
        cache: LayerCache,
        block: Block,
        pending: PendingKV | None,
        rotation: Rotation | None,
        sink_rotation: Rotation | None,
    ) -> tuple[Array, PendingKV]:
        nodes = hidden.shape[:2]
        groups = self.qkv(hidden).reshape(*nodes, self.num_kv_heads, -1, self.head_dim)
        query = groups[..., :-2, :].reshape(*nodes, -1, self.head_dim)
        key, value = groups[..., -2, :], groups[..., -1, :]
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        sink_query = None if sink_rotation is None else sink_rotation.apply(query)
        if rotation is not None:
            query, key = rotation.apply(query), rotation.apply(key)
        mixed, own = tree_attention(query, key, value, cache, block, pending, sink_query=sink_query)
        return self.output(mixed.reshape(*nodes, -1)), own


class MLP(nnx.Module):
    """Two projections around an activation. If gated, the first's rows alternate gate and value."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        inner = config.mlp_width * (2 if self.gated else 1)
        self.up = Linear(config.width, inner, config.mlp_bias, dtype, rngs)
        self.down = Linear(config.mlp_width, config.width, config.mlp_bias, dtype, rngs)

    def __call__(self, hidden: Array) -> Array:
        activation, inner = ACTIVATIONS[self.activation], self.up(hidden)
        if not self.gated:
            return self.down(activation(inner))
        pairs = inner.reshape(*inner.shape[:-1], -1, 2)
        return self.down(activation(pairs[..., 0]) * pairs[..., 1])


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
        mixed, own = self.attention(self.attention_norm(hidden), cache, block, pending, *rotations)
        hidden += mixed
        return hidden + self.mlp(self.mlp_norm(hidden)), own
