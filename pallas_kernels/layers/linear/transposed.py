"""The product with a narrow weight, which the tensor cores compute as `weight @ inputs.T`.

Only their left operand can come from registers, where the weight is widened. The order of each sum
is that of a 16-bit weight's, and so are its bits. The sums are then turned back, for the epilogue.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.launch import divide
from pallas_kernels.layers.linear.operands import LinearOperands, Scales
from pallas_kernels.layers.matrix.narrow import source_rows, unit_of, widen
from pallas_kernels.layers.matrix.panels import LINE, Buffer
from pallas_kernels.layers.matrix.rounding import along, fma
from pallas_kernels.layers.matrix.rows import Columns, load_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS

_STRIDE = PRODUCT_ROWS + 4  # Spreads a warp's stores over all banks.


def turning_memory(warpgroups: int, rows: int) -> Buffer:
    """For `turn_back`, with so many `rows` of inputs."""
    return plgpu.SMEM((warpgroups * min(rows, PRODUCT_ROWS), _STRIDE), jnp.float32)


class NarrowRows(NamedTuple):
    """The 64 or 32 rows of a narrow weight that one warpgroup multiplies."""

    refs: LinearOperands
    first: Array
    height: int

    @property
    def indices(self) -> Array:
        """The weight's row for each row of the sums, or a negative number."""
        own = source_rows(self.height)
        return (self.first + own) | (own >> 31)

    def group_scales(self, start: Array) -> list[Array]:
        """Those of the 64 terms from `start`: none, one, or one for each half."""
        scales = self.refs.scales
        if scales is None or scales.group is None:
            return []
        starts = [start + offset for offset in range(0, LINE, scales.group)]
        return [self._read(scales, divide(each, scales.group)[0]) for each in starts]

    def widened(self, lines: Ref, first: Array | int, start: int, scales: list[Array]) -> Array:
        """The left operand for 64 terms, with their `group_scales`. See `widen`."""
        dtype = self.refs.inputs.dtype
        values = widen(lines, first, self.height, start, self.refs.weight.dtype, dtype)
        if not scales:
            return values
        assert self.refs.scales is not None
        # A power of two is exact in bfloat16, where one instruction scales two numbers.
        is_exact = self.refs.scales.values.dtype == jnp.uint8 and dtype == jnp.bfloat16
        wide, size, groups = dtype if is_exact else jnp.float32, LINE // len(scales), []
        for index, scale in enumerate(scales):
            group = values[:, index * size : (index + 1) * size].astype(wide)
            groups.append((group * along(scale.astype(wide), group)).astype(dtype))
        return jnp.concatenate(groups, axis=1)

    def row_scales(self) -> Array | None:
        """Those that multiply the sums. Read them early, to hide the wait."""
        scales = self.refs.scales
        return self._read(scales, 0) if scales and scales.group is None else None

    def _read(self, scales: Scales, group: Array | int) -> Array:
        unit = unit_of(self.refs.weight.dtype, self.refs.inputs.dtype)
        return scales.read(self.indices, group) * (1 / unit)


def turn_back(
    sums: Array, outputs: int, parts: int, memory: Ref, rank: Array | int
) -> Iterator[tuple[int, Array]]:
    """Gives the place of every 64th input, and the sums from there on as `finish` takes them."""
    height, room = outputs * parts, min(sums.shape[1], PRODUCT_ROWS)
    own = source_rows(height)
    column = own if parts == 1 else (own & 1) * outputs + (own >> 1)
    for top in range(0, sums.shape[1], PRODUCT_ROWS):
        block = sums[:, top : min(top + PRODUCT_ROWS, sums.shape[1])]
        index = along(rank * room * _STRIDE + column, block) + simt.iota(block.shape, 1) * _STRIDE
        simt.scatter(memory, index, block, height == PRODUCT_ROWS or along(own, block) >= 0)
        simt.sync()
        rows = rank * room + jnp.minimum(simt.iota(PRODUCT_ROWS), room - 1)
        turned = load_rows(memory, rows, Columns(0, height))
        simt.sync()
        yield top, turned


def scaled(sums: Array, row_scales: Array | None) -> Array:
    return sums if row_scales is None else fma(sums, along(row_scales, sums), 0)
