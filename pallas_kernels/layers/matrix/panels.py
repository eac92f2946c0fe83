"""Matrices in shared memory as the tensor cores read them, and the copies that fill them.

Threads copy 16 bytes each, from rows that they choose one by one. That lets a panel gather a ring,
a path through a tree, or the edge of a matrix that no tile divides.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from pallas_kernels import simt
from pallas_kernels.launch import Place
from pallas_kernels.layers.matrix.rows import Access, below, lane, plus, row_address
from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant
from pallas_kernels.support import BARRIER_BYTES, interpreting, target

LINE = 64  # The 16-bit elements of 128 bytes.
_PIECE = 8  # Those of 16 bytes.
_PIECES = LINE // _PIECE
_ALIGNMENT = 1024  # Of each buffer in shared memory.
_DRIVER_BYTES = 1024  # The driver keeps so much for each block, beyond what one block may have.

Buffer = pl.MemoryRef


def lines(count: int, dtype: DTypeLike) -> Buffer:
    """Shared memory for panels."""
    return swizzled((count, LINE), dtype)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
    """Shared memory for matrices, in the layout of the tensor cores and the copy engine."""
    return plgpu.SMEM(shape, dtype, transforms=swizzling(shape, dtype))  # pyright: ignore


def swizzling(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[object, ...]:
    itemsize = jnp.dtype(dtype).itemsize
    size = min((shape[-1] & -shape[-1]) * itemsize, 2 * LINE)
    width = size // itemsize
    return plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(size)  # pyright: ignore


SWIZZLED = swizzling((LINE,), jnp.bfloat16)


def fits(buffers: Sequence[Buffer], blocks: int = 1) -> bool:
    """Whether so many blocks fit on a multiprocessor, if each allocates these `buffers`."""
    sizes = (math.prod(each.shape) * jnp.dtype(each.dtype).itemsize for each in buffers)
    needed = sum(size + -size % _ALIGNMENT for size in sizes) + BARRIER_BYTES + _DRIVER_BYTES
    return blocks * needed <= target().shared_memory + _DRIVER_BYTES


class Warpgroups(NamedTuple):
    """The warpgroups of a block, which share each copy, and this one's rank among them."""

    rank: Array | int
    size: int

    @classmethod
    def of(cls, place: Place, size: int) -> "Warpgroups":
        return cls(0 if place.warpgroup is None else place.warpgroup, size)


