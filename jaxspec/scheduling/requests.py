"""The requests of a scheduler, each checked on the host before it is queued."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxspec.core.checks import flag, setting, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import Role, check_key_shape, draw_keys, key_words, words_by_index
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import ProcessorLike, as_processors
from jaxspec.core.prompts import as_continuations, as_prompts, check_prompt_ids
from jaxspec.core.sequences import FinishReason, Sequences, check_context, output_capacity
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import IntLike, KeyLike, PerRowInt, PyTree, TokenIds
from jaxspec.decoding.options import Settings
from jaxspec.decoding.output import Generation, resized, without_keys
from jaxspec.decoding.state import Decoder
from jaxspec.scheduling.kinds import Kind, differences, row_settings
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
        include_stop_string: Whether the text ends with the stop string, or before it.
        num_samples: An integer.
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
    include_stop_string: bool | None = None
    num_samples: IntLike | None = None
    processors: Sequence[ProcessorLike] | None = None
    key: KeyLike | None = None
    drafter: Drafter | None = None


class TurnStart(NamedTuple):
    """A row up to the first draw of its latest turn.

    Attributes:
        output: The row, in NumPy arrays.
        tokens: Those after its prompt, drawn and given.
        versions: The weights that drew each of those; -1 for a given one.
    """

    output: Generation
    tokens: np.ndarray
    versions: list[int]


class CheckedRequest(NamedTuple):
    """A `Request` that can run, with every field filled in.

    The leaves of `params` and `stop` are NumPy arrays with one row, ready to be joined to others.

    Attributes:
        max_new_tokens: The limit on the tokens after `prompt`, those of earlier turns included.
        samples: The numbers of its samples.
        splits_key: Whether each sample's key is derived from `key` by its number.
        own: The settings that the request gave itself, which its next turn keeps.
        turn_start: What it goes on from, if it is a later turn.
        replica: On a mesh, the one that runs it. Until that is chosen, its last turn's, if any.
    """

    prompt: np.ndarray
    params: SamplingParams
    max_new_tokens: int
    stop: Stop
    stop_strings: tuple[str, ...]
    include_stop_string: bool
    kind: Kind
    samples: range
    key: np.ndarray
    splits_key: bool
    drafter: Drafter | None
    own: Request
    turn_start: TurnStart | None
    replica: int | None


class RolloutSettings(NamedTuple):
    """What all turns of a rollout keep: fields of a `CheckedRequest`, and `records_of`."""

    own: Request
    key: np.ndarray
    splits_key: bool
    replica: int | None
    records: dict[str, int]


class PreviousTurn(NamedTuple):
    """The fields of a completion that its next turn needs."""

    sample: int
    output: Generation
    versions: Sequence[int]
    rollout: RolloutSettings


def records_of(settings: Settings) -> dict[str, int]:
    """The settings that all turns of a rollout must share."""
    names = "logprobs", "top_logprobs", "entropy", "kept_tokens", "max_depth", "vocab_size"
    return {name: getattr(settings, name) for name in names}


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
        flag("include_stop_string", shared.include_stop_string)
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

    def samples(self, given: TokenIds | Request, after: int | None) -> range:
        """The numbers of a request's samples. `after` is that of the sample that it continues."""
        count = given.num_samples if isinstance(given, Request) else None
        if count is None:
            count = self._settings.num_samples if after is None else 1
        count = static_int("num_samples", count, 1, MAX_ROWS)
        return range(count) if after is None or count > 1 else range(after, after + 1)

    def checked(
        self, given: TokenIds | Request, index: int, model: Model, after: PreviousTurn | None = None
    ) -> CheckedRequest:
        """The request in one form, or the ValueError or TypeError that running it would raise."""
        own = filled(given, after.rollout.own if after else Request(()))
        request, samples = filled(own, self._shared), self.samples(given, after and after.sample)
        if type(limit := request.max_new_tokens) is not int:
            limit = np.squeeze(setting("max_new_tokens", limit, int))[()]
        limit = static_int("max_new_tokens", limit, 0, MAX_TOKENS)
        if after is None:
            prompt, start = self._checked_prompt(request.prompt, limit, model.vocab_size), None
        else:
            start = self._checked_turn_start(after, request.prompt, limit)
            prompt = np.asarray(start.output.prompts)[0, : start.output.prompt_lengths[0]]
        static_int("the prompt's length", len(prompt), 1, self._settings.prompt_capacity)
        is_shared = request.params is self._shared.params and request.stop is self._shared.stop
        params, stop = self._shared_rules if is_shared else _one_row_of_rules(request, model)
        kind = self._checked_kind(request.processors, model.vocab_size)
        if after is None:
            key = self._key_at(index) if request.key is None else _one_key(request.key)
            splits_key = len(samples) > 1
        else:
            key, splits_key = _key_after(after, request.key, len(samples), kind)
        return CheckedRequest(
            prompt=prompt,
            params=params,
            max_new_tokens=limit + (len(start.tokens) if start else 0),
            stop=stop,
            stop_strings=as_stop_strings(request.stop_strings, self._tokenizer),
            include_stop_string=flag("include_stop_string", request.include_stop_string),
            kind=kind,
            samples=samples,
            key=key,
            splits_key=splits_key,
            drafter=self._checked_drafter(request.drafter, model),
            own=replace(own, prompt=(), key=None, num_samples=None),
            turn_start=start,
            replica=after and after.rollout.replica,
        )

    def example(self, model: Model) -> CheckedRequest:
        """A request of one token, with the shared settings. It takes no index."""
        return self.checked(Request([0], max_new_tokens=0), self._first_and_keys[0], model)

    def _checked_prompt(self, prompt: TokenIds, limit: int, vocab_size: int) -> np.ndarray:
        if is_list := isinstance(prompt, list | tuple):  # Reading it may take seconds.
            most = (self._context_length or MAX_TOKENS) - len(prompt)
            fits = limit <= min(most, self._settings.capacity or most)
            if fits and (ids := _plain_ids(prompt, vocab_size)) is not None:
                return ids
            check_context(np.array([len(prompt)]), limit, self._context_length)
        tokens, lengths = as_prompts([prompt])
        check_prompt_ids(tokens, lengths, vocab_size)
        output_capacity(limit, self._settings.capacity)
        if not is_list:
            check_context(lengths, limit, self._context_length)
        return np.array(tokens[0, : lengths[0]])

    def _checked_turn_start(self, after: PreviousTurn, ids: TokenIds, limit: int) -> TurnStart:
        for name, wanted in records_of(self._settings).items():
            if (got := after.rollout.records[name]) != wanted:
                raise ValueError(f"after must come from a scheduler of {name}={wanted}; got {got}")
        given = as_continuations("ids", [ids], 1, self._settings.vocab_size)
        ids = np.asarray(given.tokens)[0, : given.counts()[0]]
        earlier, capacity = int(after.output.num_drawn[0]), self._settings.capacity or MAX_TOKENS
        if earlier + len(ids) + limit > capacity:
            raise ValueError(
                f"the earlier turns, the ids and max_new_tokens must fit capacity={capacity}; "
                f"got {earlier} + {len(ids)} + {limit}"
            )
        check_context(after.output.total_lengths + len(ids), limit, self._context_length)
        return _with_next_turn(after.output, after.versions, ids, limit)

    def _checked_kind(self, processors: Sequence[ProcessorLike] | None, vocab_size: int) -> Kind:
        if processors is None:
            return self._kind
        chain = as_processors(processors, vocab_size)
        with _of_one_row():
            return Kind.of(chain, vocab_size)

    def _checked_drafter(self, drafter: Drafter | None, model: Model) -> Drafter | None:
        if drafter is None or drafter is self._drafter:
            return self._drafter
        for index, path in differences(drafter, self._drafter):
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


