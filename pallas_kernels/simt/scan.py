"""Prefix sums over a block's vector, and the moves within it that stay in each thread."""

from collections.abc import Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import THREADS, iota, padded
from pallas_kernels.simt.memory import gather, scatter, sync, with_shared
from pallas_kernels.simt.pointers import Ref, Register, integer
from pallas_kernels.support import interpreting

WARP = 32
_COUNT_FLAGS = """{
    .reg .b32 flags, lanes;
    vote.sync.ballot.b32 flags, $1, -1;
    mov.b32 lanes, %lanemask_le;
    and.b32 flags, flags, lanes;
    popc.b32 $0, flags;
}"""


def cumsum(values: Array) -> tuple[Array, Array]:
    """The inclusive prefix sums of a boolean, int32 or float32 vector, and its total."""
    warps = values.size // WARP
    ids, slots = iota(values.size), iota(padded(warps))
    within = _warp_cumsum(values)

    def join_warps(totals: Ref) -> tuple[Array, Array]:
        scatter(totals, ids >> 5, within, (ids & 31) == 31)
        sync()
        sums = gather(totals, slots, slots < warps)
        scatter(totals, slots, _warp_cumsum(sums) if warps <= WARP else cumsum(sums)[0])
        sync()
        return within + gather(totals, (ids >> 5) - 1, ids >= WARP), totals[warps - 1]

    return with_shared(join_warps, plgpu.SMEM(slots.shape, within.dtype))


def _warp_cumsum(values: Array) -> Array:
    flags = values.dtype == jnp.bool_
    result = jax.ShapeDtypeStruct(values.shape, jnp.int32 if flags else values.dtype)
    if interpreting.value:
        return jnp.cumsum(values.reshape(-1, WARP), axis=1, dtype=result.dtype).reshape(-1)
    kind, register = ("f32", "f") if values.dtype == jnp.float32 else ("s32", "r")
    steps = "".join(
        f"shfl.sync.up.b32 lower|p, $0, {2**step}, 0, -1; @p add.{kind} $0, $0, lower;"
        for step in range(5)
    )
    code = f"{{ .reg .pred p; .reg .{kind} lower; mov.b32 $0, $1; {steps} }}"

    def scan(element: Register) -> Register:
        if flags:
            return ptx(_COUNT_FLAGS, "=r,b", element, out=integer(32))
        return ptx(code, f"={register},{register}", element, out=element.type)

    return inline(lambda elements: [list(map(scan, elements))], None, [values], [result])[0]


def regroup(vectors: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
    """Joins vectors end to end, and cuts vectors of `sizes` from the start."""
    spans = [(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    if interpreting.value:
        return [jnp.concatenate(vectors)[start:end] for start, end in spans]

    def emit(*parts: list[Register]) -> list[list[Register]]:
        joined = [element for part in parts for element in part]
        return [joined[start // THREADS : end // THREADS] for start, end in spans]

    results = [jax.ShapeDtypeStruct((size,), vectors[0].dtype) for size in sizes]
    return list(inline(emit, None, vectors, results))


def thread_sums(values: Array) -> Array:
    """What each thread's elements of a vector add up to."""
    parts = regroup([values], [THREADS] * (values.size // THREADS))
    return sum(parts[1:], parts[0])
