"""Two kernels give attention's gradients: one for the queries, then one for the keys and values.

Both compute the weights `P` again, a tile at a time. With `dO` for the output's cotangent, that of
the scores is `dS = P * (dO V' - sum(dO * O))`. Each result is one block's sum, so nothing is added
atomically, and a gradient is the same in every run.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.attention.softmax import Softmax
from pallas_kernels.layers.attention_backward.forest import TILE, Forest
from pallas_kernels.layers.matrix.panels import (
    LINE,
    Panel,
    Warpgroups,
    await_batches,
    end_batch,
    lines,
    ring_slot,
)
from pallas_kernels.layers.matrix.products import accumulate, add_product, add_weighted
from pallas_kernels.layers.matrix.rounding import along, exp2
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.simt import Ref

T = TypeVar("T")

_STAGES = 2
_ALONE = Warpgroups(0, 1)


class _Operands(NamedTuple):
    """Arrays, or inside the kernel their refs. Heads are `[N * heads, D]`, a token at a time."""

    queries: Ref
    cotangents: Ref
    keys: Ref
    values: Ref
    means: Ref  # `[heads * n, TILE]`: each query's `sum(dO * O)`.
    log_totals: Ref | None  # Likewise: the normaliser of its weights, in base 2.
    forest: Forest

    @property
    def num_tiles(self) -> int:
        return self.forest.ends.shape[0]

    @property
    def heads(self) -> tuple[int, int]:
        """How many there are of queries, and of keys."""
        tokens = self.num_tiles * TILE
        return self.queries.shape[0] // tokens, self.keys.shape[0] // tokens

    @property
    def columns(self) -> Columns:
        size = self.keys.shape[1]
        return Columns(0, size, size + -size % LINE)


def attention_backward(
    heads: tuple[Array, Array, Array], output: Array, cotangent: Array, ends: Array, scale: float
) -> tuple[Array, Array, Array]:
    """The gradients of the queries, keys and values `[N, heads, D]`. `TILE` divides `N`.

    Args:
        ends: `[N]`: for each key, the slot after the last query that sees it.
    """
    query, key, value = heads
    means = (cotangent.astype(jnp.float32) * output).sum(axis=-1).T.reshape(-1, TILE)
    flat = (each.reshape(-1, each.shape[-1]) for each in (query, cotangent, key, value))
    operands = _Operands(*flat, means=means, log_totals=None, forest=Forest.of(ends))
    to_queries, peaks, totals = _query_gradients(operands, scale)
    log_totals = peaks * (scale * LOG2_E) + jnp.log2(jnp.maximum(totals, 1))
    to_keys, to_values = _key_gradients(operands._replace(log_totals=log_totals), scale)
    return to_queries.reshape(query.shape), to_keys.reshape(key.shape), to_values.reshape(key.shape)


def _query_gradients(operands: _Operands, scale: float) -> list[Array]:
    """A block takes a tile of one head's queries. It finds their softmax as it sums `dS K`."""
    (heads, key_heads), columns, rate = operands.heads, operands.columns, scale * LOG2_E

    def body(place: Place, refs: _Operands, results: list[Ref], memory: Ref) -> None:
        forest, (tile, head) = refs.forest, divide(place.row, heads)
        tile = operands.num_tiles - 1 - tile  # The last tiles see the most, so they start first.
        key_head, _ = divide(head, heads // key_heads)
        queries, cotangents = own = _panels(memory, 0, columns)
        _fetch(own, (refs.queries, refs.cotangents), tile, head, heads)
        places = (head * operands.num_tiles + tile) * TILE + simt.iota(TILE)
        means = simt.gather(refs.means, places)

        def fetch(into: Sequence[Panel], seen: Array) -> None:
            _fetch(into, (refs.keys, refs.values), seen, key_head, key_heads)

        def add(panels: Sequence[Panel], seen: Array, softmax: Softmax) -> Softmax:
            keys, values = panels
            ends, slots = _by_column(forest.ends, seen), _slots(tile, axis=0)
            is_seen = (_slots(seen, axis=1) <= slots) & (slots < ends)
            scores = jnp.where(is_seen, _dots(queries, keys), -jnp.inf)
            peak = jnp.maximum(softmax.peak, scores.max(axis=1))
            decay = exp2((softmax.peak - peak) * rate)
            weights = exp2((scores - along(peak, scores)) * rate)
            slopes = weights * (_dots(cotangents, values) - along(means, weights))
            sums = add_weighted(softmax.weighted * along(decay, softmax.weighted), slopes, keys)
            return Softmax(peak, softmax.total * decay + weights.sum(axis=1), sums)

        def after(seen: Array) -> Array:
            return forest.seen_before(seen, tile)

        walk = after(tile + 1), after, forest.seen[tile]
        softmax = _pipelined(memory, columns, *walk, fetch, add, Softmax.empty(columns.least))
        store_rows(results[0], _rows(tile, head, heads), columns, softmax.output() * scale)
        simt.scatter(results[1], places, softmax.peak)
        simt.scatter(results[2], places, softmax.total)

    results = [operands.queries, operands.means, operands.means]
    return _launch(body, operands, results, "querygrad", heads)


def _key_gradients(operands: _Operands, scale: float) -> list[Array]:
    """A block takes a tile of one head's keys, and sums `dS' Q` and `P' dO` over its group."""
    (heads, key_heads), columns, rate = operands.heads, operands.columns, scale * LOG2_E
    group = heads // key_heads

    def body(place: Place, refs: _Operands, results: list[Ref], memory: Ref) -> None:
        tile, key_head = divide(place.row, key_heads)
        keys, values = own = _panels(memory, 0, columns)
        _fetch(own, (refs.keys, refs.values), tile, key_head, key_heads)
        ends = simt.gather(refs.forest.ends, tile * TILE + simt.iota(TILE))

        def tile_and_head(step: Array) -> tuple[Array, Array]:
            later, member = divide(step, group)
            return tile + later, key_head * group + member

        def fetch(into: Sequence[Panel], step: Array) -> None:
            _fetch(into, (refs.queries, refs.cotangents), *tile_and_head(step), heads)

        def add(panels: Sequence[Panel], step: Array, sums: list[Array]) -> list[Array]:
            (queries, cotangents), (seeing, head) = panels, tile_and_head(step)
            row, slots = head * operands.num_tiles + seeing, _slots(seeing, axis=1)
            weights = exp2(_dots(keys, queries) * rate - _by_column(refs.log_totals, row))
            is_seen = (_slots(tile, axis=0) <= slots) & (slots < along(ends, slots))
            weights = jnp.where(is_seen, weights, 0.0)
            slopes = weights * (_dots(values, cotangents) - _by_column(refs.means, row))
            return [
                add_weighted(sums[0], slopes, queries),
                add_weighted(sums[1], weights, cotangents),
            ]

        walk = jnp.int32(0), lambda step: step + 1, (refs.forest.reach[tile] - tile) * group
        zeros = [simt.full((TILE, columns.least), 0, jnp.float32) for _ in range(2)]
        to_keys, to_values = _pipelined(memory, columns, *walk, fetch, add, zeros)
        store_rows(results[0], _rows(tile, key_head, key_heads), columns, to_keys * scale)
        store_rows(results[1], _rows(tile, key_head, key_heads), columns, to_values)

    return _launch(body, operands, [operands.keys, operands.values], "keygrad", key_heads)


def _launch(
    body: Callable[..., None], operands: _Operands, like: list[Array], name: str, heads: int
) -> list[Array]:
    """A block for each tile and head, with room for its own two panels and those of each stage."""
    memory = lines(2 * (1 + _STAGES) * TILE * operands.columns.least // LINE, operands.keys.dtype)

    def run(place: Place, refs: _Operands, results: list[Ref]) -> None:
        place.with_shared(lambda shared: body(place, refs, results, shared), memory)

    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in like]
    return launch_in_layer(run, operands, shapes, name=name, rows=operands.num_tiles * heads)


def _pipelined(
    memory: Ref,
    columns: Columns,
    first: Array,
    after: Callable[[Array], Array],
    count: Array,
    fetch: Callable[[Sequence[Panel], Array], None],
    add: Callable[[Sequence[Panel], Array, T], T],
    sums: T,
) -> T:
    """Adds `count` steps from `first` on to `sums`. Each step's copy overlaps the step before."""

    def stage(index: Array | int) -> list[Panel]:
        return _panels(memory, 1 + ring_slot(index, _STAGES), columns)

    def start(index: Array | int, step: Array) -> None:
        pl.when(index < count)(lambda: fetch(stage(index), step))
        end_batch()

    def run(index: Array, carry: tuple[Array, T]) -> tuple[Array, T]:
        step, sums = carry
        following = after(step)
        await_batches(_ALONE, but=0)
        start(index + 1, following)
        return following, add(stage(index), step, sums)

    start(0, first)
    _, sums = lax.fori_loop(0, count, run, (first, sums))
    await_batches(_ALONE, but=0)  # With no steps, the block's own panels are still on their way.
    return sums


def _panels(memory: Ref, pair: Array | int, columns: Columns) -> list[Panel]:
    return [Panel.stage(memory, 2 * pair + index, TILE, columns.least) for index in range(2)]


def _fetch(
    into: Sequence[Panel], sources: Sequence[Ref], tile: Array, head: Array, heads: int
) -> None:
    for panel, source in zip(into, sources, strict=True):
        panel.fetch_run(_ALONE, source, tile * TILE * heads + head, heads)


def _rows(tile: Array, head: Array, heads: int) -> Array:
    """Where `_fetch` reads."""
    return (tile * TILE + simt.iota(TILE)) * heads + head


def _slots(tile: Array, axis: int) -> Array:
    return tile * TILE + simt.iota((TILE, TILE), axis)


def _by_column(ref: Ref, row: Array) -> Array:
    """A square with `ref[row]` in each of its rows."""
    return load_rows(ref, simt.full((TILE,), 0, jnp.int32) + row, Columns(0, TILE))


def _dots(left: Panel, right: Panel) -> Array:
    """`left @ right.T`."""

    def multiply(sums: Ref) -> None:
        for strip in range(left.width // LINE):
            add_product(sums, left.strip(strip), right.strip(strip), transposed=True)

    return accumulate(multiply, TILE)
