"""Attention of a block of tree nodes to the cache, to pending nodes and to one another."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.checks import positive
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.model import Block
from jaxspec.core.types import Backend, FloatLike
from jaxspec.models.caches.kv_cache import LayerCache, PendingKV
from jaxspec.ops.backend import check_backend
from jaxspec.ops.layers.attention import attend
from jaxspec.ops.layers.operands import AttentionInputs, HeadSettings, Nodes
from jaxspec.ops.layers.parts import Rotation


@standard_promotion
def tree_attention(
    query: Array,
    key: Array,
    value: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None = None,
    *,
    scale: FloatLike | None = None,
    sink_query: Array | None = None,
    backend: Backend = "auto",
    logit_cap: FloatLike | None = None,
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
        backend: `"auto"`, `"xla"` or `"pallas"`. The kernel takes a 16-bit cache without sink
            tokens, and a `head_dim` up to 256 that 8 divides, or of 512. On it, a node's bits
            depend only on its query and on the keys and values that it sees. Inside a call such
            as `generate(backend="xla")`, `"auto"` means `"xla"`.
        logit_cap: If given, scaled scores become `logit_cap * tanh(score / logit_cap)`.

    Returns:
        The output, shaped like `query`, and this layer's entry of `ModelOutput.pending`.
    """
    check_backend(backend)
    _check_shapes(query, key, value, cache, block, pending)
    settings = HeadSettings(
        float(query.shape[-1] ** -0.5 if scale is None else scale),
        logit_cap=None if logit_cap is None else positive("logit_cap", logit_cap),
    )
    return _pack_and_attend(query, key, value, cache, block, pending, settings, sink_query, backend)


@jit_on_mesh(["key", "query"], static_argnames="backend", inline=True)
def _pack_and_attend(
    query: Array,
    key: Array,
    value: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None,
    settings: HeadSettings,
    sink_query: Array | None,
    backend: Backend,
) -> tuple[Array, PendingKV]:
    queries = query.reshape(*key.shape[:3], query.shape[2] // key.shape[2], key.shape[3])
    parts = [queries, key[..., None, :], value[..., None, :]]
    groups = jnp.concatenate(parts, axis=3)
    output, own = packed_attention(
        groups, cache, block, pending, settings, sink_rotation=sink_query, backend=backend
    )
    return output.astype(query.dtype), own


def packed_attention(
    groups: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None,
    settings: HeadSettings,
    *,
    rotation: Rotation | None = None,
    sink_rotation: Rotation | Array | None = None,
    backend: Backend = "auto",
) -> tuple[Array, PendingKV]:
    """`tree_attention` on a projection as it comes, with its norms and rotation still to apply.

    Args:
        groups: `[B, N, num_kv_heads, G + 2, head_dim]`: a group's queries, its key and its value.
        sink_rotation: Makes the query against sink tokens, or is that query.
    """
    nodes = None if pending is None else Nodes(**vars(pending))
    stored = cache.keys, cache.values, cache.lengths
    operands = AttentionInputs(groups, rotation, sink_rotation, nodes, *stored, block, cache.pages)
    settings = replace(settings, int8=cache.int8)
    output, keys, values = attend(operands, settings, window=cache.window, backend=backend)
    return output, PendingKV(keys, values, block.positions if cache.window else None)


def _check_shapes(
    query: Array,
    key: Array,
    value: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None,
) -> None:
    rows, heads, _, head_dim = cache.keys.shape
    batch = rows if cache.pages is None else len(cache.pages.table)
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
