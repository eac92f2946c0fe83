"""Makes the state that the first round starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxspec.core.checks import is_traced, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import jit_on_mesh, vary, varying_axes
from jaxspec.core.keys import request_keys
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import Processor, ProcessorChain
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.turns import with_turns
from jaxspec.core.types import Backend, IntLike, KeyLike, PerRowInt, Prompts, PyTree
from jaxspec.decoding.output import Generation, Stats
from jaxspec.decoding.prefill import CHUNK_SIZE, prefill
from jaxspec.decoding.records import Records, keeps_logprobs
from jaxspec.decoding.slots import repeat_rows, sample_keys
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder, jit_with_state
from jaxspec.ops.backend import backend_scope


def init(
    key: KeyLike,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: PerRowInt,
    drafter: Drafter | None = None,
    processors: Sequence[Processor] | ProcessorChain = (),
    stop: Stop | None = None,
    num_samples: IntLike = 1,
    logprobs: bool = False,
    top_logprobs: IntLike = 0,
    entropy: bool = False,
    kept_tokens: IntLike = 0,
    capacity: IntLike | None = None,
    prompt_capacity: IntLike | None = None,
    prefill_chunk_size: IntLike = CHUNK_SIZE,
    backend: Backend = "auto",
) -> DecodingState:
    """Prefills the prompts, and returns the state that `step` and `decode` advance.

    Settings that differ by row have one entry a prompt, whatever `num_samples` is.

    Args:
        key: One key, from which each prompt's is derived by its index, or one for each prompt.
        model: The target.
        prompts: Lists of ids; an array `[B, T]`; or a tuple of such an array, padded at the end,
            and lengths `[B]`. The last two may be traced.
        params: A `SamplingParams`; by default, temperature 1 and no filter.
        max_new_tokens: A scalar or `[B]`.
        drafter: A `Drafter`, or None for plain decoding.
        processors: A list of `Processor`s, run in order before the temperature.
        stop: A `Stop`; by default, the model's EOS ids.
        num_samples: Rows for each prompt, next to each other, from one prefill.
        logprobs: Whether to record the three kinds of log-prob of each token.
        top_logprobs: How many of the best alternatives to record at each token, with the
            log-probs.
        entropy: Whether to record the entropy of each draw.
        kept_tokens: How many ids of each draw's kept set to record.
        capacity: Room for new tokens, those of later turns included, which is static. Defaults
            to a concrete `max_new_tokens`, rounded up to a bucket.
        prompt_capacity: Room for a prompt. Defaults to the longest, rounded up likewise.
        prefill_chunk_size: How many tokens of each prompt one pass of prefill takes.
        backend: `"xla"` keeps the models' attention and caches off the kernels during prefill.
    """
    decoder = as_decoder(model, drafter, processors).held()
    records = Records.checked(model.vocab_size, top_logprobs, entropy, kept_tokens)
    sequences = Sequences.start(
        prompts,
        max_new_tokens,
        logprobs=keeps_logprobs(logprobs, records),
        capacity=capacity,
        prompt_capacity=prompt_capacity,
        vocab_size=model.vocab_size,
        context_length=model.context_length,
    )
    params, stop = as_params("params", params), as_stop(stop, model.eos, model.vocab_size)
    num_samples = static_int("num_samples", num_samples, 1, MAX_ROWS // len(sequences.tokens))
    chunk_size = static_int("prefill_chunk_size", prefill_chunk_size, 1, MAX_TOKENS)

    # Apart from prefill, so that settings of a new shape do not compile the model again.
    outline = Outline.of(decoder)
    state = _blank_state(key, sequences, params, stop, decoder.processors, outline, records)
    with backend_scope(backend):
        cache, drafter_state = _prefill(decoder.model, sequences, drafter, chunk_size)
    state = _beside(cache, state)
    state = vary(replace(state, cache=cache, drafter_state=drafter_state), varying_axes(state))
    if num_samples == 1:
        return state
    return replace(repeat_rows(state, num_samples), keys=sample_keys(state.keys, num_samples))


_prefill = jit_on_mesh(static_argnames="chunk_size")(prefill)


def _beside(cache: PyTree, state: DecodingState) -> DecodingState:
    """Committed to the cache's device, as after a round. Else the second call compiles again."""
    leaf = next(iter(jax.tree.leaves(cache)), None)
    if not isinstance(leaf, jax.Array) or is_traced((leaf, state)) or not leaf.committed:
        return state
    is_on_one = isinstance(leaf.sharding, jax.sharding.SingleDeviceSharding)
    return jax.device_put(state, leaf.sharding) if is_on_one else state


@dataclass(frozen=True)
class Outline:
    """What a blank state needs of a `Decoder`, whose weights are slow to pass to `jit`."""

    vocab_size: int
    max_depth: int
    kinds: tuple[str, ...]

    @staticmethod
    def of(decoder: Decoder) -> "Outline":
        return Outline(decoder.model.vocab_size, decoder.max_depth, decoder.kinds)


def blank_state(
    key: KeyLike,
    sequences: Sequences,
    params: SamplingParams,
    stop: Stop,
    processors: ProcessorChain,
    outline: Outline,
    records: Records,
) -> DecodingState:
    """The state before the first round, but for the cache and the drafter's state."""
    batch_size = len(sequences.tokens)
    by_depth = jnp.zeros((batch_size, outline.max_depth), jnp.int32)
    stats = Stats(jnp.zeros(batch_size, jnp.int32), by_depth, by_depth)
    stop = stop.broadcast(batch_size)
    return DecodingState(
        output=Generation(
            **vars(with_turns(sequences)), stats=stats, **records.buffers(sequences.tokens.shape)
        ),
        keys=request_keys(key, batch_size),
        params=params.broadcast((batch_size,)),
        stop=stop,
        cache=None,
        drafter_state=None,
        processor_states=processors.init(sequences, stop, outline.vocab_size),
        _kinds=outline.kinds,
    )


_blank_state = jit_with_state(blank_state, "sequences", static_argnames=("outline", "records"))
