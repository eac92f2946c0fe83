"""The work on each token alone, before the recurrence and after it. A warp takes a token."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E
from pallas_kernels.launch import Place, divide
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
    def channels(self) -> int:
        """The columns of a projected row that are convolved: a query, a key and the values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def value_heads(self) -> int:
        """Over all rows."""
        return self.batch * self.heads * self.group


class Head(NamedTuple):
    """A block's row of the batch, its key head, and its value head among that one's."""

    shape: DeltaShape
    row: Array
    key_head: Array
    member: Array

    @classmethod
    def of(cls, place: Place, shape: DeltaShape) -> "Head":
        owner, member = divide(place.row, shape.group)
        return cls(shape, *divide(owner, shape.heads), member)

    def count(self, by_key_head: Ref) -> int:
        """The nodes of each row of the batch in such a matrix."""
        return by_key_head.shape[0] // (self.shape.batch * self.shape.heads)

    def key_row(self, nodes: Array, count: int) -> Array:
        """Where these of `count` nodes are, in a matrix with a row for each key head."""
        return (self.row * count + nodes) * self.shape.heads + self.key_head

    def value_row(self, nodes: Array, count: int) -> Array:
        return self.key_row(nodes, count) * self.shape.group + self.member

    @property
    def channels(self) -> tuple[Columns, Columns, Columns]:
        """Its query, key and value in a projected row."""
        *_, keys, values = self.shape
        own = Columns(2 * keys + self.member * values, values)
        return Columns(0, keys), Columns(keys, keys), own


class Tokens(NamedTuple):
    """Arrays, or inside the kernel their refs."""

    projected: Ref  # The channels, then the outputs' gates, the strengths and the time steps.
    earlier: Ref  # `[B * E * H, channels]`: those of the tokens before the nodes.
    # `[B * N, size]`: the tokens that a node convolves, the earlier ones counting first. None for
    # the latest, as in a chain.
    taps: Ref | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """Arrays, or inside the kernel their refs. `unit_eps` adds to a key's squared length."""

    convolution: Ref  # `[H * channels, size]`
    log_rate: Ref  # `[H * G, 1]`
    step_bias: Ref
    norm: FusedNorm
    activation: str = field(metadata={"static": True})
    unit_eps: float = field(metadata={"static": True})


class Stage(NamedTuple):
    """Shared memory for a chunk of tokens, a row to each, and for the convolution's weights."""

    queries: Ref
    keys: Ref
    values: Ref  # The recurrence leaves each token's output here.
    gates: Ref
    log_decays: Ref
    strengths: Ref
    convolution: tuple[Ref, ...]  # A row to each tap, for the query, the key and the value.

    @classmethod
    def buffers(cls, shape: DeltaShape, tokens: int, taps: int) -> "Stage":
        widths = shape.key_dim, shape.key_dim, shape.value_dim
        by_token = (plgpu.SMEM((tokens, n), jnp.float32) for n in (*widths, shape.value_dim, 1, 1))
        convolution = tuple(plgpu.SMEM((taps, n), jnp.float32) for n in widths)
        return cls(*by_token, convolution=convolution)

    def slot(self, nodes: Array) -> Array:
        """A mask, by which the compiler knows that the row exists. Its size is a power of 2."""
        return nodes & (self.keys.shape[0] - 1)


def stage_convolution(head: Head, weights: Weights, stage: Stage) -> None:
    size, loaded = weights.convolution.shape[1], []
    for first in range(0, size, WARPS):
        for ref, part in zip(stage.convolution, head.channels, strict=True):
            taps, offsets = (simt.iota((WARPS, part.width(WARPS)), axis) for axis in range(2))
            places = (
                (head.key_head * head.shape.channels + part.start + offsets) * size + first + taps
            )
            exists = (first + taps < size) & (offsets < part.size)
            loaded.append((ref, first, simt.gather(weights.convolution, places, exists)))
    for ref, first, values in loaded:
        store_rows(ref, first + simt.iota(WARPS), _whole(ref), values)


