"""How attention is split among blocks. That decides its speed, and changes no result."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.layers.attention.heads import HeadShape
from pallas_kernels.layers.attention.int8_products import PADDING
from pallas_kernels.layers.attention.walk import LANES, TILE
from pallas_kernels.layers.matrix.panels import LINE, Buffer, fits, lines
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARP_ROWS, WARPS
from pallas_kernels.support import interpreting, target

RING_ROWS = TILE // 2  # The rows of float32 that a tile's keys and values take in int8.
_MOST_PREPARED = 8  # Turns of four heads that a block prepares for itself.
_LARGEST_BUNDLE = 4
_FILLED = 0.75  # Of the places for blocks, by the parts of rows. More gain nothing.


class Division(NamedTuple):
    nodes: int  # Of a warpgroup.
    warpgroups: int
    blocks: int  # Of a cluster: 1, or as many as give each block or each warp a lane.
    stages: int  # Tiles in shared memory.
    prepares: bool  # Whether a block applies its nodes' norms and rotary encoding itself.
    shares: int = 0  # If rows are cut into parts: into about how many one head's work is cut.
    in_warps: bool = False  # Whether each warp walks lanes of its own: see `warps`.

    def query_rows(self, group: int) -> int:
        """The rows of queries in shared memory, rounded up to the 16 that one copy covers."""
        count = self.nodes * group
        return count + -count % 16 if self.warpgroups == 1 else self.warpgroups * PRODUCT_ROWS

    def memory(self, shape: HeadShape, dtype: DTypeLike = jnp.bfloat16) -> list[Buffer]:
        """The shared memory for the queries and the stages; in a cluster, also a lane's softmax."""
        group, width = shape.group, shape.value_width
        if self.in_warps:
            rows = WARPS * RING_ROWS + (LANES - self.blocks * WARPS) * self.nodes * group
            nodes = plgpu.SMEM((2 * WARPS, width), jnp.int8), plgpu.SMEM((2 * WARPS,), jnp.float32)
            return [plgpu.SMEM((rows, width + PADDING), jnp.float32), *nodes]
        stages = self.stages * TILE * (shape.width + width)
        panels = lines((self.query_rows(group) * shape.width + stages) // LINE, dtype)
        # A softmax has each query's peak and total, spread over a share, and then its sums.
        softmax = plgpu.SMEM((self.nodes * group, (LANES + 2) * width // LANES), jnp.float32)
        return [panels, softmax] if self.blocks > 1 else [panels]

    def fitted(self, shape: HeadShape) -> "Division":
        """With fewer stages, if that lets two warpgroups share a multiprocessor.

        Without the cluster, if even two stages leave no room for a lane's softmax. Then with one
        stage, if they still do not fit.
        """
        memory = self.memory(shape)
        if self.stages > 2 and not fits(memory, 2 // self.warpgroups):
            return self._replace(stages=self.stages - 1).fitted(shape)
        if fits(memory):
            return self
        if self.blocks > 1:
            return self._replace(blocks=1).fitted(shape)
        return self._replace(stages=1)


def choose_division(batch: int, shape: HeadShape) -> Division:
    """For blocks that each take a run of one row's nodes."""
    gpu, most = target(), min(_most_nodes(shape), shape.nodes)
    prepares = _is_quick_to_prepare(shape.nodes, shape)

    def count(nodes: int) -> int:
        return batch * shape.heads * shape.splits * -(-shape.nodes // nodes)

    has_room_for_two = fits(Division(most, 2, 1, 2, False).memory(shape))
    if interpreting.value:
        division = Division(most, 1, 1, 3, prepares)
    elif has_room_for_two and shape.nodes >= 2 * most and count(2 * most) >= gpu.multiprocessors:
        division = Division(most, 2, 1, 5, False)
    else:
        division = Division(most, 1, LANES if _has_room(count(most)) else 1, 3, prepares)
    return division.fitted(shape)


def divide_rows(
    batch: int, shape: HeadShape, can_share: bool, suits_warps: bool = False
) -> Division | None:
    """For blocks that each take a bundle of rows with one node. None if the rows are too few.

    Args:
        suits_warps: Whether the cache stands for bfloat16 in int8, and each tile is a run of it.
    """
    gpu, blocks = target(), shape.heads * shape.splits
    tasks = batch * blocks
    # Clusters are quickest, unless the last ones must wait: each needs eight places side by side.
    if batch == 1 if interpreting.value else _has_room(tasks + tasks // 3):
        return None
    # Rows share a block only as far as every multiprocessor still gets two.
    most = _LARGEST_BUNDLE if interpreting.value else round(tasks / (2 * gpu.multiprocessors))
    most = max(min(most, _LARGEST_BUNDLE, _most_nodes(shape)), 1) if can_share else 1
    prepares = tasks <= 2 * gpu.multiprocessors and _is_quick_to_prepare(most, shape)
    pairs = gpu.clusters and tasks <= gpu.multiprocessors
    if suits_warps and shape.head_dim in (64, 128) and (pairs or 2 * tasks > gpu.multiprocessors):
        for nodes in range(min(most, WARP_ROWS // shape.group), 0, -1):
            division = Division(nodes, 1, 1 + pairs, 1, prepares, in_warps=True)
            if fits(division.memory(shape)) and not interpreting.value:
                return division
    division = Division(most, 1, 1, 3, prepares).fitted(shape)
    places = gpu.multiprocessors * (2 if fits(division.memory(shape), 2) else 1)
    if most > 1 or 2 * tasks > places:
        return division
    return division._replace(shares=math.ceil(_FILLED * places / blocks))


def _has_room(tasks: int) -> bool:
    """Whether the GPU runs a cluster for each of so many tasks at once."""
    return target().clusters and tasks * LANES <= 2 * target().multiprocessors


def _most_nodes(shape: HeadShape) -> int:
    """Of a warpgroup."""
    return target().attention_sizes(shape.head_dim)[1] // shape.group


def _is_quick_to_prepare(nodes: int, shape: HeadShape) -> bool:
    turns = -(-nodes * shape.group // WARPS) + -(-nodes // WARPS)
    return shape.splits == 1 and turns <= _MOST_PREPARED
