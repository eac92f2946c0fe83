"""Any number of requests through a batch of fixed size."""

import itertools
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Unpack

import numpy as np

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import request_words
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS, bucket
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor
from jaxspec.core.progress import progress_bar
from jaxspec.core.sequences import FinishReason
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import Backend, IntLike, KeyLike, PerRowInt, Prompts, TokenIds
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.options import Options, check_options
from jaxspec.decoding.output import Generation
from jaxspec.decoding.prefill import CHUNK_SIZE
from jaxspec.decoding.reading import RowReader, Snapshot
from jaxspec.decoding.requests import CheckedRequest, Request, as_requests, check_one_row, checked
from jaxspec.decoding.samples import repeat_rows, sample_keys
from jaxspec.decoding.slots import put_in_place
from jaxspec.decoding.start import init
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder
from jaxspec.decoding.text import as_stop_strings
from jaxspec.models.text.tokenizer import TextDecoder

_SECONDS_A_CALL = 0.25
"""About how long the device runs on its own, which is how long Ctrl-C may have to wait."""


@dataclass(frozen=True)
class Completion:
    """One finished sample of one request.

    Attributes:
        index: The request's place in `prompts`.
        sample: Which of its `num_samples` this is.
        finish_reason: Why it ended.
        tokens: The new tokens, without an EOS.
        text: Their text; None without a tokenizer.
        output: Its log-probs, statistics and the rest, as a batch of one.
        error: Why the request was not run, if it was not; `output` is then None.
    """

    index: int
    sample: int
    finish_reason: FinishReason
    tokens: list[int] = field(default_factory=list)
    text: str | None = None
    output: Generation | None = field(default=None, repr=False)
    error: str | None = None


class _Job(NamedTuple):
    """One sample of a request, prefilled and waiting for a slot."""

    request_index: int
    sample: int
    request: CheckedRequest
    state: DecodingState


class _Slot(NamedTuple):
    request_index: int
    sample: int
    reader: RowReader
    has_stop_strings: bool
    pieces: list[str]


