"""Lets the model's kernels keep their bits under JAX's transformations, and on a mesh.

An operation here takes `rows`, a pytree with the batch first, and then `weights`, which all rows
share. Its results have the batch first.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxspec.core.jax_utils.mesh import mesh_of, vary, varying_axes
from jaxspec.core.types import Backend, PyTree, VocabAxis
from jaxspec.ops.backend import is_partitioned
from jaxspec.ops.choice import choose
from jaxspec.ops.layers.shares import Cuts, on_shares
from pallas_kernels.support import target

T = TypeVar("T")
Operation = Callable[[PyTree, PyTree], T]
Derivative = Callable[[tuple[PyTree, PyTree], tuple[PyTree, PyTree]], tuple[T, T]]


def run_rowwise(
    backend: Backend,
    kernel: Callable[[PyTree, PyTree, VocabAxis], T],
    twin: Operation[T],
    operands: tuple[PyTree, PyTree],
    *,
    needs: Mapping[str, bool],
    cuts: Cuts | None,
    derivative: Derivative[T] | None = None,
) -> T:
    """Runs `kernel` or its XLA implementation `twin`, as `choose` decides.

    Under `vmap` and derivatives the values are still the kernel's. Tangents are the twin's, unless
    `derivative` gives values and tangents.

    Args:
        kernel: As `on_shares` takes it.
        cuts: None if the kernel is not for arrays that the compiler spreads over devices.
    """
    partitioned = is_partitioned(operands)
    if partitioned and cuts is None:
        needs = {"arrays that are not on a mesh": False, **needs}
    elif partitioned and mesh_of(operands).manual_axes:
        needs = {"every axis of the mesh to be manual, inside shard_map": False, **needs}

    def on_each_device(rows: PyTree, weights: PyTree) -> T:
        if partitioned and cuts is not None:
            return on_shares(kernel, cuts, rows, weights)
        # Inside shard_map, a kernel's results come typed as if all devices had the same.
        return vary(kernel(rows, weights, None), varying_axes((rows, weights)))

    chosen = choose(backend, on_each_device, twin, needs=needs)
    if chosen is twin:
        return twin(*operands)

    run = jax.custom_jvp(_mapped_as_rows(chosen))
    run.defjvp(derivative or (lambda at, along: (run(*at), jax.jvp(twin, at, along)[1])))
    return run(*operands)


def product_needs(matrix: jax.Array, width: int) -> dict[str, bool]:
    """What all the kernels that keep a position's bits need, for rows of `width` in `matrix`."""
    return {
        "a Hopper GPU (H100, H200)": target().has_wgmma,
        "bfloat16 or float16": matrix.dtype in (jnp.bfloat16, jnp.float16),
        "a width that 8 divides": width > 0 and width % 8 == 0,
    }


def kernels():  # noqa: ANN201 - A module, whose members pyright knows only if it infers them.
    from jaxspec.ops.layers import pallas  # Mosaic GPU is slow to import, and absent in older JAX.

    return pallas


def _mapped_as_rows(operation: Operation[T]) -> Operation[T]:
    run = jax.custom_batching.custom_vmap(lambda rows, weights: operation(rows, weights))

    @run.def_vmap
    def _(size: int, mapped: PyTree, rows: PyTree, weights: PyTree) -> tuple[PyTree, PyTree]:
        def with_axis(array: jax.Array, has_it: bool) -> jax.Array:
            return array if has_it else jnp.broadcast_to(array, (size, *array.shape))

        rows = jax.tree.map(with_axis, rows, mapped[0])
        if any(jax.tree.leaves(mapped[1])):
            each = rows, jax.tree.map(with_axis, weights, mapped[1])
            results = jax.lax.map(lambda operands: run(*operands), each)
        else:
            batch = jax.tree.leaves(rows)[0].shape[1]
            merge = functools.partial(jax.lax.collapse, start_dimension=0, stop_dimension=2)
            merged = run(jax.tree.map(merge, rows), weights)
            results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), merged)
        return results, jax.tree.map(lambda _: True, results)

    return lambda rows, weights: run(rows, weights)