class Panel(NamedTuple):
    """`[height, width]` from line `first` of `ref`: all rows' first 64 columns, then their next."""

    ref: Ref
    first: Array | int
    height: int
    width: int
    left: Array | int | None = None  # Its first column in a source, if it holds only a part.

    @classmethod
    def stage(cls, ref: Ref, index: Array | int, height: int, width: int) -> "Panel":
        return cls(ref, index * (height * width // LINE), height, width)

    def strip(self, index: Array | int, height: int | None = None, top: Array | int = 0) -> Ref:
        """The columns from `64 * index`. A greater `height` runs on into what lies behind."""
        start = self.first + index * self.height + top
        start = start if isinstance(start, int) else pl.multiple_of(start.astype(jnp.int32), 8)
        return self.ref.at[pl.ds(start, height or self.height)]

    def copiers(self, team: Warpgroups) -> Warpgroups:
        """As many of the `team`'s first warpgroups as can share a `fetch` evenly."""
        rounds = self.height * self.lanes // simt.THREADS
        return team._replace(size=max(n for n in range(1, team.size + 1) if rounds % n == 0))

    def rows(self, team: Warpgroups) -> Array:
        """The row of each of this warpgroup's copies."""
        share = self.height // team.size
        return team.rank * share + (simt.iota(share * self.lanes) >> self.lanes.bit_length() - 1)

    def fetch(
        self,
        team: Warpgroups,
        sources: Sequence[Ref],
        rows: Array,
        start: Array | int = 0,
        which: Array | None = None,
        skip: Array | None = None,
    ) -> None:
        """Starts to copy `sources[which][rows, start : start + width]`, with 0 where that is not.

        `rows` and `which` are shaped like `self.rows(team)`. Columns have 16 bits, whatever the
        sources hold. The first `skip` rows of the panel are left alone.
        """
        stride = sources[0].shape[1] * sources[0].dtype.itemsize // 2
        lanes, count = self.lanes, len(sources)
        start = start if self.left is None else self.left + start
        if interpreting.value:
            columns, rows = start + jnp.arange(self.width), rows[::lanes, None]
            matrices = [each[...].view(self.ref.dtype) for each in sources]
            parts = [each.at[rows, columns].get(mode="fill", fill_value=0) for each in matrices]
            chosen = (
                parts[0] if which is None else jnp.choose(which[::lanes, None], parts, mode="clip")
            )
            own = jnp.arange(self.height)
            own = own if skip is None else jnp.where(own < skip, self.ref.shape[0], own)
            self._write(own, 0, jnp.where(rows < 0, 0, chosen))
            return

        # Memory is slow to give only 128 bytes of a row, so L2 then takes the next 128 too.
        reach = 256 if self.width == LINE < stride else 128
        code = f"@$3 cp.async.cg.shared.global.L2::{reach}B [$0], [$1], 16, $2;"

        def emit(panel: Pointer, *operands: Pointer | list[Register]) -> None:
            pointers = [each._replace(itemsize=2) for each in operands if isinstance(each, Pointer)]
            lines, rows, (start,), (top,), *which = (x for x in operands if isinstance(x, list))
            piece = lane(lanes)
            column = arith.addi(start, arith.muli(piece, constant(_PIECE, piece)))
            for index, (line, row) in enumerate(zip(lines, rows, strict=True)):
                source, exists = pointers[0], below(row, sources[0].shape[0])
                for number in range(1, count):
                    choice = which[0][index]
                    chosen = arith.cmpi(arith.CmpIPredicate.eq, choice, constant(number, choice))
                    source = source._replace(
                        start=arith.select(chosen, pointers[number].start, source.start)
                    )
                    exists = arith.select(chosen, below(row, sources[number].shape[0]), exists)
                to = self.address(panel, line, piece)
                at = row_address(source, row, stride, column)
                is_copied = (
                    below(top, 1)
                    if skip is None
                    else arith.cmpi(arith.CmpIPredicate.sge, line, top)
                )
                for left in range(0, self.width, lanes * _PIECE):
                    wanted = exists
                    if stride % self.width:
                        wanted = arith.andi(wanted, below(plus(column, left), stride))
                    size = arith.select(wanted, constant(16, row), constant(0, row))
                    ends = plus(to, 2 * left * self.height), plus(at, 2 * left)
                    ptx(code, "r,l,r,b", *ends, size, is_copied)

        top = 0 if skip is None else self.first + skip
        arrays = [self.first + self.rows(team), rows, start, top] + (
            [] if which is None else [which]
        )
        inline(emit, [self.ref, *sources], arrays, writes=True, transforms=SWIZZLED)

    def fetch_run(self, team: Warpgroups, source: Ref, first: Array, step: int = 1) -> None:
        """`fetch` for the rows `first + step * i`, in far less arithmetic. All or none exist."""
        stride, lanes, share = source.shape[1], self.lanes, self.height // team.size
        apart = simt.THREADS // lanes
        if interpreting.value:
            return self.fetch(team, [source], first + step * self.rows(team))

        def emit(panel: Pointer, pointer: Pointer, *scalars: list[Register]) -> None:
            piece = lane(lanes)
            own = arith.divui(lane(simt.THREADS), constant(lanes, piece))
            line = arith.addi(scalars[0][0], own)
            row = arith.addi(scalars[1][0], arith.muli(own, constant(step, own)))
            column = arith.muli(piece, constant(_PIECE, piece))
            column = column if self.left is None else arith.addi(column, scalars[2][0])
            to, at = self.address(panel, line, piece), row_address(pointer, row, stride, column)
            for left in range(0, self.width, lanes * _PIECE):
                wanted = below(row, max(source.shape[0] - (share - apart) * step, 0))
                if stride < self.width:
                    wanted = arith.andi(wanted, below(plus(column, left), stride))
                size = arith.select(wanted, constant(16, row), constant(0, row))
                # A thread's rows lie a multiple of 8 apart, and so are permuted alike.
                for down in range(0, share, apart):
                    target = f"[$0 + {2 * (left * self.height + down * LINE)}]"
                    origin = f"[$1 + {2 * (left + down * step * stride)}]"
                    code = f"cp.async.cg.shared.global.L2::128B {target}, {origin}, 16, $2;"
                    ptx(code, "r,l,r", to, at, size)

        tops = [self.first + team.rank * share, first + team.rank * share * step]
        corner = tops if self.left is None else [*tops, self.left]
        inline(emit, [self.ref, source], corner, writes=True, transforms=SWIZZLED)

    def store(self, rows: Array, start: int, values: Array) -> None:
        """Writes `[WARPS, a multiple of 256]` values at column `start`."""
        values = values.astype(self.ref.dtype)
        if interpreting.value:
            self._write(rows, start, values)
            return

        def emit(panel: Pointer, lines: list[Register], elements: list[Register]) -> None:
            first, always = self.address(panel, lines[0], lane(32)), below(lane(32), 32)
            for index in range(0, len(elements), _PIECE):
                address = plus(first, 2 * (start + 32 * index) * self.height)
                Access(address, always, _PIECE).store("shared", elements[index : index + _PIECE])

        inline(emit, self.ref, [self.first + rows, values], writes=True, transforms=SWIZZLED)

    @property
    def lanes(self) -> int:
        """The threads that copy a row. Parts of any width have as many, and so the same `rows`."""
        return _PIECES if self.width % (2 * LINE) or self.left is not None else 2 * _PIECES

    def address(self, pointer: Pointer, line: Register, piece: Register) -> Register:
        """A line's pieces are permuted by its number, which spreads a column over all banks."""
        pieces = constant(_PIECES, line)
        strip = arith.muli(arith.divui(piece, pieces), constant(self.height, line))
        place = arith.remui(arith.xori(piece, line), pieces)
        column = arith.muli(place, constant(_PIECE, line))
        return row_address(pointer, arith.addi(line, strip), LINE, column)

    def _write(self, rows: Array, start: int, values: Array) -> None:
        columns = start + jnp.arange(values.shape[1])
        lines = self.first + columns // LINE * self.height + rows[:, None]
        self.ref[...] = self.ref[...].at[lines, columns % LINE].set(values)


def end_batch() -> None:
    """Groups the copies started since the last call into a batch, which may be empty."""
    _run("cp.async.commit_group;")


def await_batches(team: Warpgroups, *, but: int) -> None:
    """Waits until all of the block's copies are visible, `but` for so many of the last batches."""
    threads = simt.THREADS * team.size
    for_wgmma = "fence.proxy.async.shared::cta; " if target().has_wgmma else ""
    _run(f"cp.async.wait_group {but}; {for_wgmma}bar.sync 0, {threads};")


def ring_slot(step: Array | int, stages: int) -> Array:
    return lax.rem(jnp.asarray(step, jnp.int32), jnp.int32(stages))


def _run(code: str) -> None:
    if not interpreting.value:
        inline(lambda: ptx(code, "") and None, None, [])