def generate_many(
    key: KeyLike,
    model: Model,
    prompts: Prompts | Iterable[TokenIds | Request],
    params: SamplingParams | None = None,
    *,
    max_new_tokens: PerRowInt,
    batch_size: IntLike = 8,
    drafter: Drafter | None = None,
    processors: Sequence[Processor] = (),
    stop: Stop | None = None,
    verifier: str | Verifier = "auto",
    backend: Backend = "auto",
    tokenizer: TextDecoder | None = None,
    stop_strings: str | Sequence[str] = (),
    on_invalid: Literal["raise", "flag"] = "raise",
    skip: Container[tuple[int, int]] = (),
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Iterator[Completion]:
    """Runs each prompt in the first free slot of one batch, and yields each as it finishes.

    A request gets the key, and so the tokens, that `generate` would give it at the same index,
    whatever `batch_size` is. The arguments not described here are those of `stream`.

    Args:
        prompts: As in `generate`, or any iterable of id lists and of `Request`s, which have
            settings of their own. `params`, `max_new_tokens` and `stop` may also have one entry
            a prompt.
        batch_size: The number of slots.
        on_invalid: What a bad request does, such as one too long for the context or for
            `prompt_capacity`. `"raise"` raises before anything is run; `"flag"` yields a
            completion with an `error`, and runs the others.
        skip: Pairs `(index, sample)` to leave out, such as those that an earlier run finished.
            The others get the tokens that they would have got.
        progress: Whether to show a progress bar; by default, on a terminal.
    """
    check_options("generate_many", options)
    decoder = as_decoder(model, drafter, processors, verifier, backend)
    batch_size = static_int("batch_size", batch_size, 1, MAX_ROWS)
    num_samples = static_int("num_samples", options.pop("num_samples", 1), 1, MAX_ROWS)
    if on_invalid not in ("raise", "flag"):
        raise ValueError(f"on_invalid must be 'raise' or 'flag'; got {on_invalid!r}")
    if not isinstance(skip, Container):
        raise TypeError(f"skip must be a set of pairs (index, sample); got {type(skip).__name__}")
    stop = as_stop(stop, model.eos, model.vocab_size)
    stop_strings = as_stop_strings(stop_strings, tokenizer)
    check_one_row(model, drafter, decoder.processors)
    shared = Request(
        (),
        params,
        max_new_tokens=max_new_tokens,
        stop=stop,
        stop_strings=stop_strings,
        processors=decoder.processors.processors,
        drafter=drafter,
    )
    given = as_requests(prompts, shared)
    keys = np.asarray(request_words(key, (len(given),)))

    requests, refused = {}, []
    wanted = [
        [sample for sample in range(num_samples) if (index, sample) not in skip]
        for index in range(len(given))
    ]
    sizes = options.get("capacity"), options.get("prompt_capacity")
    for index, request in enumerate(given):
        try:
            requests[index] = checked(request, keys[index], decoder, tokenizer, *sizes)
        except (TypeError, ValueError) as error:
            if on_invalid == "raise":
                raise type(error)(f"request {index}: {error}") from error
            reason = FinishReason.INVALID
            refused += [Completion(index, i, reason, error=str(error)) for i in wanted[index]]

    # Skipped requests count towards every size, so the rest run in the very same programs.
    jobs = _prefilled(decoder, requests, wanted, num_samples, options)
    finished = _run_jobs(decoder, jobs, min(batch_size, len(requests) * num_samples), tokenizer)
    return _with_progress(itertools.chain(refused, finished), sum(map(len, wanted)), progress)


def _prefilled(
    decoder: Decoder,
    requests: dict[int, CheckedRequest],
    wanted: list[list[int]],
    num_samples: int,
    options: Options,
) -> Iterator[_Job]:
    """Prefills each request when the first of its `wanted` samples is asked for."""
    if not requests:
        return
    most_new = max(request.max_new_tokens for request in requests.values())
    longest = max(len(request.prompt) for request in requests.values())
    options["capacity"] = options.get("capacity") or bucket(most_new)
    options["prompt_capacity"] = options.get("prompt_capacity") or bucket(longest)
    chunk_size = options.get("prefill_chunk_size", CHUNK_SIZE)
    chunk_size = static_int("prefill_chunk_size", chunk_size, 1, MAX_TOKENS)
    for index, request in requests.items():
        if not wanted[index]:
            continue
        options["prefill_chunk_size"] = min(chunk_size, bucket(len(request.prompt)))
        state = init(
            request.key[None],
            decoder.model,
            [request.prompt],
            request.params,
            max_new_tokens=request.max_new_tokens,
            drafter=request.drafter,
            processors=request.processors,
            stop=request.stop,
            backend=decoder.backend,
            **options,
        )
        keys = sample_keys(state.keys, num_samples)
        for sample in wanted[index]:
            own = state if num_samples == 1 else replace(state, keys=keys[sample : sample + 1])
            yield _Job(index, sample, request, own)


def _run_jobs(
    decoder: Decoder, jobs: Iterator[_Job], batch_size: int, tokenizer: TextDecoder | None
) -> Iterator[Completion]:
    state: DecodingState | None = None
    slots: dict[int, _Slot] = {}
    rows, rounds = np.arange(batch_size), 1
    while True:
        free = [row for row in range(batch_size) if row not in slots]
        for row, job in zip(free, jobs, strict=False):
            if state is None:
                state = repeat_rows(job.state, batch_size)
            state = put_in_place(state, row, job.state)
            slots[row] = _slot(row, job, tokenizer)
        if state is None or not slots:
            return

        every_round = any(slot.has_stop_strings for slot in slots.values())
        occupied, start = np.isin(rows, list(slots)), time.perf_counter()
        state = run_in_place(decoder, state, occupied, 1 if every_round else rounds, True)
        snapshot = Snapshot.of(state.output)
        ran_them_all = not (every_round or snapshot.finish_reason[occupied].any())
        rounds = _paced(rounds, time.perf_counter() - start, ran_them_all)
        for row, slot in list(slots.items()):
            if not (slot.has_stop_strings or snapshot.finish_reason[row]):
                continue
            chunk = slot.reader.read(snapshot, state.output)
            slot.pieces.append(chunk.text or "")
            if chunk.output is not None:
                del slots[row]
                yield Completion(
                    index=slot.request_index,
                    sample=slot.sample,
                    finish_reason=chunk.finish_reason,
                    tokens=chunk.output.to_lists()[0],
                    text=None if tokenizer is None else "".join(slot.pieces),
                    output=chunk.output,
                )


def _paced(rounds: int, seconds: float, ran_them_all: bool) -> int:
    """The most rounds for the next call, given how long the last one took."""
    if seconds > 2 * _SECONDS_A_CALL:
        return max(rounds // 2, 1)
    return 2 * rounds if ran_them_all and seconds < _SECONDS_A_CALL else rounds


def _slot(row: int, job: _Job, tokenizer: TextDecoder | None) -> _Slot:
    strings = job.request.stop_strings
    reader = RowReader(row, tokenizer, strings, job.request.prompt)
    return _Slot(job.request_index, job.sample, reader, bool(strings), [])


def _with_progress(
    completions: Iterable[Completion], total: int, show: bool | None
) -> Iterator[Completion]:
    yield from progress_bar(show)(completions, total=total, unit="seq", leave=True)
