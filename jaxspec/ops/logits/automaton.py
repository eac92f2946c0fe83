"""Chooses between the kernel that walks a constraint's automaton, and the caller's twin."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from jax import Array

from jaxspec.core.jax_utils.mesh import mesh_of
from jaxspec.core.types import PyTree
from jaxspec.ops.backend import choose

WalkResult: TypeAlias = Literal["stack", "amended", "allowed"]
"""For each path: the stack after it, its amended tokens, or the classes that may follow it."""


def walk(
    twin: Callable[..., Array], *operands: PyTree, result: WalkResult, num_classes: int
) -> Array:
    """`pallas_kernels.logits.automaton.walk`, or `twin`, which takes the same arguments."""
    needs = {"no mesh": mesh_of(operands).empty}
    return choose("auto", _kernel, twin, needs=needs)(
        *operands, result=result, num_classes=num_classes
    )


def _kernel(*operands: PyTree, result: WalkResult, num_classes: int) -> Array:
    from pallas_kernels.logits import automaton

    return automaton.walk(*operands, result=result, num_classes=num_classes)
