"""A map over chunks of columns that skips those of padding, in its backward pass too."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxspec.core.jax_utils.backward import pull_back, with_backward_pass
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.types import PyTree

T = TypeVar("T")


def map_chunks(
    function: Callable[[Array, PyTree], T], arrays: PyTree, needed: Bool[Array, "B N"], size: int
) -> T:
    """`function(start, chunk)` on `size` columns of `arrays` at a time, joined again.

    The last chunk is padded with zeros. Chunks after the last `needed` column give zeros. The
    backward pass computes each chunk again, and sums in float32 the gradient of whatever `function`
    closes over.
    """
    rows, length = needed.shape
    width = length + -length % size
    arrays = jax.tree.map(lambda x: _with_columns(x, width), arrays)
    used = jnp.max(needed * jnp.arange(1, length + 1), initial=0)
    if axes := varying_axes(used):  # Devices must loop alike, as a gradient may sum over them.
        used = jax.lax.pmax(used, tuple(sorted(axes)))

    def cut(tree: PyTree, start: Array) -> PyTree:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), tree)

    def paste(tree: PyTree, start: Array, chunk: PyTree) -> PyTree:
        write = jax.lax.dynamic_update_slice_in_dim
        return jax.tree.map(lambda whole, new: write(whole, new, start, 1), tree, chunk)

    def loop(step: Callable[[Array, PyTree], PyTree], carry: PyTree, used: Array) -> PyTree:
        count = -(-used.astype(jnp.int32) // size)
        return jax.lax.fori_loop(0, count, lambda index, carry: step(index * size, carry), carry)

    first = jnp.int32(0)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(first, cut(arrays, first))
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shapes)

    def run(weights: list[Array], chunk: PyTree, start: Array) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, weights, start, *jax.tree.leaves(chunk))

    def forward(weights: list[Array], arrays: PyTree) -> list[Array]:
        def step(start: Array, results: list[Array]) -> list[Array]:
            return paste(results, start, run(weights, cut(arrays, start), start))

        types: PyTree = traced.out_avals
        zeros = [
            vary(jnp.zeros((rows, width, *x.shape[2:]), x.dtype), x.manual_axis_type.varying)
            for x in types
        ]
        return loop(step, [late_zeros(each, used) for each in zeros], used)

    def plain(weights: list[Array], arrays: PyTree, used: Array) -> list[Array]:
        @jax.checkpoint
        def step(start: Array) -> list[Array]:
            results = run(weights, cut(arrays, start), start)
            return [jnp.where(start < used, x, jnp.zeros_like(x)) for x in results]

        results = jax.lax.map(step, jnp.arange(0, width, size, dtype=jnp.int32))
        return [jax.lax.collapse(x.swapaxes(0, 1), 1, 3) for x in results]

    def backward(arguments: PyTree, part: PyTree, _: PyTree, cotangent: PyTree) -> PyTree:
        weights, arrays, used = arguments

        def step(start: Array, sums: PyTree) -> PyTree:
            given = weights, cut(arrays, start), start
            varied = part[0], cut(part[1], start), None
            to_weights, to_chunk, _ = pull_back(run, given, varied, cut(cotangent, start))
            return jax.tree.map(jnp.add, sums[0], to_weights), paste(sums[1], start, to_chunk)

        wide = jax.tree.map(lambda x: late_zeros(x, used, jnp.result_type(x, "float32")), part[0])
        sums = loop(step, (wide, jax.tree.map(lambda x: late_zeros(x, used), part[1])), used)
        gradient = jax.tree.map(lambda total, x: total.astype(x.dtype), (*sums, None), part)
        # XLA would otherwise put off the rounding, and hold the float32 sums of every layer.
        return jax.lax.optimization_barrier(gradient)

    operands = list(traced.consts), arrays
    results = forward(*jax.lax.stop_gradient(operands))
    results = with_backward_pass(results, (*operands, used), plain=plain, backward=backward)
    return structure.unflatten(result[:, :length] for result in results)


def late_zeros(like: Array, count: Array, dtype: DTypeLike | None = None) -> Array:
    """Zeros for a loop to start from, which XLA cannot make before it knows `count`.

    It would make the constant zeros of all layers in one launch, and hold them all in memory.
    """
    zeros = jnp.zeros_like(like, dtype)
    return zeros + jnp.minimum(count, 0).astype(zeros.dtype)


def _with_columns(array: Array, width: int) -> Array:
    return jnp.pad(array, [(0, 0), (0, width - array.shape[1])] + [(0, 0)] * (array.ndim - 2))
