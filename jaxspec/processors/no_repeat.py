"""A processor that keeps any n-gram from occurring twice."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ban, flag_unless
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import PerRowInt


class _NoRepeatState(NamedTuple):
    size: Int[Array, " B"]
    history: Int[Array, "B T"]
    length: Int[Array, " B"]
    # How many of the tokens just before each position equal the sequence's last ones. Keeping
    # this up to date makes a step's cost the same for every size.
    matched: Int[Array, "B T"]


@pytree
@dataclass(frozen=True)
class NoRepeatNgram:
    """Bans each token that would complete an n-gram already in the prompt or the output.

    Attributes:
        size: The n; a scalar or `[B]`. Off if 0.
    """

    size: PerRowInt

    def __post_init__(self) -> None:
        vars(self)["size"] = setting("size", self.size, int)
        require("size", self.size, lambda n: n >= 0, "at least 0")

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _NoRepeatState:
        return _start(per_row("size", self.size, sequences.lengths.shape, jnp.int32), sequences)

    def advance(self, state: _NoRepeatState, token: Array) -> _NoRepeatState:
        is_next = jnp.arange(state.history.shape[1]) == state.length[:, None]
        history = jnp.where(is_next, token[:, None], state.history)
        return _NoRepeatState(
            state.size, history, state.length + 1, _extend(state.matched, history, token)
        )

    def apply(
        self, state: _NoRepeatState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        size = state.size[:, None]
        logits = ban(logits, state.history, (size > 0) & (state.matched >= size - 1))
        return flag_unless(state.size >= 0, logits, params)


@jit  # Without it, each eager call would compile the loop again.
def _start(size: Int[Array, " B"], sequences: Sequences) -> _NoRepeatState:
    history, length = sequences.history(), sequences.prompt_lengths

    def read(offset: Array, matched: Array) -> Array:
        return _extend(matched, history, sequences.at(length[:, None] + offset)[:, 0])

    needed = jnp.minimum(size - 1, length).max()
    matched = jax.lax.fori_loop(-needed, 0, read, jnp.zeros_like(history))
    return _NoRepeatState(size, history, length, matched)


def _extend(
    matched: Int[Array, "B T"], history: Int[Array, "B T"], token: Int[Array, " B"]
) -> Int[Array, "B T"]:
    """Updates `matched` for a sequence that has gained `token`."""
    longer = jnp.where(history == token[:, None], matched + 1, 0)
    return jnp.pad(longer[:, :-1], ((0, 0), (1, 0)))
