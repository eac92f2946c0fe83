"""Attention of a block of tree nodes to the cache, to pending nodes and to one another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.model import Block
from jaxspec.models.kv_cache import LayerCache, PendingKV
from jaxspec.models.matmul import contract

# A longer cache is read in chunks, and only as far as it is filled. On an accelerator each turn of
# that loop waits for the host, so there a chunk must be large to be worth it.
_CPU_CHUNK = 256
_ACCELERATOR_CHUNK = 4096


class _Softmax(NamedTuple):
    """Attention to some of the keys, in a form that more keys can join. `[B, H, G, N, ...]`."""

    peak: Array
    total: Array
    weighted: Array


def tree_attention(
    query: Array,
    key: Array,
    value: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None = None,
    *,
    scale: float | None = None,
    sink_query: Array | None = None,
) -> tuple[Array, PendingKV]:
    """One layer's attention. It reads the cache and writes nothing.

    Args:
        query: `[B, N, num_heads, head_dim]`, with any rotary encoding applied.
        key: `[B, N, num_kv_heads, head_dim]`, likewise. Each head serves a run of query heads.
        value: The same shape as `key`.
        cache: `KVCache.layer(index)`.
        block: The nodes' positions and mask.
        pending: This layer's pending nodes, if the mask has columns for any.
        scale: Multiplies the scores; `head_dim ** -0.5` by default.
        sink_query: Stands in for `query` against sink tokens. A rotary model passes the query
            rotated to `minimum(position, window - 1)`, which closes the gap after the sinks.

    Returns:
        The output, shaped like `query`, and this layer's entry of `ModelOutput.pending`.
    """
    _check_shapes(query, key, value, cache, block, pending)
    batch, count, _, head_dim = query.shape
    window = cache.window
    own = PendingKV(
        key.astype(cache.keys.dtype),
        value.astype(cache.values.dtype),
        block.positions if window else None,
    )
    nodes = own
    if pending is not None:
        nodes = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), pending, own)
    keys, values = _quarantine(nodes.keys.swapaxes(1, 2), nodes.values.swapaxes(1, 2))
    scale = head_dim**-0.5 if scale is None else scale

    def score(query: Array, keys: Array) -> Array:
        grouped = query.reshape(batch, count, keys.shape[1], -1, head_dim)
        return contract("bnhgd,bhkd->bhgnk", grouped, keys) * scale

    def attend(keys: Array, values: Array, visible: Array, positions: Any, sinks: int) -> _Softmax:
        """Attention to keys at `positions`, of which only the first `sinks` can be sinks."""
        scores = score(query, keys)
        if window:
            visible &= window.reaches(block.positions[..., None], positions[:, None])
        if window and window.sinks and sink_query is not None:
            is_sink = positions[:, None, None, None, :sinks] < window.sinks
            leading = jnp.where(is_sink, score(sink_query, keys[:, :, :sinks]), scores[..., :sinks])
            scores = scores.at[..., :sinks].set(leading)
        return _softmax(scores, values, visible[:, None, None])

    size = cache.keys.shape[2]
    chunk = min(size, _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK)

    def add_chunk(index: Any, seen: _Softmax) -> _Softmax:
        start = jnp.minimum(index * chunk, size - chunk)  # The last chunk may overlap.
        slots = start + jnp.arange(chunk)
        lengths = cache.lengths[:, None]
        filled = (slots >= index * chunk) & (slots < lengths)
        positions = window.position(slots, lengths) if window else None
        keys, values = (
            jax.lax.dynamic_slice_in_dim(stored, start, chunk, axis=2)
            for stored in (cache.keys, cache.values)
        )
        sinks = window.sinks if window else 0
        return _join(seen, attend(keys, values, filled[:, None], positions, sinks))

    seen = attend(keys, values, block.mask, nodes.positions, keys.shape[2])
    if size > chunk:
        in_use = jnp.minimum(cache.lengths.max(), size)
        seen = jax.lax.fori_loop(0, -(-in_use // chunk), add_chunk, seen)
    elif size:
        seen = add_chunk(0, seen)
    output = seen.weighted / jnp.maximum(seen.total, 1)  # Below 1 only if a node sees nothing.
    return output.transpose(0, 3, 1, 2, 4).reshape(query.shape).astype(query.dtype), own


def _softmax(scores: Array, values: Array, visible: Array) -> _Softmax:
    scores = jnp.where(visible, scores, -jnp.inf)
    peak = scores.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
    peak = jax.lax.stop_gradient(peak)
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return _Softmax(peak, total, contract("bhgnk,bhkd->bhgnd", weights, values))


def _join(first: _Softmax, second: _Softmax) -> _Softmax:
    peak = jnp.maximum(first.peak, second.peak)
    a, b = jnp.exp(first.peak - peak), jnp.exp(second.peak - peak)
    return _Softmax(
        peak, a * first.total + b * second.total, a * first.weighted + b * second.weighted
    )


def _quarantine(keys: Array, values: Array) -> tuple[Array, Array]:
    """Moves a non-finite value's damage to its key, where the mask can stop it: 0 * NaN is NaN."""
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def _check_shapes(
    query: Array,
    key: Array,
    value: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None,
) -> None:
    batch, heads, _, head_dim = cache.keys.shape
    count = block.tokens.shape[1]
    wanted = (batch, count, heads, head_dim)
    for name, array in {"key": key, "value": value}.items():
        if array.shape != wanted:
            raise ValueError(
                f"{name} must have shape [B, N, num_kv_heads, head_dim] = {wanted}; "
                f"got {array.shape}"
            )
    if query.shape[:2] + query.shape[3:] != (batch, count, head_dim) or query.shape[2] % heads:
        raise ValueError(
            f"query must have shape ({batch}, {count}, a multiple of {heads}, {head_dim}); "
            f"got {query.shape}"
        )
    columns = count + (0 if pending is None else pending.keys.shape[1])
    if block.mask.shape[2] != columns:
        raise ValueError(
            f"block.mask must have a column for each pending node and each node, {columns}; "
            f"got {block.mask.shape[2]}"
        )
