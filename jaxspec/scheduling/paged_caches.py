"""Keeps the caches of a batch's jobs in pages, so that a prefix is stored and prefilled once."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.drafter import Drafter, reads_prompt_states
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.model import Model
from jaxspec.core.types import PyTree
from jaxspec.decoding.loop import with_loops_in_graphs
from jaxspec.decoding.prefill import prefill_after_prefix
from jaxspec.decoding.state import Decoder, DecodingState
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.caches import Row, SlotCaches
from jaxspec.scheduling.jobs import ROWS_AT_ONCE, Histories, Job, Layout
from jaxspec.scheduling.packed_prefill import PageOfTokens, passes, rows_of_pass, run_pass
from jaxspec.scheduling.page_pool import PagePool
from jaxspec.scheduling.requests import CheckedRequest

PAGE_SIZE = 64
"""The default number of tokens in a page, which is the attention kernel's tile."""

_SHARE_OF_FREE_MEMORY = 0.5
_POOL_OVER_SLOTS = 2
"""By default the pool grows to what the slots can hold, and as much again for idle prefixes."""
_NARROWEST_TABLE = 256
"""The least width of a page table in XLA, in tokens. Each width compiles the round again."""
_SHRINK_FACTOR, _FEWEST_ROWS = 4, 4
"""A batch that drains runs on a quarter of its rows, and so on. Each size compiles the round."""


class _Plan(NamedTuple):
    """How a job that is about to join gets its cache.

    Jobs that join together are prefilled in waves, so that one can reuse another's pages.

    Attributes:
        cached: How many of its tokens are in pages when its wave begins.
        source: The page to copy, if those tokens end inside one.
        wave: Its wave, which is later than that of any job that is yet to fill those pages.
        runs: Whether it needs a prefill, if only for its drafter.
    """

    cached: int
    source: int | None
    wave: int
    runs: bool


