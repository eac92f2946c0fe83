"""A top-p that narrows as a sentence goes on."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import flag_unless
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import AnyArray, PerRow, PerRowInt
from jaxspec.core.words import check_ids


class _TopPDecayState(NamedTuple):
    decay: Float[Array, " B"]
    floor: Float[Array, " B"]
    reset_token: Int[Array, " B"]
    scale: Float[Array, " B"]


@pytree
@dataclass(frozen=True)
class TopPDecay:
    """Shrinks `top_p` after each new token. Each setting is a scalar or `[B]`.

    Attributes:
        decay: The factor, above 0 and at most 1.
        floor: Where the shrinking stops. A `top_p` that starts lower stays as it is.
        reset_token: After this token `top_p` starts over; None or -1 for no such token.
    """

    decay: PerRow
    floor: PerRow = 1e-6
    reset_token: PerRowInt | None = None

    def __post_init__(self) -> None:
        reset_token = -1 if self.reset_token is None else self.reset_token
        vars(self)["decay"] = setting("decay", self.decay, float)
        vars(self)["floor"] = setting("floor", self.floor, float)
        vars(self)["reset_token"] = setting("reset_token", reset_token, int)
        require("decay", self.decay, _is_decay, "above 0 and at most 1")
        require("floor", self.floor, _is_floor, "from 0 to 1")
        require("reset_token", self.reset_token, lambda t: t >= -1, "a token id, -1 or None")

    def check(self, vocab_size: int) -> None:
        check_ids("reset_token", self.reset_token, vocab_size)

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _TopPDecayState:
        rows = sequences.lengths.shape
        return _TopPDecayState(
            decay=per_row("decay", self.decay, rows, jnp.float32),
            floor=per_row("floor", self.floor, rows, jnp.float32),
            reset_token=per_row("reset_token", self.reset_token, rows, jnp.int32),
            scale=jnp.ones(rows, jnp.float32),
        )

    def advance(self, state: _TopPDecayState, token: Array) -> _TopPDecayState:
        scale = jnp.where(token == state.reset_token, 1.0, state.scale * state.decay)
        return state._replace(scale=scale)

    def apply(
        self, state: _TopPDecayState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        top_p = jnp.minimum(params.top_p, jnp.maximum(params.top_p * state.scale, state.floor))
        valid = _is_decay(state.decay) & _is_floor(state.floor)
        return flag_unless(jnp.asarray(valid), logits, params.replace(top_p=top_p))


def _is_decay(value: AnyArray) -> AnyArray | np.bool_:
    return (value > 0) & (value <= 1)


def _is_floor(value: AnyArray) -> AnyArray | np.bool_:
    return (value >= 0) & (value <= 1)
