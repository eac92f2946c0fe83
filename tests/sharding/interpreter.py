"""Interprets the kernels where Mosaic's interpreter cannot: in code that the compiler partitions.

That one needs callbacks to Python. This one is a loop over the blocks, on plain JAX refs.
"""

import contextlib
import types

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from jaxspec.ops.backend import insisting
from pallas_kernels.support import interpreting


@contextlib.contextmanager
def without_callbacks():
    """Inside this, every operation runs its kernel. Compile inside it too."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    blocks = []

    def kernel(body, out_type, grid, **_):
        def run_block(block, refs):
            blocks.append(block)
            body(*refs)
            blocks.pop()

        def run(refs):
            pl.loop(0, grid[0])(lambda block: run_block(block, refs))

        def call(*operands):
            blanks = [jnp.full(each.shape, 77, each.dtype) for each in out_type]
            return pl.run_state(run)([*map(jnp.asarray, operands), *blanks])[len(operands) :]

        return call

    with pytest.MonkeyPatch.context() as patch, interpreting(True), insisting():
        lax = types.SimpleNamespace(div=jax.lax.div, axis_index=lambda _: blocks[-1])
        patch.setattr("pallas_kernels.launch.lax", lax)
        patch.setattr("pallas_kernels.layers.matrix.panels.swizzled", plgpu.SMEM)
        patch.setattr(plgpu, "kernel", kernel)
        patch.setattr(plgpu, "layout_cast", lambda values, _: values)
        patch.setattr(plgpu, "load", lambda ref, **_: ref[...])
        jax.clear_caches()
        yield
    jax.clear_caches()
