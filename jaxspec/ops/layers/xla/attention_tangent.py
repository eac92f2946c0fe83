"""Attention's derivative in a training pass, given the output that the kernel made.

With weights `P` and scores `S`, the output `O = P V` moves by `(P * dS) V + P dV - sum(P * dS) O`.
So only `P` is computed again, and all products, the transposed ones too, have 16-bit operands.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.ops.layers.operands import Attended, AttentionInputs, HeadSettings, Nodes, WindowRule
from jaxspec.ops.layers.xla.attention import (
    attend,
    by_head,
    group,
    masked,
    prepare,
    scaled,
    sink_scores,
    ungroup,
)
from jaxspec.ops.layers.xla.linear import contract

_Inputs = tuple[AttentionInputs, HeadSettings]


def attention_tangent(
    at: _Inputs, along: _Inputs, result: Attended, *, window: WindowRule | None
) -> Attended:
    """The tangent of `result`. With a cache or pending nodes, XLA's attention gives it."""
    operands, settings = at
    if operands.keys.size or (operands.pending and operands.pending.keys.size):
        return jax.jvp(functools.partial(attend, window=window), at, along)[1]
    (_, count, heads, *_), dtype = operands.groups.shape, operands.keys.dtype
    visible, positions = operands.block.mask, operands.block.positions
    if window:
        visible &= window.reaches(positions[..., None], positions[:, None])

    def inputs(operands: AttentionInputs, settings: HeadSettings) -> tuple[Array, ...]:
        query, _, key, value = prepare(operands, settings)
        logits = settings.sink_logits
        sinks = jnp.float32(-jnp.inf) if logits is None else sink_scores(logits, heads, count)
        return group(query, heads), *by_head(Nodes(key, value, None)), sinks, key, value

    (queries, keys, values, sinks, *_), moved = jax.jvp(inputs, at, along)
    moved_queries, moved_keys, moved_values, moved_sinks, *moved_nodes = moved

    score = functools.partial(contract, "bhrd,bhkd->bhrk")
    moved_products = score(moved_queries, keys, dtype) + score(queries, moved_keys, dtype)
    scores, moved_scores = jax.jvp(
        functools.partial(scaled, settings=settings),
        (score(queries, keys),),
        (moved_products.astype(jnp.float32),),
    )
    weights, sink_weights = _softmax(masked(scores, visible, count), sinks)
    weights = weights.astype(dtype)

    shifts, mix = weights * moved_scores, functools.partial(contract, "bhrk,bhkd->bhrd")
    shift = shifts.sum(axis=-1, keepdims=True) + sink_weights * moved_sinks
    mixed = mix(shifts, values, dtype) + mix(weights, moved_values, dtype)
    moved_output = ungroup(mixed - shift * group(result.output, heads), count)
    return Attended(moved_output.astype(result.output.dtype), *moved_nodes)


def _softmax(scores: Array, sinks: Array) -> tuple[Array, Array]:
    """The weights of the keys, and of the sinks. A node that sees nothing has none."""
    peak = scores.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
    peak = jax.lax.stop_gradient(jnp.maximum(peak, sinks))
    weights, sink_weights = jnp.exp(scores - peak), jnp.exp(sinks - peak)
    total = weights.sum(axis=-1, keepdims=True) + sink_weights
    total = jnp.where(total == 0, 1, total)
    return weights / total, sink_weights / total
