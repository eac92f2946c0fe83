"""One row's recurrent states, outside any batch: those of a checkpoint, or of a job that joins.

Each array that a call takes or returns costs the host time, so layers of one shape are stacked.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import take_row
from jaxspec.core.types import PyTree


@pytree
@dataclass(frozen=True)
class StateRow:
    """`stacks[i]` has the layers `layers[i]` along its first axis."""

    stacks: tuple[PyTree, ...]
    layers: tuple[tuple[int, ...], ...] = field(metadata={"static": True})


def split_states(states: Sequence[PyTree]) -> list[StateRow]:
    """The rows of a batch, given each layer's state."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for layer, state in enumerate(states):
        alike[tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state))].append(layer)
    layers = tuple(map(tuple, alike.values()))
    stacks = tuple(_stacked([states[layer] for layer in each]) for each in layers)
    return [StateRow(row, layers) for row in _unstacked(stacks)]


@jit_on_mesh()
def join_states(rows: Sequence[StateRow]) -> tuple[PyTree, ...]:
    """Undoes `split_states`."""
    by_layer: dict[int, PyTree] = {}
    for layers, stack in zip(rows[0].layers, _stacked([row.stacks for row in rows]), strict=True):
        by_layer.update(zip(layers, _unstacked(stack), strict=True))
    return tuple(by_layer[layer] for layer in sorted(by_layer))


@jit_on_mesh()
def take_states(states: Sequence[PyTree], row: int | Array) -> StateRow:
    """One row of a batch."""
    return split_states(take_row(states, row))[0]


def _stacked(trees: Sequence[PyTree]) -> PyTree:
    """Along the second axis, so that `_unstacked` then exchanges rows and layers."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis=1), *trees)


def _unstacked(tree: PyTree) -> list[PyTree]:
    leaves, structure = jax.tree.flatten(tree)
    return [structure.unflatten(each) for each in zip(*map(jnp.unstack, leaves), strict=True)]
