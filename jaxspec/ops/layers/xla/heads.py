"""Lays a layer's queries, keys and values out for attention's products, and back."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.ops.layers.operands import AttentionInputs, HeadSettings, Nodes
from jaxspec.ops.layers.parts import Rotation


def prepare(
    operands: AttentionInputs, settings: HeadSettings
) -> tuple[Array, Array | None, Array, Array]:
    """The query, the query against sink tokens, the key and the value, normalised and rotated."""
    groups, rotation, for_sinks = operands[:3]
    batch, count, heads, parts, head_dim = groups.shape
    query = groups[..., :-2, :].reshape(batch, count, heads * (parts - 2), head_dim)
    key, value = groups[..., -2, :], groups[..., -1, :]
    if settings.query_norm is not None:
        query = settings.query_norm.apply(query)
    if settings.key_norm is not None:
        key = settings.key_norm.apply(key)
    sink_query = for_sinks.apply(query) if isinstance(for_sinks, Rotation) else for_sinks
    if rotation is not None:
        query, key = rotation.apply(query), rotation.apply(key)
    return query, sink_query, key.astype(operands.keys.dtype), value.astype(operands.values.dtype)


def group(query: Array, num_kv_heads: int) -> Array:
    """`[B, N, heads, D]` as `[B, num_kv_heads, R, D]`, with `R` running over heads, then nodes."""
    return query.swapaxes(1, 2).reshape(len(query), num_kv_heads, -1, query.shape[-1])


def by_head(nodes: Nodes) -> tuple[Array, Array]:
    """Keys and values `[B, H, N, D]`."""
    keys, values = nodes.keys.swapaxes(1, 2), nodes.values.swapaxes(1, 2)
    # 0 * NaN is NaN, so a bad value's damage moves to its key, where the mask can stop it.
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def ungroup(rows: Array, num_nodes: int) -> Array:
    """Undoes `group`."""
    return rows.reshape(len(rows), -1, num_nodes, rows.shape[-1]).swapaxes(1, 2)


def scaled(products: Array, settings: HeadSettings) -> Array:
    """The scores for products of queries and keys."""
    scores, cap = products * settings.scale, settings.logit_cap
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def masked(scores: Array, visible: Array, num_nodes: int) -> Array:
    """`[B, H, R, K]`, with -inf where `visible`, `[B, #N, K]`, hides a key from a node."""
    by_node = scores.reshape(*scores.shape[:2], -1, num_nodes, scores.shape[-1])
    return jnp.where(visible[:, None, None], by_node, -jnp.inf).reshape(scores.shape)


def sink_scores(logits: Array, num_kv_heads: int, num_nodes: int) -> Array:
    """`[H, R, 1]`, from one for each head."""
    return jnp.repeat(logits.astype(jnp.float32), num_nodes).reshape(num_kv_heads, -1, 1)
