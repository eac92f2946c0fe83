"""How a product is split among blocks. That decides its speed, and changes no result."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.launch import divide
from pallas_kernels.layers.matrix.panels import LINE, Buffer, fits, lines, swizzled
from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.support import interpreting, target

_ROW_TILES_TOGETHER = 16
_MANY_ROWS, _MOST_PERSISTENT_STAGES = 256, 8
_STRIP, _STAGED_STRIPS = 32, 4  # The persistent kernel stores so many columns at a time.
_FEW_ROWS = 16  # Each block then normalises them for itself, if they fit.
_SPARE_ROWS = 8  # An expert's tile has room for so many rows above the average.
_NORMALISED_SHARE = 3 / 7  # Of the shared memory.
_WIDEST, _WIDTH_OF_A_PAIR = 256, 64
_LEAST_STAGES, _MOST_STAGES = 4, 24  # Two are in use, and the others are on their way.


class Tiling(NamedTuple):
    """A block multiplies `rows` of the inputs by `columns` of the weight's, `depth` at a time.

    Attributes:
        stages: How many such steps lie in shared memory at once.
        normalises: Whether the block normalises its inputs itself, and keeps them all.
    """

    rows: int
    columns: int
    depth: int
    stages: int
    normalises: bool

    @property
    def warpgroups(self) -> int:
        return -(-self.rows // PRODUCT_ROWS)

    def memory(self, size: int, dtype: DTypeLike = jnp.bfloat16) -> list[Buffer]:
        """The shared memory for the inputs and for the weight, if each sum has `size` terms."""
        held = _normalised_width(size) if self.normalises else self.stages * self.depth
        # The tensor cores read 64 rows, however few are real. The others' results are dropped.
        inputs = self.rows * held // LINE + max(PRODUCT_ROWS - self.rows, 0)
        return [lines(inputs, dtype), lines(self.stages * self.columns * self.depth // LINE, dtype)]


class PersistentTiling(NamedTuple):
    """A `Tiling` for the persistent kernel, whose steps are 64 terms deep."""

    columns: int
    stages: int
    rows: int = 2 * PRODUCT_ROWS
    warpgroups: int = 2  # Those that multiply.

    def memory(self, dtype: DTypeLike = jnp.bfloat16) -> list[Buffer]:
        """The shared memory for the inputs, for the weight, and for results on their way out."""
        stages = [(self.stages, count, LINE) for count in (self.rows, self.columns)]
        staging = self.warpgroups, _STAGED_STRIPS, PRODUCT_ROWS, _STRIP
        return [swizzled(shape, dtype) for shape in (*stages, staging)]


def choose_persistent(rows: int, outputs: int, size: int, *, parts: int) -> PersistentTiling | None:
    """As `choose_tiling`. None for few rows, or for sizes that the copy engine cannot take."""
    if interpreting.value or not target().has_wgmma:
        return None
    if rows <= _MANY_ROWS or rows % 8 or size % LINE or outputs % _STRIP:
        return None

    def cycles(tiling: PersistentTiling) -> int:
        tiles = -(-rows // tiling.rows) * -(-parts * outputs // tiling.columns)
        return -(-tiles // target().multiprocessors) * (tiling.columns + _STRIP)

    widths = range(2 * _STRIP, _WIDEST + 1, parts * _STRIP)
    best = min((PersistentTiling(width, _MOST_PERSISTENT_STAGES) for width in widths), key=cycles)
    while not fits(best.memory()):
        best = best._replace(stages=best.stages - 1)
    return best


def locate_tile(index: Array, row_tiles: int, column_tiles: int) -> tuple[Array, Array]:
    """A tile's row and column. Tiles that run at once then share inputs and weights in L2."""
    band, rest = divide(index, _ROW_TILES_TOGETHER * column_tiles)
    first = band * _ROW_TILES_TOGETHER
    column, row = divide(rest, jnp.minimum(row_tiles - first, _ROW_TILES_TOGETHER))
    return first + row, column


def choose_grouped_tiling(
    rows: int, count: int, experts: int, outputs: int, size: int, *, parts: int
) -> Tiling:
    """For `rows` that each choose `count` of the `experts`. A popular one takes several tiles."""
    likely, in_use = rows * count // experts + _SPARE_ROWS, min(experts, rows * count)
    return choose_tiling(min(rows, likely), outputs, size, parts=parts, matrices=in_use)


def choose_tiling(
    rows: int, outputs: int, size: int, *, parts: int, normed: bool = False, matrices: int = 1
) -> Tiling:
    """For `[rows, size]` times `[parts * outputs, size]`, with so many such `matrices` at once."""
    multiprocessors, tall, columns = target().multiprocessors, rows + -rows % 8, parts * outputs
    # Where blocks must take turns, one of a pair reads while the other starts or ends.
    in_pairs = rows <= _FEW_ROWS and matrices * columns > _WIDEST * multiprocessors
    room = _NORMALISED_SHARE * target().shared_memory
    is_small = rows <= _FEW_ROWS and 2 * tall * _normalised_width(size) <= room
    normalises = normed and is_small and not in_pairs
    heights = [tall] if normalises else [8, 16, 32, 64] + ([] if interpreting.value else [128])

    def widths(height: int) -> range:
        unit = 32 if height > PRODUCT_ROWS else 8 * parts
        return range(_WIDTH_OF_A_PAIR, _WIDTH_OF_A_PAIR + 1) if in_pairs else range(unit, 257, unit)

    def cycles(shape: tuple[int, int]) -> float:
        """For 16 terms on the busiest multiprocessor: reading from L2, or multiplying."""
        height, width = shape
        blocks = matrices * -(-rows // height) * -(-columns // width)
        reading = (width + min(height, rows)) * 32 / 36
        multiplying = -(-height // PRODUCT_ROWS) * max(width / 2, 16 + width / 4)
        return -(-blocks // multiprocessors) * (max(reading, multiplying) + 4)

    shapes = sorted(((height, width) for height in heights for width in widths(height)), key=cycles)
    tilings = (_with_stages(*shape, size, normalises, 1 + in_pairs) for shape in shapes)
    return next(filter(None, tilings))


def _with_stages(
    height: int, width: int, size: int, normalises: bool, blocks: int
) -> Tiling | None:
    """The deepest steps that leave stages enough, for so many `blocks` to a multiprocessor."""
    streamed = [width] if normalises else [width, height]
    # All threads take part in each copy, which at the least depth covers 16 rows.
    for depth in (4 * LINE, 2 * LINE) + (() if any(n % 16 for n in streamed) else (LINE,)):
        steps = -(-size // depth)
        fewest = min(steps, _LEAST_STAGES + (depth > LINE))
        room = target().shared_memory // (2 * depth * sum(streamed))  # Before any other needs.
        for stages in range(min(steps, _MOST_STAGES, room), fewest - 1, -1):
            tiling = Tiling(height, width, depth, stages, normalises)
            if fits(tiling.memory(size), blocks):
                return tiling
    return None


def _normalised_width(size: int) -> int:
    """A row of normalised inputs stays in shared memory, with zeros up to this width."""
    return size + -size % 256
