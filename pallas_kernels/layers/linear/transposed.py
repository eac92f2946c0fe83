"""The product with a narrow weight, which the tensor cores compute as `weight @ inputs.T`.

Only their left operand can come from registers, where the weight is widened. The order of each sum
is that of a 16-bit weight's, and so are its bits. The sums are then turned back, for the epilogue.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.launch import divide
from pallas_kernels.layers.linear.operands import LinearOperands
from pallas_kernels.layers.matrix.narrow import read, source_rows, unit_of, widen
from pallas_kernels.layers.matrix.panels import LINE, Buffer
from pallas_kernels.layers.matrix.rounding import along, fma
from pallas_kernels.layers.matrix.rows import Columns, load_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS

_STRIDE = PRODUCT_ROWS + 4  # Spreads a warp's stores over all banks.

GroupScales = list[list[Array]]  # For every 64 terms: none, one, or one for each half.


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

    def group_scales(self, start: Array, depth: int) -> GroupScales:
        """Those of `depth` terms from `start`, as they are stored. Read them a step ahead."""
        scales = self.refs.scales
        if scales is None or scales.group is None:
            return [[]] * (depth // LINE)
        group, rows = scales.group, self.indices
        # Steps begin at multiples of their depth, so they hold whole groups or lie within one.
        span = math.gcd(group, depth)
        found = [scales.read(rows, divide(start + at, group)[0]) for at in range(0, depth, span)]
        return [found[at // span : -(-(at + LINE) // span)] for at in range(0, depth, LINE)]

    def read(self, lines: Ref, first: Array | int, start: int) -> Array:
        """64 terms from the `start`th of these `lines`, for `widened`."""
        return read(lines, first, self.height, start, self.refs.weight.dtype)

    def widened(self, codes: Array, scales: list[Array]) -> Array:
        """The left operand for 64 terms, with their `group_scales`."""
        dtype, stored = self.refs.inputs.dtype, self.refs.weight.dtype
        if not scales:
            return widen(codes, self.height, stored, dtype)
        # A power of two is exact in bfloat16, where one instruction scales two numbers. Otherwise
        # the way to float32 is shortest through float16.
        is_exact = scales[0].dtype == jnp.uint8 and dtype == jnp.bfloat16
        between, wide = (dtype, dtype) if is_exact else (jnp.dtype(jnp.float16), jnp.float32)
        values, size, groups = widen(codes, self.height, stored, between), LINE // len(scales), []
        for index, scale in enumerate(scales):
            group = values[:, index * size : (index + 1) * size].astype(wide)
            factor = _as_float(scale, wide) * (1 / unit_of(stored, between))
            groups.append((group * along(factor, group)).astype(dtype))
        return jnp.concatenate(groups, axis=1)

    def row_scales(self) -> Array | None:
        """Those that multiply the sums. Read them early, to hide the wait."""
        scales = self.refs.scales
        if scales is None or scales.group is not None:
            return None
        unit = unit_of(self.refs.weight.dtype, self.refs.inputs.dtype)
        return _as_float(scales.read(self.indices, 0), jnp.float32) * (1 / unit)


def _as_float(scales: Array, dtype: DTypeLike) -> Array:
    """In float32, or exponents also in bfloat16."""
    if scales.dtype != jnp.uint8:
        return scales
    info = jnp.finfo(dtype)
    return lax.bitcast_convert_type(scales.astype(f"uint{info.bits}") << info.nmant, dtype)


def turn_back(
    sums: Array, outputs: int, parts: int, memory: Ref, rank: Array | int, count: int = PRODUCT_ROWS
) -> Iterator[tuple[int, Array]]:
    """Gives the place of every `count`th input, and the sums from there as `finish` takes them."""
    height, room = outputs * parts, min(sums.shape[1], count)
    own = source_rows(height)
    column = own if parts == 1 else (own & 1) * outputs + (own >> 1)
    for top in range(0, sums.shape[1], count):
        block = sums[:, top : min(top + count, sums.shape[1])]
        index = along(rank * room * _STRIDE + column, block) + simt.iota(block.shape, 1) * _STRIDE
        simt.scatter(memory, index, block, height == PRODUCT_ROWS or along(own, block) >= 0)
        simt.sync()
        rows = rank * room + jnp.minimum(simt.iota(count), room - 1)
        turned = load_rows(memory, rows, Columns(0, height))
        simt.sync()
        yield top, turned


def scaled(sums: Array, row_scales: Array | None) -> Array:
    return sums if row_scales is None else fma(sums, along(row_scales, sums), 0)
