"""Lists in shared memory that all threads of a block fill."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import CHUNK, THREADS, TILE
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant, integer
from pallas_kernels.support import interpreting

_SPARE = TILE * CHUNK // THREADS  # What one thread may write past the end of a list.

# One atomic serves all of a thread's elements, since each under a condition would be a branch.
_CLAIM = """{
    .reg .pred any;
    .reg .s32 count;
    cvt.rni.s32.f32 count, $2;
    mov.b32 $0, 0;
    setp.ne.s32 any, count, 0;
    @any atom.shared.add.s32 $0, [$1], count;
}"""
_STORE = """{
    .reg .pred wanted;
    setp.ne.f32 wanted, $2, 0f00000000;
    @wanted st.shared.v2.b32 [$1], {$3, $4};
    mov.b32 $0, $1;
    @wanted add.s32 $0, $0, 8;
}"""


def pair_list(size: int) -> object:
    """Room for `size` pairs of 32-bit numbers. The last entry counts those offered: zero it."""
    return plgpu.SMEM((2 * (size + _SPARE + 1),), jnp.int32)


def append_pairs(pairs: Ref, tiles: Sequence[Array], wanted: Array) -> None:
    """Adds the pairs of two tiles' elements, in any order, where `wanted` is 1.0 and not 0.0."""
    last = pairs.shape[0] - 1
    size = last // 2 - _SPARE
    tiles = [lax.bitcast_convert_type(tile, jnp.int32) for tile in tiles]
    if interpreting.value:
        stored, taken = pairs[...], wanted.ravel() > 0
        counts = stored[last] + jnp.cumsum(taken, dtype=jnp.int32)
        places = 2 * jnp.where(taken, jnp.minimum(counts - 1, size), size)
        for half, tile in enumerate(tiles):
            stored = stored.at[places + half].set(tile.ravel())
        pairs[...] = stored.at[last].set(counts[-1])
        return

    def emit(pointer: Pointer, *arrays: list[Register]) -> None:
        counter = pointer.address(constant(last, pointer.start))
        count = _tree_sum(arrays[0])
        first = ptx(_CLAIM, "=&r,r,f", counter, count, out=integer(32))
        first = arith.minsi(first, constant(size, first))
        target = pointer.address(arith.addi(first, first))
        for elements in zip(*arrays, strict=True):
            target = ptx(_STORE, "=&r,r,f,r,r", target, *elements, out=integer(32))

    inline(emit, pairs, [wanted, *tiles], writes=True)


def _tree_sum(terms: list[Register]) -> Register:
    return functools.reduce(
        arith.addf, [functools.reduce(arith.addf, terms[i::4]) for i in range(4)]
    )
