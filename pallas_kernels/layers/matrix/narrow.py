"""Widens int8, FP8 and 4-bit floats from shared memory into the left operand of a product.

bfloat16 and float16 hold each of these numbers exactly. A thread reads two neighbours at a time,
and turns them into one register with a few bit operations.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import simt
from pallas_kernels.layers.matrix.panels import LINE, swizzling
from pallas_kernels.layers.matrix.rows import lane, repacked, times
from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant, integer
from pallas_kernels.support import interpreting, target

_ADA = 8, 9  # From this capability on, one instruction widens FP8 to float16.
_FLOATS = {"float8_e4m3fn": jnp.float8_e4m3fn, "uint8": jnp.float4_e2m1fn}


def bits_of(stored: jnp.dtype) -> int:
    """The size of a weight. A uint8 holds two 4-bit floats, the low half first."""
    return 4 if stored == jnp.uint8 else 8 * stored.itemsize


def unit_of(stored: DTypeLike, dtype: DTypeLike) -> float:
    """The power of two that `widen` gives for 1. Leaving it to the scales saves an instruction."""
    wide = jnp.finfo(dtype)
    return float(wide.smallest_subnormal) * 2.0 ** (wide.maxexp - 1) if stored == jnp.int8 else 1.0


def source_rows(height: int) -> Array:
    """The row, of 64 or of 32, that each row of `widen` is made from. -1 if it is junk.

    A thread holds two rows of an operand. With 32, each has one to widen, so all share the work.
    """
    rows = simt.iota(PRODUCT_ROWS)
    if height == PRODUCT_ROWS:
        return rows
    return ((rows >> 4) * 8 + (rows & 7)) | -((rows >> 3) & 1)


def read(lines: Ref, first: Array | int, height: int, start: int, stored: jnp.dtype) -> Array:
    """64 numbers from the `start`th, of `height` swizzled `lines`, as they are stored."""
    bits, line_bytes = bits_of(stored), lines.shape[1] * lines.dtype.itemsize
    if interpreting.value:
        codes = lines[...][first + source_rows(height)].view(stored)
        if bits == 4:
            codes = jax.lax.bitcast_convert_type(codes, jnp.float4_e2m1fn).reshape(len(codes), -1)
        return codes[:, start : start + LINE]

    def emit(pointer: Pointer, top: list[Register]) -> list[list[Register]]:
        def number(value: int) -> Register:
            return constant(value, top[0])

        warp, row = arith.divui(lane(simt.THREADS), number(32)), arith.divui(lane(32), number(4))
        own = times(arith.addi(times(warp, height // 4), row), line_bytes)
        own = arith.addi(own, arith.andi(arith.shrui(own, number(3)), number(line_bytes - 16)))
        base, pairs = arith.addi(pointer.start, times(top[0], line_bytes)), []
        own = arith.addi(own, times(lane(4), bits // 4))
        for byte in range(start * bits // 8, (start + LINE) * bits // 8, bits):
            piece = arith.xori(own, number(byte - byte % 16))
            for half in range(height // 32):
                # Added here, the two parts of the address take no instruction.
                load = f"ld.shared.u{2 * bits} $0, [a + {byte % 16 + half * 8 * line_bytes}];"
                code = f"{{ .reg .b32 a; add.u32 a, $1, $2; {load} }}"
                pairs.append(ptx(code, "=r,r,r", piece, base, out=integer(32)))
        return [pairs]

    shape = jax.ShapeDtypeStruct((height * LINE // 2,), jnp.int32)
    return inline(emit, lines, [first], [shape], transforms=swizzling(lines.shape, lines.dtype))[0]


def widen(codes: Array, height: int, stored: jnp.dtype, dtype: jnp.dtype) -> Array:
    """What `read` gave, as `[64, 64]` in `dtype`."""
    if interpreting.value:
        values = codes.astype(dtype) * unit_of(stored, dtype)
        return jnp.where(source_rows(height)[:, None] < 0, jnp.nan, values)

    def emit(words: list[Register]) -> list[list[Register]]:
        code, pairs = _decoding(stored, dtype), []
        for word in words:
            pairs.append(llvm.inline_asm(integer(32), [word], code, "=r,r"))
            if height == 32:  # Anything will do for the other row, and this costs nothing.
                pairs.append(llvm.mlir_undef(integer(32)))
        element = mgpu.utils.dtype_to_ir_type(dtype)
        return [[each for pair in pairs for each in repacked([pair], element, 2)]]

    return inline(emit, None, [codes], [jax.ShapeDtypeStruct((PRODUCT_ROWS, LINE), dtype)])[0]


def multiply_add(
    to: str,
    pair: str,
    factor: str | float,
    addend: str | float = -0.0,
    dtype: DTypeLike = "bfloat16",
) -> str:
    """PTX for `pair * factor + addend`, on registers of two floats. A number serves both halves."""
    factor, addend = (
        x if isinstance(x, str) else str(np.array([x, x], dtype).view(np.uint32)[0])
        for x in (factor, addend)
    )
    kind = "bf16x2" if jnp.dtype(dtype) == jnp.bfloat16 else "f16x2"
    code = f"mov.b32 by, {factor}; mov.b32 plus, {addend}; fma.rn.{kind} {to}, {pair}, by, plus;"
    return "{ .reg .b32 by, plus; " + code + " }"


def widen_integers(
    to: str, word: str, places: tuple[int, int], dtype: DTypeLike = "bfloat16"
) -> str:
    """PTX that turns the int8s at two `places` of a word into floats, times their `unit_of`."""
    # Read as a 16-bit float, a byte is that many of the smallest subnormal number.
    code = f"xor.b32 {to}, {word}, 0x80808080; prmt.b32 {to}, {to}, 0, 0x4{places[1]}4{places[0]};"
    factor, unit = 2.0 ** (jnp.finfo(dtype).maxexp - 1), unit_of(jnp.int8, dtype)
    return code + multiply_add(to, to, factor, -128 * unit, dtype)


def _decoding(stored: jnp.dtype, dtype: jnp.dtype) -> str:
    """PTX that turns two stored numbers, in the low bits of `$1`, into two of `dtype` in `$0`."""
    wide = jnp.finfo(dtype)
    if stored == jnp.float8_e4m3fn and dtype == jnp.float16 and target().capability >= _ADA:
        code = ".reg .b16 h<2>; mov.b32 {h0, h1}, $1; cvt.rn.f16x2.e4m3x2 $0, h0;"
    elif stored == jnp.int8:
        code = widen_integers("$0", "$1", (0, 1), dtype)
    else:
        # The exponent's and the mantissa's bits go in place. A factor then mends the bias.
        narrow = jnp.finfo(_FLOATS[stored.name])
        magnitude = (1 << narrow.bits - 1) - 1 << wide.nmant - narrow.nmant
        to_top = (
            "prmt.b32 a, $1, 0, 0x1404;" if narrow.bits == 8 else "mul.lo.u32 a, $1, 0x1001000;"
        )
        code = f"{to_top} shr.u32 b, a, {wide.nexp - narrow.nexp};"
        code += f"and.b32 b, b, {magnitude * 0x10001}; and.b32 a, a, 0x80008000; or.b32 $0, a, b;"
        code += multiply_add("$0", "$0", 2.0 ** (narrow.minexp - wide.minexp), dtype=dtype)
    return "{ .reg .b32 a, b; " + code + " }"
