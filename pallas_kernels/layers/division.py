"""How attention is cut among blocks. This decides its speed, and none of its bits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.layers.heads import HeadShape
from pallas_kernels.layers.matrix.panels import LINE, bytes_for_panels, lines
from pallas_kernels.layers.walk import LANES, TILE
from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.support import interpreting, target


class Division(NamedTuple):
    nodes: int  # Of a warpgroup.
    warpgroups: int
    blocks: int  # Of a cluster: 1, or one for each lane.
    stages: int  # Tiles in shared memory.

    def query_rows(self, group: int) -> int:
        """In shared memory. One copy covers up to 16."""
        count = self.nodes * group
        return count + -count % 16 if self.warpgroups == 1 else self.warpgroups * PRODUCT_ROWS

    def memory(self, group: int, width: int, dtype: jnp.dtype) -> list[object]:
        """For the queries and the stages; and in a cluster, for a lane's softmax."""
        panels, softmax = self._shapes(group, width)
        lane = [plgpu.SMEM(softmax, jnp.float32)] if self.blocks > 1 else []
        return [lines(panels // LINE, dtype), *lane]

    def fitted(self, group: int, width: int) -> "Division":
        """With fewer stages, if that lets two warpgroups share a multiprocessor.

        Without the cluster, if even two stages leave no room for a lane's softmax.
        """
        panels, (queries, columns) = self._shapes(group, width)
        size = 2 * panels + (4 * queries * columns if self.blocks > 1 else 0)
        if self.stages > 2 and size > bytes_for_panels(2 // self.warpgroups):
            return self._replace(stages=self.stages - 1).fitted(group, width)
        return self if size <= bytes_for_panels(1) else self._replace(blocks=1)

    def _shapes(self, group: int, width: int) -> tuple[int, tuple[int, int]]:
        """A softmax has each query's peak and total, spread over a share, and then its sums."""
        panels = (self.query_rows(group) + 2 * self.stages * TILE) * width
        return panels, (self.nodes * group, (LANES + 2) * width // LANES)


def choose_division(batch: int, shape: HeadShape, width: int) -> Division:
    gpu, most = target(), min(PRODUCT_ROWS // shape.group, shape.nodes)

    def count(nodes: int) -> int:
        return batch * shape.heads * -(-shape.nodes // nodes)

    if interpreting.value:
        division = Division(most, 1, 1, 3)
    elif shape.nodes >= 2 * most and count(2 * most) >= gpu.multiprocessors:
        division = Division(most, 2, 1, 4)
    else:
        has_room = gpu.clusters and count(most) * LANES <= 2 * gpu.multiprocessors
        division = Division(most, 1, LANES if has_room else 1, 3)
    return division.fitted(shape.group, width)
