"""A warp's two products with a tile of an int8 cache, which it widens in registers.

They run on `mma.sync`, whose bits are those of `wgmma`. Each thread reads four adjacent integers at
a time. So within every 16 columns of the queries and of the weighted sums, a thread holds four
adjacent ones too. A product adds its 16 terms at once, so their order changes no bit.

In shared memory, each row of a tile is a head's integers, its scale, and padding.
"""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.layers.attention.int8 import scale_pair, widen_pair
from pallas_kernels.layers.attention.walk import TILE
from pallas_kernels.layers.matrix.rows import (
    Access,
    below,
    lane,
    plus,
    repacked,
    row_address,
    times,
)
from pallas_kernels.simt.inline import inline, ptx_results
from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant, integer

PADDING = 16  # Bytes after a row's integers. They spread a column over all banks.
_TERMS = 16
_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
_REGISTERS = ".reg .b32 word<4>, scale<8>, low, high, b0, b1;"


def load_queries(ref: Ref, rows: Array) -> Array:
    """`ref[rows]`, with its columns in the order that `scores` takes."""

    def emit(pointer: Pointer, rows: list[Register]) -> list[list[Register]]:
        runs = [each.load("global", ref.dtype) for each in _runs(ref, pointer, rows, ref.shape[1])]
        pairs = zip(runs[::2], runs[1::2], strict=True)
        return [[x for top, low in pairs for x in (*top[:2], *low[:2], *top[2:], *low[2:])]]

    shape = jax.ShapeDtypeStruct((PRODUCT_ROWS, ref.shape[1]), ref.dtype)
    return inline(emit, ref, [rows], [shape])[0]


def store_sums(ref: Ref, rows: Array, sums: Array) -> None:
    """Writes what `add_weighted` gave to these `rows` of shared memory, in the usual order."""

    def emit(pointer: Pointer, rows: list[Register], held: list[Register]) -> None:
        for index, run in enumerate(_runs(ref, pointer, rows, sums.shape[1])):
            first = 4 * index - 2 * (index % 2)
            run.store("shared", [held[first + offset] for offset in (0, 4, 1, 5)])

    inline(emit, ref, [rows, sums], writes=True)


def scores(queries: Array, keys: Array) -> Array:
    """`queries @ tile.T`, for the tile at the address `keys`."""
    size = queries.shape[1]
    stride, count = size + PADDING, TILE // 2
    rows, scales = (f"${count + size // 4 + index}" for index in range(2))
    code = [f"mov.b32 ${index}, 0;" for index in range(count)]
    for group in range(TILE // 8):  # Of 8 keys, of which this thread widens one.
        code.append(f"ld.shared.b32 low, [{scales} + {8 * group * stride + size}];")
        code.append(scale_pair(f"scale{group}", "low", "low"))
    for step, top in itertools.product(range(size // _TERMS), range(0, TILE, 32)):
        code.append(_load_words(rows, top * stride + step * _TERMS))
        for word, group in enumerate(range(top // 8, top // 8 + 4)):
            code.append(widen_pair("b0", f"word{word}", (0, 1), f"scale{group}"))
            code.append(widen_pair("b1", f"word{word}", (2, 3), f"scale{group}"))
            code.append(_multiply(4 * group, count + 4 * step))

    def emit(held: list[Register], start: list[Register]) -> list[list[Register]]:
        own = arith.divui(lane(32), constant(4, start[0]))
        addresses = (arith.addi(start[0], times(row, stride)) for row in (lane(32), own))
        return [_run(code, count, [], [*repacked(held, integer(32), size // 4), *addresses])]

    shape = jax.ShapeDtypeStruct((PRODUCT_ROWS, TILE), jnp.float32)
    return inline(emit, None, [queries, keys], [shape])[0]


def add_weighted(sums: Array, weights: Array, values: Array) -> Array:
    """`sums + weights @ tile`, for the tile at the address `values`. See `store_sums`."""
    size = sums.shape[1]
    stride, count = size + PADDING, size // 2
    rows, scales = (f"${2 * count + TILE // 4 + index}" for index in range(2))
    code = []
    for group in range(TILE // 8):  # Of 8 values, of which this thread widens two.
        for row, name in enumerate(("low", "high"), 8 * group):
            code.append(f"ld.shared.b32 {name}, [{scales} + {row * stride + size}];")
        code.append(scale_pair(f"scale{group}", "low", "high"))
    for top, left in itertools.product(range(0, TILE, 32), range(0, size, _TERMS)):
        code.append(_load_words(rows, top * stride + left, ".trans"))
        for word, odd in itertools.product((0, 2), (0, 1)):  # The even columns, then the odd ones.
            group = top // 8 + word
            code.append(widen_pair("b0", f"word{word}", (odd, odd + 2), f"scale{group}"))
            code.append(widen_pair("b1", f"word{word + 1}", (odd, odd + 2), f"scale{group + 1}"))
            code.append(_multiply(left // 2 + 4 * odd, 2 * count + 2 * group))

    def emit(
        sums: list[Register], held: list[Register], start: list[Register]
    ) -> list[list[Register]]:
        addresses = (arith.addi(start[0], times(x, stride)) for x in (lane(32), times(lane(4), 2)))
        return [_run(code, count, sums, [*repacked(held, integer(32), TILE // 4), *addresses])]

    arrays = [sums, weights.astype(jnp.bfloat16), values]
    return inline(emit, None, arrays, [jax.ShapeDtypeStruct(sums.shape, sums.dtype)])[0]


def _runs(ref: Ref, pointer: Pointer, rows: list[Register], width: int) -> Iterator[Access]:
    """This thread's four columns of every 16, in each of its two rows."""
    first = times(lane(4), 4)
    starts = [row_address(pointer, row, ref.shape[1], first) for row in rows]
    for left in range(0, width, _TERMS):
        for row, start in zip(rows, starts, strict=True):
            yield Access(plus(start, left * pointer.itemsize), below(row, ref.shape[0]), 4)


def _load_words(rows: str, offset: int, order: str = "") -> str:
    """16 integers from each of 32 rows. A word holds four of one row, or transposed two of two."""
    words = "{word0, word1, word2, word3}"
    return f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {words}, [{rows} + {offset}];"


def _multiply(sums: int, left: int) -> str:
    """Adds to the four operands from `sums` on the product of those from `left` on, with `b`."""
    own, other = ("{" + ", ".join(f"${x + i}" for i in range(4)) + "}" for x in (sums, left))
    return f"{_MMA} {own}, {other}, {{b0, b1}}, {own};"


def _run(
    code: Sequence[str], count: int, start: Sequence[Register], words: Sequence[Register]
) -> list[Register]:
    """The operands are `count` sums, what they `start` from if anything, and then the `words`."""
    constraints = ["=&f"] * count + [str(index) for index in range(len(start))] + ["r"] * len(words)
    text = "\n".join(["{", _REGISTERS, *code, "}"])
    return ptx_results(text, ",".join(constraints), *start, *words, out=[ir.F32Type.get()] * count)
