"""Penalties on tokens that have already occurred."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, put
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import flag_unless
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import PerRow, PerRowBool

_SCATTER_COST = 8  # Editing one logit alone moves as much memory as editing this many in a row.


class _PenaltiesState(NamedTuple):
    repetition: Float[Array, " B"]
    presence: Float[Array, " B"]
    frequency: Float[Array, " B"]
    in_prompt: Bool[Array, "B V"]
    counts: Int[Array, "B V"]
    # Only ids in the history are penalised, and it is often far shorter than the vocabulary.
    history: Int[Array, "B T"]
    length: Int[Array, " B"]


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

    repetition: PerRow = 1.0
    presence: PerRow = 0.0
    frequency: PerRow = 0.0
    include_prompt: PerRowBool = False

    def __post_init__(self) -> None:
        for name in ("repetition", "presence", "frequency"):
            vars(self)[name] = setting(name, getattr(self, name), float)
            require(name, getattr(self, name), np.isfinite, "finite")
        require("repetition", self.repetition, lambda r: r > 0, "above 0")
        vars(self)["include_prompt"] = setting("include_prompt", self.include_prompt, bool)

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _PenaltiesState:
        rows = sequences.lengths.shape
        zeros = jnp.zeros(vocab_size, jnp.int32)
        counts = jax.vmap(lambda ids: zeros.at[ids].add(ids >= 0))(sequences.prompts)
        return _PenaltiesState(
            repetition=per_row("repetition", self.repetition, rows, jnp.float32),
            presence=per_row("presence", self.presence, rows, jnp.float32),
            frequency=per_row("frequency", self.frequency, rows, jnp.float32),
            in_prompt=counts > 0,
            counts=counts * per_row("include_prompt", self.include_prompt, rows)[:, None],
            history=sequences.history(),
            length=sequences.prompt_lengths,
        )

    def advance(self, state: _PenaltiesState, token: Array) -> _PenaltiesState:
        return self.advance_through(state, token[:, None])

    def advance_through(self, state: _PenaltiesState, tokens: Int[Array, "B M"]) -> _PenaltiesState:
        given = tokens >= 0
        lengths = state.length[:, None] + jnp.cumsum(given, axis=1, dtype=jnp.int32)
        places = jnp.where(given, lengths - 1, state.history.shape[1])
        count = jax.vmap(lambda row, ids: row.at[ids].add(ids >= 0))
        history = put(state.history, places, tokens)
        return state._replace(
            counts=count(state.counts, tokens), history=history, length=lengths[:, -1]
        )

    def apply(
        self, state: _PenaltiesState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        logits = _penalised(state, logits, state.counts, state.in_prompt)
        return flag_unless(_is_valid(state), logits, params)

    def apply_to_tree(
        self,
        state: _PenaltiesState,
        drafts: Int[Array, "B N K"],
        logits: Array,
        params: SamplingParams,
    ) -> tuple[Array, SamplingParams]:
        *rows, vocab_size = logits.shape

        def penalised(values: Array, ids: Array, counts: Array, in_prompt: Array) -> Array:
            drafted = jnp.sum(ids[..., None] == drafts[:, :, None], axis=-1, dtype=jnp.int32)
            return _penalised(state, values, counts + drafted, in_prompt)

        tables = state.counts, state.in_prompt
        if _SCATTER_COST * state.history.shape[1] > vocab_size:
            logits = penalised(logits, jnp.arange(vocab_size), *(each[:, None] for each in tables))
        else:
            history = jnp.broadcast_to(state.history[:, None], (*rows, state.history.shape[1]))
            # An id that occurs twice is written twice, with the same value.
            ids = jnp.concatenate([history, drafts], axis=-1)
            values = jnp.take_along_axis(logits, ids, axis=-1, mode="clip")
            values = penalised(values, ids, *gather(tables, ids))
            # Otherwise XLA would read and write in one launch, and so copy all the logits.
            logits, values = jax.lax.optimization_barrier((logits, values))
            logits = put(logits, jnp.where(ids < 0, vocab_size, ids), values)
        return flag_unless(_is_valid(state), logits, params)


def _penalised(state: _PenaltiesState, logits: Array, counts: Array, in_prompt: Array) -> Array:
    repetition, presence, frequency = (per_row("penalty", each, logits.shape) for each in state[:3])
    scaled = jnp.where(logits < 0, logits * repetition, logits / repetition)
    logits = jnp.where((counts > 0) | in_prompt, scaled, logits)
    return logits - presence * (counts > 0) - frequency * counts


def _is_valid(state: _PenaltiesState) -> Bool[Array, " B"]:
    return (state.repetition > 0) & jnp.isfinite(jnp.stack(state[:3])).all(axis=0)
