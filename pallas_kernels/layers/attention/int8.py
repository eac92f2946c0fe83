"""Keys and values in int8, with a scale for each token and head.

A cached tile is widened in shared memory, where it landed. Nodes stay in 16 bits, rounded to the
numbers that the cache will hold for them. From there on, attention is the same as without int8.
For plain decoding, `warps` has a quicker way to the same bits.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from pallas_kernels import simt
from pallas_kernels.layers.matrix.narrow import multiply_add, unit_of, widen_integers
from pallas_kernels.layers.matrix.panels import SWIZZLED, Panel, Warpgroups
from pallas_kernels.layers.matrix.rounding import along, fma, reciprocal
from pallas_kernels.layers.matrix.rows import below, lane, plus, row_address, times
from pallas_kernels.simt.inline import inline, ptx, ptx_results
from pallas_kernels.simt.layouts import WARPS
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant, integer
from pallas_kernels.support import interpreting

_LEAST_SCALE = 2.0**-100
WARP_BARRIER = "bar.warp.sync 0xffffffff;"
_RUN = 16  # The integers that a thread copies at once.


def quantise(parts: Sequence[Array]) -> tuple[list[Array], Array]:
    """The integers of the heads that `parts` make up, in float32, and each head's scale."""
    peak = functools.reduce(jnp.maximum, (jnp.abs(part).max(axis=1) for part in parts))
    damage = sum((part * 0).sum(axis=1) for part in parts)  # NaN, if an entry is not finite.
    scale = _round(jnp.maximum(peak * (1 / 127), _LEAST_SCALE), jnp.bfloat16) + damage

    def integers(part: Array) -> Array:
        by = along(scale, part)
        if interpreting.value:
            return jnp.rint(part / by)
        inverse = along(reciprocal(scale), part)
        guess = part * inverse
        quotient = fma(fma(-guess, by, part), inverse, guess)  # Exact where it is a tie.
        return lax.round(quotient, lax.RoundingMethod.TO_NEAREST_EVEN)

    return list(map(integers, parts)), scale


def rounded(parts: Sequence[Array], dtype: DTypeLike) -> list[Array]:
    """What the cache would give back for these heads, once they are stored in `dtype`."""
    integers, scale = quantise([_round(part, dtype) for part in parts])
    return [part * along(scale, part) for part in integers]


def fetch(
    into: Sequence[Panel],
    team: Warpgroups,
    integers: Sequence[Ref],
    scales: Sequence[Ref],
    slots_of: Callable[[Array], Array],
    count: Array,
) -> None:
    """Starts to copy the first `count` rows of each panel, from the slots of those rows."""
    if interpreting.value:  # Copies are instant there, so this widens too.
        rows = jnp.arange(into[0].height)
        slots = slots_of(rows)
        slots = jnp.where(slots < 0, integers[0].shape[0], slots)[:, None]
        for panel, *refs in zip(into, integers, scales, strict=True):
            columns = (0 if panel.left is None else panel.left) + jnp.arange(panel.width), 0
            parts = (
                x[...].at[slots, at].get(mode="fill", fill_value=0)
                for x, at in zip(refs, columns, strict=True)
            )
            panel.store(jnp.where(rows < count, rows, panel.ref.shape[0]), 0, operator.mul(*parts))
        return
    shares = _Shares.of(into[0], team)
    rows, scaled = shares.rows, shares.top + (simt.iota(simt.THREADS) & 31)
    copies = (
        slots_of(rows),
        rows < count,
        slots_of(scaled),
        scaled < jnp.minimum(shares.top + shares.height, count),
    )
    for panel, source, factors in zip(into, integers, scales, strict=True):
        arrays = [panel.first + rows, 0 if panel.left is None else panel.left, *copies]
        emit = functools.partial(_start_copies, panel, shares.lanes, source.shape)
        inline(emit, [panel.ref, source, factors], arrays, writes=True, transforms=SWIZZLED)


def widen(panels: Sequence[Panel], team: Warpgroups, count: Array, *, but: int) -> None:
    """Waits for this warp's copies, `but` for so many batches, and widens `count` rows."""
    if interpreting.value:
        return
    shares = _Shares.of(panels[0], team)
    inline(lambda: ptx(f"cp.async.wait_group {but}; {WARP_BARRIER}", "") and None, None, [])
    for panel in panels:
        arrays = [panel.first + shares.rows, shares.rows < count]
        emit = functools.partial(_widen_rows, panel, shares.lanes)
        inline(emit, panel.ref, arrays, writes=True, transforms=SWIZZLED)


def scale_pair(to: str, low: str, high: str) -> str:
    """PTX that packs two float32 scales for `widen_pair`. bfloat16 holds them exactly."""
    factor = 1 / unit_of(jnp.int8, jnp.bfloat16)
    return f"prmt.b32 {to}, {low}, {high}, 0x7632;" + multiply_add(to, to, factor)


def widen_pair(to: str, word: str, places: tuple[int, int], scales: str) -> str:
    """PTX that turns the integers at two `places` of a word into bfloat16, and scales them."""
    return widen_integers(to, word, places) + multiply_add(to, to, scales)


