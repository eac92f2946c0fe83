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


def route(
    scores: Array, in_use: Array | None, count: int, renormalise: bool
) -> tuple[Array, Array]:
    """The softmax of each row's best `count` scores, and their indices. Ties go to the lower one.

    Args:
        in_use: Any other row takes the scores of a neighbour in use, and so adds no expert.
        renormalise: Whether the softmax is over those scores alone, and not over all.
    """
    num_rows, experts = scores.shape
    stand_ins = None if in_use is None or num_rows == 1 else _nearest(in_use)

    def body(place: Place, operands: tuple[Ref, Ref | None], results: tuple[Ref, Ref]) -> None:
        (scores, stand_ins), rows = operands, place.row * WARPS + simt.iota(WARPS)
        sources = rows if stand_ins is None else simt.gather(stand_ins, rows, rows < num_rows)
        values = load_rows(scores, sources, Columns(0, experts))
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
    blocks = -(-num_rows // WARPS)
    return launch_in_layer(body, (scores, stand_ins), shapes, name="route", rows=blocks)


def _nearest(in_use: Array) -> Array:
    """For each row, the last in use up to it, or else the first in use."""
    own = jnp.where(in_use, jnp.arange(len(in_use)), in_use.argmax())
    return jax.lax.cummax(own).astype(jnp.int32)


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
