"""Penalties on tokens that have already occurred."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.params import SamplingParams
from jaxspec.core.pytree import pytree
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.processors.masking import flag_unless


class _State(NamedTuple):
    repetition: Float[Array, " B"]
    presence: Float[Array, " B"]
    frequency: Float[Array, " B"]
    in_prompt: Bool[Array, "B V"]
    counts: Int[Array, "B V"]


@pytree
@dataclass(frozen=True)
class Penalties:
    """The repetition, presence and frequency penalties, in that order. Each is a scalar or `[B]`.

    Attributes:
        repetition: Divides the positive logit, and multiplies the negative logit, of each token
            in the prompt or the output. Off if 1.
        presence: Subtracted from the logit of each token in the output.
        frequency: Subtracted once for each time that a token is in the output.
        include_prompt: Whether `presence` and `frequency` count the prompt too.
    """

    repetition: Any = 1.0
    presence: Any = 0.0
    frequency: Any = 0.0
    include_prompt: Any = False

    def __post_init__(self) -> None:
        for name in ("repetition", "presence", "frequency"):
            vars(self)[name] = setting(name, getattr(self, name), float)
            require(name, getattr(self, name), np.isfinite, "finite")
        require("repetition", self.repetition, lambda r: r > 0, "above 0")
        vars(self)["include_prompt"] = setting("include_prompt", self.include_prompt, bool)

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _State:
        rows = sequences.lengths.shape
        zeros = jnp.zeros(vocab_size, jnp.int32)
        counts = jax.vmap(lambda ids: zeros.at[ids].add(ids >= 0))(sequences.prompts)
        return _State(
            repetition=per_row("repetition", self.repetition, rows, jnp.float32),
            presence=per_row("presence", self.presence, rows, jnp.float32),
            frequency=per_row("frequency", self.frequency, rows, jnp.float32),
            in_prompt=counts > 0,
            counts=counts * per_row("include_prompt", self.include_prompt, rows)[:, None],
        )

    def advance(self, state: _State, token: Array) -> _State:
        # A comparison, unlike a scatter, fuses with `apply` at every node of a tree.
        is_token = jnp.arange(state.counts.shape[1]) == token[:, None]
        return state._replace(counts=state.counts + is_token)

    def apply(
        self, state: _State, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        repetition, presence, frequency = (penalty[:, None] for penalty in state[:3])
        counted = state.counts > 0
        scaled = jnp.where(logits < 0, logits * repetition, logits / repetition)
        logits = jnp.where(counted | state.in_prompt, scaled, logits)
        logits = logits - presence * counted - frequency * state.counts
        valid = (state.repetition > 0) & jnp.isfinite(jnp.stack(state[:3])).all(axis=0)
        return flag_unless(valid, logits), params
