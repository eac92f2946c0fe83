"""A ring of stages that Hopper's copy engine (TMA) fills, for warpgroups that go at their own pace.

Each stage has one barrier for when it is filled, and one for when it is freed. Pallas's own copies
cannot take fewer than 8 rows, and cost all 128 threads an arrival each.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.layers.matrix.panels import Buffer, Warpgroups, await_batches, swizzling
from pallas_kernels.layers.matrix.rows import below, lane
from pallas_kernels.simt.inline import inline, ptx, ref_type
from pallas_kernels.simt.layouts import WARPS
from pallas_kernels.simt.pointers import Pointer, Ref, Register, constant

_FILLED, _FREED = 0, 1
_WAIT = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra W; }"


class Strip(NamedTuple):
    """A copy of `source[top : top + len(into), left:]`, as wide as `into`. 0 is past its edges."""

    source: Ref
    top: Array
    left: Array | int
    into: Ref


class Stage(NamedTuple):
    """A place in the ring, and whether the ring has been gone round an odd number of times."""

    slot: Array
    phase: Array

    @classmethod
    def first(cls) -> "Stage":
        return cls(jnp.int32(0), jnp.int32(0))


class Ring(NamedTuple):
    """One thread fills the stages in turn, and some warpgroups read each."""

    barriers: Ref

    @staticmethod
    def memory(stages: int) -> Buffer:
        return plgpu.SMEM((stages, 4), jnp.int32)

    def start(self, team: Warpgroups, readers: int) -> None:
        """All of the block's threads call this first."""

        def emit(barriers: Pointer) -> None:
            thread = mgpu.thread_idx()
            counts = constant(1, thread), constant(readers * WARPS, thread)
            count = arith.select(below(lane(2), 1), *counts)
            is_wanted = below(thread, 2 * self.barriers.shape[0])
            address = barriers._replace(itemsize=8).address(thread)
            ptx("@$0 mbarrier.init.shared.b64 [$1], $2;", "b,r,r", is_wanted, address, count)

        inline(emit, self.barriers, [], writes=True)
        await_batches(team, but=0)

    def after(self, stage: Stage, steps: int = 1) -> Stage:
        stages = self.barriers.shape[0]
        laps, rest = divmod(steps, stages)
        wraps = (stage.slot + rest >= stages).astype(jnp.int32)
        return Stage(stage.slot + rest - wraps * stages, stage.phase ^ wraps ^ laps % 2)

    def fill(self, stage: Stage, strips: Sequence[Strip]) -> Stage:
        """Starts the copies into a stage, once it is free. Gives the next stage."""
        size = sum(math.prod(each.into.shape) * each.into.dtype.itemsize for each in strips)
        # A new barrier counts as having passed the phase before its first.
        self._run(_WAIT, stage._replace(phase=stage.phase ^ 1), _FREED)
        self._run(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};", stage, _FILLED)
        for strip in strips:
            _copy(strip, self.barriers, 2 * stage.slot + _FILLED)
        return self.after(stage)

    def await_filled(self, stage: Stage) -> None:
        self._run(_WAIT, stage, _FILLED)

    def free(self, stage: Stage) -> None:
        self._run("@$2 mbarrier.arrive.shared.b64 _, [$0];", stage, _FREED)

    def _run(self, code: str, stage: Stage, which: int) -> None:
        """`code` gets one of the stage's barriers, its phase, and whether this is lane 0."""

        def emit(barriers: Pointer, index: list[Register], phase: list[Register]) -> None:
            ptx(code, "r,r,b", barriers.address(index[0]), phase[0], below(lane(32), 1))

        inline(emit, self.barriers, [4 * stage.slot + 2 * which, stage.phase], writes=True)


def is_filler() -> Array:
    """True in one thread of a warpgroup."""
    result = jax.ShapeDtypeStruct((), jnp.bool_)
    scope = mgpu.utils.ThreadSubset.WARPGROUP
    return inline(lambda: [[mgpu.utils.single_thread_predicate(scope)]], None, [], [result])[0]


def _copy(strip: Strip, barriers: Ref, barrier: Array) -> None:
    shape, dtype = strip.into.shape, strip.into.dtype

    def emit(
        context: mgpu.LaunchContext,
        source: Register,
        into: Register,
        barriers: Register,
        *scalars: mgpu.FragmentedArray,
    ) -> None:
        barrier, *corner = (each.registers.item() for each in scalars)
        starts = (arith.index_cast(ir.IndexType.get(), each) for each in corner)
        first = mgpu.utils.memref_ptr(barriers)
        context.async_copy(
            src_ref=source,
            dst_ref=mgpu.memref_reshape(into, shape),
            gmem_slice=tuple(map(mgpu.ds, starts, shape)),
            swizzle=shape[1] * dtype.itemsize,
            barrier=mgpu.BarrierRef(first, barrier, None, 1),  # pyright: ignore[reportArgumentType]
            arrive=False,
            predicate=None,
        )

    refs = [ref_type(False, ()), ref_type(True, swizzling(shape, dtype)), ref_type(True, ())]
    scalars = [jnp.asarray(each, jnp.int32) for each in (barrier, strip.top, strip.left)]
    run = plgpu.inline_mgpu(arg_types=refs + [plgpu.Layout.WG_SPLAT(())] * 3)
    run(emit)(strip.source, strip.into, barriers, *scalars)
