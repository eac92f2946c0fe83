"""A layer's attention, with its projections and norms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.model import Block
from jaxspec.models.caches.kv_cache import LayerCache, PendingKV
from jaxspec.models.network.attention import packed_attention
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig
from jaxspec.models.network.modules import Linear, Norm, rounded
from jaxspec.ops.layers.linear import normalise
from jaxspec.ops.layers.operands import HeadSettings
from jaxspec.ops.layers.parts import Normalisation, Rotation


class SharedKeys(NamedTuple):
    """A layer's keys and values, for the later layers that share them."""

    pairs: Array  # `[B, N, num_kv_heads, 2, head_dim]`: the keys and the values, not yet rotated.
    key_norm: Normalisation | None  # If it is still to apply.


class Attention(nnx.Module):
    """Grouped-query attention.

    One matrix makes queries, keys and values. Its rows go group by group (the group's queries, its
    key, its value), so that cutting it between devices leaves each with whole groups. A layer that
    shares another's keys makes only queries.
    """

    def __init__(
        self, mixer: AttentionConfig, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        def norm(size: int) -> Norm | None:
            if not (config.qk_norm and size):
                return None
            return Norm(size if self.across_heads else mixer.head_dim, config, dtype)

        self.num_kv_heads, self.head_dim = mixer.num_kv_heads, mixer.head_dim
        self.scale = config.attention_scale or mixer.head_dim**-0.5
        self.across_heads = config.qk_norm_across_heads
        self.value_eps = config.norm_eps if config.value_norm else None
        queries = config.num_heads * mixer.head_dim
        keys = mixer.num_kv_heads * mixer.head_dim if mixer.keys_from is None else 0
        width, bias = config.width, config.qkv_bias
        self.qkv = Linear(width, queries + 2 * keys, bias, dtype, rngs)
        self.output = Linear(queries, width, config.attention_output_bias, dtype, rngs)
        self.gate = Linear(width, queries, bias, dtype, rngs) if config.attention_gate else None
        self.query_norm, self.key_norm = norm(queries), norm(keys)
        sinks = jnp.zeros(config.num_heads, dtype)
        self.sink_logits = nnx.Param(sinks) if config.sink_logits else None

    def __call__(
        self,
        hidden: Array,
        norm: Normalisation | None,
        residual: Array | None,
        cache: LayerCache,
        block: Block,
        pending: PendingKV | None,
        rotations: tuple[Rotation | None, Rotation | None],
        borrowed: SharedKeys | None,
    ) -> tuple[Array, PendingKV | None, SharedKeys]:
        """`residual` plus the attention of the `norm` of `hidden`, and the nodes' keys."""
        groups, settings, keys = self.heads(self.project(hidden, norm), borrowed)
        mixed, entry = packed_attention(
            groups,
            cache,
            block,
            pending,
            settings,
            rotation=rotations[0],
            sink_rotation=rotations[1],
        )
        return self.finish(mixed, hidden, norm, residual), None if borrowed else entry, keys

    def project(self, hidden: Array, norm: Normalisation | None) -> Array:
        """The product before attention: `[B, N, num_kv_heads, parts, head_dim]`."""
        shape = (*hidden.shape[:2], self.num_kv_heads, -1, self.head_dim)
        return self.qkv(hidden, norm=norm).reshape(shape)

    def heads(
        self, projected: Array, borrowed: SharedKeys | None
    ) -> tuple[Array, HeadSettings, SharedKeys]:
        """Attention's groups and settings, and the keys for later layers to borrow."""
        groups, keys = self._prepare(projected, borrowed)
        settings = HeadSettings(
            self.scale,
            self._fused(self.query_norm),
            keys.key_norm,
            sink_logits=None if self.sink_logits is None else self.sink_logits[...],
        )
        return groups, settings, keys

    def finish(
        self, mixed: Array, hidden: Array, norm: Normalisation | None, residual: Array | None
    ) -> Array:
        """`residual` plus the product after attention, whose output is `mixed`."""
        mixed = mixed.reshape(*hidden.shape[:2], -1)
        if self.gate is not None:
            mixed *= rounded(jax.nn.sigmoid(self.gate(hidden, norm=norm)))
        return self.output(mixed, residual=residual)

    def _prepare(self, groups: Array, borrowed: SharedKeys | None) -> tuple[Array, SharedKeys]:
        """Whole groups, with those norms applied that attention cannot take in."""
        if borrowed:
            queries = self._norm_across_heads(self.query_norm, groups)
            return jnp.concatenate([queries, borrowed.pairs], axis=3), borrowed
        if self.across_heads or self.value_eps:
            queries, key, value = groups[..., :-2, :], groups[..., -2:-1, :], groups[..., -1:, :]
            if self.value_eps:
                ones = jnp.ones(self.head_dim, value.dtype)
                value = normalise(value, Normalisation(ones, eps=self.value_eps))
            queries = self._norm_across_heads(self.query_norm, queries)
            key = self._norm_across_heads(self.key_norm, key)
            groups = jnp.concatenate([queries, key, value], axis=3)
        return groups, SharedKeys(groups[..., -2:, :], self._fused(self.key_norm))

    def _fused(self, norm: Norm | None) -> Normalisation | None:
        """`norm` for attention to apply, which it can only do head by head."""
        return None if norm is None or self.across_heads else norm.fused()

    def _norm_across_heads(self, norm: Norm | None, heads: Array) -> Array:
        if norm is None or not self.across_heads:
            return heads
        return norm(heads.reshape(*heads.shape[:2], -1)).reshape(heads.shape)