class PagedCaches(SlotCaches):
    """The state's rows hold no cache. Each call gets the pool, and a table of the jobs' pages."""

    def __init__(
        self,
        batch_size: int,
        chunk_size: int | None,
        decoder: Decoder,
        blank: PagedCache,
        cache_bytes: int | None,
    ) -> None:
        super().__init__(batch_size, chunk_size)
        self._is_on_kernels = blank.is_on_kernels(decoder.backend)
        is_usual = chunk_size is None and blank.page_size == PAGE_SIZE
        self._packs = self._is_on_kernels and is_usual and decoder.drafter is None
        self._blank, self._page_size = blank, blank.page_size
        self._is_fixed, self._width = cache_bytes is not None, 0
        budget = _default_budget(decoder.model) if cache_bytes is None else cache_bytes
        self._most_pages = blank.most_pages
        if budget is not None:
            self._most_pages = min(self._most_pages, budget // blank.page_bytes)
        if self._is_fixed and not self._most_pages:
            raise ValueError(
                f"cache_bytes must hold at least one page, {blank.page_bytes}; got {cache_bytes}"
            )
        self.clear()

    @property
    def page_counts(self) -> tuple[int, int]:
        return self.pool.size, len(self.pool.users)

    def clear(self) -> None:
        self._cache, self.pool = self._blank, PagePool(self._page_size)
        self._pages: dict[Job, list[int]] = {}
        self._plans: dict[Job, _Plan] = {}
        self._writers: dict[int, Job] = {}

    def check(self, request: CheckedRequest) -> None:
        length, limit = len(request.prompt), request.max_new_tokens
        if (needed := self._count(length + limit - 1)) > self._most_pages:
            raise ValueError(
                f"a prompt and its max_new_tokens must fit the cache, of {self._most_pages} pages "
                f"of {self._page_size} tokens; got {length} + {limit}, which need a cache_bytes of "
                f"{needed * self._blank.page_bytes}"
            )

    def reserve(self, model: Model, layout: Layout, job: Job) -> bool:
        self._make_room_for(model, layout)
        pool, tokens = self.pool, job.cache_tokens()
        found, length = pool.index.match(tokens)
        # A job joins only if all can then go on for a page, or it would soon be preempted.
        spare = pool.available - len(self._pages)  # A quick lower bound: a page for each job.
        if spare <= self._width:
            spare = pool.available - sum(self._lacking(self._page_size).values())
        for cached, runs in self._ways_to_start(job, length):
            used = found[: self._count(cached)]
            own = self._wanted(job, self._page_size) - cached // self._page_size
            if own + sum(page in pool.idle for page in used) <= spare:
                self._plan(job, used, cached, runs)
                pool.publish(tokens, self._pages[job])
                return True
        return False

    def fill(self, model: Model, layout: Layout, jobs: Sequence[Job]) -> None:
        plans = self._plans
        for wave in sorted({plan.wave for plan in plans.values()}):
            now = {job: plan for job, plan in plans.items() if plan.wave == wave}
            self._copy_last_pages(now)
            self._prefill_all(model, layout, {job: p.cached for job, p in now.items() if p.runs})
        for job, plan in plans.items():
            self.reused_tokens += plan.cached
            self.pool.release([] if plan.source is None else [plan.source])
            job.prefill.row = job.prefill.row or (None, None)
        self._plans, self._writers = {}, {}

    def extend(self, tokens: int) -> bool:
        lacking = self._lacking(tokens)
        if sum(lacking.values()) > self.pool.available:
            return False
        for job, count in lacking.items():
            self._pages[job] += self.pool.take(count)
        return True

    def release(self, job: Job) -> None:
        pages = self._pages.pop(job)
        # If other pages had the same tokens first, those are the ones to mark as recently used.
        known = self.pool.publish(job.cache_tokens(), pages)
        self.pool.hold(known)
        self.pool.release(pages)
        self.pool.release(known)

    def rows_for(self, running: int) -> int:
        # Only the kernels give a row the same bits in a batch of any size.
        rows = self._batch_size
        while self._is_on_kernels and rows // _SHRINK_FACTOR >= max(running, _FEWEST_ROWS):
            rows //= _SHRINK_FACTOR
        return rows

    def lend(self, state: DecodingState, jobs: Mapping[int, Job], width: int = 0) -> DecodingState:
        width = self._width_for(max([width, *(len(self._pages[job]) for job in jobs.values())]))
        rows = {row: (job, job.cache_length) for row, job in jobs.items()}
        return replace(state, cache=self._view(rows, len(state.keys), width))

    def placed(self, arrays: PyTree) -> PyTree:
        return jax.device_put(arrays, self._cache.keys[0].sharding)

    def take_back(self, state: DecodingState) -> DecodingState:
        self._cache = state.cache
        return replace(state, cache=None)

    @contextlib.contextmanager
    def rehearsing(self, model: Model, layout: Layout) -> Iterator[None]:
        # Padding writes to no page, so the pool serves as it is. A second might not fit.
        was_empty = not self.pool.size
        self._make_room_for(model, layout)
        yield
        if was_empty:
            self.clear()

    def table_widths(self) -> list[int]:
        return sorted({*map(self._width_for, range(self._width + 1))})

    def blank_row(self, model: Model, layout: Layout, drafter: Drafter | None) -> Row:
        return (None, None) if drafter is None else super().blank_row(model, layout, drafter)

    def blank_fills(
        self, model: Model, layout: Layout, drafter: Drafter | None
    ) -> list[Callable[[], object]]:
        if self._packs:
            sizes = sorted({*map(rows_of_pass, range(self.pool.size + 1))})
            prefills = [functools.partial(self._run_pass, model, [], rows) for rows in sizes]
        else:
            prefills = super().blank_fills(model, layout, drafter)
        return [*prefills, functools.partial(self._copy_pages, [(0, 0)])]

    def _width_for(self, pages: int) -> int:
        """The width of a table whose longest row has so many pages."""
        if self._is_on_kernels:
            return self._width
        pages = max(pages, self._count(_NARROWEST_TABLE))  # XLA gathers the table's whole width.
        return min(1 << (pages - 1).bit_length(), self._width)

    def _make_room_for(self, model: Model, layout: Layout) -> None:
        self._width = min(self._count(layout.prompt_capacity + layout.capacity), self._most_pages)
        size = self._most_pages
        if not self._is_fixed:
            size = min(size, _POOL_OVER_SLOTS * self._batch_size * self._width)
        if size > self.pool.size:
            if not self.pool.size:  # Committed from the start, or later calls might compile again.
                self._cache = jax.device_put(self._cache, _device_of(model))
            self._cache = self._cache.grown(size)
            self.pool.grow(size)

    def _ways_to_start(self, job: Job, found: int) -> list[tuple[int, bool]]:
        """How many tokens to take from pages, and whether a prefill follows; the best first."""
        drafter, cached = job.request.drafter, found
        if drafter is not None:
            cached = 0 if reads_prompt_states(drafter) else min(found, max(job.cache_length - 1, 0))
        # The last way needs no page to copy from, so it fits whenever the request does.
        ways = [(cached, True), (cached - cached % self._page_size, True)]
        ways = ways[1:] if self._packs else ways  # A packed row starts at a page's start.
        has_row = job.prefill.row or any(each.prefill is job.prefill for each in self._plans)
        is_ready = found == job.cache_length and (drafter is None or has_row)
        return [(found, False), *ways] if is_ready else ways

    def _plan(self, job: Job, used: list[int], cached: int, runs: bool) -> None:
        """Gives `job` its pages: the `used` ones, which hold `cached` tokens, and new ones."""
        whole, source = used[: cached // self._page_size], None
        if part := cached % self._page_size:
            source = self._earliest_with(used[-1], part)
            used = [*whole, source]
        self.pool.hold(used)
        own = self.pool.take(self._count(job.cache_length) - len(whole))
        waves = [self._plans[self._writers[page]].wave for page in used if page in self._writers]
        self._plans[job] = _Plan(cached, source, max(waves, default=-1) + 1, runs)
        self._pages[job] = whole + own
        self._writers |= dict.fromkeys(own, job)

    def _earliest_with(self, page: int, count: int) -> int:
        """The page from which `page` is to get its first `count` tokens, or else itself."""
        while (job := self._writers.get(page)) is not None:
            cached, source, *_ = self._plans[job]
            place, copied = divmod(cached, self._page_size)
            if source is None or copied < count or self._pages[job][place] != page:
                break
            page = source
        return page

    def _copy_last_pages(self, plans: Mapping[Job, _Plan]) -> None:
        pairs = (
            (plan.source, self._pages[job][plan.cached // self._page_size])
            for job, plan in plans.items()
            if plan.source is not None
        )
        while some := list(itertools.islice(pairs, ROWS_AT_ONCE)):
            self._copy_pages(some)

    def _copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        padded = np.resize(np.array(pairs, np.int32), (ROWS_AT_ONCE, 2))  # By repeating.
        self._cache = self._cache.copied(*padded.T)

    def _prefill_all(self, model: Model, layout: Layout, cached: dict[Job, int]) -> None:
        if not self._packs:
            return super()._prefill_all(model, layout, cached)
        chunks, size = [], self._page_size
        for job, start in cached.items():
            tokens, pages = job.cache_tokens(), self._pages[job]
            places = range(start // size, self._count(len(tokens)))
            chunks += [
                PageOfTokens(tokens[i * size : (i + 1) * size], pages[: i + 1]) for i in places
            ]
            self.prefilled_tokens += len(tokens) - start
        for some, rows in passes(chunks):
            self._run_pass(model, some, rows)
            self.prefill_passes += 1

    def _run_pass(self, model: Model, chunks: Sequence[PageOfTokens], rows: int) -> None:
        self._cache = run_pass(self._cache, model, chunks, rows, self._width)

    def _prefill(
        self,
        model: Model,
        histories: Histories,
        drafter: Drafter | None,
        jobs: Sequence[Job],
        size: int,
    ) -> Row:
        rows = {row: (job, self._plans[job].cached) for row, job in enumerate(jobs)}
        cache = self._view(rows, len(histories.tokens), self._width)
        sizes = size, min(self._chunk_size, histories.prompts.shape[1])
        self._cache, drafter_state = _prefill_pages(cache, model, histories, drafter, sizes)
        return None, drafter_state

    def _view(self, rows: Mapping[int, tuple[Job, int]], count: int, width: int) -> PagedCache:
        """A cache of `count` rows, of which some have a job's pages and a length."""
        table, lengths = np.full((count, width), -1, np.int32), np.zeros(count, np.int32)
        for row, (job, length) in rows.items():
            pages = self._pages[job]
            table[row, : len(pages)], lengths[row] = pages, length
        return replace(self._cache, **self.placed({"table": table, "lengths": lengths}))

    def _count(self, tokens: int) -> int:
        """The pages that so many tokens take."""
        return -(-tokens // self._page_size)

    def _wanted(self, job: Job, more: int) -> int:
        """The pages that a job needs for `more` tokens, or to its limit."""
        return self._count(
            job.cache_length + min(more, job.request.max_new_tokens - len(job.drawn))
        )

    def _lacking(self, more: int) -> dict[Job, int]:
        """The running jobs that need pages for `more` tokens, and how many."""
        return {
            job: count
            for job, pages in self._pages.items()
            if (count := self._wanted(job, more) - len(pages)) > 0
        }


def _device_of(tree: PyTree) -> jax.Device:  # pyright: ignore[reportInvalidTypeForm]
    """Where the arrays of a model without a mesh are, or the default device if it has none."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    # JAX moves uncommitted arrays to where the committed ones are.
    array = max(arrays or [jnp.zeros(())], key=lambda array: (array.committed, array.size))
    return next(iter(array.devices()))


def _default_budget(model: Model) -> int | None:
    """The bytes for the pool, or None on a device that does not tell its memory, such as a CPU."""
    memory = _device_of(model).memory_stats() or {}
    if "bytes_limit" not in memory:
        return None
    return int(_SHARE_OF_FREE_MEMORY * (memory["bytes_limit"] - memory["bytes_in_use"]))


def _prefill_into(
    cache: PagedCache,
    model: Model,
    histories: Histories,
    drafter: Drafter | None,
    sizes: tuple[int, int],
) -> tuple[PagedCache, PyTree]:
    return prefill_after_prefix(cache.lengths, cache, model, histories.so_far(), drafter, *sizes)


_prefill_pages = with_loops_in_graphs(
    functools.partial(jit, _prefill_into, static_argnames="sizes", donate_argnames="cache")
)
