"""Checks attention's arguments, and runs the kernel or its twin."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.model import Block
from jaxspec.models.attention.operands import Operands, by_head, group, ungroup
from jaxspec.models.attention.xla import attend_in_xla
from jaxspec.models.kv_cache import LayerCache, PendingKV
from jaxspec.ops.attention import attend, takes_kernel, with_twin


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
    backend: Any = "auto",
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
        backend: `"auto"`, `"xla"` or `"pallas"`. The kernel takes a 16-bit cache without a window,
            with a `head_dim` of 64 or 128, on one device.

    Returns:
        The output, shaped like `query`, and this layer's entry of `ModelOutput.pending`.
    """
    _check_shapes(query, key, value, cache, block, pending)
    window = cache.window
    own = PendingKV(
        key.astype(cache.keys.dtype),
        value.astype(cache.values.dtype),
        block.positions if window else None,
    )
    factor = float(query.shape[-1] ** -0.5 if scale is None else scale)
    run = functools.partial(attend_in_xla, scale=factor)
    if takes_kernel(backend, query, cache.keys, window is not None):
        run = with_twin(functools.partial(_attend_by_kernel, scale=factor), run, backend)
    return run(Operands(query, sink_query, own, pending, cache, block)), own


def _attend_by_kernel(operands: Operands, scale: float) -> Array:
    query, cache, nodes = operands.query, operands.cache, operands.nodes()
    heads = cache.keys.shape[1]
    output = attend(
        group(query, heads).astype(cache.keys.dtype),
        by_head(nodes),
        jnp.tile(operands.block.mask, (1, query.shape[2] // heads, 1)),
        (cache.keys, cache.values),
        cache.lengths,
        scale,
    )
    return ungroup(output, query.shape).astype(query.dtype)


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
