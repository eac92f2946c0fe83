"""The operations on rows of logits, on whichever backend the rows name.

`details` asks for a `Cutoff` with all that log-probs need, which costs more passes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.core.types import PyTree
from jaxspec.core.verifier import Verdict
from jaxspec.ops.logits import xla
from jaxspec.ops.logits.dispatch import Operations, run
from jaxspec.ops.logits.types import Candidates, Chain, Cutoff, Ending, Rows, Sample, Seeds, Tree
from jaxspec.ops.logits.weights import finite_log_weights

T = TypeVar("T")


def find_cutoff(rows: Rows, *, details: bool) -> Cutoff:
    """The last token that each row's filters keep, and the mass of the kept tokens."""
    return run(lambda ops, rows: ops.find_cutoff(rows, details=details), rows)


def draw(rows: Rows, seeds: Seeds, *, details: bool) -> tuple[Sample, Cutoff | None]:
    """A token for each row; with `details`, also its log-probs and the row's cutoff."""
    return run(lambda ops, rows, seeds: ops.draw(rows, seeds, details=details), rows, seeds)


def select_sorted(rows: Rows, *, limit: int) -> Candidates:
    """The first `limit` kept tokens of each row, in rank order."""
    return run(lambda ops, rows: ops.select_sorted(rows, limit=limit), rows)


def verify_chain(
    target: Rows, draft: Rows, chain: Chain, seeds: Seeds, *, as_block: bool, details: bool
) -> tuple[Verdict, Cutoff | None]:
    """Rejection sampling, by token or `as_block`; with `details`, also the target's cutoffs."""

    def verify(
        ops: Operations, target: Rows, draft: Rows, chain: Chain, seeds: Seeds
    ) -> tuple[Verdict, Cutoff | None]:
        return ops.verify_chain(target, draft, chain, seeds, as_block=as_block, details=details)

    return run(verify, target, draft, chain, seeds, by_request=True)


def verify_tree(
    target: Rows, draft: Rows, tree: Tree, seeds: Seeds, *, details: bool
) -> tuple[Ending, Cutoff]:
    """Rejection sampling on a tree of sampled siblings. `draft` may lack the last nodes."""

    def verify(
        ops: Operations, target: Rows, draft: Rows, tree: Tree, seeds: Seeds
    ) -> tuple[Ending, Cutoff]:
        return ops.verify_tree(target, draft, tree, seeds, details=details)

    return run(verify, target, draft, tree, seeds, by_request=True)


def entropies(rows: Rows, cutoff: Cutoff) -> tuple[Float[Array, "*R"], Float[Array, "*R"]]:
    """The entropy with the filters and without; differentiable, with the kept set fixed."""
    found = run(lambda ops, rows, cutoff: ops.entropies(rows, cutoff), rows, cutoff)
    return _with_derivatives(found, xla.entropies, rows, cutoff)


def differentiable(cutoff: Cutoff, rows: Rows) -> Cutoff:
    """Gives the three masses of a detailed `cutoff` the derivatives of a fixed kept set."""
    known = cutoff.mass, cutoff.total, cutoff.raw_total
    mass, total, raw_total = _with_derivatives(known, _masses, rows, cutoff)
    return replace(cutoff, mass=mass, total=total, raw_total=raw_total)


def _masses(rows: Rows, cutoff: Cutoff) -> tuple[Array, Array | None, Array | None]:
    vocab = rows.vocab
    logits = vocab.fit(rows.logits, rows.size, -jnp.inf)
    weights = jnp.exp(finite_log_weights(logits, cutoff, rows.params.temperature))
    kept = jnp.where(cutoff.keeps(logits, vocab.ids(logits)), weights, 0)
    raw = jnp.exp(finite_log_weights(logits, cutoff, 1.0))
    return vocab.sum(kept), vocab.sum(weights), vocab.sum(raw)


def _with_derivatives(
    known: T, formula: Callable[[Rows, Cutoff], T], rows: Rows, cutoff: Cutoff
) -> T:
    """`known`, with the derivatives of `formula(rows, cutoff)`, which has the same value.

    The formula runs only if derivatives are taken.
    """

    @jax.custom_jvp
    def value(known: T, rows: Rows, cutoff: Cutoff) -> T:
        return known

    @value.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[T, T]:
        _, rows, cutoff = primals
        return value(*primals), jax.jvp(lambda x: formula(x, cutoff), (rows,), (tangents[1],))[1]

    return value(known, replace(rows, summary=None), jax.lax.stop_gradient(cutoff))
