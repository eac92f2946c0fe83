"""Products on the tensor cores, which add 16 terms at a time, in order, to a float32 sum.

A result's bits so depend on its row and its column alone, and terms that are 0 change nothing.
Hopper has `wgmma`, which runs in the background. Other GPUs have `mma.sync`, on registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.layers.matrix.panels import LINE, SWIZZLED, Panel
from pallas_kernels.simt.inline import inline, ptx, ref_type
from pallas_kernels.simt.layouts import PRODUCT_ROWS, WARP_ROWS, WARPS
from pallas_kernels.simt.pointers import Ref, Register
from pallas_kernels.support import interpreting, target

T = TypeVar("T")


@dataclass
class _Registers:
    """Stands in for `wgmma`'s accumulator where the sums are a plain array."""

    value: Array


def accumulate(body: Callable[[Ref], None], start: Array | int) -> Array:
    """The sums after `body` has added its products to `start`, or to that many columns of 0."""
    shape = PRODUCT_ROWS, start if isinstance(start, int) else start.shape[1]

    def run(sums: Ref) -> Array:
        body(sums)
        return sums[...]

    if not on_wgmma():
        sums = _Registers(simt.full(shape, 0, jnp.float32) if isinstance(start, int) else start)
        body(sums)
        return sums.value
    if isinstance(start, int):
        return pl.run_scoped(run, plgpu.WGMMAAccumulatorRef(shape, jnp.float32))
    return cast(Array, pl.run_state(body)(plgpu.WGMMAAccumulatorRef.init(start)))


def in_steps(sums: Ref, count: int, step: Callable[[Array, T], T], carried: T = None) -> None:
    """A loop whose every `step` adds products to `sums`, and gives what the next has `carried`."""

    def with_sums(index: Array, both: tuple[Array, T]) -> tuple[Array, T]:
        sums.value, carried = both
        carried = step(index, carried)
        return sums.value, carried

    if on_wgmma():
        lax.fori_loop(0, count, step, carried)
    else:
        sums.value, _ = lax.fori_loop(0, count, with_sums, (sums.value, carried))


def for_rows(count: int, sums: Ref, add: Callable[[], None]) -> None:
    """Calls `add`, whose products matter only for the first `count` rows of `sums`.

    On `mma.sync` each warp takes 16 rows and reads the whole right operand, so the others rest.
    """
    if target().has_wgmma or interpreting.value or count > PRODUCT_ROWS - WARP_ROWS:
        return add()

    def added() -> Array:
        add()
        return sums.value

    before, scalar = sums.value, jax.ShapeDtypeStruct((), jnp.int32)
    (warp,) = inline(lambda: [[mgpu.warp_idx()]], None, [], [scalar])
    sums.value = simt.cond((warp & WARPS - 1) * WARP_ROWS < count, added, lambda: before)


def add_product(
    sums: Ref, left: Array | Ref, right: Ref, *, transposed: bool, first: int | None = None
) -> None:
    """Starts `sums += left @ right`, or `left @ right.T`, over 64 terms.

    A `left` in registers must not be needed again. CUDA 12.9's and 13.0's assemblers may take it
    for spent, and overwrite it before a loop's next turn. Await its product within the same turn,
    since the next one fills the same registers.

    Args:
        first: The column of `sums` at which the product begins, if it does not cover them all.
    """
    start = first or 0
    stop = start + right.shape[0 if transposed else 1]
    if on_wgmma():
        part = sums if first is None else sums.at[:, start:stop]
        plgpu.wgmma(part, left, right.transpose((1, 0)) if transposed else right)
        return
    add, whole = _interpreted if interpreting.value else _mma, sums.value
    parts = [whole[:, :start]] if start else []
    parts.append(add(whole[:, start:stop], left, right, transposed))
    parts += [whole[:, stop:]] if stop < whole.shape[1] else []
    sums.value = jnp.concatenate(parts, axis=1)


def add_weighted(sums: Array, weights: Array, rows: Panel, count: int = PRODUCT_ROWS) -> Array:
    """`sums + weights @ rows`, for 64 rows. The weights are rounded to their dtype.

    Only the first `count` rows of the result matter.
    """
    narrow = weights.astype(rows.ref.dtype)
    if on_wgmma():
        return _add_all_strips(sums, narrow, rows)

    def multiply(sums: Ref) -> None:
        for strip in range(rows.width // LINE):
            add_product(sums, narrow, rows.strip(strip), transposed=False, first=strip * LINE)

    return accumulate(lambda sums: for_rows(count, sums, lambda: multiply(sums)), sums)


def _add_all_strips(sums: Array, weights: Array, rows: Panel) -> Array:
    """Each `wgmma` spans the panel's whole width. Pallas has no such view of its strips."""
    strips, layout = rows.width // LINE, plgpu.Layout.WGMMA

    def emit(
        _: mgpu.LaunchContext,
        start: mgpu.FragmentedArray,
        left: mgpu.FragmentedArray,
        lines: Register,
    ) -> mgpu.FragmentedArray:
        tiles = mgpu.memref_reshape(lines, (strips, rows.height // 8, 8, LINE))
        right = mgpu.memref_transpose(tiles, (1, 0, 2, 3))
        result = mgpu.wgmma(mgpu.WGMMAAccumulator.from_registers(start), left, right)
        ptx("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;", "")
        return result.value

    types = [layout, layout, ref_type(False, SWIZZLED)]
    run = plgpu.inline_mgpu(
        arg_types=types, return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layout)
    )
    return run(emit)(sums, weights, rows.strip(0, strips * rows.height))


def await_products(*, but: int) -> None:
    """Waits for all `but` the last of this warp's products."""
    if on_wgmma():
        plgpu.wgmma_wait(but)


def on_wgmma() -> bool:
    """Whether products run in the background, as on Hopper."""
    return target().has_wgmma and not interpreting.value


def _mma(sums: Array, left: Array | Ref, right: Ref, transposed: bool) -> Array:
    of_left, of_right = plgpu.Layout.MMA_LHS(right.dtype), plgpu.Layout.MMA_RHS(right.dtype)

    def relabel(_: mgpu.LaunchContext, held: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        """Both layouts give a thread the same elements in the same order, which Mosaic misses."""
        layout = of_left.to_mgpu()
        registers = held.registers.reshape(layout.registers_shape(held.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    if isinstance(left, Array):
        result = plgpu.ShapeDtypeStruct(left.shape, left.dtype, of_left)
        rows = plgpu.inline_mgpu(arg_types=[plgpu.Layout.WGMMA], return_type=result)(relabel)(left)
    else:
        rows = plgpu.load(left, layout=of_left)
    matrix = plgpu.load(right.transpose((1, 0)) if transposed else right, layout=of_right)
    return plgpu.mma(sums, rows, matrix)


def _interpreted(sums: Array, left: Array | Ref, right: Ref, transposed: bool) -> Array:
    """Not `jnp.dot`, whose order follows the shapes. Tests of equal bits then work on a CPU too."""
    matrix = right[...].T if transposed else right[...]
    terms = left[...].astype(jnp.float32)[..., None] * matrix.astype(jnp.float32)
    while terms.shape[1] > 1:
        terms = terms[:, ::2] + terms[:, 1::2]
    return sums + terms[:, 0]
