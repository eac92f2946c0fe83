"""Processors outside the loop, where their state is rebuilt from the sequences."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.core.checks import as_logits
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import Processor, ProcessorChain, as_processors
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import FloatArrayLike, PyTree
from jaxspec.processors.constraint import Constraint
from jaxspec.processors.min_length import MinLength


def process_logits(
    processors: Sequence[Processor],
    sequences: Sequences,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    stop: Stop | None = None,
) -> tuple[Float[Array, "B V"], SamplingParams]:
    """The logits and parameters for the token after `sequences`: what to pass to `sample`.

    This keeps no state, so it reads the whole output again. In a long loop, carry each
    processor's state with its own `init` and `advance`.

    Args:
        processors: A list of `Processor`s, run in order.
        sequences: The history.
        logits: `[B, V]`, without padding.
        params: A `SamplingParams`.
        stop: A `Stop`. `MinLength` and `Constraint` need one that names the EOS ids.
    """
    logits = as_logits("logits", logits)
    if not isinstance(sequences, Sequences):
        raise TypeError(f"sequences must be a Sequences; got {type(sequences).__name__}")
    batch_size, vocab_size = len(sequences.tokens), logits.shape[-1]
    if logits.shape[:-1] != (batch_size,):
        raise ValueError(f"logits must have shape ({batch_size}, V); got {logits.shape}")
    chain = as_processors(processors, vocab_size)
    stop = stop_for(chain, stop, vocab_size)
    return _process(chain, sequences, logits, as_params("params", params), stop)


@jit_on_mesh(["logits", "sequences"])
def _process(
    chain: ProcessorChain, sequences: Sequences, logits: Array, params: SamplingParams, stop: Stop
) -> tuple[Array, SamplingParams]:
    state = state_after_prompts(chain, sequences, stop, logits.shape[-1])
    state = chain.advance_through(state, sequences.tokens)
    return chain.apply(state, logits, params.broadcast(logits.shape[:1]))


def stop_for(chain: ProcessorChain, stop: Stop | None, vocab_size: int) -> Stop:
    """The argument `stop`, checked, where there is no model to supply the EOS ids."""
    checked = as_stop(stop, vocab_size=vocab_size)
    for each in chain.processors:
        if isinstance(each, MinLength | Constraint) and (stop is None or stop.eos is None):
            raise ValueError(
                f"stop must name the ids that {type(each).__name__} bans, as in Stop(eos=model.eos)"
            )
    return checked


def state_after_prompts(
    chain: ProcessorChain, sequences: Sequences, stop: Stop, vocab_size: int
) -> PyTree:
    """The state that `chain` had before `sequences` had any output."""
    zeros = jnp.zeros(len(sequences.tokens), jnp.int32)
    prompts_only = Sequences(
        prompts=sequences.prompts,
        prompt_lengths=sequences.prompt_lengths,
        max_new_tokens=sequences.max_new_tokens,
        tokens=jnp.full(sequences.tokens.shape, -1, jnp.int32),
        lengths=zeros,
        finish_reason=zeros,
    )
    return chain.init(prompts_only, stop.broadcast(len(zeros)), vocab_size)
