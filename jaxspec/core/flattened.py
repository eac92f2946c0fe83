"""Lets a large pytree pass to `jit` many times, and be taken apart only once."""

import jax

from jaxspec.core.types import PyTree


class Flattened:
    """Stands in for a pytree as it is now. Whatever rebuilds it, such as `jit`, gets the original.

    Flax takes milliseconds to flatten a model, which on a GPU is as long as a round.
    """

    def __init__(self, tree: PyTree) -> None:
        self.tree = tree
        self.leaves, self.structure = jax.tree.flatten(tree)

    def __getattr__(self, name: str) -> PyTree:
        return getattr(self.tree, name)


def flattened(tree: PyTree) -> PyTree:
    return tree if isinstance(tree, Flattened) else Flattened(tree)


jax.tree_util.register_pytree_node(
    Flattened,
    lambda node: (node.leaves, node.structure),
    lambda structure, leaves: structure.unflatten(leaves),
)
