"""The model's kernels, with the signatures of their XLA implementations."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.ops.layers.operands import (
    Attended,
    AttentionInputs,
    HeadSettings,
    PackedPages,
    WindowRule,
)
from jaxspec.ops.layers.parts import Normalisation, Projection, Stream
from pallas_kernels.layers import append as cache
from pallas_kernels.layers import norm
from pallas_kernels.layers.attention import heads
from pallas_kernels.layers.attention import kernel as attention
from pallas_kernels.layers.attention.tiles import AttentionOperands, KeysAndValues, PageTable
from pallas_kernels.layers.linear import kernel as product


def linear(
    stream: Stream,
    projection: Projection,
    *,
    dtype: DTypeLike,
    with_products: bool,
) -> list[Array]:
    (inputs, residual), bias, parts = stream, projection.bias, 2 if projection.gated else 1
    operands = product.LinearOperands(
        _flat(inputs).astype(projection.weight.dtype),
        projection.weight,
        projection.norm and _norm(projection.norm),
        None if bias is None else bias.reshape(-1, parts).T,
        None if residual is None else _flat(residual),
    )
    options = {"activation": projection.activation, "gated": projection.gated}
    outputs, *products = product.linear(
        operands, **options, dtype=jnp.dtype(dtype), with_products=with_products
    )
    results = [outputs, jnp.stack(products, axis=-1)] if products else [outputs]
    return [result.reshape(*inputs.shape[:-1], -1) for result in results]


def normalise(inputs: Array, normalisation: Normalisation) -> Array:
    return norm.normalise(_flat(inputs), _norm(normalisation)).reshape(inputs.shape)


def attend(
    operands: AttentionInputs, settings: HeadSettings, *, window: WindowRule | None
) -> Attended:
    groups, rotation, _, pending, keys, values, lengths, block, pages = operands
    batch, nodes, num_heads, parts, head_dim = groups.shape
    scoring = attention.Scoring(settings.scale, settings.logit_cap, window.size if window else None)

    def by_row(array: Array) -> Array:
        return array.astype(keys.dtype).reshape(batch, -1, head_dim)

    def table(angles: Array) -> Array:
        return jnp.broadcast_to(angles[:, :, 0], (batch, nodes, angles.shape[-1]))

    projected = heads.Projected(
        by_row(groups),
        settings.query_norm and _norm(settings.query_norm),
        settings.key_norm and _norm(settings.key_norm),
        rotation and (table(rotation.cos), table(rotation.sin)),
    )
    sinks, earlier = settings.sink_logits, None
    if pending is not None and pending.keys.size:
        earlier = KeysAndValues(by_row(pending.keys), by_row(pending.values))
    given = AttentionOperands(
        projected,
        earlier,
        KeysAndValues(keys, values) if keys.size else None,
        lengths.astype(jnp.int32),
        pages
        and PageTable(pages.table.astype(jnp.int32), pages.size, isinstance(pages, PackedPages)),
        None if sinks is None else sinks.astype(jnp.float32) * (1 / scoring.unit),
    )
    shape = heads.HeadShape(nodes, num_heads, parts - 2, head_dim)
    results = attention.attend(given, block.mask, shape, scoring)
    output, *own = (result.reshape(batch, nodes, -1, head_dim) for result in results)
    return Attended(output.astype(groups.dtype), *own)


def append(rows: tuple[Sequence[Array], Sequence[Array], Array, Array]) -> list[Array]:
    stored, fresh, nodes, slots = rows
    nodes = jnp.clip(nodes, 0, fresh[0].shape[1] - 1).astype(jnp.int32)
    fresh = [array.astype(stored[0].dtype) for array in fresh]
    return cache.append(stored, fresh, nodes, slots.astype(jnp.int32))


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _norm(given: Normalisation) -> norm.FusedNorm:
    bias = None if given.bias is None else given.bias[None]
    return norm.FusedNorm(given.weight[None], bias, given.eps, given.offset)
