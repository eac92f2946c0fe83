"""The choice of each row's experts, and the sum of their outputs. A warp takes a row."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, from_key, to_key
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.matrix.rounding import along, exp2, fma, reciprocal
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import WARPS

_MIXED_COLUMNS = 256  # Of one block.

Terms = Sequence[tuple[Ref, Ref]]


def route(scores: Array, count: int, renormalise: bool) -> tuple[Array, Array]:
    """The softmax of each row's best `count` scores, and their indices. Ties go to the lower one.

    Args:
        renormalise: Whether the softmax is over those scores alone, and not over all.
    """
    num_rows, experts = scores.shape

    def body(place: Place, source: Ref, results: tuple[Ref, Ref]) -> None:
        rows = place.row * WARPS + simt.iota(WARPS)
        values = load_rows(source, rows, Columns(0, experts))
        ids = simt.iota(values.shape, 1)
        # As integers even NaNs have an order, so every row chooses experts that exist.
        gone = simt.full(ids.shape, jnp.iinfo(jnp.int32).min, jnp.int32)
        keys, best, chosen = jnp.where(ids < experts, to_key(values), gone), [], []
        for _ in range(count):
            top = keys.max(axis=1)
            index = jnp.where(keys == along(top, keys), ids, ids + experts).min(axis=1)
            keys = jnp.where(ids == along(index, ids), gone, keys)
            best.append(from_key(top))
            chosen.append(index)

        def weigh(score: Array) -> Array:
            return exp2((score - along(best[0], score)) * LOG2_E)

        weights = [weigh(score) for score in best]
        if renormalise:
            total = functools.reduce(operator.add, weights)
        else:
            total = jnp.where(ids < experts, weigh(values), 0).sum(axis=1)
        scale = reciprocal(total)
        for rank, (weight, index) in enumerate(zip(weights, chosen, strict=True)):
            for ref, result in zip(results, (weight * scale, index), strict=True):
                simt.scatter(ref, rows * count + rank, result, rows < num_rows)

    shapes = tuple(jax.ShapeDtypeStruct((num_rows, count), each) for each in ("float32", "int32"))
    return launch_in_layer(body, scores, shapes, name="route", rows=-(-num_rows // WARPS))


def mix(terms: Terms, residual: Array | None, dtype: jnp.dtype) -> Array:
    """Each row's weighted sum of its experts' outputs, in their order, and then plus `residual`.

    Args:
        terms: Pairs of float32 shares `[R, K]` and outputs `[R * K, size]`. `K` may differ.
    """
    num_rows, size = len(terms[0][0]), terms[0][1].shape[1]
    parts = -(-size // _MIXED_COLUMNS)

    def body(place: Place, operands: tuple[Terms, Ref | None], result: Ref) -> None:
        (terms, residual), (block, part) = operands, divide(place.row, parts)
        rows = block * WARPS + simt.iota(WARPS)
        columns = Columns(part * _MIXED_COLUMNS, _MIXED_COLUMNS)
        loaded = []  # All loads start before the first sum waits for one.
        for shares, outputs in terms:
            for rank in range(shares.shape[1]):
                choices = rows * shares.shape[1] + rank
                share = simt.gather(shares, choices, rows < num_rows)
                loaded.append((share, load_rows(outputs, choices, columns)))
        total = simt.full((WARPS, _MIXED_COLUMNS), 0, jnp.float32)
        for share, values in loaded:
            total = fma(values.astype(jnp.float32), along(share, values), total)
        if residual is not None:
            total += load_rows(residual, rows, columns).astype(jnp.float32)
        store_rows(result, rows, columns, total)

    shape, blocks = jax.ShapeDtypeStruct((num_rows, size), dtype), -(-num_rows // WARPS) * parts
    return launch_in_layer(body, (terms, residual), shape, name="mix", rows=blocks)
