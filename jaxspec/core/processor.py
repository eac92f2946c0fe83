"""The processor protocol: what changes logits, or parameters, according to a row's history."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.params import SamplingParams
from jaxspec.core.protocols import check_protocol
from jaxspec.core.pytree import pytree
from jaxspec.core.rows import check_batch_first, gather, select
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree

# A few steps in a row fuse with `apply`, so no state is stored for each node.
_UNROLL = 8


@runtime_checkable
class Processor(Protocol):
    """A pytree with three pure methods, written for one position of each row.

    Its state is a pytree whose leaves have the batch as their first axis. Rows are copied and
    replaced through the state alone, so `init` puts there every setting that differs by row.
    Under speculation the state branches at every node, and rejected drafts leave no trace in it.
    """

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> Any:
        """The state after the prompts. `stop` has one entry a row."""
        ...

    def advance(self, state: Any, token: Int[Array, " B"]) -> Any:
        """The state after one more token, which is in range but may be one that `apply` bans."""
        ...

    def apply(
        self, state: Any, logits: Float[Array, "B V"], params: SamplingParams
    ) -> tuple[Float[Array, "B V"], SamplingParams]:
        """The float32 logits and the `[B]` parameters for the next token."""
        ...


@pytree
@dataclass(frozen=True)
class ProcessorChain:
    """Several processors, run in order, as one. An empty chain costs nothing."""

    processors: tuple[Any, ...] = ()

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> tuple[Any, ...]:
        states = tuple(each.init(sequences, stop, vocab_size) for each in self.processors)
        for each, state in zip(self.processors, states, strict=True):
            check_batch_first(f"{type(each).__name__}'s state", state, len(sequences.tokens))
        return states

    def advance(self, state: Any, token: Int[Array, " B"]) -> tuple[Any, ...]:
        pairs = zip(self.processors, state, strict=True)
        return tuple(each.advance(own, token) for each, own in pairs)

    def apply(
        self, state: Any, logits: Float[Array, "B V"], params: SamplingParams
    ) -> tuple[Float[Array, "B V"], SamplingParams]:
        shape = logits.shape
        for each, own in zip(self.processors, state, strict=True):
            logits, params = each.apply(own, logits.astype(jnp.float32), params)
            if logits.shape != shape:
                raise ValueError(
                    f"{type(each).__name__}.apply must return logits of shape {shape}; "
                    f"got {logits.shape}"
                )
            params = params.broadcast(shape[:1])
        return logits, params

    def advance_through(self, state: Any, tokens: Int[Array, "B M"]) -> Any:
        """The state after each row's `tokens`, of which those below 0 are skipped."""
        if not self.processors or not tokens.shape[1]:
            return state

        def advance(state: Any, token: Array) -> tuple[Any, None]:
            return select(token >= 0, self.advance(state, jnp.maximum(token, 0)), state), None

        return jax.lax.scan(advance, state, tokens.T, unroll=_UNROLL)[0]

    def apply_to_tree(
        self, state: Any, tree: DraftTree, logits: Float[Array, "B N V"], params: SamplingParams
    ) -> tuple[Float[Array, "B N V"], SamplingParams]:
        """Processes each node's logits with its own history, given the state at the root."""
        if not self.processors:
            return logits, params.broadcast(logits.shape[:2])
        nodes = tree.lineages[..., 1:]
        drafts = jnp.where(nodes >= 0, gather(tree.tokens, nodes), -1)

        def at_node(drafts: Array, logits: Array) -> tuple[Array, SamplingParams]:
            return self.apply(self.advance_through(state, drafts), logits, params)

        return jax.vmap(at_node, in_axes=1, out_axes=1)(drafts, logits)


def as_processors(processors: Any, vocab_size: int | None = None) -> ProcessorChain:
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
        if vocab_size is not None and hasattr(each, "check"):
            each.check(vocab_size)
    return ProcessorChain(tuple(processors))
