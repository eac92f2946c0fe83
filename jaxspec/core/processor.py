"""The processor protocol: what changes logits, or parameters, according to a row's history."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import check_batch_first, gather, map_nodes, put, select
from jaxspec.core.params import SamplingParams
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PyTree

# A few steps in a row fuse with `apply`, so no state is stored for each node.
_UNROLL = 8

_Edited = tuple[Array, SamplingParams]


@runtime_checkable
class Processor(Protocol):
    """A pytree with three pure methods, written for one position of each row.

    Its state is a pytree whose leaves have the batch as their first axis. Rows are copied and
    replaced through the state alone, so `init` puts there every setting that differs by row.
    Under speculation the state branches at every node, and rejected drafts leave no trace in it.

    For speed, it may also have either of these, which must give what `advance` and `apply` would:

    - `advance_through(state, tokens)`: the state after `[B, M]` tokens, skipping those below 0.
    - `apply_to_tree(state, drafts, logits, params)`: `apply` at every node, for `[B, N, V]` logits
      and `[B, N]` parameters. `drafts[b, n]` are the tokens since `state`, then -1.

    One that knows what must come next may tell drafters, with `amend_drafts(state, drafts)`: the
    `[B, N, K]` paths of drafts that follow `state`, with better tokens where it has any, also for
    a -1. Each token may depend only on itself and those before it.
    """

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> PyTree:
        """The state after the prompts. `stop` has one entry a row."""
        ...

    def advance(self, state: PyTree, token: Int[Array, " B"]) -> PyTree:
        """The state after one more token, which is in range but may be one that `apply` bans."""
        ...

    def apply(
        self, state: PyTree, logits: Float[Array, "B V"], params: SamplingParams
    ) -> tuple[Float[Array, "B V"], SamplingParams]:
        """The float32 logits and the `[B]` parameters for the next token."""
        ...


@pytree
@dataclass(frozen=True)
class ProcessorChain:
    """Several processors, run in order, as one. An empty chain costs nothing."""

    processors: tuple[Processor, ...] = ()

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> tuple[PyTree, ...]:
        states = tuple(each.init(sequences, stop, vocab_size) for each in self.processors)
        for each, state in zip(self.processors, states, strict=True):
            check_batch_first(f"{type(each).__name__}'s state", state, len(sequences.tokens))
        return states

    def advance(self, state: PyTree, token: Int[Array, " B"]) -> tuple[PyTree, ...]:
        pairs = zip(self.processors, state, strict=True)
        return tuple(each.advance(own, token) for each, own in pairs)

    def apply(
        self, state: PyTree, logits: Float[Array, "B V"], params: SamplingParams
    ) -> tuple[Float[Array, "B V"], SamplingParams]:
        return self._in_turn(_apply, state, logits, params)

    def advance_through(self, state: PyTree, tokens: Int[Array, "B M"]) -> PyTree:
        """The state after each row's `tokens`, of which those below 0 are skipped."""
        pairs = zip(self.processors, state, strict=True)
        return tuple(_advance_through(each, own, tokens) for each, own in pairs)

    def apply_to_tree(
        self, state: PyTree, tree: DraftTree, logits: Float[Array, "B N V"], params: SamplingParams
    ) -> tuple[Float[Array, "B N V"], SamplingParams]:
        """Processes each node's logits with its own history, given the state at the root."""
        nodes = tree.lineages[..., 1:]
        drafts = jnp.where(nodes >= 0, gather(tree.tokens, nodes), -1)

        def at_every_node(
            each: Processor, own: PyTree, logits: Array, params: SamplingParams
        ) -> _Edited:
            return apply_at_nodes(each, own, drafts, logits, params)

        return self._in_turn(at_every_node, state, logits, params.broadcast(logits.shape[:2]))

    def amend_drafts(self, state: PyTree, drafts: Int[Array, "B N K"]) -> Int[Array, "B N K"]:
        """Paths of drafts from the root, as each processor that can has amended them."""
        for each, own in zip(self.processors, state, strict=True):
            if amend := getattr(each, "amend_drafts", None):
                drafts = amend(own, drafts)
        return drafts

    def _in_turn(
        self,
        apply: Callable[[Processor, PyTree, Array, SamplingParams], _Edited],
        state: PyTree,
        logits: Array,
        params: SamplingParams,
    ) -> _Edited:
        flagged = None
        for each, own in zip(self.processors, state, strict=True):
            logits, params = apply(each, own, logits.astype(jnp.float32), params)
            params = params.broadcast(logits.shape[:-1])
            if flagged is not None:  # No processor can clear the flag of an earlier one.
                logits, params = flag_unless(~flagged, logits, params)
            flagged = jnp.isnan(params.temperature)
        return logits, params