class _Shares(NamedTuple):
    """Each warp copies and widens a run of a panel's rows, so that no warp waits for another.

    Each row's integers land in the first half of the room that they will fill. A warp's scales land
    in the second half of its first row.
    """

    first: Array | int  # The warpgroup's first row.
    height: int  # A warp's rows.
    lanes: int  # The threads that share a row.

    @classmethod
    def of(cls, panel: Panel, team: Warpgroups) -> "_Shares":
        share = panel.height // team.size
        return cls(team.rank * share, share // WARPS, panel.lanes // 2)

    @property
    def top(self) -> Array:
        """The first row of each thread's warp."""
        return self.first + (simt.iota(simt.THREADS) >> 5) * self.height

    @property
    def rows(self) -> Array:
        """The rows of each thread, in turn."""
        index, at_once = simt.iota(WARPS * self.height * self.lanes), 32 // self.lanes
        in_warp = (index >> 7) * at_once + ((index & 31) >> self.lanes.bit_length() - 1)
        return self.first + ((index >> 5) & 3) * self.height + in_warp


def _start_copies(
    panel: Panel,
    lanes: int,
    shape: tuple[int, int],
    pointer: Pointer,
    integers: Pointer,
    scales: Pointer,
    *arrays: list[Register],
) -> None:
    lines, (start,), slots, are_wanted, (scale_slot,), (wants_scale,) = arrays
    size, stride = shape
    column = arith.addi(start, times(lane(lanes), _RUN))
    for line, slot, is_wanted in zip(lines, slots, are_wanted, strict=True):
        to, at = (
            panel.address(pointer, line, lane(lanes)),
            row_address(integers, slot, stride, column),
        )
        for left in range(0, panel.width, lanes * _RUN):
            is_read = below(slot, size)
            if stride % (lanes * _RUN):
                is_read = arith.andi(is_read, below(plus(column, left), stride))
            _copy(plus(to, 2 * left * panel.height), plus(at, left), _RUN, is_wanted, is_read)
    to = arith.addi(_scales(panel, lanes, pointer, lines[0]), times(lane(32), 4))
    _copy(to, scales.address(scale_slot), 4, wants_scale, below(scale_slot, size))


def _widen_rows(
    panel: Panel, lanes: int, pointer: Pointer, lines: list[Register], are_wanted: list[Register]
) -> None:
    """Reads all that the warp has copied, and only then writes over it."""
    own, word = lane(lanes), integer(32)
    lefts = range(0, panel.width, lanes * _RUN)
    # Half of the threads write their second 8 numbers first, which spreads a write over all banks.
    is_swapped = arith.divui(own, constant(4, own))
    scales = arith.addi(
        _scales(panel, lanes, pointer, lines[0]),
        times(arith.divui(lane(32), constant(lanes, own)), 4),
    )
    rows = []
    for turn, line in enumerate(lines):
        at = panel.address(pointer, line, own)
        scale = ptx("ld.shared.b32 $0, [$1];", "=r,r", plus(scales, turn * 128 // lanes), out=word)
        code = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
        runs = [
            ptx_results(code, "=r,=r,=r,=r,r", plus(at, 2 * left * panel.height), out=[word] * 4)
            for left in lefts
        ]
        rows.append((scale, runs))
    ptx(WARP_BARRIER, "")
    code = _widening(panel.ref.dtype)
    for line, is_wanted, (scale, runs) in zip(lines, are_wanted, rows, strict=True):
        for half in range(2):
            chosen = arith.xori(is_swapped, constant(half, own))
            to = panel.address(pointer, line, arith.addi(times(own, 2), chosen))
            for left, words in zip(lefts, runs, strict=True):
                pair = [arith.select(below(chosen, 1), words[i], words[i + 2]) for i in range(2)]
                ptx(code, "b,r,r,r,r", is_wanted, plus(to, 2 * left * panel.height), scale, *pair)


def _widening(dtype: jnp.dtype) -> str:
    """PTX that multiplies the 8 integers of `$3` and `$4` by `$2`, and stores them at `$1`."""
    code = [".reg .b32 scale, word, x<2>, pair<4>;"]
    is_bfloat16 = dtype == jnp.bfloat16
    code.append(scale_pair("scale", "$2", "$2") if is_bfloat16 else "mul.f32 scale, $2, -32896.0;")
    for index in range(4):
        word, places = f"${3 + index // 2}", (index % 2 * 2, index % 2 * 2 + 1)
        if is_bfloat16:
            code.append(widen_pair(f"pair{index}", word, places, "scale"))
            continue
        # float16 lacks a scale's range. The byte `q + 128`, put into the float 32768, makes
        # `32896 + q`, which one exact `fma` scales.
        code.append(f"xor.b32 word, {word}, 0x80808080;")
        for half, place in enumerate(places):
            code.append(f"prmt.b32 x{half}, word, 0x47000000, 0x76{place}4;")
            code.append(f"fma.rn.f32 x{half}, x{half}, $2, scale;")
        code.append(f"cvt.rn.f16x2.f32 pair{index}, x1, x0;")
    return "{ " + " ".join(code) + " @$0 st.shared.v4.b32 [$1], {pair0, pair1, pair2, pair3}; }"


def _scales(panel: Panel, lanes: int, pointer: Pointer, line: Register) -> Register:
    """Where a warp's scales lie, from a thread's first line. That of the warp is not permuted."""
    return panel.address(pointer, arith.andi(line, constant(-8, line)), constant(lanes, line))


def _copy(to: Register, at: Register, size: int, is_wanted: Register, is_read: Register) -> None:
    """Of `size` bytes, which are zeros unless they are read."""
    kind = "cg.shared.global.L2::128B" if size == _RUN else "ca.shared.global"
    read = arith.select(is_read, constant(size, to), constant(0, to))
    ptx(f"@$0 cp.async.{kind} [$1], [$2], {size}, $3;", "b,r,l,r", is_wanted, to, at, read)


def _round(values: Array, dtype: DTypeLike) -> Array:
    """To the precision of `dtype`. XLA, which runs the interpreter, may skip a pair of casts."""
    values = values.astype(dtype)
    return (lax.optimization_barrier(values) if interpreting.value else values).astype(jnp.float32)
