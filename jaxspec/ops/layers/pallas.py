"""The model's kernels, with the signatures of their XLA implementations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.jax_utils.rows import flatten_rows, unflatten_rows
from jaxspec.core.model import PaddedBlock
from jaxspec.core.packing import Packing
from jaxspec.ops.layers.int8_heads import Stored
from jaxspec.ops.layers.operands import (
    Attended,
    AttentionInputs,
    HeadSettings,
    PackedPages,
    WindowRule,
)
from jaxspec.ops.layers.parts import Normalisation, Projection, Stream
from jaxspec.ops.layers.quantized import Quantized
from jaxspec.ops.layers.xla.attention_backward import Prepared
from jaxspec.ops.layers.xla.delta_net import (
    UNIT_EPS,
    DeltaBacklog,
    DeltaNetInputs,
    DeltaNetOutputs,
    DeltaNetWeights,
)
from jaxspec.ops.layers.xla.delta_rule import Writes
from pallas_kernels.layers import append as appending
from pallas_kernels.layers import norm
from pallas_kernels.layers.attention import heads
from pallas_kernels.layers.attention import kernel as attention
from pallas_kernels.layers.attention.tiles import AttentionOperands, KeysAndValues, PageTable
from pallas_kernels.layers.attention_backward import kernel as backward
from pallas_kernels.layers.delta_net import kernel as recurrence
from pallas_kernels.layers.delta_net import tokens
from pallas_kernels.layers.experts import product as grouped
from pallas_kernels.layers.experts import routing
from pallas_kernels.layers.linear import kernel as product
from pallas_kernels.layers.linear.operands import Adapter, LinearOperands, Scales


def linear(
    stream: Stream,
    projection: Projection,
    *,
    dtype: DTypeLike,
    with_products: bool,
) -> list[Array]:
    options = {"activation": projection.activation, "gated": projection.gated}
    outputs, *products = product.linear(
        _operands(stream, projection),
        **options,
        dtype=jnp.dtype(dtype),
        with_products=with_products,
    )
    results = [outputs, jnp.stack(products, axis=-1)] if products else [outputs]
    return [result.reshape(*stream.inputs.shape[:-1], -1) for result in results]


def grouped_linear(rows: tuple[Stream, Array], experts: Projection, *, dtype: DTypeLike) -> Array:
    stream, chosen = rows
    outputs = grouped.grouped_linear(
        _operands(stream, experts),
        _flat(chosen).astype(jnp.int32),
        activation=experts.activation,
        gated=experts.gated,
        dtype=jnp.dtype(dtype),
    )
    return outputs.reshape(*chosen.shape, -1)


def route(
    scores: Array, in_use: Array | None, *, count: int, renormalise: bool
) -> tuple[Array, Array]:
    in_use = None if in_use is None else in_use.ravel()
    shares, chosen = routing.route(_flat(scores), in_use, count, renormalise)
    return shares.reshape(*scores.shape[:-1], count), chosen.reshape(*scores.shape[:-1], count)


def mix(terms: list[tuple[Array, Array]], residual: Array | None, *, dtype: DTypeLike) -> Array:
    flat_terms, flat_residual = jax.tree.map(_flat, (terms, residual))
    total = routing.mix(flat_terms, flat_residual, jnp.dtype(dtype))
    return total.reshape(*terms[0][0].shape[:-1], -1)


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
    cache, *scales = map(KeysAndValues, *map(jax.tree.leaves, (keys, values)))
    given = AttentionOperands(
        projected,
        earlier,
        cache if keys.size else None,
        lengths.astype(jnp.int32),
        pages
        and PageTable(pages.table.astype(jnp.int32), pages.size, isinstance(pages, PackedPages)),
        None if sinks is None else sinks.astype(jnp.float32) * (1 / scoring.unit),
        scales[0] if scales and keys.size else None,
    )
    shape = heads.HeadShape(nodes, num_heads, parts - 2, head_dim, settings.int8)
    in_use = block.in_use.any(axis=1) if isinstance(block, PaddedBlock) else jnp.ones(batch, bool)
    results = attention.attend(given, block.mask, in_use, shape, scoring)
    output, *own = (result.reshape(batch, nodes, -1, head_dim) for result in results)
    return Attended(output.astype(groups.dtype), *own)


def attention_backward(
    prepared: Prepared, output: Array, cotangent: Array, packing: Packing, scale: float
) -> Prepared:
    """The kernel takes all streams as one."""
    shape = streams, size = packing.tokens.shape
    ends = packing.ends + size * jnp.arange(streams)[:, None]
    heads = prepared.query, prepared.key, prepared.value
    given = flatten_rows((heads, output, cotangent, ends), shape)
    query, key, value = unflatten_rows(backward.attention_backward(*given, scale), shape)
    return Prepared(query, None, key, value, None)


def append(rows: tuple[Sequence[Stored], Sequence[Array], Array, Array]) -> list[Stored]:
    stored, fresh, nodes, slots = rows
    nodes = jnp.clip(nodes, 0, fresh[0].shape[1] - 1).astype(jnp.int32)
    fresh = [array.astype(stored[0].dtype) for array in fresh]
    arrays = [jax.tree.leaves(each) for each in stored]
    written = appending.append(arrays, fresh, nodes, slots.astype(jnp.int32))
    return jax.tree.structure(list(stored)).unflatten(jax.tree.leaves(written))


def delta_net(inputs: DeltaNetInputs, weights: DeltaNetWeights) -> DeltaNetOutputs:
    projected, earlier, matrices, pending, mask, backlog, counts = inputs
    taps = branches = before = None
    if mask is not None and mask.shape[2] > 1 and counts is None:
        taps = _flat(inputs.taps(weights.convolution.shape[1])).astype(jnp.int32)
        branches = recurrence.Branches.of(mask)
        before = _updates(pending) if pending and pending.keys.size else None
    arrays = weights.convolution, weights.log_rate[:, None], weights.step_bias[:, None]
    operands = recurrence.Operands(
        tokens.Tokens(_flat(projected), _flat(earlier), taps),
        tokens.Weights(*arrays, _norm(weights.norm), weights.activation, UNIT_EPS),
        branches,
        before,
        backlog and (_updates(backlog.writes), backlog.counts.astype(jnp.int32)),
        None if counts is None else counts.astype(jnp.int32),
    )
    (outputs, updates), after = recurrence.run(matrices, operands)
    by_head, writes = (*projected.shape[:3], -1), None
    outputs = outputs.reshape(*by_head, matrices.shape[4])
    if updates is not None:
        keys, corrections, log_decays = (each.reshape(by_head) for each in updates)
        writes = Writes(keys, corrections.reshape(outputs.shape), log_decays)
    return DeltaNetOutputs(outputs, writes, None if after is None else after[:, None])


def absorb(matrices: Array, backlog: DeltaBacklog) -> Array:
    return recurrence.absorb(matrices, _updates(backlog.writes), backlog.counts.astype(jnp.int32))


def _updates(writes: Writes) -> recurrence.Updates:
    parts = writes.keys, writes.corrections, writes.log_decays[..., None]
    return recurrence.Updates(*map(_flat, parts))


def _operands(stream: Stream, projection: Projection) -> LinearOperands:
    (inputs, residual), bias, parts = stream, projection.bias, 2 if projection.gated else 1
    weight, adapter = projection.weight, projection.adapter
    is_narrow = isinstance(weight, Quantized)
    return LinearOperands(
        _flat(inputs).astype(weight.dtype),
        weight.values if is_narrow else weight,
        projection.norm and _norm(projection.norm),
        None if bias is None else bias.reshape(*bias.shape[:-1], -1, parts).mT,
        None if residual is None else _flat(residual),
        Scales(weight.scales, weight.group) if is_narrow else None,
        adapter and Adapter(*adapter),
    )


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _norm(given: Normalisation) -> norm.FusedNorm:
    bias = None if given.bias is None else given.bias[None]
    return norm.FusedNorm(given.weight[None], bias, given.eps, given.offset)
