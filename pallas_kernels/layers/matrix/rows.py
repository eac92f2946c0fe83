"""Moves chosen rows of a matrix between memory and registers, up to 16 bytes a thread at a time.

`rows` has `WARPS`, `TILE` or `PRODUCT_ROWS` entries, which decides the layout. A negative row, and
a column past the end, reads as 0 and is not written.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import TILE, WARPS
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant, integer
from pallas_kernels.support import interpreting

_WIDEST_ACCESS = 16
_ACCESS_TYPE = {2: "b16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


class Columns(NamedTuple):
    """`size` columns from `start`, which is a multiple of 8. Registers hold at `least` so many."""

    start: Array | int
    size: int
    least: int = 0

    def width(self, height: int) -> int:
        """The columns that registers hold for them, zeros included."""
        size = max(self.size, self.least)
        if height != WARPS:
            return size + -size % (32 if height == TILE else 8)
        return next((width for width in (32, 64, 128) if size <= width), size + -size % 256)


def load_rows(ref: Ref, rows: Array, columns: Columns, block: Array | int | None = None) -> Array:
    """`ref[rows, columns]`. With `block`, from the shared memory of that block of the cluster."""
    shape = len(rows), columns.width(len(rows))
    if interpreting.value:
        return ref[...].at[_indices(ref, rows, columns)].get(mode="fill", fill_value=0)

    def emit(pointer: Pointer, *operands: list[Register]) -> list[list[Register]]:
        own_rows, start, *peer = operands
        pointer = _in_block(pointer, *peer)
        accesses = _accesses(ref, pointer, own_rows, len(rows), start[0], columns)
        return [
            [element for access in accesses for element in access.load(pointer.space, ref.dtype)]
        ]

    arrays = [rows, columns.start] + ([] if block is None else [block])
    return inline(emit, ref, arrays, [jax.ShapeDtypeStruct(shape, ref.dtype)])[0]


def store_rows(
    ref: Ref, rows: Array, columns: Columns, values: Array, block: Array | None = None
) -> None:
    """`ref[rows, columns] = values`, rounded to the ref's dtype."""
    values = values.astype(ref.dtype)
    if interpreting.value:
        ref[...] = ref[...].at[_indices(ref, rows, columns)].set(values, mode="drop")
        return

    def emit(pointer: Pointer, *operands: list[Register]) -> None:
        own_rows, start, elements, *peer = operands
        pointer = _in_block(pointer, *peer)
        accesses = _accesses(ref, pointer, own_rows, len(rows), start[0], columns)
        for index, access in enumerate(accesses):
            access.store(
                pointer.space, elements[index * access.length : (index + 1) * access.length]
            )

    inline(
        emit, ref, [rows, columns.start, values] + ([] if block is None else [block]), writes=True
    )


class Access(NamedTuple):
    """One thread's load or store of `length` adjacent elements."""

    address: Register
    wanted: Register
    length: int

    def load(self, space: str, dtype: jnp.dtype) -> list[Register]:
        size = self.length * dtype.itemsize
        word, words, kind = _words(size)
        names = [f"${index}" for index in range(words)]
        code = "".join(f"mov.b{word.width} {name}, 0; " for name in names)
        code += f"@${words} ld.{space}.{_ACCESS_TYPE[size]} {_listed(names)}, [${words + 1}];"
        constraints = ",".join([f"=&{kind}"] * words + ["b", _class_of(self.address)])
        result = word if words == 1 else llvm.StructType.get_literal([word] * words)
        loaded = ptx(code, constraints, self.wanted, self.address, out=result)
        parts = (
            [loaded] if words == 1 else [llvm.extractvalue(word, loaded, [i]) for i in range(words)]
        )
        return repacked(parts, mgpu.utils.dtype_to_ir_type(dtype), self.length)

    def store(self, space: str, elements: Sequence[Register]) -> None:
        size = self.length * mgpu.bytewidth(elements[0].type)
        word, words, kind = _words(size)
        names = [f"${index + 2}" for index in range(words)]
        code = f"@$0 st.{space}.{_ACCESS_TYPE[size]} [$1], {_listed(names)};"
        constraints = ",".join(["b", _class_of(self.address), *kind * words])
        ptx(code, constraints, self.wanted, self.address, *repacked(elements, word, words))


def row_address(pointer: Pointer, row: Register, stride: int, column: Register) -> Register:
    """In 64 bits for global memory, where a matrix may have more than 2**31 elements."""
    rows = pointer._replace(itemsize=stride * pointer.itemsize)
    return pointer._replace(start=rows.address(row)).address(column)


def plus(value: Register, step: int) -> Register:
    return arith.addi(value, constant(step, value))


def times(value: Register, factor: int) -> Register:
    return arith.muli(value, constant(factor, value))


def below(value: Register, limit: int) -> Register:
    """Whether `0 <= value < limit`."""
    return arith.cmpi(arith.CmpIPredicate.ult, value, constant(limit, value))


def lane(lanes: int) -> Register:
    """This thread's rank among the `lanes` that share a row."""
    thread = mgpu.thread_idx()
    return arith.remui(thread, constant(lanes, thread))


def _in_block(pointer: Pointer, block: list[Register] | None = None) -> Pointer:
    if block is None:
        return pointer
    code, start = "mapa.shared::cluster.u32 $0, $1, $2;", pointer.start
    start = ptx(code, "=r,r,r", start, *block, out=start.type)
    return pointer._replace(start=start, space="shared::cluster")


def _accesses(
    ref: Ref, pointer: Pointer, rows: list[Register], height: int, start: Register, columns: Columns
) -> Iterator[Access]:
    """In the order of a thread's registers."""
    width, (num_rows, stride) = columns.width(height), ref.shape
    lanes, run = (32, min(8, width // 32)) if height == WARPS else (4, 8 if height == TILE else 2)
    count = 1 if stride % run else min(run, _WIDEST_ACCESS // pointer.itemsize)
    own = arith.muli(lane(lanes), constant(run, start))
    first = arith.addi(start, own)
    bases = [(row_address(pointer, row, stride, first), below(row, num_rows)) for row in rows]
    for left in range(0, width, lanes * run):
        for base, wanted_row in bases:
            for offset in range(left, left + run, count):
                wanted = wanted_row
                if left + lanes * run > columns.size:
                    wanted = arith.andi(wanted, below(plus(own, offset), columns.size))
                if not isinstance(columns.start, int):
                    wanted = arith.andi(wanted, below(plus(first, offset), stride))
                yield Access(plus(base, offset * pointer.itemsize), wanted, count)


def _indices(ref: Ref, rows: Array, columns: Columns) -> tuple[Array, Array]:
    offsets = jnp.arange(columns.width(len(rows)))
    wanted = jnp.where(offsets < columns.size, columns.start + offsets, ref.shape[1])
    return jnp.where(rows < 0, ref.shape[0], rows)[:, None], wanted


def _words(size: int) -> tuple[ir.IntegerType, int, str]:
    """The type, number and constraint of the registers that hold `size` bytes."""
    return (integer(16), 1, "h") if size == 2 else (integer(32), size // 4, "r")


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else "{" + ", ".join(names) + "}"


def _class_of(address: Register) -> str:
    return "l" if address.type.width == 64 else "r"


def repacked(parts: Sequence[Register], element: ir.Type, count: int) -> list[Register]:
    """The same bits, as `count` values of another type."""
    packed = vector.from_elements(ir.VectorType.get([len(parts)], parts[0].type), list(parts))
    cast = vector.bitcast(ir.VectorType.get([count], element), packed)
    return [vector.extract(cast, [], [index]) for index in range(count)]
