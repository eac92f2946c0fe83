"""The requests of a scheduler, each checked on the host before it is queued."""

import contextlib
import functools
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxspec.core.checks import setting, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import check_key_shape, key_words, words_by_index
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import Processor, as_processors
from jaxspec.core.prompts import as_prompts, check_prompt_ids, is_padded
from jaxspec.core.sequences import Sequences, check_context, output_capacity
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import KeyLike, PerRowInt, Prompts, PyTree, TokenIds
from jaxspec.decoding.options import Settings
from jaxspec.decoding.state import Decoder
from jaxspec.scheduling.kinds import Kind, row_settings
from jaxspec.text.streaming import as_stop_strings
from jaxspec.text.tokenizer import TextDecoder

_KEYS_AT_ONCE = 1024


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
        processors: A list of `Processor`s, of any kinds.
        key: One key, in place of that derived from the request's index.
        drafter: The call's, with other values of the settings that may differ by row, such as a
            `LookaheadDrafter`'s `window` under the same maxima. Any other difference is refused.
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
    """A `Request` that can run, with every field filled in.

    The leaves of `params` and `stop` are NumPy arrays with one row, ready to be joined to others.
    """

    prompt: np.ndarray
    params: SamplingParams
    max_new_tokens: int
    stop: Stop
    stop_strings: tuple[str, ...]
    kind: Kind
    key: np.ndarray
    drafter: Drafter | None


class RequestChecker:
    """Fills requests in from the `shared` one, and checks them."""

    def __init__(
        self,
        key: KeyLike,
        decoder: Decoder,
        shared: Request,
        tokenizer: TextDecoder | None,
        settings: Settings,
    ) -> None:
        model, self._drafter = decoder.model, decoder.drafter
        self._tokenizer, self._settings = tokenizer, settings
        self._context_length = model.context_length  # A model works it out layer by layer.
        self._row_settings: list[bool] | None = None
        strings = as_stop_strings(shared.stop_strings, tokenizer)
        self._shared = replace(shared, **settings_by_row(shared, model, 1), stop_strings=strings)
        self._shared_rules = _one_row_of_rules(self._shared, model)
        with _of_one_row():
            self._kind = Kind.of(decoder.processors, model.vocab_size)
            _start_one_row.eval_shape(model, self._drafter)
        self._words = key_words(key)
        if self._words.ndim > 2:
            got = self._words.shape[:-1]
            raise ValueError(f"key must be one key or one a request; got shape {got}")
        self._first_and_keys = 0, np.array(self._words if self._words.ndim == 2 else ())

    def checked(self, given: TokenIds | Request, index: int, model: Model) -> CheckedRequest:
        """The request in one form, or the ValueError or TypeError that running it would raise."""
        request = filled(given, self._shared)
        limit = np.squeeze(setting("max_new_tokens", request.max_new_tokens, int))[()]
        limit = static_int("max_new_tokens", limit, 0, MAX_TOKENS)
        if is_list := isinstance(request.prompt, list | tuple):  # Reading it may take seconds.
            check_context(np.array([len(request.prompt)]), limit, self._context_length)
        tokens, lengths = as_prompts([request.prompt])
        check_prompt_ids(tokens, lengths, model.vocab_size)
        static_int("the prompt's length", lengths[0], 1, self._settings.prompt_capacity)
        output_capacity(limit, self._settings.capacity)
        if not is_list:
            check_context(lengths, limit, self._context_length)
        is_shared = request.params is self._shared.params and request.stop is self._shared.stop
        params, stop = self._shared_rules if is_shared else _one_row_of_rules(request, model)
        return CheckedRequest(
            prompt=np.array(tokens[0, : lengths[0]]),
            params=params,
            max_new_tokens=limit,
            stop=stop,
            stop_strings=as_stop_strings(request.stop_strings, self._tokenizer),
            kind=self._checked_kind(request.processors, model.vocab_size),
            key=self._key_at(index) if request.key is None else _one_key(request.key),
            drafter=self._checked_drafter(request.drafter, model),
        )

    def example(self, model: Model) -> CheckedRequest:
        """A request of one token, with the shared settings. It takes no index."""
        return self.checked(Request([0], max_new_tokens=0), self._first_and_keys[0], model)

    def _checked_kind(self, processors: Sequence[Processor] | None, vocab_size: int) -> Kind:
        if processors is None:
            return self._kind
        chain = as_processors(processors, vocab_size)
        with _of_one_row():
            return Kind.of(chain, vocab_size)

    def _checked_drafter(self, drafter: Drafter | None, model: Model) -> Drafter | None:
        if drafter is None or drafter is self._drafter:
            return self._drafter
        for index, path in _differences(drafter, self._drafter):
            if self._row_settings is None:  # Tracing a round is slow, so only when it is needed.
                self._row_settings = row_settings(model, drafter)
            if not self._row_settings[index]:
                raise ValueError(
                    "drafter must have the weights of the call's, and differ only in settings that "
                    f"may differ by row; got another drafter{path}"
                )
        with _of_one_row():
            _start_one_row.eval_shape(model, drafter)
        return drafter

    def _key_at(self, index: int) -> np.ndarray:
        first, keys = self._first_and_keys
        if index - first >= len(keys):
            if self._words.ndim == 2:
                raise ValueError(f"key must be one key or one a request; got only {len(keys)} keys")
            # Many at once, because fetching one waits for all that the device has to do.
            indices = np.arange(index, index + _KEYS_AT_ONCE).astype(np.uint32)
            first, keys = self._first_and_keys = (
                index,
                np.array(words_by_index(self._words, indices)),
            )
        return keys[index - first]


