"""Processors outside the loop, where their state is rebuilt from the sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import as_logits
from jaxspec.core.jax_utils.gradients import scan_with_float32_gradients
from jaxspec.core.jax_utils.mesh import jit_on_mesh, vary, varying_axes
from jaxspec.core.jax_utils.rows import gather, select
from jaxspec.core.keys import request_keys
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import ProcessorChain, ProcessorLike, as_processors
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.turns import as_first_turn, last_turn_start, turn_limits_at
from jaxspec.core.types import FloatArrayLike, KeyLike, PyTree
from jaxspec.processors.constraint import Constraint
from jaxspec.processors.min_length import MinLength


def process_logits(
    processors: Sequence[ProcessorLike],
    sequences: Sequences,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    stop: Stop | None = None,
    key: KeyLike | None = None,
) -> tuple[Float[Array, "B V"], SamplingParams]:
    """The logits and parameters for the token after `sequences`: what to pass to `sample`.

    This keeps no state, so it reads the whole output again. In a long loop, carry each
    processor's state with its own `init` and `advance`.

    Args:
        processors: A list of `Processor`s and functions, run in order.
        sequences: The history.
        logits: `[B, V]`, without padding.
        params: A `SamplingParams`.
        stop: A `Stop`. `MinLength` and `Constraint` need one that names the EOS ids.
        key: As in `generate`, for a processor whose `init` takes `keys`. By default, the keys that
            a `Generation` recorded.
    """
    logits = as_logits("logits", logits)
    if not isinstance(sequences, Sequences):
        raise TypeError(f"sequences must be a Sequences; got {type(sequences).__name__}")
    batch_size, vocab_size = len(sequences.tokens), logits.shape[-1]
    if logits.shape[:-1] != (batch_size,):
        raise ValueError(f"logits must have shape ({batch_size}, V); got {logits.shape}")
    chain = as_processors(processors, vocab_size)
    stop = stop_for(chain, stop, vocab_size)
    keys = None if key is None else request_keys(key, batch_size)
    return _process(chain, sequences, logits, as_params("params", params), stop, keys)


@jit_on_mesh(["logits", "sequences"])
def _process(
    chain: ProcessorChain,
    sequences: Sequences,
    logits: Array,
    params: SamplingParams,
    stop: Stop,
    keys: Array | None,
) -> tuple[Array, SamplingParams]:
    state = state_after_all(chain, sequences, stop, logits.shape[-1], keys)
    return chain.apply(state, logits, params.broadcast(logits.shape[:1]))


def stop_for(chain: ProcessorChain, stop: Stop | None, vocab_size: int) -> Stop:
    """The argument `stop`, checked, where there is no model to supply the EOS ids."""
    checked = as_stop(stop, vocab_size=vocab_size)
    for each in chain.members:
        if isinstance(each, MinLength | Constraint) and (stop is None or stop.eos is None):
            raise ValueError(
                f"stop must name the ids that {type(each).__name__} bans, as in Stop(eos=model.eos)"
            )
    return checked


def state_after_all(
    chain: ProcessorChain,
    sequences: Sequences,
    stop: Stop,
    vocab_size: int,
    keys: Array | None = None,
) -> PyTree:
    """The state that `chain` has after each row's last token."""
    start = last_turn_start(sequences)
    state = Replay(chain, sequences, stop, vocab_size, keys).restarted(start)
    in_turn = jnp.arange(sequences.tokens.shape[1]) >= start[:, None]
    return chain.advance_through(state, jnp.where(in_turn, sequences.tokens, -1))


@dataclass(frozen=True)
class Replay:
    """Takes processors along finished sequences, and restarts them wherever a turn began.

    Attributes:
        keys: The rows' request keys, in place of any that `sequences` recorded.
    """

    chain: ProcessorChain
    sequences: Sequences
    stop: Stop
    vocab_size: int
    keys: Array | None = None

    def restarted(self, start: Int[Array, " B"]) -> PyTree:
        """The processors' state with all that came before `start` in `tokens` as the prompt."""
        request, stop = as_first_turn(self.sequences, start), self.stop.broadcast(len(start))
        keys = self.sequences.request_keys if self.keys is None else self.keys
        state = self.chain.init(request, stop, self.vocab_size, keys)
        return vary(state, varying_axes(self.sequences))

    def first_state(self) -> PyTree:
        """The processors' state at position 0 of `tokens`."""
        return self.restarted(jnp.zeros_like(self.sequences.lengths))

    def advance(self, place: Int[Array, ""] | int, state: PyTree) -> PyTree:
        """Moves `state` from the position `place` in `tokens` to the next."""
        sequences, here = self.sequences, jnp.full_like(self.sequences.lengths, place)
        drawn = jnp.where(gather(sequences.mask, here), gather(sequences.tokens, here), -1)
        state = self.chain.advance_through(state, drawn[:, None])
        begins = turn_limits_at(sequences, here + 1) >= 0
        return jax.lax.cond(
            begins.any(), lambda: select(begins, self.restarted(here + 1), state), lambda: state
        )

    def process(
        self,
        state: PyTree,
        start: Int[Array, ""] | int,
        logits: Float[Array, "B M V"],
        params: SamplingParams,
    ) -> tuple[Float[Array, "B M V"], SamplingParams]:
        """The logits and parameters of the positions from `start` on, given the state there."""
        if not self.chain.processors:
            return logits, params.broadcast(logits.shape[:2])

        def at_place(state: PyTree, inputs: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
            place, logits = inputs
            edited = self.chain.apply(state, logits, params.broadcast(logits.shape[:1]))
            return self.advance(place, state), edited

        places = start + jnp.arange(logits.shape[1])
        _, edited = scan_with_float32_gradients(at_place, state, (places, logits.swapaxes(0, 1)))
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), edited)
