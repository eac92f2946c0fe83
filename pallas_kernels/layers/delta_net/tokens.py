"""The work on each token alone, before the recurrence and after it. A warp takes a row."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.matrix.rounding import ACTIVATIONS, along, exp2, fma, reciprocal, sigmoid
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.layers.norm import FusedNorm
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import WARPS


class DeltaShape(NamedTuple):
    """The shape of a batch's state."""

    batch: int
    heads: int
    group: int
    key_dim: int
    value_dim: int

    @property
    def values(self) -> int:
        """The columns of a key head's values."""
        return self.group * self.value_dim

    @property
    def channels(self) -> int:
        """The columns of a projected row that are convolved: a query, a key and the values."""
        return 2 * self.key_dim + self.values


class Tokens(NamedTuple):
    """What the recurrence takes, in float32. Arrays, or inside a kernel their refs."""

    queries: Ref
    keys: Ref
    values: Ref
    log_decays: Ref  # One for each value head.
    strengths: Ref


class Projected(NamedTuple):
    """Arrays, or inside the kernel their refs."""

    rows: Ref  # The channels, then the outputs' gates, the strengths and the time steps.
    earlier: Ref  # `[B * E * H, channels]`: those of the tokens before the nodes.
    taps: Ref  # `[B * N, size]`: the tokens that a node convolves, counting the earlier ones first.
    convolution: Ref  # `[H * channels, size]`
    log_rate: Ref  # `[H, G]`
    step_bias: Ref


def prepare(projected: Projected, shape: DeltaShape, activation: str, unit_eps: float) -> Tokens:
    """Convolves the channels, scales queries and keys to length 1, and computes the two gates."""
    (count, _), size = projected.rows.shape, projected.taps.shape[1]
    nodes, earlier = (len(each) // (shape.batch * shape.heads) for each in projected[:2])

    def body(place: Place, refs: Projected, into: Tokens) -> None:
        rows = place.row * WARPS + simt.iota(WARPS)
        node, head = divide(rows, shape.heads)
        (row, _), nowhere = divide(node, nodes), simt.full(rows.shape, -1, jnp.int32)
        sources = []
        for tap in range(size):
            token = simt.gather(refs.taps, node * size + tap, rows < count)
            old = jnp.where(token < earlier, (row * earlier + token) * shape.heads + head, nowhere)
            new = (row * nodes + token - earlier) * shape.heads + head
            sources.append((old, jnp.where(token < earlier, nowhere, new)))

        def convolved(columns: Columns) -> Array:
            total = simt.full((WARPS, columns.width(WARPS)), 0, jnp.float32)
            offsets = simt.iota(total.shape, 1)
            first = (along(head, total) * shape.channels + columns.start + offsets) * size
            for tap, (old, new) in enumerate(sources):  # One of the two reads as 0.
                inputs = _read(refs.earlier, old, columns) + _read(refs.rows, new, columns)
                weights = simt.gather(refs.convolution, first + tap, offsets < columns.size)
                total = fma(inputs, weights.astype(jnp.float32), total)
            return ACTIVATIONS[activation](total)

        def unit(vectors: Array) -> Array:
            factor = lax.rsqrt(fma(vectors, vectors, 0).sum(axis=1) + unit_eps)
            return vectors * along(factor, vectors)

        key, heads = Columns(0, shape.key_dim), Columns(0, shape.group)
        after_gates = shape.channels + shape.values
        strengths, steps = (
            _read(refs.rows, rows, heads._replace(start=after_gates + index * shape.group))
            for index in range(2)
        )
        rate = exp2(_read(refs.log_rate, head, heads) * LOG2_E)
        writes = [
            (into.queries, key, unit(convolved(key)) * shape.key_dim**-0.5),
            (into.keys, key, unit(convolved(key._replace(start=shape.key_dim)))),
            (into.log_decays, heads, -rate * _softplus(steps + _read(refs.step_bias, head, heads))),
            (into.strengths, heads, sigmoid(strengths)),
        ]
        for start in range(0, shape.values, shape.value_dim):
            values = convolved(Columns(2 * shape.key_dim + start, shape.value_dim))
            writes.append((into.values, Columns(start, shape.value_dim), values))
        for ref, columns, values in writes:  # No load may pass a store, so these come last.
            store_rows(ref, rows, columns, values)

    widths = shape.key_dim, shape.key_dim, shape.values, shape.group, shape.group
    shapes = Tokens(*(jax.ShapeDtypeStruct((count, width), jnp.float32) for width in widths))
    return launch_in_layer(body, projected, shapes, name="convolve", rows=-(-count // WARPS))


def gate(outputs: Array, projected: Array, norm: FusedNorm, shape: DeltaShape) -> Array:
    """The norm of each value head's outputs, times the SiLU of its gates in `projected`."""

    def body(place: Place, refs: tuple[Ref, Ref, FusedNorm], into: Ref) -> None:
        (outputs, projected, norm), (block, member) = refs, divide(place.row, shape.group)
        rows, whole = block * WARPS + simt.iota(WARPS), Columns(0, shape.value_dim)
        own = whole._replace(start=member * shape.value_dim)
        values = _read(outputs, rows, own)
        gates = _read(projected, rows, own._replace(start=shape.channels + own.start))
        normalised = norm.of(lambda _: values, [whole])(whole)
        store_rows(into, rows, own, normalised * ACTIVATIONS["silu"](gates))

    result, blocks = jax.ShapeDtypeStruct(outputs.shape, outputs.dtype), -(-len(outputs) // WARPS)
    operands = outputs, projected, norm
    return launch_in_layer(body, operands, result, name="gate", rows=blocks * shape.group)


def _read(ref: Ref, rows: Array, columns: Columns) -> Array:
    return load_rows(ref, rows, columns).astype(jnp.float32)


def _softplus(x: Array) -> Array:
    """Takes `log(1 + t)` as the series of `2 * atanh(t / (2 + t))`, which keeps a small `t`."""
    small = exp2(-jnp.abs(x) * LOG2_E)
    ratio = small * reciprocal(2 + small)
    square = ratio * ratio
    terms = (2 / power for power in range(11, 0, -2))
    series = functools.reduce(lambda total, term: fma(square, total, term), terms, 2 / 13)
    return fma(ratio, series, jnp.maximum(x, 0))