def as_skip(skip: Container[tuple[int, int]]) -> Container[tuple[int, int]]:
    """The argument `skip`, checked. A container that cannot list its entries is taken as it is."""
    expected = "skip must be a set of pairs (index, sample)"
    if not isinstance(skip, Container):
        raise TypeError(f"{expected}; got {type(skip).__name__}")
    if not isinstance(skip, Collection):
        return skip
    pairs = set()
    for each in skip:
        if not isinstance(each, tuple | list | np.ndarray) or len(each) != 2:
            raise TypeError(f"{expected}; got the entry {each!r:.80}")
        pairs.add(tuple(static_int("each number in skip", number, 0) for number in each))
    return pairs


def as_iterable(
    prompts: Prompts | Iterable[TokenIds | Request],
) -> Iterable[PyTree]:
    """The argument `prompts` of `generate_many`, one by one. They are not checked yet."""
    if isinstance(prompts, str | bytes | Request) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be an iterable of id lists or Requests; got {type(prompts).__name__}"
        )
    if not is_padded(prompts):
        return prompts
    return [row[:length] for row, length in zip(*jax.device_get(as_prompts(prompts)), strict=True)]


def settings_by_row(shared: Request, model: Model, count: int) -> dict[str, PyTree]:
    """The settings that may have an entry for each of `count` prompts, checked and on the host."""
    by_row = {
        "params": as_params("params", shared.params),
        "max_new_tokens": setting("max_new_tokens", shared.max_new_tokens, int),
        "stop": as_stop(shared.stop, model.eos, model.vocab_size),
    }
    by_row = jax.device_get(by_row)
    output_capacity(by_row["max_new_tokens"], None)
    for path, leaf in jax.tree.leaves_with_path(by_row):
        if np.ndim(leaf) and len(leaf) not in (1, count):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            allowed = "shared" if count == 1 else f"shared or have one entry a prompt, {count}"
            raise ValueError(f"{name} must be {allowed}; got {len(leaf)} entries")
    return by_row


def settings_at(by_row: dict[str, PyTree], index: int) -> Request:
    """The entries of `settings_by_row` for one prompt, as a request without a prompt."""

    def take(leaf: PyTree) -> PyTree:
        return leaf[index : index + 1] if np.ndim(leaf) and len(leaf) > 1 else leaf

    return Request((), **jax.tree.map(take, by_row))


def filled(given: TokenIds | Request, defaults: Request) -> Request:
    """`given`, with the `defaults` for the settings that it lacks."""
    request = given if isinstance(given, Request) else Request(given)
    unset = [field.name for field in fields(request) if getattr(request, field.name) is None]
    return replace(request, **{name: getattr(defaults, name) for name in unset})


def _one_row_of_rules(request: Request, model: Model) -> tuple[SamplingParams, Stop]:
    """A request's `params` and `stop`, checked, as NumPy arrays with one row."""
    rules = as_params("params", request.params), as_stop(request.stop, model.eos, model.vocab_size)
    if any(np.shape(leaf)[:1] not in ((), (1,)) for leaf in jax.tree.leaves(rules)):
        raise ValueError("params and stop must be those of one request; got entries for several")
    return jax.tree.map(functools.partial(np.array, ndmin=1), rules)


def _one_key(key: KeyLike) -> np.ndarray:
    words = key_words(key)
    check_key_shape(words, ())
    return np.array(words)


@contextlib.contextmanager
def _of_one_row() -> Iterator[None]:
    """Adds a hint to the error for a setting with several rows: each request starts as one."""
    try:
        yield
    except ValueError as error:
        error.add_note("Settings that differ go in each prompt's Request.")
        raise


def _differences(drafter: Drafter, shared: Drafter | None) -> Iterator[tuple[int, str]]:
    """The index and path of each leaf whose value differs. It raises if anything else does."""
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
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(drafter)):
        if leaf is not theirs[index] and not np.array_equal(leaf, theirs[index], equal_nan=True):
            yield index, jax.tree_util.keystr(path)


@jax.jit
def _start_one_row(model: Model, drafter: Drafter | None) -> None:
    if drafter is not None:
        drafter.init(model, Sequences.start([[0]], 1))
