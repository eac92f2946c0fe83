"""Runs each row through the experts that it chose, and through no others.

`jax.lax.ragged_dot` would be shorter, but on a CPU it multiplies every row by every expert.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.gradients import scan_with_float32_gradients
from jaxspec.ops.layers.linear import linear

_LARGEST_TILE = 256
# On an accelerator: how many choices an expert may average before sorting them pays, and how many
# tiles run at once.
_FEW_CHOICES = 4
_TILES_AT_ONCE = 16


class Matrices(NamedTuple):
    """One projection of every expert."""

    weight: Float[Array, "E O I"]
    bias: Float[Array, "E O"] | None


def run_chosen(
    rows: Float[Array, "R D"],
    chosen: Int[Array, "R K"],
    up: Matrices,
    activate: Callable[[Array], Array],
    down: Matrices,
) -> Float[Array, "R K D"]:
    """`down[e](activate(up[e](rows[r])))` for each `e` in `chosen[r]`, in float32."""
    is_few = chosen.size <= _FEW_CHOICES * len(up.weight)
    run = one_by_one if is_few and jax.default_backend() != "cpu" else in_tiles
    return run(rows, chosen, up, activate, down)


def one_by_one(
    rows: Array, chosen: Array, up: Matrices, activate: Callable[[Array], Array], down: Matrices
) -> Array:
    """As sums and not as matrix products, so that XLA reads the chosen weights where they lie."""

    def project(inputs: Array, matrices: Matrices) -> Array:
        weight, bias = jax.tree.map(lambda x: _take(x, chosen).astype(jnp.float32), matrices)
        products = (weight * inputs[..., None, :]).sum(axis=-1)
        return products if bias is None else products + bias

    return project(activate(project(rows[:, None], up)).astype(rows.dtype), down)


def in_tiles(
    rows: Array, chosen: Array, up: Matrices, activate: Callable[[Array], Array], down: Matrices
) -> Array:
    """Sorts the choices by expert into tiles of equal size, and runs one product a tile."""
    choices, experts = chosen.ravel(), len(up.weight)
    size = min(len(rows), 2 * -(-len(choices) // experts), _LARGEST_TILE)
    places, owners = _lay_out(choices, experts, size)
    sources = jnp.arange(len(choices), dtype=jnp.int32) // chosen.shape[1]
    tiles = jnp.zeros(len(owners) * size, jnp.int32).at[places].set(sources).reshape(-1, size)

    def project(inputs: Array, matrices: Matrices, owner: Array) -> Array:
        weight, bias = jax.tree.map(lambda x: _take(x, owner), matrices)
        return linear(inputs, weight, bias=bias, dtype=jnp.float32, backend="xla")

    def run(inputs: Array, owner: Array) -> Array:
        return project(activate(project(inputs, up, owner)).astype(rows.dtype), down, owner)

    work, step = (rows[tiles], owners), run
    if jax.default_backend() != "cpu":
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
