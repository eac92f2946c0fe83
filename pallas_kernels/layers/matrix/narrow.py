"""Widens int8, FP8 and 4-bit floats from shared memory into the left operand of a product.

bfloat16 and float16 hold each of these numbers exactly. A thread reads two neighbours at a time,
and turns them into one register with a few bit operations, which every GPU has.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import simt
from pallas_kernels.layers.matrix.panels import LINE, swizzling
from pallas_kernels.layers.matrix.rows import lane, repacked
from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant, integer
from pallas_kernels.support import interpreting

_FLOATS = {"float8_e4m3fn": jnp.float8_e4m3fn, "uint8": jnp.float4_e2m1fn}


def bits_of(stored: jnp.dtype) -> int:
    """The size of a weight. A uint8 holds two 4-bit floats, the low half first."""
    return 4 if stored == jnp.uint8 else 8 * stored.itemsize


def unit_of(stored: jnp.dtype, dtype: jnp.dtype) -> float:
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


def widen(
    lines: Ref, first: Array | int, height: int, start: int, stored: jnp.dtype, dtype: jnp.dtype
) -> Array:
    """64 numbers from the `start`th, of `height` swizzled `lines`, as `[64, 64]` in `dtype`."""
    bits, line_bytes = bits_of(stored), lines.shape[1] * lines.dtype.itemsize
    if interpreting.value:
        rows = source_rows(height)
        codes = lines[...][first + rows].view(stored)
        if bits == 4:
            codes = jax.lax.bitcast_convert_type(codes, jnp.float4_e2m1fn).reshape(len(rows), -1)
        values = codes[:, start : start + LINE].astype(dtype) * unit_of(stored, dtype)
        return jnp.where(rows[:, None] < 0, jnp.nan, values)

    def emit(pointer: Pointer, top: list[Register]) -> list[list[Register]]:
        def number(value: int) -> Register:
            return constant(value, top[0])

        def times(value: Register, factor: int) -> Register:
            return arith.muli(value, number(factor))

        warp, row = arith.divui(lane(simt.THREADS), number(32)), arith.divui(lane(32), number(4))
        own = times(arith.addi(times(warp, height // 4), row), line_bytes)
        permutation = arith.andi(arith.shrui(own, number(3)), number(line_bytes - 16))
        own = arith.addi(arith.addi(own, times(lane(4), bits // 4)), permutation)
        base = arith.addi(pointer.start, times(top[0], line_bytes))
        code, pairs = _decoding(stored, dtype), []
        for byte in range(start * bits // 8, (start + LINE) * bits // 8, bits):
            piece = arith.addi(base, arith.xori(own, number(byte - byte % 16)))
            for half in range(height // 32):
                load = f"ld.shared.u{2 * bits} $0, [$1 + {byte % 16 + half * 8 * line_bytes}];"
                raw = ptx(load, "=r,r", piece, out=integer(32))
                pairs.append(llvm.inline_asm(integer(32), [raw], code, "=r,r"))
                if height == 32:  # Anything will do for the other row, and this costs nothing.
                    pairs.append(raw)
        element = mgpu.utils.dtype_to_ir_type(dtype)
        return [[each for pair in pairs for each in repacked([pair], element, 2)]]

    shape = jax.ShapeDtypeStruct((PRODUCT_ROWS, LINE), dtype)
    return inline(emit, lines, [first], [shape], transforms=swizzling(lines.shape, lines.dtype))[0]


def _decoding(stored: jnp.dtype, dtype: jnp.dtype) -> str:
    """PTX that turns two stored numbers, in the low bits of `$1`, into two of `dtype` in `$0`."""
    wide = jnp.finfo(dtype)

    def multiply_add(factor: float, addend: float = -0.0) -> str:
        first, second = (int(np.array([x, x], dtype).view(np.uint32)[0]) for x in (factor, addend))
        kind = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
        return f"mov.b32 a, {first}; mov.b32 b, {second}; fma.rn.{kind} $0, $0, a, b;"

    if stored == jnp.int8:
        # Read as a 16-bit float, a byte is that many of the smallest subnormal number.
        code = "xor.b32 a, $1, 0x8080; prmt.b32 $0, a, 0, 0x4140;"
        code += multiply_add(2.0 ** (wide.maxexp - 1), -128 * unit_of(stored, dtype))
    else:
        # The exponent's and the mantissa's bits go in place. A factor then mends the bias.
        narrow = jnp.finfo(_FLOATS[stored.name])
        magnitude = (1 << narrow.bits - 1) - 1 << wide.nmant - narrow.nmant
        to_top = (
            "prmt.b32 a, $1, 0, 0x1404;" if narrow.bits == 8 else "mul.lo.u32 a, $1, 0x1001000;"
        )
        code = f"{to_top} shr.u32 b, a, {wide.nexp - narrow.nexp};"
        code += f"and.b32 b, b, {magnitude * 0x10001}; and.b32 a, a, 0x80008000; or.b32 $0, a, b;"
        code += multiply_add(2.0 ** (narrow.minexp - wide.minexp))
    return "{ .reg .b32 a, b; " + code + " }"
