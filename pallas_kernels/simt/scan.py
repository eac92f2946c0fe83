"""Prefix sums over a block."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.layouts import iota, padded
from pallas_kernels.simt.memory import gather, scatter, sync, with_shared
from pallas_kernels.simt.pointers import Ref, Register
from pallas_kernels.support import interpreting

WARP = 32


def cumsum(values: Array) -> tuple[Array, Array]:
    """The inclusive prefix sums of an int32 or float32 vector, and its total."""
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

    return with_shared(join_warps, plgpu.SMEM(slots.shape, values.dtype))


def _warp_cumsum(values: Array) -> Array:
    if interpreting.value:
        return jnp.cumsum(values.reshape(-1, WARP), axis=1).reshape(-1)
    kind, register = ("f32", "f") if values.dtype == jnp.float32 else ("s32", "r")
    steps = "".join(
        f"shfl.sync.up.b32 lower|p, $0, {2**step}, 0, -1; @p add.{kind} $0, $0, lower;"
        for step in range(5)
    )
    code = f"{{ .reg .pred p; .reg .{kind} lower; mov.b32 $0, $1; {steps} }}"

    def emit(elements: list[Register]) -> list[list[Register]]:
        return [[ptx(code, f"={register},{register}", e, out=e.type) for e in elements]]

    return inline(emit, None, [values], [jax.ShapeDtypeStruct(values.shape, values.dtype)])[0]
