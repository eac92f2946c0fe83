"""A processor that acts on some rows only, so that rows with different ones can share a batch."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import select
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor, ProcessorChain, apply_at_nodes
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import PerRowBool, PyTree


class _GatedState(NamedTuple):
    is_on: Bool[Array, " B"]
    inner: PyTree


@pytree
@dataclass(frozen=True)
class Gated:
    """Runs `inner` in every row, and keeps its edits where `is_on`."""

    inner: Processor
    is_on: PerRowBool

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _GatedState:
        is_on = per_row("is_on", self.is_on, sequences.lengths.shape)
        return _GatedState(is_on, self.inner.init(sequences, stop, vocab_size))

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

    @property
    def _chain(self) -> ProcessorChain:
        return ProcessorChain((self.inner,))