def prepare(
    head: Head, tokens: Tokens, weights: Weights, stage: Stage, nodes: Array
) -> tuple[Array, Array]:
    """Stages what the recurrence and `finish` need of some nodes. Returns keys and log-decays."""
    shape, size = head.shape, weights.convolution.shape[1]
    count, earlier = head.count(tokens.projected), head.count(tokens.earlier)
    own = jnp.minimum(nodes, count - 1)

    # No load may pass a store, so all come first.
    inputs = []
    for tap in range(size):
        token = own + tap
        if tokens.taps is not None:
            token = simt.gather(tokens.taps, (head.row * count + own) * size + tap)
        old = only(token < earlier, head.key_row(token, earlier))
        new = only(token >= earlier, head.key_row(token - earlier, count))
        sources = (tokens.earlier, old), (tokens.projected, new)
        inputs.append([[load_rows(*each, part) for each in sources] for part in head.channels])
    rows, past_gates = head.key_row(own, count), shape.channels + shape.group * shape.value_dim
    own_gates = Columns(shape.channels + head.member * shape.value_dim, shape.value_dim)
    gates = _read(tokens.projected, rows, own_gates)
    strengths, steps = (
        _read(tokens.projected, rows, Columns(past_gates + start + head.member, 1))
        for start in (0, shape.group)
    )
    log_rate, bias = (
        _read(ref, _repeated(head.key_head * shape.group + head.member))
        for ref in (weights.log_rate, weights.step_bias)
    )

    def convolved(part: int) -> Array:
        total = 0
        for tap, parts in enumerate(inputs):  # One of a part's two sources has read as 0.
            factors = _read(stage.convolution[part], _repeated(tap))
            total = fma(jnp.add(*parts[part]).astype(jnp.float32), factors, total)
        return ACTIVATIONS[weights.activation](total)

    def unit(vectors: Array) -> Array:
        factor = lax.rsqrt(fma(vectors, vectors, 0).sum(axis=1) + weights.unit_eps)
        return vectors * along(factor, vectors)

    queries, keys = unit(convolved(0)) * shape.key_dim**-0.5, unit(convolved(1))
    log_decays = -exp(log_rate) * _softplus(steps + bias)
    staged = queries, keys, convolved(2), gates, log_decays, sigmoid(strengths)
    for ref, values in zip(stage, staged, strict=False):
        store_rows(ref, stage.slot(nodes), _whole(ref), values)
    return keys, log_decays


def finish(norm: FusedNorm, stage: Stage, nodes: Array, dtype: jnp.dtype) -> Array:
    """The norm of the nodes' outputs, which are first rounded, times the SiLU of their gates."""
    slots, whole = stage.slot(nodes), _whole(stage.values)
    outputs = _read(stage.values, slots).astype(dtype).astype(jnp.float32)
    normalised = norm.of(lambda _: outputs, [whole])(whole)
    return normalised * ACTIVATIONS["silu"](_read(stage.gates, slots))


def only(wanted: Array, rows: Array) -> Array:
    """With -1 for the other rows, which are then neither read nor written."""
    return jnp.where(wanted, rows, _repeated(-1))


def exp(x: Array) -> Array:
    return exp2(x * LOG2_E)


def _repeated(row: Array | int) -> Array:
    return simt.full((WARPS,), row, jnp.int32)


def _whole(ref: Ref) -> Columns:
    return Columns(0, ref.shape[1])


def _read(ref: Ref, rows: Array, columns: Columns | None = None) -> Array:
    return load_rows(ref, rows, columns or _whole(ref)).astype(jnp.float32)


def _softplus(x: Array) -> Array:
    """Takes `log(1 + t)` as the series of `2 * atanh(t / (2 + t))`, which keeps a small `t`."""
    small = exp(-jnp.abs(x))
    ratio = small * reciprocal(2 + small)
    square = ratio * ratio
    terms = (2 / power for power in range(11, 0, -2))
    series = functools.reduce(lambda total, term: fma(square, total, term), terms, 2 / 13)
    return fma(ratio, series, jnp.maximum(x, 0))
