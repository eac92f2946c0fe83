"""Makes the state that the first round starts from."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxspec.core.checks import is_traced, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import jit_on_mesh, vary, varying_axes
from jaxspec.core.keys import key_words, request_keys
from jaxspec.core.limits import MAX_ROWS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import ProcessorChain, ProcessorLike, init_samples
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.turns import with_turns
from jaxspec.core.types import Backend, IntLike, KeyLike, PerRowInt, Prompts, PyTree
from jaxspec.decoding.options import Options, Settings, parse_options
from jaxspec.decoding.output import Generation, Stats, with_keys
from jaxspec.decoding.prefill import prefill
from jaxspec.decoding.records import blank_records
from jaxspec.decoding.slots import repeat_rows, sample_keys
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder, jit_with_state
from jaxspec.ops.backend import backend_scope

T = TypeVar("T")


def init(
    key: KeyLike,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: PerRowInt,
    drafter: Drafter | None = None,
    processors: Sequence[ProcessorLike] | ProcessorChain = (),
    stop: Stop | None = None,
    num_samples: IntLike = 1,
    logprobs: bool = False,
    top_logprobs: IntLike = 0,
    entropy: bool = False,
    kept_tokens: IntLike = 0,
    capacity: IntLike | None = None,
    prompt_capacity: IntLike | None = None,
    prefill_chunk_size: IntLike | None = None,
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
        prefill_chunk_size: How many tokens of each prompt one pass of prefill takes. By default
            256, or up to 2,048 for few rows on an accelerator.
        backend: `"xla"` keeps the models' attention and caches off the kernels during prefill.
    """
    decoder = as_decoder(model, drafter, processors, backend=backend).held()
    options = Options(
        num_samples=num_samples,
        logprobs=logprobs,
        top_logprobs=top_logprobs,
        entropy=entropy,
        kept_tokens=kept_tokens,
        capacity=capacity,
        prompt_capacity=prompt_capacity,
        prefill_chunk_size=prefill_chunk_size,
    )
    settings = parse_options("init", options, decoder)
    return first_state(key, decoder, prompts, params, max_new_tokens, stop, settings)


def first_state(
    key: KeyLike,
    decoder: Decoder,
    prompts: Prompts,
    params: SamplingParams | None,
    max_new_tokens: PerRowInt,
    stop: Stop | None,
    settings: Settings,
) -> DecodingState:
    """`init`, with the decoder and the settings already checked."""
    model, num_samples = decoder.model, settings.num_samples
    sequences = Sequences.start(
        prompts,
        max_new_tokens,
        logprobs=settings.logprobs,
        capacity=settings.capacity,
        prompt_capacity=settings.prompt_capacity,
        vocab_size=model.vocab_size,
        context_length=model.context_length,
    )
    static_int("num_samples", num_samples, 1, MAX_ROWS // len(sequences.tokens))
    params, stop = as_params("params", params), as_stop(stop, model.eos, model.vocab_size)
    key = key_words(key)
    cache, drafter_state = prefilled(decoder, sequences, settings, only_prompts=True)

    # A program apart from prefill, so that a `Stop` of a new shape does not compile the model.
    # It comes second, so that the host starts it while the device prefills.
    chain = decoder.processors if num_samples == 1 else ProcessorChain()
    key, params, stop, chain = _on_device_of(cache, (key, params, stop, chain))
    state = _blank_state(key, sequences, params, stop, chain, settings)
    whole = replace(state, cache=cache, drafter_state=drafter_state, _kinds=decoder.kinds)
    state = vary(whole, varying_axes(state))
    if num_samples > 1:
        state = _samples(state, sequences, decoder.processors, settings)
    if decoder.processors.takes_keys:
        state = replace(state, output=with_keys(state.output, state.keys))
    return state


@functools.partial(jit_with_state, static_argnames="settings")
def _samples(
    state: DecodingState, sequences: Sequences, chain: ProcessorChain, settings: Settings
) -> DecodingState:
    """Each row once for every sample, each with its own key and processors' states."""
    keys = sample_keys(state.keys, settings.num_samples)
    states = init_samples(chain, sequences, state.stop, settings.vocab_size, keys)
    samples = replace(repeat_rows(state, settings.num_samples), keys=keys, processor_states=states)
    return vary(samples, varying_axes(state))


def prefilled(
    decoder: Decoder, sequences: Sequences, settings: Settings, *, only_prompts: bool = False
) -> tuple[PyTree, PyTree]:
    """The model's cache and the drafter's state, after all but the last token of each row."""
    model, drafter, size = decoder.model, decoder.drafter, settings.prefill_chunk_size
    with backend_scope(decoder.backend):
        return _prefill(model, sequences, drafter, size, only_prompts=only_prompts)


# The cache goes to the weights' device, even if it is computed without them.
_prefill = jit_on_mesh(static_argnames=("chunk_size", "only_prompts"), keep_unused=True)(prefill)


def _on_device_of(cache: PyTree, arguments: T) -> T:
    """`arguments`, with their JAX arrays on the cache's device, so that `jit` puts the state there.

    A round returns the state there, and a change of device would recompile.
    """
    leaf = next(iter(jax.tree.leaves(cache)), None)
    if not isinstance(leaf, jax.Array) or is_traced((leaf, arguments)) or not leaf.committed:
        return arguments
    if not isinstance(leaf.sharding, jax.sharding.SingleDeviceSharding):
        return arguments

    def move(value: object) -> object:
        return jax.device_put(value, leaf.sharding) if isinstance(value, jax.Array) else value

    return jax.tree.map(move, arguments)


def blank_state(
    key: KeyLike,
    sequences: Sequences,
    params: SamplingParams,
    stop: Stop,
    processors: ProcessorChain,
    settings: Settings,
) -> DecodingState:
    """The state before the first round, without the cache and the drafter's state."""
    batch_size = len(sequences.tokens)
    by_depth = jnp.zeros((batch_size, settings.max_depth), jnp.int32)
    stats = Stats(jnp.zeros(batch_size, jnp.int32), by_depth, by_depth)
    keys, stop = request_keys(key, batch_size), stop.broadcast(batch_size)
    return DecodingState(
        output=Generation(
            **vars(with_turns(sequences)),
            stats=stats,
            **blank_records(settings, sequences.tokens.shape),
        ),
        keys=keys,
        params=params.broadcast((batch_size,)),
        stop=stop,
        cache=None,
        drafter_state=None,
        processor_states=processors.init(sequences, stop, settings.vocab_size, keys),
        _kinds=(),
    )


_blank_state = jit_with_state(blank_state, "sequences", static_argnames="settings")
