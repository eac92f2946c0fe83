"""A plain function of the logits and the history, as a processor."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import put
from jaxspec.core.jax_utils.static_function import StaticFunction
from jaxspec.core.params import SamplingParams
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.turns import as_first_turn

LogitsFunction: TypeAlias = Callable[[jax.Array, Sequences], jax.Array]


@pytree
@dataclass(frozen=True)
class FunctionProcessor:
    """Its state is the history that the function is shown. One of the two fields is set.

    Attributes:
        static: A function that `jit` knows by its code.
        traced: One that is a pytree, such as a `jax.tree_util.Partial`, whose arrays are traced.
    """

    static: LogitsFunction | None = field(default=None, metadata={"static": True})
    traced: LogitsFunction | None = None

    @staticmethod
    def of(name: str, function: LogitsFunction) -> "FunctionProcessor":
        """The processor for the argument `name`, checked."""
        try:
            inspect.signature(function).bind("logits", "history")
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} must be a Processor, or a function of (logits, history): {error}"
            ) from None
        if not jax.tree_util.all_leaves([function]):
            return FunctionProcessor(traced=function)
        if reason := StaticFunction(function).reason_to_recompile():
            warnings.warn(
                f"{name} recompiles on every call, because {reason}. Define it once, and bind the "
                "values that change with jax.tree_util.Partial",
                stacklevel=2,
            )
        return FunctionProcessor(static=function)

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> Sequences:
        # In this form the state has the same shape in every turn.
        return as_first_turn(sequences, jnp.zeros_like(sequences.lengths))

    def advance(self, state: Sequences, token: Array) -> Sequences:
        return self.advance_through(state, token[:, None])

    def advance_through(self, state: Sequences, tokens: Int[Array, "B M"]) -> Sequences:
        lengths = state.lengths[:, None] + jnp.cumsum(tokens >= 0, axis=1, dtype=jnp.int32)
        places = jnp.where(tokens >= 0, lengths - 1, state.tokens.shape[1])
        return replace(state, tokens=put(state.tokens, places, tokens), lengths=lengths[:, -1])

    def apply(
        self, state: Sequences, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        function = self.traced if self.static is None else self.static
        assert function is not None
        edited = function(logits, state)
        if (shape := getattr(edited, "shape", None)) != logits.shape:
            raise ValueError(
                f"the processor {getattr(function, '__name__', type(function).__name__)} must "
                f"return logits of shape {logits.shape}; got {shape or type(edited).__name__}"
            )
        return jnp.asarray(edited, jnp.float32), params
