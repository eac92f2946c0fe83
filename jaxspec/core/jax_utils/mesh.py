"""Lets code that was written for one device run on a mesh, whatever the types of its axes.

Along automatic axes, XLA partitions the code. Explicit axes are made automatic for the length of a
call. Along manual axes, the code runs as it is on each device's shard.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import ParamSpec, TypeVar, Unpack

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxspec.core.jax_utils.modes import JitOptions, jit
from jaxspec.core.types import PyTree, VocabAxis

P = ParamSpec("P")
T = TypeVar("T")


def mesh_of(tree: PyTree) -> AbstractMesh:
    """The mesh in force, or else that of the arrays in `tree`; empty if there is none."""
    context = jax.sharding.get_abstract_mesh()
    if not context.empty:
        return context
    meshes = [jax.typeof(array).sharding.mesh for array in _arrays(tree)]
    return max(meshes, key=lambda mesh: (len(mesh.explicit_axes), mesh.size), default=context)


def compiler_devices(tree: PyTree) -> int:
    """How many devices the compiler may spread the arrays in `tree` over."""
    mesh = mesh_of(tree)
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def jit_on_mesh(
    like: Collection[str] = (), *, opaque: Collection[str] = (), **options: Unpack[JitOptions]
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`modes.jit(**options)`, for a function that says nothing of sharding.

    Args:
        like: Names of arguments, or of their attributes. On explicit axes, the results are split
            as the first split array among these is. With no names, they stay on automatic axes,
            as XLA laid them out.
        opaque: Names of fields of the results that stay on automatic axes in any case.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def run(*args: PyTree, **kwargs: PyTree) -> T:
            mesh = mesh_of((args, kwargs))
            if mesh.manual_axes:
                args, kwargs = jax.tree.map(_remade_if_empty, (args, kwargs))
            if not mesh.explicit_axes:
                return function(*args, **kwargs)
            results = call_on_automatic_axes(mesh, function, *args, **kwargs)
            given = SimpleNamespace(**inspect.signature(function).bind(*args, **kwargs).arguments)
            guides = _arrays([operator.attrgetter(name)(given) for name in like])
            guide = next((array for array in guides if any(spec_of(array))), None)

            def lay_out(path: jax.tree_util.KeyPath, result: jax.Array) -> jax.Array:
                if not like or any(getattr(step, "name", None) in opaque for step in path):
                    return result
                return jax.reshard(result, _spec_like(guide, result.shape))

            with jax.sharding.use_abstract_mesh(mesh):
                return jax.tree.map_with_path(lay_out, results)

        return jit(run, **options)

    return decorate


def call_on_automatic_axes(
    mesh: AbstractMesh, function: Callable[..., T], *args: PyTree, **kwargs: PyTree
) -> T:
    """Like `jax.sharding.auto_axes`, but it leaves the results on automatic axes."""

    def enter(leaf: object) -> object:
        return jax.reshard(leaf, PartitionSpec()) if isinstance(leaf, jax.Array) else leaf

    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        args, kwargs = jax.tree.map(enter, (args, kwargs))
        return function(*args, **kwargs)


def whole_rows(array: jax.Array) -> jax.Array:
    """`array`, whose last axis the compiler may not split."""
    mesh = mesh_of(array)
    if compiler_devices(array) == 1 or mesh.manual_axes or mesh.explicit_axes:
        return array
    spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (array.ndim - 1), None)
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def spec_of(array: jax.Array) -> tuple[VocabAxis, ...]:
    """The explicit axes that each axis of `array` is split along, or None."""
    return tuple(jax.typeof(array).sharding.spec)


def axis_names(axis: VocabAxis) -> frozenset[str]:
    """The names in an entry of a `PartitionSpec`: None, one name or a tuple of them."""
    return frozenset(() if axis is None else axis if isinstance(axis, tuple) else (axis,))


def varying_axes(tree: PyTree) -> frozenset[str]:
    """The manual axes along which `shard_map` knows that some array of `tree` may differ."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in _arrays(tree)))


def vary(tree: T, axes: frozenset[str]) -> T:
    """`tree`, typed as varying along `axes`. A loop's carry must be so from the start."""

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(leaf)))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree


def vary_alike(tree: T, apart_from: VocabAxis = None) -> T:
    """`tree`, with every array varying along each manual axis that any of them does."""
    return vary(tree, varying_axes(tree) - axis_names(apart_from))


def _remade_if_empty(leaf: object) -> object:
    """A new copy of an empty array, such as a table of no stop words.

    XLA crashes if `shard_map` closes over an empty array and uses it.
    """
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.Array) and not leaf.size else leaf


def _spec_like(guide: jax.Array | None, shape: tuple[int, ...]) -> PartitionSpec:
    if guide is None:
        return PartitionSpec()
    axes = zip(spec_of(guide), guide.shape, shape, strict=False)
    return PartitionSpec(*(axis if axis and size % own == 0 else None for axis, own, size in axes))


def _arrays(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
