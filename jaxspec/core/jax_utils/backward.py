"""A hand-written backward pass that keeps JAX's other derivatives.

`jax.custom_vjp` rules out forward mode, and `jax.custom_jvp` leaves the backward pass to JAX. Here
the tangent is a primitive of its own, whose transpose is the given backward pass.

A *part* of a pytree has its structure, with None in place of the other leaves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.types import PyTree

T = TypeVar("T")


def with_backward_pass(
    result: T,
    arguments: tuple[PyTree, ...],
    *,
    plain: Callable[..., T],
    backward: Callable[[PyTree, PyTree, PyTree, PyTree], PyTree],
) -> T:
    """`result`, which equals `plain(*arguments)` and has no derivative yet, made differentiable.

    Args:
        plain: Gives forward-mode and higher derivatives, and runs only for those.
        backward: Takes the arguments, the part of them that is differentiated, the result, and
            a cotangent for a part of that. It returns the gradient of the first part.
    """
    floats = jax.tree.map(lambda leaf: leaf if _is_float(leaf) else None, result)
    point, structure = jax.tree.flatten((floats, arguments))
    results = jax.tree.structure(floats)

    @jax.custom_jvp
    def value(*point: Array) -> list[Array]:
        return list(point[: results.num_leaves])

    def derivative(point: Sequence[Array], along: Sequence[Array]) -> tuple[PyTree, PyTree]:
        varied = [
            _is_float(leaf) and not isinstance(tangent, SymbolicZero)
            for leaf, tangent in zip(point, along, strict=True)
        ]

        def varied_part(leaves: Sequence[Array]) -> PyTree:
            chosen = (leaf if keep else None for leaf, keep in zip(leaves, varied, strict=True))
            return structure.unflatten(chosen)[1]

        @standard_promotion
        def push(point: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
            (floats, arguments), part = structure.unflatten(point), varied_part(point)
            run = _restricted(plain, arguments, floats)
            moved = jax.tree.unflatten(jax.tree.structure(part), tangents)
            return jax.tree.leaves(jax.jvp(run, (part,), (moved,))[1])

        @standard_promotion
        def pull_plainly(point: Sequence[Array], cotangents: PyTree) -> list[Array]:
            given = structure.unflatten(point)[1], varied_part(point), results.unflatten(cotangents)
            return jax.tree.leaves(pull_back(plain, *given))

        @jax.custom_jvp
        @standard_promotion
        def pull(point: Sequence[Array], cotangents: PyTree) -> list[Array]:
            (floats, arguments), part = structure.unflatten(point), varied_part(point)
            return jax.tree.leaves(backward(arguments, part, floats, results.unflatten(cotangents)))

        pull.defjvp(lambda at, along: (pull(*at), jax.jvp(pull_plainly, at, along)[1]))
        linear = _LinearMap(push, pull, results.num_leaves, len(point))
        tangents = jax.tree.leaves(varied_part(along))
        return value(*point), _tangent.bind(*point, *tangents, linear=linear)

    value.defjvp(derivative, symbolic_zeros=True)
    return _merged(results.unflatten(value(*point)), result)


def pull_back(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...], part: PyTree, cotangent: PyTree
) -> PyTree:
    """The gradient of a `part` of `arguments`, for the `cotangent` of a part of the result."""
    return jax.vjp(_restricted(function, arguments, cotangent), part)[1](cotangent)[0]


def _restricted(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...], like: PyTree
) -> Callable[[PyTree], PyTree]:
    """`function`, from a part of `arguments` to the part of its result that `like` has."""

    def run(part: PyTree) -> PyTree:
        result = function(*_merged(part, arguments))
        return jax.tree.map(lambda x, y: x if x is None else y, like, result, is_leaf=_is_none)

    return run


def _merged(part: PyTree, whole: T) -> T:
    return jax.tree.map(lambda x, y: y if x is None else x, part, whole, is_leaf=_is_none)


def _is_none(node: object) -> bool:
    return node is None


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)


class _LinearMap(NamedTuple):
    """The primitive's parameter. Its operands are a point, with the results first, and tangents."""

    push: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    pull: Callable[[Sequence[Array], PyTree], list[Array]]
    num_results: int
    point_size: int


def _evaluate(*operands: Array, linear: _LinearMap) -> list[Array]:
    return linear.push(operands[: linear.point_size], operands[linear.point_size :])


def _differentiate(operands: PyTree, along: PyTree, *, linear: _LinearMap) -> PyTree:
    along = tuple(map(ad.instantiate_zeros, along))
    return jax.jvp(lambda *given: _evaluate(*given, linear=linear), tuple(operands), along)


def _transpose(cotangents: PyTree, *operands: PyTree, linear: _LinearMap) -> list[Array | None]:
    point, tangents = operands[: linear.point_size], operands[linear.point_size :]
    cotangents = [None if isinstance(each, ad.Zero) else each for each in cotangents]
    pairs = zip(tangents, linear.pull(point, cotangents), strict=True)
    return [None] * len(point) + [each if ad.is_undefined_primal(x) else None for x, each in pairs]


def _batch(operands: PyTree, axes: PyTree, *, linear: _LinearMap) -> tuple[list[Array], list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacked = (
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    )
    mapped = linear._replace(push=jax.vmap(linear.push), pull=jax.vmap(linear.pull))
    return _tangent.bind(*stacked, linear=mapped), [0] * linear.num_results


_tangent = Primitive("jaxspec_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *types, linear: types[: linear.num_results])
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_tangent] = _differentiate
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_tangent] = _batch
