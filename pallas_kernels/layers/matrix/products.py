"""Products on the tensor cores, which add 16 terms at a time, in order, to a float32 sum.

A result's bits so depend on its row and its column alone, and terms that are 0 change nothing.
"""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.simt.layouts import PRODUCT_ROWS
from pallas_kernels.simt.pointers import Ref
from pallas_kernels.support import interpreting


def accumulate(body: Callable[[Ref], None], start: Array | int) -> Array:
    """The sums after `body` has added its products to `start`, or to that many columns of 0."""
    shape = PRODUCT_ROWS, start if isinstance(start, int) else start.shape[1]

    def run(sums: Ref) -> Array:
        if interpreting.value:
            sums[...] = jnp.zeros(shape, jnp.float32) if isinstance(start, int) else start
        body(sums)
        return sums[...]

    if interpreting.value:
        return pl.run_scoped(run, plgpu.SMEM(shape, jnp.float32))
    if isinstance(start, int):
        return pl.run_scoped(run, plgpu.WGMMAAccumulatorRef(shape, jnp.float32))
    return cast(Array, pl.run_state(body)(plgpu.WGMMAAccumulatorRef.init(start)))


def add_product(sums: Ref, left: Array | Ref, right: Ref, *, transposed: bool) -> None:
    """Starts `sums += left @ right`, or `left @ right.T`, over 64 terms.

    A `left` in registers must not be needed again. CUDA 12.9's and 13.0's assemblers may take it
    for spent, and overwrite it before a loop's next turn.
    """
    if not interpreting.value:
        plgpu.wgmma(sums, left, right.transpose((1, 0)) if transposed else right)
        return
    # Not `jnp.dot`, whose order follows the shapes. Tests of equal bits then work on a CPU too.
    matrix = right[...].T if transposed else right[...]
    terms = left[...].astype(jnp.float32)[..., None] * matrix.astype(jnp.float32)
    while terms.shape[1] > 1:
        terms = terms[:, ::2] + terms[:, 1::2]
    sums[...] += terms[:, 0]


def await_products(*, but: int) -> None:
    """Waits for all `but` the last of this warp's products."""
    if not interpreting.value:
        plgpu.wgmma_wait(but)
