"""A loop and a table look-up whose gradients are summed in float32.

JAX sums a weight's gradient in the weight's own dtype. In bfloat16 the running sum is rounded after
every term, so the error grows with the number of terms: loop steps, or repeats of a token. The
functions here round once. Their forward passes are the plain ones.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.jax_utils.pytree import call_on_nodes
from jaxspec.core.types import PyTree

T = TypeVar("T")


def scan_with_float32_gradients(
    step: Callable[[T, PyTree], tuple[T, PyTree]], carry: T, inputs: PyTree
) -> tuple[T, PyTree]:
    """`jax.lax.scan`, for a `step` that closes over weights which may have 16 bits."""
    first = jax.tree.map(lambda leaf: leaf[0], inputs)
    # Tracing finds the arrays that `step` uses. Only those get a float32 accumulator.
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, first)
    widened = [_widened(weight) if _is_narrow(weight) else None for weight in traced.consts]

    def run(carry: T, current: PyTree) -> tuple[T, PyTree]:
        weights = [
            weight if wide is None else with_derivative_of(wide, weight)
            for wide, weight in zip(widened, narrow, strict=True)
        ]
        results = jax.core.eval_jaxpr(traced.jaxpr, weights, *jax.tree.leaves((carry, current)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    narrow = [jax.lax.stop_gradient(each) if _is_narrow(each) else each for each in traced.consts]
    return scan(run, carry, inputs)


def as_stored(weights: T) -> T:
    """`weights`, with the bits that they would have in memory.

    If they were just cast from float32, XLA could otherwise skip the rounding where it widens them.
    """

    def keep(leaf: object) -> object:
        may_be_cast = isinstance(leaf, jax.core.Tracer) and _is_narrow(leaf)
        return jax.lax.optimization_barrier(leaf) if may_be_cast else leaf

    return jax.tree.map(keep, read_ahead(weights))


def read_ahead(model: T) -> T:
    """`model`, with its quantised weights read once, and not in each step of a later loop."""
    return call_on_nodes(model, "read_ahead")


def look_up(table: Array, ids: Int[Array, "..."]) -> Array:
    """The rows `ids` of an embedding. An id out of range takes the nearest row."""
    return (_look_up_narrow if _is_narrow(table) else _rows)(table, ids)


def _rows(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="clip")


_look_up_narrow = jax.custom_jvp(_rows)


@_look_up_narrow.defjvp
def _(primals: tuple[Array, Array], tangents: PyTree) -> tuple[Array, Array]:
    table, ids = primals
    return _look_up_narrow(table, ids), _rows(_widened(tangents[0]), ids).astype(table.dtype)


@jax.custom_jvp
def with_derivative_of(lender: Array, value: Array) -> Array:
    """`value`, with the derivative of `lender`, whose own numbers are never computed."""
    return value


@with_derivative_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_derivative_of(*primals), tangents[0].astype(primals[1].dtype)


def _is_narrow(array: Array) -> bool:
    return array.dtype in (jnp.bfloat16, jnp.float16)


def _widened(array: Array) -> Array:
    return jnp.astype(array, jnp.float32)
