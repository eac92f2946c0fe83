"""Runs an operation on rows of logits: on the chosen backend, on one device or on a mesh."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn, Protocol, TypeVar, TypeVarTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.core.jax_utils.mesh import mesh_of, vary, vary_alike, varying_axes
from jaxspec.core.types import PyTree
from jaxspec.core.verifier import Verdict
from jaxspec.ops.backend import is_partitioned, refuse, runs_unsplit_on_kernels
from jaxspec.ops.choice import choose
from jaxspec.ops.logits import xla
from jaxspec.ops.logits.partition import by_rows, in_pieces
from jaxspec.ops.logits.types import Candidates, Chain, Cutoff, Ending, Rows, Sample, Seeds, Tree

T = TypeVar("T")
Arrays = TypeVarTuple("Arrays")


class Operations(Protocol):
    """The functions that the modules `xla` and `pallas` both have. `steps` describes them."""

    def find_cutoff(self, rows: Rows, *, details: bool) -> Cutoff: ...

    def draw(self, rows: Rows, seeds: Seeds, *, details: bool) -> tuple[Sample, Cutoff | None]: ...

    def select_sorted(self, rows: Rows, *, limit: int) -> Candidates: ...

    def entropies(self, rows: Rows, cutoff: Cutoff) -> tuple[Array, Array]: ...

    def verify_chain(
        self,
        target: Rows,
        draft: Rows,
        chain: Chain,
        seeds: Seeds,
        *,
        as_block: bool,
        details: bool,
    ) -> tuple[Verdict, Cutoff | None]: ...

    def verify_tree(
        self, target: Rows, draft: Rows, tree: Tree, seeds: Seeds, *, details: bool
    ) -> tuple[Ending, Cutoff]: ...


def run(
    operation: Callable[[Operations, Rows, *Arrays], T],
    rows: Rows,
    *arrays: *Arrays,
    by_request: bool = False,
) -> T:
    """Calls `operation` with the backend that `rows` names. No gradient flows through it.

    Args:
        by_request: Whether the rows' last axis runs over the nodes of one request, which a mesh
            must not split.
    """
    given = jax.tree.map(jnp.asarray, (rows, *arrays))  # Without jit, scalars would stay Python's.
    operands: PyTree = vary_alike(lax.stop_gradient(given), apart_from=rows.vocab_axis)
    in_xla: Callable[..., T] = functools.partial(_with_xla, operation)
    # The kernels take whole rows.
    on_shards = _refuse_shards if rows.backend == "pallas" else in_xla
    if rows.vocab_axis is not None:
        return on_shards(*operands)
    if any(leaf.size == 0 for leaf in jax.tree.leaves(operands)):
        return in_xla(*operands)

    kernel = _on_kernels(functools.partial(_with_kernels, operation))
    partitioned = is_partitioned(operands)
    if partitioned:
        kernel = functools.partial(by_rows, kernel, on_shards, len(rows.shape) - by_request)
        in_xla = functools.partial(in_pieces, in_xla)
    all_manual = not (partitioned and mesh_of(operands).manual_axes)
    widest = max(each.size for each in operands if isinstance(each, Rows))
    needs = {"every axis of the mesh to be manual, inside shard_map": all_manual}
    return choose(rows.backend, kernel, in_xla, vocab_size=widest, needs=needs)(*operands)


def summarised(rows: Rows, *, entropy: bool) -> Rows:
    """`rows` with a summary, so that several operations on them share one read of the logits.

    Only the kernels need this. XLA finds by itself what its operations have in common.
    """
    if not runs_unsplit_on_kernels(rows.backend, rows, rows.size) or rows.vocab_axis is not None:
        return rows
    kernel = _on_kernels(lambda rows: _kernels().summarise(rows, entropy=entropy))

    def blank(rows: Rows) -> PyTree:
        return vary(jax.tree.map(jnp.zeros_like, jax.eval_shape(kernel, rows)), varying_axes(rows))

    summarise = choose(rows.backend, kernel, blank, vocab_size=rows.size)
    return replace(rows, summary=summarise(vary_alike(lax.stop_gradient(rows))))


def _kernels():  # noqa: ANN202 - A module, whose members pyright knows only if it infers them.
    from jaxspec.ops.logits import pallas  # Mosaic GPU is slow to import, and absent in older JAX.

    return pallas


def _with_xla(operation: Callable[..., T], *operands: PyTree) -> T:
    operations: Operations = xla
    return operation(operations, *operands)


def _with_kernels(operation: Callable[..., T], *operands: PyTree) -> T:
    kernels: Operations = _kernels()
    return operation(kernels, *operands)


def _on_kernels(kernel: Callable[..., T]) -> Callable[..., T]:
    # Inside shard_map, a kernel's results come typed as if all devices had the same.
    return lambda *operands: vary(kernel(*operands), varying_axes(operands))


def _refuse_shards(rows: Rows, *_: PyTree) -> NoReturn:
    refuse(f"the kernels take whole rows, and the vocabulary is split along {rows.vocab_axis!r}")
