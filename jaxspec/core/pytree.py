"""Registers frozen dataclasses as pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def pytree(cls: type[T]) -> type[T]:
    """Registers a dataclass; fields with `metadata={"static": True}` are not leaves.

    Unlike `jax.tree_util.register_dataclass`, this rebuilds instances without calling
    `__init__`. JAX rebuilds pytrees around placeholders (axes, shardings, shapes), which a
    constructor that checks its arguments would refuse.
    """
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]
    static = tuple(field.name for field in fields if field.metadata.get("static"))
    traced = tuple(field.name for field in fields if field.name not in static)
    paths = tuple(jax.tree_util.GetAttrKey(name) for name in traced)

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children = [getattr(node, name) for name in traced]
        return children, tuple(getattr(node, name) for name in static)

    def flatten_with_paths(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(node)
        return list(zip(paths, children, strict=True)), constants

    def unflatten(constants: Any, children: Iterable[Any]) -> Any:
        node = object.__new__(cls)
        vars(node).update(zip(static + traced, (*constants, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_paths, unflatten, flatten)
    return cls
