"""Lets a large pytree be passed to `jit` many times, and be flattened only once."""

from collections.abc import Iterable

import jax

from jaxspec.core.types import PyTree


class Flattened:
    """Stands in for a pytree. Whatever rebuilds it, such as `jit`, gets the original's class.

    Flax takes milliseconds to flatten a model, which on a GPU is as long as a round. Its variables
    are still read each time, since users update them in place.
    """

    def __init__(self, tree: PyTree) -> None:
        parts, outer = jax.tree.flatten(tree, _is_variable)
        self._tree, self.structures = tree, (outer, jax.tree.structure(parts))
        self._parts = [(part, _is_variable(part)) for part in parts]

    def __getattr__(self, name: str) -> PyTree:
        return getattr(self._tree, name)

    def leaves(self) -> list[PyTree]:
        return [part.get_raw_value() if is_variable else part for part, is_variable in self._parts]


def flattened(tree: PyTree) -> PyTree:
    """`tree` as a `Flattened`, unless it is one."""
    return tree if isinstance(tree, Flattened) else Flattened(tree)


def _is_variable(node: PyTree) -> bool:
    return hasattr(type(node), "get_raw_value") and jax.tree_util.all_leaves([node.get_raw_value()])


def _rebuilt(structures: PyTree, leaves: Iterable[PyTree]) -> PyTree:
    outer, of_parts = structures
    return outer.unflatten(of_parts.unflatten(leaves))


jax.tree_util.register_pytree_node(
    Flattened, lambda node: (node.leaves(), node.structures), _rebuilt
)
