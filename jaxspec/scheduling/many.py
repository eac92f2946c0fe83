"""Any number of requests through a batch of fixed size."""

import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal, Unpack

import jax
import numpy as np

from jaxspec.core.checks import flag, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import check_key_shape, key_words
from jaxspec.core.limits import MAX_ROWS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.progress import progress_bar
from jaxspec.core.prompts import as_prompts, is_padded
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, IntLike, KeyLike, PerRowInt, Prompts, PyTree, TokenIds
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.options import Options, check_keywords
from jaxspec.decoding.output import Completion
from jaxspec.decoding.state import as_decoder
from jaxspec.scheduling.requests import Request, filled, settings_by_row
from jaxspec.scheduling.scheduler import Scheduler, count_slots
from jaxspec.text.tokenizer import TextDecoder


def generate_many(
    key: KeyLike,
    model: Model,
    prompts: Prompts | Iterable[TokenIds | Request],
    params: SamplingParams | None = None,
    *,
    max_new_tokens: PerRowInt,
    batch_size: IntLike | None = None,
    drafter: Drafter | None = None,
    processors: Sequence[ProcessorLike] = (),
    stop: Stop | None = None,
    verifier: str | Verifier = "auto",
    backend: Backend = "auto",
    tokenizer: TextDecoder | None = None,
    stop_strings: str | Sequence[str] = (),
    include_stop_string: bool = True,
    on_invalid: Literal["raise", "flag"] = "raise",
    skip: Container[tuple[int, int]] = (),
    progress: bool | None = None,
    lazy: bool = False,
    paged: bool | None = None,
    page_size: IntLike | None = None,
    cache_bytes: IntLike | None = None,
    **options: Unpack[Options],
) -> Iterator[Completion]:
    """Runs each prompt in the first free slot of one batch, and yields each as it finishes.

    A request gets the key, and so the tokens, that `generate` would give it at the same index,
    whatever `batch_size` is. After Ctrl-C the iterator can go on, and still yields each completion
    once. The arguments not described here are those of `stream`.

    Args:
        prompts: As in `generate`, or any iterable of id lists and of `Request`s, which have
            settings of their own. `params`, `max_new_tokens` and `stop` may also have one entry
            a prompt.
        batch_size: The number of slots, of each replica on a mesh. By default up to 128 where the
            attention kernel reads pages, unless a drafter has a fixed length, and 8 elsewhere.
        on_invalid: What a bad request does, such as one too long for the context or for
            `prompt_capacity`. `"raise"` raises before anything is run; `"flag"` yields a
            completion with an `error`, and runs the others.
        skip: Pairs `(index, sample)` to leave out, such as those that an earlier run finished.
            The others get the tokens that they would have got.
        progress: Whether to show a progress bar; by default, on a terminal.
        lazy: Whether to read `prompts` as it goes, about a batch ahead, so that they may be
            endless. No setting may then have one entry a prompt, and a bad request raises only
            once those before it have been yielded.
        paged: As in `Scheduler`, like `page_size` and `cache_bytes`.
    """
    check_keywords("generate_many", options)
    progress = None if progress is None else flag("progress", progress)
    decoder = as_decoder(model, drafter, processors, verifier, backend)
    batch_size = count_slots(decoder, batch_size, paged)
    num_samples = static_int("num_samples", options.get("num_samples", 1), 1, MAX_ROWS)
    requests = _as_iterable(prompts)
    count = 1 if flag("lazy", lazy) else len(requests := list(requests))
    shared = Request((), params, max_new_tokens=max_new_tokens, stop=stop)
    by_row = settings_by_row(shared, model, count)
    if not lazy:
        check_key_shape(key_words(key), (count,))
        own = (getattr(each, "num_samples", None) for each in requests)
        total = sum(int(n) if isinstance(n, int | np.integer) else num_samples for n in own)
        batch_size = min(batch_size, max(total, 1))
    scheduler = Scheduler(
        key,
        model,
        max_new_tokens=0,  # Each request brings the settings of `by_row`.
        batch_size=batch_size,
        drafter=drafter,
        processors=processors,
        verifier=verifier,
        backend=backend,
        tokenizer=tokenizer,
        stop_strings=stop_strings,
        include_stop_string=include_stop_string,
        on_invalid=on_invalid,
        skip=skip,
        paged=paged,
        page_size=page_size,
        cache_bytes=cache_bytes,
        **options,
    )
    if lazy:
        backlog = 2 * batch_size * scheduler._num_replicas
        return _Completions(scheduler, enumerate(requests), by_row, backlog, progress)
    for index, request in enumerate(requests):
        scheduler.add(filled(request, _settings_at(by_row, index)))
    return _Completions(scheduler, None, by_row, 0, progress)


class _Completions:
    """The iterator that `generate_many` returns. It feeds a scheduler, and shows the progress.

    It is not a generator, which Ctrl-C would end for good.

    Args:
        requests: Those that are yet to be added, with their indices, or None.
        by_row: Their settings, from `settings_by_row`.
        backlog: They are read until the scheduler holds this many samples.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        requests: Iterator[tuple[int, TokenIds | Request]] | None,
        by_row: dict[str, PyTree],
        backlog: int,
        progress: bool | None,
    ) -> None:
        self._scheduler, self._requests, self._by_row = scheduler, requests, by_row
        self._backlog, self._progress, self._held = backlog, progress, len(scheduler)
        self._read: list[tuple[int, TokenIds | Request]] = []
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[Completion]:
        return self

    def __next__(self) -> Completion:
        self._bar.update(max(self._held - len(self._scheduler), 0))
        try:
            self._feed()
        except Exception as error:  # It is raised once the earlier requests have been yielded.
            self._error, self._requests = error, None
        self._held = len(self._scheduler)
        if not self._held:
            self._bar.close()
            failure, self._error = self._error, None
            raise failure or StopIteration
        return self._scheduler.__next__()  # Python would handle a signal after the built-in `next`.

    def _feed(self) -> None:
        while self._requests is not None and len(self._scheduler) < self._backlog:
            if not self._read:  # One call both reads and stores, so Ctrl-C cannot come between.
                self._read.extend(itertools.islice(self._requests, 1))
            if not self._read:
                self._requests = None
                return
            index, request = self._read[0]
            if index == self._scheduler._num_added:
                self._scheduler.add(filled(request, _settings_at(self._by_row, index)))
            self._read.clear()

    @functools.cached_property
    def _bar(self) -> PyTree:
        total = len(self._scheduler) if self._requests is None else None
        return progress_bar(self._progress)(total=total, unit="seq", leave=True)


def _as_iterable(prompts: Prompts | Iterable[TokenIds | Request]) -> Iterable[PyTree]:
    """The argument `prompts` of `generate_many`, one by one. They are not checked yet."""
    if isinstance(prompts, str | bytes | Request) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be an iterable of id lists or Requests; got {type(prompts).__name__}"
        )
    if not is_padded(prompts):
        return prompts
    return [row[:length] for row, length in zip(*jax.device_get(as_prompts(prompts)), strict=True)]


def _settings_at(by_row: dict[str, PyTree], index: int) -> Request:
    """The entries of `settings_by_row` for one prompt, as a request without a prompt."""

    def take(leaf: PyTree) -> PyTree:
        return leaf[index : index + 1] if np.ndim(leaf) and len(leaf) > 1 else leaf

    return Request((), **jax.tree.map(take, by_row))
