"""A running batch that requests can join and leave."""

from collections import OrderedDict
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxspec.core.checks import flag, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import FinishReason
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, IntLike, KeyLike, TokenIds
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.options import Options, parse_options
from jaxspec.decoding.output import Completion
from jaxspec.decoding.state import Decoder, as_decoder
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.budget import Budget, default_batch_size, free_bytes
from jaxspec.scheduling.caches import SlotCaches
from jaxspec.scheduling.dispatcher import Dispatcher
from jaxspec.scheduling.jobs import Job, Prefill, as_previous_turn
from jaxspec.scheduling.ledger import Ledger, SchedulerStats
from jaxspec.scheduling.paged_caches import PAGE_SIZE, PagedCaches
from jaxspec.scheduling.placement import devices_of, mesh_under
from jaxspec.scheduling.replicas import Replicas
from jaxspec.scheduling.requests import Request, RequestChecker
from jaxspec.text.streaming import TextStream
from jaxspec.text.tokenizer import TextDecoder


class Scheduler:
    """A batch of `batch_size` slots. Iterating runs it, and yields completions until it is empty.

    Requests may be added and cancelled, and weights set, at any point of that loop, and a later
    loop goes on where it stopped. `len` counts the completions to come. Use it from one thread.
    Each completion is handed out exactly once, even if Ctrl-C or another exception interrupts
    a call. Weights that are updated in place, as by an `nnx.Optimizer`, count as a `set_model`.

    On a mesh, each slice of the data axes runs a replica of the model, with `batch_size` slots and
    a pool of its own.

    The other arguments are those of `generate_many`, but none may have an entry for each prompt.

    Args:
        paged: Whether to keep the cache in pages, so that a prefix is stored and prefilled once.
            Otherwise each slot has a cache. None means pages, unless the model cannot run on them.
        page_size: The tokens in a page; 64 by default. Without pages it is refused.
        cache_bytes: The size of the pool of pages, likewise. By default the pool grows to twice
            what the slots could hold, but to no more than half the memory that is now free on the
            model's accelerator.
    """

    def __init__(
        self,
        key: KeyLike,
        model: Model,
        params: SamplingParams | None = None,
        *,
        max_new_tokens: IntLike,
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
        paged: bool | None = None,
        page_size: IntLike | None = None,
        cache_bytes: IntLike | None = None,
        **options: Unpack[Options],
    ) -> None:
        decoder = as_decoder(model, drafter, processors, verifier, backend).held()
        settings = parse_options("Scheduler", options, decoder)
        batch_size = count_slots(decoder, batch_size, paged)
        if on_invalid not in ("raise", "flag"):
            raise ValueError(f"on_invalid must be 'raise' or 'flag'; got {on_invalid!r}")
        if tokenizer is not None:
            TextStream(tokenizer)  # Refuses a bad tokenizer now, and not at the first completion.
        shared = Request(
            (),
            params,
            max_new_tokens=max_new_tokens,
            stop=stop,
            stop_strings=stop_strings,
            include_stop_string=include_stop_string,
        )
        self._checker = RequestChecker(key, decoder, shared, tokenizer, settings)
        self._tokenizer, self._raises, self._skip = tokenizer, on_invalid == "raise", _as_skip(skip)

        def caches(decoder: Decoder, mesh: Mesh | None, free: int | None) -> SlotCaches:
            sizes = batch_size, settings.prefill_chunk_size
            if (blank := _requested_pool(decoder.model, paged, page_size, cache_bytes)) is None:
                return SlotCaches(*sizes)
            fixed = None if cache_bytes is None else static_int("cache_bytes", cache_bytes, 1)
            budget = Budget(decoder, blank, batch_size, fixed, free)
            return PagedCaches(*sizes, decoder, blank, budget, mesh)

        self._settings = settings
        self._dispatcher: Ledger
        if mesh := mesh_under(decoder.model):
            self._dispatcher = Replicas(decoder, batch_size, settings, mesh, caches)
        else:
            own = caches(decoder, None, free_bytes(devices_of(decoder.model)))
            self._dispatcher = Dispatcher(decoder, batch_size, settings, own)

    def compile(self) -> None:
        """Compiles every program now, the large ones in parallel. It needs both capacities.

        Nothing compiles afterwards, unless a request brings another kind of processors, or longer
        lists of ids than the scheduler's. Requests, cached prefixes and `stats` stay as they are.
        """
        prompt_capacity, capacity = self._settings.prompt_capacity, self._settings.capacity
        if prompt_capacity is None or capacity is None:
            raise ValueError(
                "compile needs a Scheduler with prompt_capacity and capacity, to fix its shapes; "
                f"got {prompt_capacity} and {capacity}"
            )
        example = self._checker.example(self._dispatcher.decoder.model)
        self._dispatcher.compile(example, (prompt_capacity, capacity))

    def add(self, request: TokenIds | Request, *, after: Completion | None = None) -> int:
        """Queues a list of ids or a `Request`, and returns its index, which counts from 0.

        It gets the key, and so the tokens, that `generate` would give it at that index. A bad
        request raises and takes no index, unless `on_invalid` is `"flag"`.

        Args:
            request: The prompt, or with `after` the ids to append, which may be none.
            after: A completion, of which this is the next turn, as in `extend`. It is one sample,
                with the key and the settings of that completion, unless a `Request` sets others.
                `capacity` must hold all turns.
        """
        if not isinstance(after, Completion | None):
            raise TypeError(f"after must be a Completion or None; got {type(after).__name__}")
        dispatcher, checker, index = self._dispatcher, self._checker, self._num_added
        first_index, turn = (after.first_index, after.turn + 1) if after else (index, 0)
        blank = Completion(index, 0, FinishReason.RUNNING, first_index=first_index, turn=turn)

        def blanks(samples: range) -> list[Completion]:
            wanted = (sample for sample in samples if (index, sample) not in self._skip)
            return [replace(blank, sample=sample) for sample in wanted]

        samples = checker.samples((), after and after.sample)
        try:
            samples = checker.samples(request, after and after.sample)
            earlier = after and as_previous_turn(after)
            checked = checker.checked(request, index, dispatcher.decoder.model, earlier)
            dispatcher.check(checked)
        except (TypeError, ValueError) as error:
            if self._raises:
                raise type(error)(f"request {index}: {error}") from error
            blank = replace(blank, finish_reason=FinishReason.INVALID, error=str(error))
            dispatcher.add_refused(blanks(samples))
        else:
            prefill = Prefill()
            jobs = [Job(each, checked, prefill, self._tokenizer) for each in blanks(samples)]
            dispatcher.add(checked, jobs)
        return index

    def peek(self, index: IntLike) -> list[Completion]:
        """What each sample of a request has drawn so far, unless it has been handed out.

        It waits for nothing, and `step` brings it up to date. A sample that has not ended is
        `RUNNING` and has no `output`. Its `tokens` and `text` begin those that it will end with,
        unless an exception makes it start again.
        """
        dispatcher = self._dispatcher
        ids = dispatcher.ids_of(self._checked_index(index))
        running = dispatcher.so_far(ids)
        return [running.get(each) or self._completion(dispatcher.finished[each]) for each in ids]

    def cancel(self, index: IntLike) -> bool:
        """Drops a request, so that none of it is yielded any more. False if all of it has been."""
        return self._dispatcher.cancel(self._checked_index(index))

    def set_model(self, model: Model, *, finish_running: bool = False) -> None:
        """Takes new weights, of the same shapes, from the next round on. Nothing recompiles.

        Cached prefixes are dropped. Running requests keep their tokens and those tokens'
        log-probs, and are prefilled again.

        Args:
            model: With the class and the settings of the present one. It may have any layout, such
                as a trainer's: on a mesh, its weights go from device to device.
            finish_running: Whether to first run the samples that have begun to their ends, so that
                no turn mixes weights. They are yielded as usual. If you update weights in place,
                make this call before the update.
        """
        check_protocol("model", model, Model)
        _check_same_but_for_weights(model, self._dispatcher.decoder.model)
        if flag("finish_running", finish_running) and not self._dispatcher.finish_begun():
            raise ValueError(
                "finish_running needs the weights that the running requests began with; got ones "
                "that were updated in place. Make this call before the update"
            )
        self._dispatcher.set_model(model)

    @property
    def version(self) -> int:
        """The number of the present weights: 0 at first, and one more after each change."""
        return self._dispatcher.version()

    def step(self) -> list[Completion]:
        """Fills the free slots, runs one round, and returns all that has finished.

        While rows are decoding, it prefills only one chunk, so a long prompt takes several steps.
        If a loop over the scheduler left rounds in flight, it waits for those instead.
        """
        dispatcher = self._dispatcher
        dispatcher.run_one_round()
        finished = dispatcher.finished
        completions = [*map(self._completion, finished.values())]
        try:  # As in `__next__`.
            dispatcher.finished = OrderedDict()
            return completions
        except BaseException:
            dispatcher.finished = finished
            raise

    @property
    def stats(self) -> SchedulerStats:
        """The counts as they stand."""
        return self._dispatcher.stats()

    def __len__(self) -> int:
        self._dispatcher.recover()
        return len(self._dispatcher.unfinished) + len(self._dispatcher.finished)

    def __iter__(self) -> Iterator[Completion]:
        return self

    def __next__(self) -> Completion:
        if not len(self):
            raise StopIteration
        finished = self._dispatcher.finished
        if not finished:
            self._dispatcher.run_until_one_ends()
        job_id = next(iter(finished))
        completion = self._completion(finished[job_id])
        # Python handles signals at calls and loops, so none may come between removing a completion
        # and returning it. A debugger can still raise there, and then the completion goes back.
        try:
            del finished[job_id]
            return completion
        except BaseException:
            finished[job_id] = completion
            finished.move_to_end(job_id, last=False)
            raise

    @property
    def _num_replicas(self) -> int:
        return self._dispatcher.num_replicas

    @property
    def _num_added(self) -> int:
        return self._dispatcher.num_requests

    def _checked_index(self, index: IntLike) -> int:
        if static_int("index", index, 0) >= self._num_added:
            raise ValueError(
                f"index must be one that add has returned, so below {self._num_added}; got {index}"
            )
        return int(index)

    def _completion(self, finished: Job | Completion) -> Completion:
        return finished.completion(self._settings) if isinstance(finished, Job) else finished


