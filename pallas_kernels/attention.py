"""The kernel in which tree nodes attend to one another, and to as much of a cache as is filled.

Keys come in tiles, the nodes' first. Where there are too few heads to fill the GPU, several blocks
take a head's tiles in turn, and their results are merged.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.floats import LOG2_E, LOWEST
from pallas_kernels.launch import default_modes, kernel_options
from pallas_kernels.simt import Ref
from pallas_kernels.support import ATTENTION_TILE as TILE
from pallas_kernels.support import interpreting, target

_MOST_STAGES = 3  # Tiles in flight.
_SPARE_BYTES = 5 * 1024  # A block's barriers, Mosaic's scratch and the driver's share.
_MOST_SPLITS = 16
_SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # pyright: ignore


class KeysAndValues(NamedTuple):
    """`[B, H, slots, D]` each: arrays, or inside the kernel their refs."""

    keys: Ref
    values: Ref


class _Shared(NamedTuple):
    query: Ref  # And at the end, the output.
    tiles: KeysAndValues
    log_total: Ref
    query_arrived: Ref
    tile_arrived: Ref


class _Softmax(NamedTuple):
    """Attention to the tiles so far, in base 2."""

    peak: Array
    total: Array
    weighted: Array

    def add(self, scores: Array, values: Ref) -> "_Softmax":
        peak = jnp.maximum(self.peak, scores.max(axis=1))
        decay, weights = jnp.exp2(self.peak - peak), jnp.exp2(scores - _across(peak, scores))
        more = _product(weights.astype(values.dtype), values, values.shape[1])
        weighted = self.weighted * _across(decay, more) + more
        return _Softmax(peak, self.total * decay + weights.sum(axis=1), weighted)


def attend(
    query: Array,
    nodes: KeysAndValues,
    visible: Array,
    cache: KeysAndValues,
    lengths: Array,
    *,
    scale: float,
) -> Array:
    """`query` is `[B, H, R, D]`, and `visible` `[B, R, nodes]`. A row that sees nothing gives 0."""
    batch, heads, rows, head_dim = query.shape
    query, nodes = jax.tree.map(_pad_for_copying, (query, nodes))
    padding = [(0, 0), *((0, -size % TILE) for size in visible.shape[1:])]
    visible = jnp.pad(visible, padding).astype(jnp.int16)

    grid = batch, heads, visible.shape[1] // TILE
    most_tiles = (visible.shape[2] + cache.keys.shape[2]) // TILE
    room = 2 * target().multiprocessors // math.prod(grid)
    splits = max(1, min(room, most_tiles, _MOST_SPLITS))
    stages = _count_stages(splits * math.prod(grid), TILE * head_dim * query.dtype.itemsize)
    tile = plgpu.SMEM((stages, TILE, head_dim), query.dtype, transforms=_SWIZZLED)
    shared = _Shared(
        plgpu.SMEM((TILE, head_dim), query.dtype, transforms=_SWIZZLED),
        KeysAndValues(tile, tile),
        plgpu.SMEM((TILE,), jnp.float32),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
    )

    def kernel(*refs: Ref) -> None:
        body = functools.partial(_attend_to_share, *refs, scale=scale * LOG2_E)
        pl.run_scoped(body, shared)

    call = plgpu.kernel(
        kernel,
        out_type=[
            jax.ShapeDtypeStruct((splits, *query.shape), query.dtype),
            jax.ShapeDtypeStruct((splits, batch, heads, visible.shape[1]), jnp.float32),
        ],
        grid=(*grid, splits),
        grid_names=("batch", "head", "rows", "split"),
        **kernel_options("attend"),
    )
    with default_modes():
        outputs, log_totals = call(query, *nodes, visible, *cache, lengths.astype(jnp.int32))
    return _merge(outputs[..., :rows, :], log_totals[..., :rows, None])


def _count_stages(blocks: int, tile_bytes: int) -> int:
    """As many as let two blocks share a multiprocessor, if there are blocks enough for that."""
    gpu = target()
    share = gpu.shared_memory // (2 if blocks > gpu.multiprocessors else 1) - _SPARE_BYTES
    # The query takes one tile, and a stage two.
    return min((share // tile_bytes - 1) // 2, _MOST_STAGES)


def _pad_for_copying(array: Array) -> Array:
    """Copies move whole groups of eight rows, and all tiles of an array have one height."""
    size = array.shape[2]
    return jnp.pad(array, [(0, 0), (0, 0), (0, -size % (8 if size < TILE else TILE)), (0, 0)])


def _merge(outputs: Array, log_totals: Array) -> Array:
    if len(outputs) == 1:
        return outputs[0]
    # Unrolled, so that XLA makes one kernel of it.
    peak = functools.reduce(jnp.maximum, log_totals, LOWEST)
    weights = [jnp.exp2(log_total - peak) for log_total in log_totals]
    weighted = sum(weight * output for weight, output in zip(weights, outputs, strict=True))
    return (weighted / jnp.maximum(sum(weights), 1)).astype(outputs.dtype)


def _attend_to_share(
    query: Ref,
    node_keys: Ref,
    node_values: Ref,
    visible: Ref,
    cache_keys: Ref,
    cache_values: Ref,
    lengths: Ref,
    outputs: Ref,
    log_totals: Ref,
    shared: _Shared,
    *,
    scale: float,
) -> None:
    batch, head, split = map(lax.axis_index, ("batch", "head", "split"))
    first_row, splits = lax.axis_index("rows") * TILE, outputs.shape[0]
    height, node_height = min(query.shape[2], TILE), min(node_keys.shape[2], TILE)
    depth = shared.tiles.keys.shape[0]
    rows, node_tiles = pl.ds(first_row, height), visible.shape[2] // TILE
    plgpu.copy_gmem_to_smem(
        query.at[batch, head, rows], shared.query.at[:height], shared.query_arrived
    )
    length = jnp.minimum(lengths[batch], cache_keys.shape[2])
    steps = pl.cdiv(node_tiles + pl.cdiv(length, TILE) - split, splits)

    def fetch(step: Array | int) -> None:
        tile, stage = step * splits + split, lax.rem(step, depth)

        def copy(sources: tuple[Ref, Ref], start: Array, size: int) -> None:
            for source, stages in zip(sources, shared.tiles, strict=True):
                part = source.at[batch, head, pl.ds(start * TILE, size)]
                plgpu.copy_gmem_to_smem(
                    part, stages.at[stage, :size], shared.tile_arrived.at[stage]
                )

        lax.cond(
            tile < node_tiles,
            lambda: copy((node_keys, node_values), tile, node_height),
            lambda: copy((cache_keys, cache_values), tile - node_tiles, TILE),
        )

    def seen_in(tile: Array) -> Array:
        def of_nodes() -> Array:
            part = visible.at[batch, pl.ds(first_row, TILE), pl.ds(tile * TILE, TILE)]
            return plgpu.load(part, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.int32)

        def of_cache() -> Array:
            slots = plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 1, layout=plgpu.Layout.WGMMA)
            return length - (tile - node_tiles) * TILE - slots

        return lax.cond(tile < node_tiles, of_nodes, of_cache) > 0

    def add_tile(step: Array, softmax: _Softmax) -> _Softmax:
        seen, stage = seen_in(step * splits + split), lax.rem(step, depth)
        plgpu.barrier_wait(shared.tile_arrived.at[stage])
        keys, values = (stages.at[stage] for stages in shared.tiles)
        scores = _product(shared.query, keys.transpose((1, 0)), TILE) * scale
        softmax = softmax.add(jnp.where(seen, scores, -jnp.inf), values)
        pl.when(step + depth < steps)(lambda: fetch(step + depth))
        return softmax

    # What a short tile leaves of its stage gets weight 0, so must be finite.
    if node_height < TILE:

        @pl.when(split == 0)
        def _() -> None:
            shared.tiles.values[0] = _full(shared.query.shape, 0).astype(query.dtype)
            plgpu.commit_smem()

    pl.loop(0, jnp.minimum(steps, depth))(fetch)
    plgpu.barrier_wait(shared.query_arrived)
    start = _Softmax(_full((TILE,), LOWEST), _full((TILE,), 0), _full(shared.query.shape, 0))
    peak, total, weighted = lax.fori_loop(0, steps, add_tile, start)

    inverse = 1 / jnp.maximum(total, 1)
    shared.query[...] = (weighted * _across(inverse, weighted)).astype(query.dtype)
    shared.log_total[...] = peak + jnp.log(total) * LOG2_E
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(shared.query.at[:height], outputs.at[split, batch, head, rows])
    all_rows = pl.ds(first_row, TILE)
    plgpu.copy_smem_to_gmem(shared.log_total, log_totals.at[split, batch, head, all_rows])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _product(left: Array | Ref, right: Ref, columns: int) -> Array:
    if interpreting.value:  # The interpreter multiplies nothing that lies in registers.
        return jnp.dot(left[...], right[...], preferred_element_type=jnp.float32)

    def multiply(result: Ref) -> Array:
        plgpu.wgmma(result, left, right)
        return result[...]

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((TILE, columns), jnp.float32))


def _full(shape: tuple[int, ...], value: float) -> Array:
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _across(by_row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(by_row, like.shape, (0,))
