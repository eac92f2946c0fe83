"""The requests of `generate_many`, each checked on the host before any is run."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.checks import setting, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import check_key_shape, key_words
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import Processor, ProcessorChain, as_processors
from jaxspec.core.prompts import as_prompts, check_prompt_ids, is_padded
from jaxspec.core.sequences import Sequences, check_context, output_capacity
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import IntLike, KeyLike, PerRowInt, Prompts, PyTree, TokenIds
from jaxspec.decoding.state import Decoder
from jaxspec.decoding.text import as_stop_strings
from jaxspec.models.text.tokenizer import TextDecoder


@dataclass(frozen=True)
class Request:
    """A prompt with settings of its own. Those left at None are the call's.

    Each replaces the call's whole: `params` is not merged field by field.

    Attributes:
        prompt: A list of ids.
        params: A `SamplingParams`.
        max_new_tokens: An integer.
        stop: A `Stop`.
        stop_strings: A string or a list of them.
        processors: Of the same kinds, and in the same order, as the call's.
        key: One key, in place of that derived from the request's index.
        drafter: The call's, with other values of the settings that may differ by row, such as a
            `LookaheadDrafter`'s `window` under the same maxima.
    """

    prompt: TokenIds
    params: SamplingParams | None = None
    _: KW_ONLY
    max_new_tokens: PerRowInt | None = None
    stop: Stop | None = None
    stop_strings: str | Sequence[str] | None = None
    processors: Sequence[Processor] | None = None
    key: KeyLike | None = None
    drafter: Drafter | None = None


class CheckedRequest(NamedTuple):
    """A `Request` that can run, with every field filled in and in one form."""

    prompt: np.ndarray
    params: SamplingParams
    max_new_tokens: int
    stop: Stop
    stop_strings: tuple[str, ...]
    processors: tuple[Processor, ...]
    key: np.ndarray
    drafter: Drafter | None


def as_requests(prompts: Prompts | Iterable[TokenIds | Request], shared: Request) -> list[Request]:
    """A `Request` for each of `prompts`, filled in from `shared`.

    The parameters, limits and stop rules in `shared` may have one entry a prompt.
    """
    if isinstance(prompts, str | bytes | Request) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be an iterable of id lists or Requests; got {type(prompts).__name__}"
        )
    if is_padded(prompts):
        prompts = [
            row[:length] for row, length in zip(*jax.device_get(as_prompts(prompts)), strict=True)
        ]
    requests = [each if isinstance(each, Request) else Request(each) for each in prompts]
    by_row = {
        "params": as_params("params", shared.params),
        "max_new_tokens": setting("max_new_tokens", shared.max_new_tokens, int),
        "stop": shared.stop,
    }
    by_row = jax.device_get(by_row)
    output_capacity(by_row["max_new_tokens"], None)
    for path, leaf in jax.tree.leaves_with_path(by_row):
        if np.ndim(leaf) and len(leaf) not in (1, len(requests)):
            raise ValueError(
                f"{jax.tree_util.keystr(path, simple=True, separator='.')} must be shared or have "
                f"one entry a prompt, {len(requests)}; got {len(leaf)}"
            )
    return [
        _filled(request, replace(shared, **_entry(by_row, index)))
        for index, request in enumerate(requests)
    ]


def checked(
    request: Request,
    default_key: np.ndarray,
    decoder: Decoder,
    tokenizer: TextDecoder | None,
    capacity: IntLike | None,
    prompt_capacity: IntLike | None,
) -> CheckedRequest:
    """`request` in one form, or the ValueError or TypeError that running it would raise."""
    model, processors = decoder.model, decoder.processors.processors
    limit = np.squeeze(setting("max_new_tokens", request.max_new_tokens, int))[()]
    limit = static_int("max_new_tokens", limit, 0, MAX_TOKENS)
    if isinstance(request.prompt, list | tuple):  # Before it is read, which may take seconds.
        check_context(np.array([len(request.prompt)]), limit, model.context_length)
    tokens, lengths = as_prompts([request.prompt])
    check_prompt_ids(tokens, lengths, model.vocab_size)
    longest = None if prompt_capacity is None else static_int("prompt_capacity", prompt_capacity, 1)
    static_int("the prompt's length", lengths[0], 1, longest)
    output_capacity(limit, capacity)
    check_context(lengths, limit, model.context_length)
    is_shared = request.processors is processors  # The call's own are checked already.
    assert request.processors is not None
    own = (
        processors if is_shared else as_processors(request.processors, model.vocab_size).processors
    )
    kinds, wanted = ([type(each).__name__ for each in chain] for chain in (own, processors))
    if kinds != wanted:
        raise ValueError(f"processors must be of the call's kinds, {wanted}; got {kinds}")
    params = as_params("params", request.params)
    stop = as_stop(request.stop, model.eos, model.vocab_size)
    if any(np.shape(leaf)[:1] not in ((), (1,)) for leaf in jax.tree.leaves((params, stop))):
        raise ValueError("params and stop must be those of one request; got entries for several")
    if request.key is not None:
        check_key_shape(key_words(request.key), ())
    if request.drafter is not decoder.drafter:
        _check_same_but_for_settings(request.drafter, decoder.drafter)
    if request.drafter is not decoder.drafter or not is_shared:
        check_one_row(model, request.drafter, ProcessorChain(own))
    return CheckedRequest(
        prompt=np.array(tokens[0, : lengths[0]]),
        params=params,
        max_new_tokens=limit,
        stop=stop,
        stop_strings=as_stop_strings(request.stop_strings, tokenizer),
        processors=own,
        key=default_key if request.key is None else np.asarray(key_words(request.key)),
        drafter=request.drafter,
    )


def check_one_row(model: Model, drafter: Drafter | None, processors: ProcessorChain) -> None:
    """Raises if a setting has entries for several rows, since each request starts on its own."""
    try:
        _start_one_row.eval_shape(model, drafter, processors)
    except ValueError as error:
        error.add_note("In generate_many, settings that differ go in each prompt's Request.")
        raise


def _check_same_but_for_settings(drafter: Drafter | None, shared: Drafter | None) -> None:
    """All slots draft with the call's drafter, so a request's can bring only its state."""
    if type(drafter) is not type(shared):
        kind = None if shared is None else type(shared).__name__
        raise ValueError(
            f"drafter must be of the call's kind, {kind}; got {type(drafter).__name__}"
        )
    (own, structure), (theirs, wanted) = map(jax.tree.flatten, (drafter, shared))
    if structure != wanted or [*map(np.shape, own)] != [*map(np.shape, theirs)]:
        raise ValueError(
            "drafter must have the static settings and shapes of the call's, such as its length "
            "or max_window; got others"
        )
    for leaf, other in zip(own, theirs, strict=True):
        is_weight = np.size(leaf) > 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
        if is_weight and leaf is not other and not np.array_equal(leaf, other):
            raise ValueError("drafter must have the weights of the call's; got others")


@jax.jit
def _start_one_row(model: Model, drafter: Drafter | None, processors: ProcessorChain) -> None:
    sequences = Sequences.start([[0]], 1)
    processors.init(sequences, Stop().broadcast(1), model.vocab_size)
    if drafter is not None:
        drafter.init(model, sequences)


def _entry(by_row: PyTree, index: int) -> PyTree:
    def take(leaf: PyTree) -> PyTree:
        return leaf[index : index + 1] if np.ndim(leaf) and len(leaf) > 1 else leaf

    return jax.tree.map(take, by_row)


def _filled(request: Request, defaults: Request) -> Request:
    unset = [field.name for field in fields(request) if getattr(request, field.name) is None]
    return replace(request, **{name: getattr(defaults, name) for name in unset})