def apply_at_nodes(
    processor: Processor,
    state: PyTree,
    drafts: Int[Array, "B N K"],
    logits: Float[Array, "B N V"],
    params: SamplingParams,
) -> _Edited:
    """A processor's `apply_to_tree`, or the same from its other methods if it has none."""
    if hook := _hook(processor, "apply_to_tree"):
        return hook(state, drafts, logits, params)

    def at_node(drafts: Array, logits: Array, params: SamplingParams) -> _Edited:
        return _apply(processor, _advance_through(processor, state, drafts), logits, params)

    return map_nodes(at_node, drafts, logits, params)


def flag_unless(
    valid: Bool[Array, "..."], logits: Float[Array, "..."], params: SamplingParams
) -> tuple[Float[Array, "..."], SamplingParams]:
    """Makes the draws of rows whose traced settings are invalid not `ok`.

    One NaN logit does that without a pass over the row, but a later ban could hide it. A NaN
    temperature lasts, and by that the chain restores the logit.
    """
    rows = logits.shape[:-1]
    valid, params = per_row("valid", valid, rows), params.broadcast(rows)
    flagged = params.replace(temperature=jnp.where(valid, params.temperature, jnp.nan))
    first = jnp.where(valid, logits.shape[-1], 0)[..., None]
    return put(logits, first, jnp.nan), flagged


def _apply(processor: Processor, state: PyTree, logits: Array, params: SamplingParams) -> _Edited:
    edited, params = processor.apply(state, logits, params)
    if edited.shape != logits.shape:
        raise ValueError(
            f"{type(processor).__name__}.apply must return logits of shape {logits.shape}; "
            f"got {edited.shape}"
        )
    return edited, params.broadcast(logits.shape[:1])


def _advance_through(processor: Processor, state: PyTree, tokens: Int[Array, "B M"]) -> PyTree:
    if not tokens.shape[1]:
        return state
    if hook := _hook(processor, "advance_through"):
        return hook(state, tokens)

    def advance(state: PyTree, token: Array) -> tuple[PyTree, None]:
        return select(token >= 0, processor.advance(state, jnp.maximum(token, 0)), state), None

    return jax.lax.scan(advance, state, tokens.T, unroll=_UNROLL)[0]


def _hook(processor: Processor, name: str) -> Callable[..., PyTree] | None:
    """An optional method. One that is inherited would pass over what a subclass has changed."""
    if isinstance(processor, ProcessorChain):  # Its `apply_to_tree` takes a tree, not drafts.
        return None
    return getattr(processor, name) if name in vars(type(processor)) else None


def as_processors(
    processors: Sequence[Processor] | ProcessorChain, vocab_size: int | None = None
) -> ProcessorChain:
    """The argument `processors`, checked.

    Under `jit` a processor's settings are traced, so one that names token ids may also have a
    method `check(vocab_size)`, which is called here, before that.
    """
    if isinstance(processors, ProcessorChain):
        return processors
    if not isinstance(processors, list | tuple):
        raise TypeError(f"processors must be a list; got {type(processors).__name__}")
    for index, each in enumerate(processors):
        check_protocol(f"processors[{index}]", each, Processor)
        if vocab_size is not None and (check := getattr(each, "check", None)):
            check(vocab_size)
    return ProcessorChain(tuple(processors))
