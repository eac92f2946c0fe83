"""The backward pass of causal attention over packed rows, a block of scores at a time.

As in FlashAttention, the weights `P` are computed again. For an output `O = P V` with the cotangent
`dO`, that of the scores is `P * (dO V' - sum(dO * O))`. The forward pass keeps no normalisers, so a
first walk over the keys finds them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.chunks import late_zeros
from jaxspec.core.packing import Packing, Tiles
from jaxspec.ops.layers.operands import HeadSettings, WindowRule
from jaxspec.ops.layers.xla.attention import group, masked, scaled, sink_scores, ungroup
from jaxspec.ops.layers.xla.linear import contract

T = TypeVar("T")


class Prepared(NamedTuple):
    """Heads `[S, N, heads, D]`, normalised and rotated, and the sink logits; or their gradients."""

    query: Array
    sink_query: Array | None
    key: Array
    value: Array
    sink_logits: Array | None


def attention_backward(
    prepared: Prepared,
    output: Array,
    cotangent: Array,
    packing: Packing,
    settings: HeadSettings,
    window: WindowRule | None,
) -> Prepared:
    """The gradient of `prepared`, for the `cotangent` of attention's `output`."""
    heads, width = prepared.key.shape[2], packing.tile

    def step(tiles: Tiles, sums: Prepared) -> Prepared:
        def own(packed: Array) -> Array:
            return group(tiles.read(packed, tiles.positions), heads)

        query, moved = own(prepared.query), own(cotangent)
        sink_query = query if prepared.sink_query is None else own(prepared.sink_query)
        mean = (moved.astype(jnp.float32) * own(output)).sum(axis=-1, keepdims=True)

        def read(block: _KeyBlock) -> tuple[Array, Array, Array]:
            keys, values = tiles.read((prepared.key, prepared.value), block.positions)
            return sink_query if block.sinks else query, keys, values

        def add_weights(block: _KeyBlock, log_total: Array) -> Array:
            scores = scaled(contract("bhrd,bkhd->bhrk", *read(block)[:2]), settings)
            scores = masked(scores, block.visible, width)
            return jnp.logaddexp(log_total, jax.nn.logsumexp(scores, axis=-1, keepdims=True))

        sinks = jnp.finfo(jnp.float32).min
        if prepared.sink_logits is not None:
            sinks = sink_scores(prepared.sink_logits, heads, width)
        log_total = _over_keys(add_weights, jnp.zeros_like(mean) + sinks, tiles, window)

        def add_gradients(block: _KeyBlock, sums: Prepared) -> Prepared:
            queries, keys, values = read(block)
            products = contract("bhrd,bkhd->bhrk", queries, keys)
            scores, to_products = jax.vjp(lambda products: scaled(products, settings), products)
            weights = jnp.exp(masked(scores, block.visible, width) - log_total)
            (slopes,) = to_products(weights * (contract("bhrd,bkhd->bhrk", moved, values) - mean))
            to_query = contract("bhrk,bkhd->bhrd", slopes, keys)
            to_keys = contract("bhrk,bhrd->bkhd", slopes, queries)
            to_values = contract("bhrk,bhrd->bkhd", weights, moved)
            if block.sinks and sums.sink_query is not None:
                sums = sums._replace(sink_query=sums.sink_query + to_query)
            else:
                sums = sums._replace(query=sums.query + to_query)
            return sums._replace(
                key=tiles.add(sums.key, block.positions, to_keys),
                value=tiles.add(sums.value, block.positions, to_values),
            )

        def store(packed: Array, rows: Array) -> Array:
            return tiles.add(packed, tiles.positions, ungroup(rows, width).astype(packed.dtype))

        # A query belongs to one tile, so its sum is kept apart and stored once.
        stored, zeros = sums[:2], jnp.zeros_like(query, jnp.float32)
        sums = sums._replace(query=zeros, sink_query=None if sums.sink_query is None else zeros)
        sums = _over_keys(add_gradients, sums, tiles, window)
        if sums.sink_logits is not None:
            shares = (jnp.exp(sinks - log_total) * mean).reshape(len(mean), -1, width)
            sums = sums._replace(sink_logits=sums.sink_logits - shares.sum(axis=(0, 2)))
        return Prepared._make(jax.tree.map(store, stored, sums[:2]) + sums[2:])

    longest = packing.lengths.max()
    narrow = jax.tree.map(lambda leaf: late_zeros(leaf, longest), prepared[:2])
    wide = jax.tree.map(lambda leaf: late_zeros(leaf, longest, jnp.float32), prepared[2:])
    sums = packing.loop_over_tiles(step, Prepared._make(narrow + wide))
    return jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), sums, prepared)


class _KeyBlock(NamedTuple):
    positions: Array  # `[M, K]`, in each tile's row.
    visible: Array  # `[M, tile, K]`
    sinks: bool  # Whether these are a window's sink tokens.


def _over_keys(
    visit: Callable[[_KeyBlock, T], T], carry: T, tiles: Tiles, window: WindowRule | None
) -> T:
    """Passes `carry` through `visit` with each block of keys that the tiles see."""
    queries, first = tiles.positions[..., None], jnp.zeros_like(tiles.starts)

    def block(positions: Array, sinks: bool) -> _KeyBlock:
        visible = (positions[:, None] <= queries) & tiles.holds(tiles.positions)[..., None]
        if window:
            visible &= window.reaches(queries, positions[:, None])
        return _KeyBlock(positions, visible, sinks)

    if window:
        if window.sinks:
            carry = visit(block(first[:, None] + jnp.arange(window.sinks), True), carry)
        first = jnp.maximum(tiles.starts + 1 - window.size, 0) + window.sinks

    def run(index: Array, carry: T) -> T:
        positions = first[:, None] + index * tiles.width + jnp.arange(tiles.width)
        return visit(block(positions, False), carry)

    return jax.lax.fori_loop(0, -(-(tiles.stops - first).max() // tiles.width), run, carry)
