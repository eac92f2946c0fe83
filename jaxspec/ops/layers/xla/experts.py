"""The operations of a mixture of experts, in plain JAX.

Each row runs through the experts that it chose, and through no others. `jax.lax.ragged_dot` would
be shorter, but on a CPU it multiplies every row by every expert.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.gradients import scan_with_float32_gradients
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.parts import Projection, Stream
from jaxspec.ops.layers.quantized import Quantized
from jaxspec.ops.layers.xla.linear import finish, multiply

_LARGEST_TILE = 256
# On an accelerator: how many choices an expert may average before sorting them pays, and how many
# tiles run at once.
_FEW_CHOICES = 4
_TILES_AT_ONCE = 16


def route(scores: Array, *, count: int, renormalise: bool) -> tuple[Array, Array]:
    best, chosen = jax.lax.top_k(scores, count)
    among = best if renormalise else scores
    return jnp.exp(best - jax.nn.logsumexp(among, axis=-1, keepdims=True)), chosen


def mix(terms: list[tuple[Array, Array]], residual: Array | None, *, dtype: DTypeLike) -> Array:
    sums = [(shares[..., None] * outputs).sum(axis=-2) for shares, outputs in terms]
    total = sum(sums[1:], sums[0])
    return (total if residual is None else residual + total).astype(dtype)


def grouped_linear(
    rows: tuple[Stream, Array], projection: Projection, *, dtype: DTypeLike
) -> Array:
    (inputs, residual), chosen = rows
    is_few = chosen.size <= _FEW_CHOICES * len(projection.weight)
    run = one_by_one if is_few and not on_cpu() else in_tiles
    products = run(
        inputs.reshape(-1, *inputs.shape[-2:]), chosen.reshape(-1, chosen.shape[-1]), projection
    )
    return finish(projection, products.reshape(*chosen.shape, -1), residual, dtype=dtype)


def one_by_one(
    inputs: Float[Array, "R #K I"], chosen: Int[Array, "R K"], experts: Projection
) -> Float[Array, "R K O"]:
    """Each choice's input times its expert's matrix, plus its bias, in float32.

    It takes sums and not matrix products, so that XLA reads the chosen weights where they lie.
    """
    own = jax.tree.map(lambda stacked: _take(stacked, chosen), experts)
    weight = own.weight
    weight = weight.in_float32() if isinstance(weight, Quantized) else weight
    dtype = experts.weight.dtype

    def times(matrix: Array, vectors: Array) -> Array:
        return (matrix.astype(jnp.float32) * vectors[..., None, :].astype(dtype)).sum(axis=-1)

    products = times(weight, inputs)
    if own.adapter is not None:
        products += times(own.adapter[1], times(own.adapter[0], inputs))
    return products if own.bias is None else products + own.bias


def in_tiles(inputs: Array, chosen: Array, experts: Projection) -> Array:
    """The result of `one_by_one`, from equal tiles of one expert's rows, with a product a tile."""
    choices, count = chosen.ravel(), len(experts.weight)
    size = min(len(chosen), 2 * -(-len(choices) // count), _LARGEST_TILE)
    places, owners = _lay_out(choices, count, size)
    rows = inputs.reshape(-1, inputs.shape[-1])
    sources = jnp.arange(len(choices), dtype=jnp.int32) // (len(choices) // len(rows))
    tiles = jnp.zeros(len(owners) * size, jnp.int32).at[places].set(sources).reshape(-1, size)

    @jax.checkpoint  # Otherwise a gradient would keep a copy of the matrix for every tile.
    def run(rows: Array, owner: Array) -> Array:
        own = jax.tree.map(lambda stacked: _take(stacked, owner), experts)
        return multiply(rows, own, dtype=jnp.float32)

    work, step = (rows[tiles], owners), run
    if not on_cpu():
        work, step = jax.tree.map(_in_batches, work), jax.vmap(run)
    _, outputs = scan_with_float32_gradients(lambda _, tile: (None, step(*tile)), None, work)
    return outputs.reshape(-1, outputs.shape[-1])[places].reshape(*chosen.shape, -1)


def _in_batches(tiles: Array) -> Array:
    size = min(len(tiles), _TILES_AT_ONCE)
    padding = [(0, -len(tiles) % size)] + [(0, 0)] * (tiles.ndim - 1)
    return jnp.pad(tiles, padding).reshape(-1, size, *tiles.shape[1:])


def _lay_out(choices: Array, experts: int, size: int) -> tuple[Array, Array]:
    """Each choice's place among the rows of all tiles, and each tile's expert."""
    counts = jnp.zeros(experts, jnp.int32).at[choices].add(1)
    padding = -counts % size
    order = jnp.argsort(choices)
    sorted_places = jnp.arange(len(choices)) + (jnp.cumsum(padding) - padding)[choices[order]]
    # At worst, each expert in use has a last tile with one row.
    in_use = min(experts, len(choices))
    starts = size * jnp.arange(in_use + (len(choices) - in_use) // size)
    owners = (starts[:, None] >= jnp.cumsum(counts + padding)[:-1]).sum(axis=1)
    return jnp.zeros_like(sorted_places).at[order].set(sorted_places), owners


def _take(stacked: Array, index: Array) -> Array:
    return stacked.at[index].get(mode="promise_in_bounds")
