"""Lets a large pytree be passed to `jit` many times, and be flattened only once."""

import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import jax

from jaxspec.core.types import PyTree

_REMEMBERED = 32


class Flattened:
    """Stands in for a pytree. Whatever rebuilds it, such as `jit`, gets the original's class.

    Flax takes milliseconds to flatten a model, which on a GPU is as long as a round. Its variables
    are still read each time, since users update them in place.
    """

    def __init__(self, tree: PyTree) -> None:
        parts, outer = _split(tree)
        self._tree, self.structures = tree, (outer, _interned(jax.tree.structure(parts)))
        self._parts = [(part, _role(type(part)) == "variable") for part in parts]

    def __getattr__(self, name: str) -> PyTree:
        return getattr(self._tree, name)

    def leaves(self) -> list[PyTree]:
        return [part.get_raw_value() if is_variable else part for part, is_variable in self._parts]


def flattened(tree: PyTree) -> PyTree:
    """`tree` as a `Flattened`, unless it is one."""
    return tree if isinstance(tree, Flattened) else Flattened(tree)


class _Known(NamedTuple):
    """How the modules with one outline are flattened.

    Attributes:
        order: For each leaf, its place among the variables that `_read` finds.
        settings: They are kept alive, so that no other object gets an id of the outline.
    """

    structure: PyTree
    order: list[int]
    settings: list[object]


_known: dict[Hashable, _Known] = {}


def _split(tree: PyTree) -> tuple[list[PyTree], PyTree]:
    """`jax.tree.flatten`, with variables as leaves. Flax does it only for a new outline."""
    outline, modules, variables, settings = _read(tree)
    is_plain = jax.tree_util.all_leaves([each.get_raw_value() for each in variables])
    if is_plain and (known := _known.get(outline)):
        return [variables[place] for place in known.order], known.structure
    parts, structure = jax.tree.flatten(tree, _is_variable)
    structure, places = _interned(structure), {id(each): i for i, each in enumerate(variables)}
    # Any further node, such as a list or a bare array, could change without the outline changing.
    if modules and structure.num_nodes == 2 * modules + len(places) and len(parts) == len(places):
        if len(_known) >= _REMEMBERED:
            _known.clear()
        _known[outline] = _Known(structure, [places[id(part)] for part in parts], settings)
    return parts, structure


def _read(tree: PyTree) -> tuple[Hashable, int, list[PyTree], list[object]]:
    """A Flax module's outline, the number of modules in it, its variables and its settings.

    The outline is each module's class and attributes, with a setting standing for its identity.
    So any assignment changes it, unless that only replaces a variable or a module by its like.
    """
    modules, variables, settings, outline = [tree] * (_role(type(tree)) == "module"), [], [], []
    found = {"module": modules, "variable": variables, "setting": settings, "state": []}
    for module in modules:  # The list grows meanwhile.
        outline.append(type(module))
        for name, value in vars(module).items():
            role = _role(type(value))
            outline += name, id(value) if role == "setting" else role
            found[role].append(value)
    return tuple(outline), len(modules), variables, settings


@functools.cache
def _role(cls: type) -> str:
    if hasattr(cls, "get_raw_value"):
        return "variable"
    if cls.__name__ == "PytreeState":  # Each module has one: a node without leaves, new in a copy.
        return "state"
    return "module" if hasattr(cls, "_pytree__flatten") else "setting"


def _is_variable(node: PyTree) -> bool:
    return _role(type(node)) == "variable" and jax.tree_util.all_leaves([node.get_raw_value()])


@functools.lru_cache(maxsize=_REMEMBERED)
def _interned(structure: PyTree) -> PyTree:
    """The first of all equal structures. `jit` then compares them by identity, not node by node."""
    return structure


def _rebuilt(structures: PyTree, leaves: Iterable[PyTree]) -> PyTree:
    outer, of_parts = structures
    return outer.unflatten(of_parts.unflatten(leaves))


jax.tree_util.register_pytree_node(
    Flattened, lambda node: (node.leaves(), node.structures), _rebuilt
)
