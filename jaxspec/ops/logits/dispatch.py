"""The operations on rows of logits, run on the backend that the rows name, and on any mesh.

`details` asks for a `Cutoff` with all that log-probs need, which costs more passes.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn, Protocol, TypeVar, TypeVarTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxspec.core.jax_utils.mesh import mesh_of, vary, vary_alike, varying_axes
from jaxspec.core.types import PyTree
from jaxspec.core.verifier import Verdict
from jaxspec.ops.backend import (
    KernelUnavailableError,
    choose,
    is_partitioned,
    runs_unsplit_on_kernels,
)
from jaxspec.ops.logits import xla
from jaxspec.ops.logits.partition import by_rows, in_pieces
from jaxspec.ops.logits.types import (
    Candidates,
    ChainDrafts,
    Cutoff,
    Ending,
    LogitRows,
    Sample,
    Seeds,
    TreeDrafts,
)
from jaxspec.ops.logits.weights import finite_log_weights

T = TypeVar("T")
Arrays = TypeVarTuple("Arrays")


class Operations(Protocol):
    """The functions that the modules `xla` and `pallas` both have."""

    def find_cutoff(self, rows: LogitRows, *, details: bool) -> Cutoff: ...

    def draw(
        self, rows: LogitRows, seeds: Seeds, *, details: bool
    ) -> tuple[Sample, Cutoff | None]: ...

    def select_sorted(self, rows: LogitRows, *, limit: int) -> Candidates: ...

    def entropies(self, rows: LogitRows, cutoff: Cutoff) -> tuple[Array, Array]: ...

    def verify_chain(
        self,
        target: LogitRows,
        draft: LogitRows,
        chain: ChainDrafts,
        seeds: Seeds,
        *,
        as_block: bool,
        details: bool,
    ) -> tuple[Verdict, Cutoff | None]: ...

    def verify_tree(
        self, target: LogitRows, draft: LogitRows, tree: TreeDrafts, seeds: Seeds, *, details: bool
    ) -> tuple[Ending, Cutoff]: ...


def find_cutoff(rows: LogitRows, *, details: bool) -> Cutoff:
    """The last token that each row's filters keep, and the mass of the kept tokens."""
    return _run(lambda ops, rows: ops.find_cutoff(rows, details=details), rows)


def draw(rows: LogitRows, seeds: Seeds, *, details: bool) -> tuple[Sample, Cutoff | None]:
    """A token for each row; with `details`, also its log-probs and the row's cutoff."""
    return _run(lambda ops, rows, seeds: ops.draw(rows, seeds, details=details), rows, seeds)


def select_sorted(rows: LogitRows, *, limit: int) -> Candidates:
    """The first `limit` kept tokens of each row, in rank order."""
    return _run(lambda ops, rows: ops.select_sorted(rows, limit=limit), rows)


def verify_chain(
    target: LogitRows,
    draft: LogitRows,
    chain: ChainDrafts,
    seeds: Seeds,
    *,
    as_block: bool,
    details: bool,
) -> tuple[Verdict, Cutoff | None]:
    """Rejection sampling, by token or `as_block`; with `details`, also the target's cutoffs."""

    def verify(
        ops: Operations, target: LogitRows, draft: LogitRows, chain: ChainDrafts, seeds: Seeds
    ) -> tuple[Verdict, Cutoff | None]:
        return ops.verify_chain(target, draft, chain, seeds, as_block=as_block, details=details)

    return _run(verify, target, draft, chain, seeds, by_request=True)


def verify_tree(
    target: LogitRows, draft: LogitRows, tree: TreeDrafts, seeds: Seeds, *, details: bool
) -> tuple[Ending, Cutoff]:
    """Rejection sampling on a tree of sampled siblings. `draft` may lack the last nodes."""

    def verify(
        ops: Operations, target: LogitRows, draft: LogitRows, tree: TreeDrafts, seeds: Seeds
    ) -> tuple[Ending, Cutoff]:
        return ops.verify_tree(target, draft, tree, seeds, details=details)

    return _run(verify, target, draft, tree, seeds, by_request=True)


def entropies(rows: LogitRows, cutoff: Cutoff) -> tuple[Float[Array, "*R"], Float[Array, "*R"]]:
    """The entropy with the filters and without; differentiable, with the kept set fixed."""
    found = _run(lambda ops, rows, cutoff: ops.entropies(rows, cutoff), rows, cutoff)
    return _with_derivatives(found, xla.entropies, rows, cutoff)


def differentiable(cutoff: Cutoff, rows: LogitRows) -> Cutoff:
    """Gives the three masses of a detailed `cutoff` the derivatives of a fixed kept set."""
    known = cutoff.mass, cutoff.total, cutoff.raw_total
    mass, total, raw_total = _with_derivatives(known, _masses, rows, cutoff)
    return replace(cutoff, mass=mass, total=total, raw_total=raw_total)


def _masses(rows: LogitRows, cutoff: Cutoff) -> tuple[Array, Array | None, Array | None]:
    vocab = rows.vocab
    logits = vocab.fit(rows.logits, rows.size, -jnp.inf)
    weights = jnp.exp(finite_log_weights(logits, cutoff, rows.params.temperature))
    kept = jnp.where(cutoff.keeps(logits, vocab.ids(logits)), weights, 0)
    raw = jnp.exp(finite_log_weights(logits, cutoff, 1.0))
    return vocab.sum(kept), vocab.sum(weights), vocab.sum(raw)


def _with_derivatives(
    known: T, formula: Callable[[LogitRows, Cutoff], T], rows: LogitRows, cutoff: Cutoff
) -> T:
    """`known`, with the derivatives of `formula(rows, cutoff)`, which has the same value.

    The formula runs only if derivatives are taken.
    """

    @jax.custom_jvp
    def value(known: T, rows: LogitRows, cutoff: Cutoff) -> T:
        return known

    @value.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[T, T]:
        _, rows, cutoff = primals
        return value(*primals), jax.jvp(lambda x: formula(x, cutoff), (rows,), (tangents[1],))[1]

    return value(known, replace(rows, summary=None), lax.stop_gradient(cutoff))


def _run(
    operation: Callable[[Operations, LogitRows, *Arrays], T],
    rows: LogitRows,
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
    widest = max(each.size for each in operands if isinstance(each, LogitRows))
    needs = {"every axis of the mesh to be manual, inside shard_map": all_manual}
    return choose(rows.backend, kernel, in_xla, vocab_size=widest, needs=needs)(*operands)


def summarised(rows: LogitRows, *, entropy: bool) -> LogitRows:
    """`rows` with a summary, so that several operations on them share one read of the logits.

    Only the kernels need this. XLA finds by itself what its operations have in common.
    """
    if not runs_unsplit_on_kernels(rows.backend, rows, rows.size) or rows.vocab_axis is not None:
        return rows
    kernel = _on_kernels(lambda rows: _kernels().summarise(rows, entropy=entropy))

    def blank(rows: LogitRows) -> PyTree:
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


def _refuse_shards(rows: LogitRows, *_: PyTree) -> NoReturn:
    raise KernelUnavailableError(
        f"the kernels take whole rows, and the vocabulary is split along {rows.vocab_axis!r}"
    )
