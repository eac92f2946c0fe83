"""Any number of requests through a batch of fixed size."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal, Unpack

from jaxspec.core.checks import flag, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import check_key_shape, key_words
from jaxspec.core.limits import MAX_ROWS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor
from jaxspec.core.progress import progress_bar
from jaxspec.core.protocols import check_protocol
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, IntLike, KeyLike, PerRowInt, Prompts, TokenIds
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.options import Options, check_options
from jaxspec.scheduling.jobs import Completion
from jaxspec.scheduling.paged_caches import PAGE_SIZE
from jaxspec.scheduling.requests import Request, as_iterable, entry, filled, settings_by_row
from jaxspec.scheduling.scheduler import Scheduler
from jaxspec.text.tokenizer import TextDecoder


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
    lazy: bool = False,
    paged: bool = False,
    page_size: IntLike = PAGE_SIZE,
    cache_bytes: IntLike | None = None,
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
        lazy: Whether to read `prompts` as it goes, about a batch ahead, so that they may be
            endless. No setting may then have one entry a prompt, and a bad request raises only
            once those before it have been yielded.
        paged: As in `Scheduler`, like `page_size` and `cache_bytes`. It pays where prompts share
            a long prefix, or differ much in length.
    """
    check_options("generate_many", options)
    check_protocol("model", model, Model)
    batch_size = static_int("batch_size", batch_size, 1, MAX_ROWS)
    num_samples = static_int("num_samples", options.get("num_samples", 1), 1, MAX_ROWS)
    requests = as_iterable(prompts)
    count = 1 if flag("lazy", lazy) else len(requests := list(requests))
    shared = Request((), params, max_new_tokens=max_new_tokens, stop=stop)
    by_row = settings_by_row(shared, model, count)
    if not lazy:
        check_key_shape(key_words(key), (count,))
        batch_size = min(batch_size, max(count * num_samples, 1))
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
        on_invalid=on_invalid,
        skip=skip,
        paged=paged,
        page_size=page_size,
        cache_bytes=cache_bytes,
        **options,
    )
    requests = (filled(each, entry(by_row, index)) for index, each in enumerate(requests))
    if lazy:
        return _with_progress(_fed(scheduler, requests, 2 * batch_size), None, progress)
    for request in requests:
        scheduler.add(request)
    return _with_progress(scheduler, len(scheduler), progress)


def _fed(scheduler: Scheduler, requests: Iterator[Request], most: int) -> Iterator[Completion]:
    """Keeps `most` samples in the scheduler, and finishes them even if reading more fails."""
    while True:
        try:
            scheduler.add(next(requests))
        except StopIteration:
            break
        except Exception:
            yield from scheduler
            raise
        while len(scheduler) >= most:
            yield next(scheduler)
    yield from scheduler


def _with_progress(
    completions: Iterable[Completion], total: int | None, show: bool | None
) -> Iterator[Completion]:
    yield from progress_bar(show)(completions, total=total, unit="seq", leave=True)
