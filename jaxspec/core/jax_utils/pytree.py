"""Registers frozen dataclasses as pytrees."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterable
from typing import TypeVar

import jax

from jaxspec.core.jax_utils import export
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.jax_utils.static_function import StaticFunction

T = TypeVar("T")


def pytree(cls: type[T]) -> type[T]:
    """Registers a dataclass; fields with `metadata={"static": True}` are not leaves.

    Unlike `jax.tree_util.register_dataclass`, this rebuilds instances without calling
    `__init__`. JAX rebuilds pytrees around placeholders (axes, shardings, shapes), which a
    constructor that checks its arguments would refuse.

    `jax.export` can serialise the class, and its public methods run under standard promotion.
    Stored bytes fix a class's structure, so a later field comes last, defaults to None, and has
    `metadata={"added": True}`. Such fields are left out of the structure while they are None.
    """
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]
    static = tuple(field.name for field in fields if field.metadata.get("static"))
    traced = tuple(field.name for field in fields if field.name not in static)
    required = len(traced) - sum(bool(field.metadata.get("added")) for field in fields)
    paths = tuple(jax.tree_util.GetAttrKey(name) for name in traced)

    def flatten(node: T) -> tuple[list[object], tuple[object, ...]]:
        children = [getattr(node, name) for name in traced]
        while len(children) > required and children[-1] is None:
            children.pop()
        constants = [getattr(node, name) for name in static]
        return children, tuple(StaticFunction(c) if callable(c) else c for c in constants)

    def flatten_with_paths(node: T) -> tuple[list[tuple[object, object]], tuple[object, ...]]:
        children, constants = flatten(node)
        return list(zip(paths, children, strict=False)), constants

    def unflatten(constants: tuple[object, ...], children: Iterable[object]) -> T:
        plain = [c.function if isinstance(c, StaticFunction) else c for c in constants]
        node = object.__new__(cls)
        vars(node).update(itertools.zip_longest(static + traced, (*plain, *children)))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_paths, unflatten, flatten)
    export.register_dataclass(cls)
    _promote_as_standard(cls)
    return cls


def _promote_as_standard(cls: type) -> None:
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(standard_promotion(member.fget)))
        elif isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(standard_promotion(member.__func__)))
        elif inspect.isfunction(member):
            setattr(cls, name, standard_promotion(member))


def call_on_nodes(tree: T, method: str) -> T:
    """`tree`, in which each outermost node that has this method is replaced by its result."""

    def has_method(node: object) -> bool:
        return hasattr(type(node), method)

    def called(node: object) -> object:
        return getattr(node, method)() if has_method(node) else node

    return jax.tree.map(called, tree, is_leaf=has_method)


def count_bytes(tree: object) -> int:
    """The size of all of a pytree's arrays, which may be just shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
