"""How attention is cut among blocks. This decides its speed, and none of its bits."""

from typing import NamedTuple

from pallas_kernels.model.heads import HeadShape
from pallas_kernels.model.walk import LANES
from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.support import interpreting, target

_MOST_BESIDE_THREE_STAGES = 3072  # Entries of the output, with two blocks to a multiprocessor.


class Division(NamedTuple):
    nodes: int  # Of a warpgroup.
    warpgroups: int
    blocks: int  # Of a cluster: 1, or one for each lane.
    stages: int  # Tiles in shared memory.


def choose_division(batch: int, shape: HeadShape, width: int) -> Division:
    gpu, most = target(), min(PRODUCT_ROWS // shape.group, shape.nodes)

    def count(nodes: int) -> int:
        return batch * shape.heads * -(-shape.nodes // nodes)

    stages = 3 if width <= 128 else 2
    if interpreting.value:
        return Division(most, 1, 1, stages)
    if shape.nodes >= 2 * most and count(2 * most) >= gpu.multiprocessors:
        return Division(most, 2, 1, stages + 1)
    if not gpu.clusters or count(most) * LANES > 2 * gpu.multiprocessors:
        return Division(most, 1, 1, stages)
    has_many_queries = most * shape.group * width > _MOST_BESIDE_THREE_STAGES
    return Division(most, 1, LANES, 2 if has_many_queries else stages)
