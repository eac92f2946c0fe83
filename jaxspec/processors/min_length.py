"""A minimum number of new tokens."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ban, flag_unless
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import PerRowInt
from jaxspec.core.words import IdTables


@pytree
@dataclass(frozen=True)
class _MinLengthState(IdTables):
    eos: Int[Array, "B E"]
    minimum: Int[Array, " B"]
    length: Int[Array, " B"]


@pytree
@dataclass(frozen=True)
class MinLength:
    """Bans a row's EOS ids until it has enough new tokens.

    Stop words and limits still apply, and a `Constraint` whose text is finished still ends the row.

    Attributes:
        min_new_tokens: A scalar or `[B]`. The prompt does not count.
    """

    min_new_tokens: PerRowInt

    def __post_init__(self) -> None:
        vars(self)["min_new_tokens"] = setting("min_new_tokens", self.min_new_tokens, int)
        require("min_new_tokens", self.min_new_tokens, lambda n: n >= 0, "at least 0")

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _MinLengthState:
        minimum = per_row("min_new_tokens", self.min_new_tokens, sequences.lengths.shape, jnp.int32)
        return _MinLengthState(stop.eos, minimum, jnp.zeros_like(minimum))

    def advance(self, state: _MinLengthState, token: Array) -> _MinLengthState:
        return replace(state, length=state.length + 1)

    def apply(
        self, state: _MinLengthState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        logits = ban(logits, state.eos, (state.length < state.minimum)[:, None])
        return flag_unless(state.minimum >= 0, logits, params)
