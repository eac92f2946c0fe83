"""Which settings may differ between the rows of one batch, and how unlike processors share it.

Only a row's state differs by row. So a request's own processors and drafter take effect through
what their `init` puts there, and tracing them shows which of their arrays that is.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import per_row
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import select
from jaxspec.core.keys import request_keys
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor, ProcessorChain, apply_at_nodes
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import PerRowBool, PyTree
from jaxspec.core.words import is_tables
from jaxspec.decoding.round import run_round
from jaxspec.decoding.start import init
from jaxspec.decoding.state import as_decoder


@dataclass(frozen=True)
class Kind:
    """A set of processors. Two are equal if they differ only in what `init` puts in the state."""

    signature: Hashable
    chain: ProcessorChain = field(compare=False)

    @staticmethod
    def of(chain: ProcessorChain, vocab_size: int) -> "Kind":
        """The kind of `chain`. It raises if the chain has settings for several rows."""
        leaves, structure = jax.tree.flatten(chain)
        types = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        state, is_read = _inspect(structure, types, vocab_size)
        read = (leaf for leaf, chosen in zip(leaves, is_read, strict=True) if chosen)
        return Kind((structure, state, *(np.asarray(leaf).tobytes() for leaf in read)), chain)


def batch_chain(kinds: Sequence[Kind], own: Kind) -> ProcessorChain:
    """The processors of a batch that holds `kinds`, with the settings of a row that has `own`."""
    if len(kinds) == 1:
        return own.chain
    chains = [(own.chain, True) if kind == own else (kind.chain, False) for kind in kinds]
    return ProcessorChain(
        tuple(Gated(each, is_on) for chain, is_on in chains for each in chain.processors)
    )


def row_settings(model: Model, drafter: Drafter) -> list[bool]:
    """For each leaf of `drafter`, whether it may differ by row: `init` reads it, and no round."""
    found: list[bool] = []

    @jit_on_mesh()
    def trace(model: Model, drafter: Drafter) -> None:
        state = init(jax.random.key(0), model, [[0]], max_new_tokens=1, drafter=drafter)
        in_init = _reads(lambda own: own.init(model, state.output), drafter)
        in_round = _reads(lambda own: run_round(as_decoder(model, own, ()), state, True), drafter)
        found.extend(early and not late for early, late in zip(in_init, in_round, strict=True))

    with jax.disable_jit(False):
        jax.eval_shape(trace, model, drafter)
    return found


def differences(drafter: Drafter, shared: Drafter | None) -> Iterator[tuple[int, str]]:
    """The index and path of each leaf whose value differs. It raises if anything else does."""
    if type(drafter) is not type(shared):
        kind = None if shared is None else type(shared).__name__
        raise ValueError(
            f"drafter must be of the call's kind, {kind}; got {type(drafter).__name__}"
        )
    (own, structure), (theirs, wanted) = map(jax.tree.flatten, (drafter, shared))
    if structure != wanted or [*map(np.shape, own)] != [*map(np.shape, theirs)]:
        raise ValueError(
            "drafter must have the static settings and shapes of the call's, such as its length "
            "or max_window; got others"
        )
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(drafter)):
        if leaf is not theirs[index] and not np.array_equal(leaf, theirs[index], equal_nan=True):
            yield index, jax.tree_util.keystr(path)


@functools.lru_cache(maxsize=256)
@standard_promotion
def _inspect(
    structure: PyTree, types: tuple[PyTree, ...], vocab_size: int
) -> tuple[Hashable, list[bool]]:
    """The shapes of a row's state, and which of the chain's leaves are read after `init`."""

    def start(chain: ProcessorChain) -> PyTree:
        keys = request_keys(jax.random.key(0), 1)
        return chain.init(Sequences.start([[0]], 1), Stop().broadcast(1), vocab_size, keys)

    def run(chain: ProcessorChain, state: PyTree) -> PyTree:
        logits, params = jnp.zeros((1, vocab_size), jnp.float32), SamplingParams().broadcast((1,))
        return chain.apply(chain.advance(state, jnp.zeros(1, jnp.int32)), logits, params)

    with jax.disable_jit(False):
        chain = structure.unflatten(jax.ShapeDtypeStruct(*each) for each in types)
        state = jax.eval_shape(start, chain)
        is_read = _reads(run, chain, state)
    # A batch makes room for larger tables of ids, so their sizes do not count.
    parts = jax.tree.leaves(state, is_leaf=is_tables)
    sizes = tuple((part.shape, part.dtype) for part in parts if not is_tables(part))
    return (jax.tree.structure(state), sizes), is_read


def _reads(function: Callable[..., PyTree], tree: PyTree, *others: PyTree) -> list[bool]:
    """For each leaf of `tree`, whether `function(tree, *others)` uses its value."""
    jaxpr = jax.make_jaxpr(function)(tree, *others).jaxpr
    used = {*map(id, jaxpr.outvars), *(id(each) for step in jaxpr.eqns for each in step.invars)}
    return [id(each) in used for each in jaxpr.invars[: len(jax.tree.leaves(tree))]]


class _GatedState(NamedTuple):
    is_on: Bool[Array, " B"]
    inner: PyTree


@pytree
@dataclass(frozen=True)
class Gated:
    """A processor that runs `inner` in every row, and keeps its edits only where `is_on`."""

    inner: Processor
    is_on: PerRowBool

    def init(
        self, sequences: Sequences, stop: Stop, vocab_size: int, keys: Array | None = None
    ) -> _GatedState:
        is_on = per_row("is_on", self.is_on, sequences.lengths.shape)
        return _GatedState(is_on, *self._chain.init(sequences, stop, vocab_size, keys))

    def advance(self, state: _GatedState, token: Array) -> _GatedState:
        return state._replace(inner=self.inner.advance(state.inner, token))

    def advance_through(self, state: _GatedState, tokens: Int[Array, "B M"]) -> _GatedState:
        return _GatedState(state.is_on, *self._chain.advance_through((state.inner,), tokens))

    def apply(
        self, state: _GatedState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        edited = self._chain.apply((state.inner,), logits, params)
        return select(state.is_on, edited, (logits, params))

    def apply_to_tree(
        self, state: _GatedState, drafts: Int[Array, "B N K"], logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        edited, own = apply_at_nodes(self.inner, state.inner, drafts, logits, params)
        return select(state.is_on, (edited, own.broadcast(logits.shape[:2])), (logits, params))

    def amend_drafts(self, state: _GatedState, drafts: Int[Array, "B N K"]) -> Int[Array, "B N K"]:
        return select(state.is_on, self._chain.amend_drafts((state.inner,), drafts), drafts)

    def unban_eos(self, state: _GatedState, drafts: Int[Array, "B N K"], logits: Array) -> Array:
        return select(state.is_on, self._chain.unban_eos((state.inner,), drafts, logits), logits)

    @property
    def _chain(self) -> ProcessorChain:
        return ProcessorChain((self.inner,))