def count_slots(decoder: Decoder, batch_size: IntLike | None, paged: bool | None) -> int:
    """`batch_size`, checked. For None, what suits the model and the device."""
    if batch_size is not None:
        return static_int("batch_size", batch_size, 1, MAX_ROWS)
    return default_batch_size(decoder, _blank_pool(decoder.model, paged, PAGE_SIZE))


def _as_skip(skip: Container[tuple[int, int]]) -> Container[tuple[int, int]]:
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


def _blank_pool(model: Model, paged: bool | None, page_size: int) -> PagedCache | None:
    is_wanted = paged is None or flag("paged", paged)
    return PagedCache.without_pages(model, page_size) if is_wanted else None


def _requested_pool(
    model: Model, paged: bool | None, page_size: IntLike | None, cache_bytes: IntLike | None
) -> PagedCache | None:
    """The blank pool that these arguments ask for, or None for a cache in each slot."""
    tokens = PAGE_SIZE if page_size is None else static_int("page_size", page_size, 1, MAX_TOKENS)
    if (blank := _blank_pool(model, paged, tokens)) is not None:
        return blank
    given = {"cache_bytes": cache_bytes, "page_size": page_size, "paged": paged or None}
    for name, value in given.items():
        if value is None:
            continue
        if paged is not None and not paged:
            raise ValueError(f"{name} needs paged=True; got {value} without it")
        raise ValueError(
            f"{name} needs a model that runs on pages: one with supports_pages and a KVCache; "
            f"got {value} for one that does not"
        )
    return None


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
