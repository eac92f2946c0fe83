"""How a product is split among blocks. That decides its speed, and changes no result."""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.launch import divide
from pallas_kernels.layers.linear.transposed import turning_memory
from pallas_kernels.layers.matrix.panels import LINE, Buffer, fits, lines, swizzled
from pallas_kernels.layers.matrix.products import on_wgmma
from pallas_kernels.layers.matrix.ring import Ring
from pallas_kernels.simt.layouts import PRODUCT_ROWS, TILE
from pallas_kernels.support import interpreting, target

_ROW_TILES_TOGETHER = 16
_MANY_ROWS, _MOST_PERSISTENT_STAGES = 256, 8
_STREAMED_AHEAD = 512  # The streamed kernel's ring holds so many terms, or else four stages.
_STRIP, _STAGED_STRIPS = 32, 4  # The persistent kernel stores so many columns at a time.
_FEW_ROWS = 16
_SPARE_ROWS = 8  # An expert's tile has room for so many rows above the average.
_NORMALISED_SHARE = 3 / 7  # Of the shared memory.
_WIDEST, _WIDEST_NARROW, _WIDTH_OF_A_PAIR = 256, 192, 64
_LEAST_AHEAD, _MOST_STAGES = 2, 24


class Tiling(NamedTuple):
    """A block multiplies `rows` of the inputs by `columns` of the weight's, `depth` at a time.

    Attributes:
        stages: How many such steps lie in shared memory at once.
        normalises: Whether the block normalises its inputs itself, and keeps them all.
        bits: Of each weight.
        rank: The rows of an adapter's `a` that the block multiplies too, with padding.
    """

    rows: int
    columns: int
    depth: int
    stages: int
    normalises: bool
    bits: int = 16
    rank: int = 0

    @property
    def is_narrow(self) -> bool:
        return self.bits < 16

    @property
    def warpgroups(self) -> int:
        """They share out the left operand, which is the weight if that is narrow."""
        return -(-(self.columns if self.is_narrow else self.rows) // PRODUCT_ROWS)

    @property
    def weight_stage(self) -> tuple[int, int]:
        """Its rows, and their length in units of 16 bits."""
        return self.columns + self.rank, self.depth * self.bits // 16

    def memory(self, size: int, dtype: DTypeLike = jnp.bfloat16) -> list[Buffer]:
        """The shared memory for the inputs and for the weight, if each sum has `size` terms."""
        held = _normalised_width(size) if self.normalises else self.stages * self.depth
        # The tensor cores read 64 rows, however few are real. The others' results are dropped.
        spare = 0 if self.is_narrow else max(PRODUCT_ROWS - self.rows, 0)
        weights = self.stages * math.prod(self.weight_stage) // LINE
        stored = jnp.uint16 if self.is_narrow else dtype
        return [lines(self.rows * held // LINE + spare, dtype), lines(weights, stored)]

    def streamed_memory(
        self, size: int, dtype: DTypeLike = jnp.bfloat16, stored: DTypeLike = jnp.int8
    ) -> list[Buffer]:
        """That of `streamed_linear`, which also has room to turn sums back, and barriers."""
        line = min(self.depth, 2 * LINE)
        weights = swizzled((self.stages * self.columns * self.depth // line, line), stored)
        turning = turning_memory(self.warpgroups, min(self.rows, TILE))
        return [self.memory(size, dtype)[0], weights, turning, Ring.memory(self.stages)]


class PersistentTiling(NamedTuple):
    """A `Tiling` for the persistent kernel, whose steps are 64 terms deep."""

    rows: int
    columns: int
    stages: int
    warpgroups: int = 2  # Those that multiply.

    def memory(self, dtype: DTypeLike = jnp.bfloat16) -> list[Buffer]:
        """The shared memory for the inputs, for the weight, and for results on their way out."""
        staging = swizzled((self.warpgroups, _STAGED_STRIPS, PRODUCT_ROWS, _STRIP), dtype)
        return [*(lines(self.stages * each, dtype) for each in (self.rows, self.columns)), staging]


def busy_stages() -> int:
    """The stages that the tensor cores read. With `wgmma`, one step's products are left running."""
    return 2 if target().has_wgmma else 1


def choose_persistent(rows: int, outputs: int, size: int, *, parts: int) -> PersistentTiling | None:
    """For a 16-bit weight. None for few rows, or for sizes that the copy engine cannot take."""
    if not on_wgmma() or rows <= _MANY_ROWS or rows % 8 or size % LINE or outputs % _STRIP:
        return None
    if outputs == _STRIP:  # Mosaic drops the index of a lone strip, so a tile's next would hit it.
        return None
    height = 2 * PRODUCT_ROWS

    def cycles(width: int) -> int:
        tiles = -(-rows // height) * -(-parts * outputs // width)
        # Starting and ending a tile takes as long as so many more columns would.
        return -(-tiles // target().multiprocessors) * (width + _STRIP)

    width = min(range(2 * _STRIP, _WIDEST + 1, parts * _STRIP), key=cycles)
    best = PersistentTiling(height, width, _MOST_PERSISTENT_STAGES)
    while not fits(best.memory()):
        best = best._replace(stages=best.stages - 1)
    return best


def choose_streamed(
    rows: int, outputs: int, size: int, *, parts: int, normed: bool, bits: int
) -> Tiling | None:
    """As `choose_tiling`, for an 8-bit weight on Hopper. Otherwise None."""
    if bits != 8 or not on_wgmma():
        return None
    # For more rows, a launch of its own normalises sooner.
    normalises = normed and rows <= 8 and _can_normalise(rows, size)
    heights = [*range(8, PRODUCT_ROWS, 8), *range(PRODUCT_ROWS, _WIDEST + 1, 16)]
    heights = [rows + -rows % 8] if normalises else heights
    widths = 32 * parts, 64, 128, _WIDEST_NARROW

    def cycles(tiling: Tiling) -> float:
        """For 16 terms on the busiest multiprocessor, as fitted to times on an H200."""
        height, width = tiling[:2]
        tiles = -(-rows // height) * -(-parts * outputs // width)
        # Widening hardly overlaps the products, even those of another warpgroup.
        busy = tiling.warpgroups * height / 2 + 0.42 * width + 12
        ending = 16 * (500 + 12 * height) / size
        return -(-tiles // target().multiprocessors) * (busy + ending)

    options = (Tiling(*each, 0, 0, normalises, bits) for each in itertools.product(heights, widths))
    # With three warpgroups, a thread has registers for the sums of only so many rows.
    best = min((each for each in options if each.rows <= 128 or each.warpgroups < 3), key=cycles)
    staged = (
        best._replace(depth=depth, stages=stages)
        for depth in _depths(best, size)
        for stages in range(max(_STREAMED_AHEAD // depth, 4), 2, -1)
    )
    return next(each for each in staged if fits(each.streamed_memory(size)))


def _depths(tiling: Tiling, size: int) -> list[int]:
    """Those that a step may have, deepest first. A narrow weight's step must fit in registers."""
    is_thin = tiling.is_narrow and tiling.columns < PRODUCT_ROWS
    deepest = [8 * LINE] if is_thin and _normalised_width(size) % (8 * LINE) == 0 else []
    return [*deepest, 4 * LINE, 2 * LINE, LINE]


def _can_normalise(rows: int, size: int) -> bool:
    """Whether each block should normalise the inputs for itself, and has room to keep them."""
    room = _NORMALISED_SHARE * target().shared_memory
    return rows <= _FEW_ROWS and 2 * (rows + -rows % 8) * _normalised_width(size) <= room


def locate_tile(index: Array, row_tiles: int, column_tiles: int) -> tuple[Array, Array]:
    """A tile's row and column. Tiles that run at once then share inputs and weights in L2."""
    band, rest = divide(index, _ROW_TILES_TOGETHER * column_tiles)
    first = band * _ROW_TILES_TOGETHER
    column, row = divide(rest, jnp.minimum(row_tiles - first, _ROW_TILES_TOGETHER))
    return first + row, column


def choose_grouped_tiling(
    rows: int, count: int, experts: int, outputs: int, size: int, **options: int
) -> Tiling:
    """For `rows` that each choose `count` of the `experts`. A popular one takes several tiles."""
    likely, in_use = rows * count // experts + _SPARE_ROWS, min(experts, rows * count)
    return choose_tiling(min(rows, likely), outputs, size, normed=False, matrices=in_use, **options)


def choose_tiling(
    rows: int,
    outputs: int,
    size: int,
    *,
    parts: int,
    normed: bool = False,
    matrices: int = 1,
    bits: int = 16,
    rank: int = 0,
) -> Tiling:
    """For `[rows, size]` times `[parts * outputs, size]`, with so many such `matrices` at once.

    Args:
        bits: Of each weight.
        rank: That of the adapter, if there is one.
    """
    multiprocessors, tall, columns = target().multiprocessors, rows + -rows % 8, parts * outputs
    is_narrow = bits < 16
    fused = rank if rank <= LINE and not is_narrow else 0  # Else `a` has a launch of its own.
    widest = _WIDEST_NARROW if is_narrow else _WIDEST
    # Where blocks must take turns, one of a pair reads while the other starts or ends.
    # 4-bit floats take so long to widen that they always gain from that, and from a third block.
    in_pairs = rows <= _FEW_ROWS and (bits == 4 or matrices * columns > widest * multiprocessors)
    normalises = normed and _can_normalise(rows, size) and not in_pairs and fused == rank
    heights = [8, 16, 32, *([48, 64, 96] if is_narrow else [64])]
    heights = [tall] if normalises else heights + ([128] if on_wgmma() else [])

    def tilings(height: int) -> list[Tiling]:
        unit = 32 if height > PRODUCT_ROWS else 8 * parts
        padded = fused + -fused % max(unit, 16)
        widths = range(unit, widest - padded + 1, unit)
        if is_narrow:  # The interpreter runs one warpgroup.
            widths = [32, *range(64, 65 if interpreting.value else widest + 1, 64)]
        widths = [_WIDTH_OF_A_PAIR] if in_pairs else widths
        return [Tiling(height, width, 0, 0, normalises, bits, padded) for width in widths]

    def cycles(tiling: Tiling) -> float:
        """For 16 terms on the busiest multiprocessor: reading from L2, or multiplying."""
        height, width = tiling.rows, tiling.columns + tiling.rank
        blocks = matrices * -(-rows // height) * -(-columns // tiling.columns)
        fetched = 32 * (width * bits / 16 + min(height, rows))
        right = height if is_narrow else width
        least = 16 if is_narrow else 16 + right / 4  # A left operand in registers is not read.
        # For `mma.sync`, each warp loads all of the right operand into its registers.
        each = max(right / 2, least) if target().has_wgmma else 24 + 2 * right
        busy = max(fetched / 36, tiling.warpgroups * each)
        if is_narrow:  # The same warps fetch, widen and multiply, so those hardly overlap.
            busy = fetched / 100 + width / 2 + tiling.warpgroups * each
        return -(-blocks // multiprocessors) * (busy + 4)

    ranked = sorted((tiling for height in heights for tiling in tilings(height)), key=cycles)
    together = 1 if not in_pairs else 3 if bits == 4 else 2
    options = itertools.product(range(together, 0, -1), ranked)
    staged = (_with_stages(tiling, size, -(-rank // LINE), blocks) for blocks, tiling in options)
    return next(filter(None, staged))


def _with_stages(tiling: Tiling, size: int, more_steps: int, blocks: int) -> Tiling | None:
    """The deepest steps that leave stages enough, for so many `blocks` to a multiprocessor."""
    streamed = [tiling.columns + tiling.rank, 0 if tiling.normalises else tiling.rows]
    least = LINE * 16 // tiling.bits
    for depth in _depths(tiling, size):
        # All threads take part in each copy, which at the least depth covers 16 rows.
        if depth < least or (depth == LINE and any(n % 16 for n in streamed)):
            break
        steps = -(-size // depth) + more_steps
        # On `mma.sync` a step's overhead is not hidden, so depth is worth more than a spare stage.
        spare = depth > least and target().has_wgmma
        fewest = min(steps, busy_stages() + _LEAST_AHEAD + spare)
        stage = depth * (streamed[0] * tiling.bits // 8 + 2 * streamed[1])
        room = target().shared_memory // stage  # Before any other needs.
        for stages in range(min(steps, _MOST_STAGES, room), fewest - 1, -1):
            staged = tiling._replace(depth=depth, stages=stages)
            if fits(staged.memory(size), blocks):
                return staged
    return None


def _normalised_width(size: int) -> int:
    """A row of normalised inputs stays in shared memory, with zeros up to this width."""
    return size + -size % 256
