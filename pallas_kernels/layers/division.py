"""How attention is cut among blocks. This decides its speed, and none of its bits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.layers.heads import HeadShape
from pallas_kernels.layers.matrix.panels import LINE, Buffer, fits, lines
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

    def memory(self, group: int, width: int, dtype: DTypeLike = jnp.bfloat16) -> list[Buffer]:
        """The shared memory for the queries and the stages; in a cluster, also a lane's softmax."""
        panels = lines((self.query_rows(group) + 2 * self.stages * TILE) * width // LINE, dtype)
        # A softmax has each query's peak and total, spread over a share, and then its sums.
        softmax = plgpu.SMEM((self.nodes * group, (LANES + 2) * width // LANES), jnp.float32)
        return [panels, softmax] if self.blocks > 1 else [panels]

    def fitted(self, group: int, width: int) -> "Division":
        """With fewer stages, if that lets two warpgroups share a multiprocessor.

        Without the cluster, if even two stages leave no room for a lane's softmax.
        """
        memory = self.memory(group, width)
        if self.stages > 2 and not fits(memory, 2 // self.warpgroups):
            return self._replace(stages=self.stages - 1).fitted(group, width)
        return self if fits(memory) else self._replace(blocks=1)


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