def filled(given: TokenIds | Request, defaults: Request) -> Request:
    """`given`, with the `defaults` for the settings that it lacks."""
    request = given if isinstance(given, Request) else Request(given)
    unset = [name for name, value in vars(request).items() if value is None]
    return replace(request, **{name: getattr(defaults, name) for name in unset})


def _plain_ids(given: Sequence[PyTree], vocab_size: int) -> np.ndarray | None:
    """Python integers in range, or else None. It is much quicker than the checks that say why."""
    if {*map(type, given)} != {int}:
        return None
    ids = np.array(given)
    return ids.astype(np.int32) if ids.min() >= 0 and ids.max() < vocab_size else None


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


def _with_next_turn(
    row: Generation, versions: Sequence[int], ids: np.ndarray, limit: int
) -> TurnStart:
    """`begin_turn` for one row, on the host: the device would first finish its round in flight."""
    old = int(row.num_drawn[0])
    start = old + len(ids)
    row = resized(without_keys(row), row.prompts.shape[1], start + 1)
    own = vars(row)
    own["tokens"][0, old:start], own["given"][0, old:start] = ids, True
    own["turn_limits"][0, start] = limit
    own["lengths"][0], own["max_new_tokens"][0] = start, start + limit
    own["finish_reason"][0] = FinishReason.RUNNING if limit else FinishReason.LENGTH
    return TurnStart(row, own["tokens"][0, :start], [*versions, *[-1] * len(ids)])


def _key_after(
    after: PreviousTurn, key: KeyLike | None, num_samples: int, kind: Kind
) -> tuple[np.ndarray, bool]:
    """The `key` and `splits_key` of a later turn. Unless it asks, it keeps the rollout's key."""
    rollout = after.rollout
    if key is None and num_samples == 1:
        return rollout.key, rollout.splits_key
    if kind.chain.takes_keys:
        raise ValueError(
            "a later turn must keep its key and be one sample if a processor takes keys, since "
            "score replays all turns with one key; got key or num_samples"
        )
    if key is None:
        is_split = rollout.splits_key
        key = draw_keys(rollout.key, after.sample, Role.SAMPLE) if is_split else rollout.key
    return _one_key(key), num_samples > 1


@contextlib.contextmanager
def _of_one_row() -> Iterator[None]:
    """Adds a hint to the error for a setting with several rows: each request starts as one."""
    try:
        yield
    except ValueError as error:
        error.add_note("Settings that differ go in each prompt's Request.")
        raise


@jax.jit
def _start_one_row(model: Model, drafter: Drafter | None) -> None:
    if drafter is not None:
        drafter.init(model, Sequences.start([[0]], 1))
