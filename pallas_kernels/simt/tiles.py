"""Reads any 32 chunks of a row in 16-byte loads, however the row is aligned."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import CHUNK, TILE, across, iota
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant, integer
from pallas_kernels.support import interpreting

_RUN = 8  # A thread holds runs of this many neighbouring tokens.
_LOAD_BYTES = 16


def token_ids(chunks: Array) -> Array:
    return across(chunks * CHUNK) + iota((TILE, CHUNK), 1)


def load_tile(row: Ref, chunks: Array, size: int) -> Array:
    """The `[TILE, CHUNK]` logits of `chunks`, as stored. Pass them to `as_float32` before use."""
    ids = token_ids(chunks)
    if interpreting.value:
        return jnp.take(row[...][:size], ids, fill_value=-jnp.inf)
    dtype, itemsize, alignment = row.dtype, row.dtype.itemsize, _alignment(row)
    fill = int(np.full(4 // itemsize, -np.inf, row.dtype).view(np.int32)[0])

    def load_run(pointer: Pointer, first: Register) -> list[Register]:
        start, loads = pointer.address(first), _RUN * itemsize // _LOAD_BYTES
        skew = arith.constant(integer(32), 0)
        if alignment < _LOAD_BYTES:
            skew = arith.andi(arith.trunci(integer(32), start), constant(_LOAD_BYTES - 1, skew))
            start, loads = arith.subi(start, arith.extui(start.type, skew)), loads + 1
        offset = arith.subi(arith.muli(first, constant(itemsize, first)), skew)
        words = []
        for step in range(0, loads * _LOAD_BYTES, _LOAD_BYTES):
            end = constant(size * itemsize - step, offset)
            words += _load_words(
                start, step, arith.cmpi(arith.CmpIPredicate.slt, offset, end), fill
            )
        words = _shift_down(words, skew, alignment)[: _RUN * itemsize // 4]
        packed = vector.from_elements(ir.VectorType.get([len(words)], integer(32)), words)
        run = vector.bitcast(ir.VectorType.get([_RUN], mgpu.utils.dtype_to_ir_type(dtype)), packed)
        return [vector.extract(run, [], [i]) for i in range(_RUN)]

    def emit(pointer: Pointer, ids: list[Register]) -> list[list[Register]]:
        return [[element for first in ids[::_RUN] for element in load_run(pointer, first)]]

    return inline(emit, row, [ids], [jax.ShapeDtypeStruct(ids.shape, row.dtype)])[0]


def as_float32(tile: Array, row: Ref, chunks: Array, size: int) -> Array:
    """A loaded tile, with -inf past `size`. Apart from the load, so that loads can run ahead."""
    tile = tile.astype(jnp.float32)
    if _alignment(row) == _LOAD_BYTES and size % _RUN == 0:
        return tile
    return jnp.where(iota(tile.shape, 1) < across(size - chunks * CHUNK), tile, -jnp.inf)


def _alignment(row: Ref) -> int:
    return math.gcd(row.shape[0] * row.dtype.itemsize, _LOAD_BYTES)


def _load_words(start: Register, step: int, wanted: Register, fill: int) -> list[Register]:
    fills = "".join(f"mov.b32 ${i}, {fill};" for i in range(4))
    code = f"{fills} @$4 ld.global.nc.v4.b32 {{$0, $1, $2, $3}}, [$5 + {step}];"
    four = llvm.StructType.get_literal([integer(32)] * 4)
    loaded = ptx(code, "=&r,=&r,=&r,=&r,b,l", wanted, start, out=four)
    return [llvm.extractvalue(integer(32), loaded, [i]) for i in range(4)]


def _shift_down(words: list[Register], skew: Register, alignment: int) -> list[Register]:
    """Drops the first `skew` bytes, one bit of `skew` at a time, so that no index is dynamic."""
    for distance in (8, 4):
        if alignment <= distance:
            bit = arith.andi(skew, constant(distance, skew))
            moves = arith.cmpi(arith.CmpIPredicate.ne, bit, constant(0, skew))
            pairs = zip(words[distance // 4 :], words, strict=False)
            words = [arith.select(moves, later, word) for later, word in pairs]
    if alignment == 2:
        bits = arith.muli(skew, constant(8, skew))  # A funnel shift takes this modulo 32.
        words = [llvm.intr_fshr(high, low, bits) for low, high in pairwise(words)]
    return words
