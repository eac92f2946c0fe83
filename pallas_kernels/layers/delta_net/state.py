"""One value head's state in a block's registers, and the delta rule on it.

Four threads share four adjacent value columns, and each holds a quarter of their keys. So a token's
sums need only two shuffles, and the warps never wait for each other.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import simt
from pallas_kernels.layers.matrix.rounding import along, fma
from pallas_kernels.layers.matrix.rows import Access, Columns, below, lane, load_rows, row_address
from pallas_kernels.simt import THREADS, TILE, Ref
from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.pointers import Pointer, Register, constant
from pallas_kernels.support import interpreting

_RUN = THREADS // TILE

ByColumn = Sequence[Array]
"""Four arrays. Row `r` of array `c` belongs to value column `4 * r + c`."""


def load_state(matrix: Ref) -> ByColumn:
    """A `[K, V]` matrix, transposed."""
    return _load(matrix, _keys_of(matrix))


def store_state(matrix: Ref, state: ByColumn) -> None:
    _store(matrix, _keys_of(matrix), state)


def load_values(ref: Ref, row: Array) -> ByColumn:
    """A row with an entry for each value column."""
    return _load(ref, _repeated(row))


def store_values(ref: Ref, row: Array, values: ByColumn) -> None:
    _store(ref, _repeated(row), values)


def load_key(ref: Ref, row: Array) -> Array:
    """A key or a query, repeated for each value column."""
    return load_rows(ref, _repeated(row), Columns(0, ref.shape[1]))


def load_scalar(ref: Ref, row: Array) -> Array:
    """A row's only entry, repeated for each value column."""
    return simt.gather(ref, _repeated(row))


def recall(state: ByColumn, key: Array) -> ByColumn:
    """`key @ state`. A thread adds its own terms in order, and then those of the other three."""
    if interpreting.value:
        return [(columns * key).sum(axis=1) for columns in state]

    def emit(key: list[Register], *state: list[Register]) -> list[list[Register]]:
        real, code = key[0].type, "fma.rn.f32 $0, $1, $2, $3;"
        sums = [arith.constant(real, 0.0)] * _RUN
        # Four products in a row share the key's register, which spares reads of the register file.
        for entry, *columns in zip(key, *state, strict=True):
            pairs = zip(columns, sums, strict=True)
            sums = [llvm.inline_asm(real, [entry, *pair], code, "=f,f,f,f") for pair in pairs]
        for distance in (1, 2):
            code = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
            sums = [arith.addf(total, ptx(code, "=f,f", total, out=real)) for total in sums]
        return [[total] for total in sums]

    return inline(emit, None, [key, *state], [jax.ShapeDtypeStruct((TILE,), jnp.float32)] * _RUN)


def updated(state: ByColumn, decay: Array, key: Array, corrections: ByColumn) -> ByColumn:
    """`decay * state + outer(key, corrections)`."""
    pairs = zip(state, corrections, strict=True)
    return [fma(key, along(each, key), columns * along(decay, key)) for columns, each in pairs]


def _repeated(row: Array) -> Array:
    return simt.full((TILE,), row, jnp.int32)


def _keys_of(matrix: Ref) -> Array:
    return simt.iota((TILE, Columns(0, matrix.shape[0]).width(TILE)), 1)


def _load(ref: Ref, rows: Array) -> ByColumn:
    """Each element of `rows` reads that row at its own value columns, or 0 outside `ref`."""
    if interpreting.value:
        places = (ref[...].at[rows, columns] for columns in _columns(rows))
        return [each.get(mode="fill", fill_value=0) for each in places]

    def emit(pointer: Pointer, rows: list[Register]) -> list[Sequence[Register]]:
        runs = (each.load(pointer.space, ref.dtype) for each in _accesses(ref, pointer, rows))
        return [*zip(*runs, strict=True)]

    return list(inline(emit, ref, [rows], [jax.ShapeDtypeStruct(rows.shape, ref.dtype)] * _RUN))


def _store(ref: Ref, rows: Array, values: ByColumn) -> None:
    if interpreting.value:
        stored = ref[...]
        for columns, each in zip(_columns(rows), values, strict=True):
            stored = stored.at[rows, columns].set(each, mode="drop")
        ref[...] = stored
        return

    def emit(pointer: Pointer, rows: list[Register], *values: list[Register]) -> None:
        for access, *run in zip(_accesses(ref, pointer, rows), *values, strict=True):
            access.store(pointer.space, run)

    inline(emit, ref, [rows, *values], writes=True)


def _columns(like: Array) -> list[Array]:
    first = _RUN * jax.lax.broadcasted_iota(jnp.int32, like.shape, 0)
    return [first + offset for offset in range(_RUN)]


def _accesses(ref: Ref, pointer: Pointer, rows: Sequence[Register]) -> Iterator[Access]:
    (height, width), thread = ref.shape, lane(THREADS)
    column = arith.andi(thread, constant(-_RUN, thread))
    for row in rows:
        wanted = arith.andi(below(row, height), below(column, width))
        yield Access(row_address(pointer, row, width, column), wanted, _RUN)
