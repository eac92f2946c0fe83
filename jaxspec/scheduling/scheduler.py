"""A running batch that requests can join and leave."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.checks import flag, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS, bucket
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import FinishReason
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, IntLike, KeyLike, TokenIds
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.options import Options, check_options
from jaxspec.decoding.prefill import CHUNK_SIZE
from jaxspec.decoding.records import Records, keeps_logprobs
from jaxspec.decoding.state import as_decoder
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.caches import SlotCaches
from jaxspec.scheduling.dispatcher import Dispatcher
from jaxspec.scheduling.fresh_rows import RowOptions
from jaxspec.scheduling.jobs import Completion, Job, Prefill
from jaxspec.scheduling.paged_caches import PAGE_SIZE, PagedCaches
from jaxspec.scheduling.requests import Request, RequestChecker
from jaxspec.text.tokenizer import TextDecoder


@dataclass(frozen=True)
class SchedulerStats:
    """What a `Scheduler` holds, and has done so far. Each sample of a request counts.

    Attributes:
        waiting: Samples without a slot.
        running: Samples in a slot.
        prefilled_tokens: Prompt tokens that went through the model, and any that were recomputed.
            A prompt's last token is not among them: the first round runs it.
        reused_tokens: Those that did not have to, since their cache was there.
        prefill_passes: The passes of the model that prefill took.
        suspensions: How often a sample left its slot unfinished, to go on later.
        pages: In the pool, once it has run; 0 without pages.
        pages_in_use: Those that running samples hold, a shared one counted once.
    """

    waiting: int
    running: int
    prefilled_tokens: int
    reused_tokens: int
    prefill_passes: int
    suspensions: int
    pages: int = 0
    pages_in_use: int = 0


class Scheduler:
    """A batch of `batch_size` slots. Iterating runs it, and yields completions until it is empty.

    Requests may be added and cancelled, and weights set, at any point of that loop, and a later
    loop goes on where it stopped. `len` counts the completions to come. Use it from one thread.
    After changing a model in place, call `set_model` too, which drops the old weights' caches.

    The other arguments are those of `generate_many`, but none may have an entry for each prompt.

    Args:
        paged: Whether to keep the cache in pages, where a prefix is stored and prefilled once. A
            model that cannot, such as one with windows, has a cache for each slot in any case.
        page_size: The tokens in a page.
        cache_bytes: The size of the pool of pages. By default it grows to twice what the slots
            could hold, but on an accelerator to no more than half the memory that is free now.
    """

    def __init__(
        self,
        key: KeyLike,
        model: Model,
        params: SamplingParams | None = None,
        *,
        max_new_tokens: IntLike,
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
        paged: bool = True,
        page_size: IntLike = PAGE_SIZE,
        cache_bytes: IntLike | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_options("Scheduler", options)
        decoder = as_decoder(model, drafter, processors, verifier, backend)
        batch_size = static_int("batch_size", batch_size, 1, MAX_ROWS)
        if on_invalid not in ("raise", "flag"):
            raise ValueError(f"on_invalid must be 'raise' or 'flag'; got {on_invalid!r}")
        if not isinstance(skip, Container):
            got = type(skip).__name__
            raise TypeError(f"skip must be a set of pairs (index, sample); got {got}")
        shared = Request(
            (), params, max_new_tokens=max_new_tokens, stop=stop, stop_strings=stop_strings
        )
        self._checker = RequestChecker(key, decoder, shared, tokenizer, options)
        self._tokenizer, self._raises, self._skip = tokenizer, on_invalid == "raise", skip
        self._num_added = 0

        rows = _row_options(options, model.vocab_size)
        self._num_samples = rows.num_samples
        chunk_size = options.get("prefill_chunk_size", CHUNK_SIZE)
        chunk_size = static_int("prefill_chunk_size", chunk_size, 1, MAX_TOKENS)
        page_size = static_int("page_size", page_size, 1, MAX_TOKENS)
        budget = None if cache_bytes is None else static_int("cache_bytes", cache_bytes, 1)
        if not flag("paged", paged) and budget is not None:
            raise ValueError(f"cache_bytes needs paged=True; got {budget} without it")
        blank = PagedCache.without_pages(model, page_size) if paged else None
        sizes = batch_size, chunk_size
        caches = SlotCaches(*sizes) if blank is None else PagedCaches(*sizes, blank, budget)
        self._dispatcher = Dispatcher(decoder, batch_size, rows, caches)

    def add(self, request: TokenIds | Request) -> int:
        """Queues a list of ids or a `Request`, and returns its index, which counts from 0.

        It gets the key, and so the tokens, that `generate` would give it at that index. A bad
        request raises and takes no index, unless `on_invalid` is `"flag"`.
        """
        index, dispatcher, checker = self._num_added, self._dispatcher, self._checker
        samples = [each for each in range(self._num_samples) if (index, each) not in self._skip]
        try:
            checked = checker.checked(request, index, dispatcher.decoder.model)
            dispatcher.caches.check(checked)
        except (TypeError, ValueError) as error:
            if self._raises:
                raise type(error)(f"request {index}: {error}") from error
            reason = FinishReason.INVALID
            dispatcher.finished += [Completion(index, i, reason, error=str(error)) for i in samples]
        else:
            # Skipped requests count too, so that the rest run in a batch of the same shapes.
            dispatcher.room = (
                max(dispatcher.room[0], checker.prompt_capacity or bucket(len(checked.prompt))),
                max(dispatcher.room[1], checker.capacity or bucket(checked.max_new_tokens)),
            )
            prefill = Prefill()
            for sample in samples:
                dispatcher.enqueue(Job((index, sample), checked, prefill, self._tokenizer))
        self._num_added += 1
        return index

    def cancel(self, index: IntLike) -> bool:
        """Drops a request, so that none of it is yielded any more. False if all of it has been."""
        if static_int("index", index, 0) >= self._num_added:
            raise ValueError(
                f"index must be one that add has returned, so below {self._num_added}; got {index}"
            )
        return self._dispatcher.cancel(int(index))

    def set_model(self, model: Model) -> None:
        """Takes new weights, of the same shapes, from the next round on. Nothing recompiles.

        Cached prefixes are dropped. Running requests keep their tokens and those tokens'
        log-probs, and are prefilled again.
        """
        check_protocol("model", model, Model)
        _check_same_but_for_weights(model, self._dispatcher.decoder.model)
        self._dispatcher.set_model(model)

    def step(self) -> list[Completion]:
        """Fills the free slots, runs one round, and returns all that has finished."""
        self._dispatcher.run_one_round()
        return [self._hand_out() for _ in range(len(self._dispatcher.finished))]

    @property
    def stats(self) -> SchedulerStats:
        """The counts as they stand."""
        dispatcher, caches = self._dispatcher, self._dispatcher.caches
        return SchedulerStats(
            waiting=len(dispatcher.waiting),
            running=len(dispatcher.batch.jobs),
            prefilled_tokens=caches.prefilled_tokens,
            reused_tokens=caches.reused_tokens,
            prefill_passes=caches.prefill_passes,
            suspensions=dispatcher.suspensions,
            pages=caches.page_counts[0],
            pages_in_use=caches.page_counts[1],
        )

    def __len__(self) -> int:
        dispatcher = self._dispatcher
        return len(dispatcher.waiting) + len(dispatcher.batch.jobs) + len(dispatcher.finished)

    def __iter__(self) -> Iterator[Completion]:
        return self

    def __next__(self) -> Completion:
        if not len(self):
            raise StopIteration
        if not self._dispatcher.finished:
            self._dispatcher.run_until_one_ends()
        return self._hand_out()

    def _hand_out(self) -> Completion:
        first = self._dispatcher.finished.popleft()
        return first.completion() if isinstance(first, Job) else first


def _row_options(options: Options, vocab_size: int) -> RowOptions:
    records = Records.checked(
        vocab_size,
        options.get("top_logprobs", 0),
        options.get("entropy", False),
        options.get("kept_tokens", 0),
    )
    num_samples = static_int("num_samples", options.get("num_samples", 1), 1, MAX_ROWS)
    return RowOptions(keeps_logprobs(options.get("logprobs", False), records), records, num_samples)


def _check_same_but_for_weights(model: Model, held: Model) -> None:
    old = jax.tree.map(lambda leaf: leaf, held)
    if jax.tree.structure(model) != jax.tree.structure(old):
        raise ValueError(
            f"model must have the class and the settings of the scheduler's {type(old).__name__}; "
            f"got a {type(model).__name__} with others"
        )
    for (path, new), wanted in zip(
        jax.tree.leaves_with_path(model), jax.tree.leaves(old), strict=True
    ):
        got, allowed = (f"{jnp.result_type(x)}{[*np.shape(x)]}" for x in (new, wanted))
        if got != allowed:
            raise ValueError(
                f"model{jax.tree_util.keystr(path)} must be {allowed}, as in the scheduler's "
                f"model; got {got}"
            )
