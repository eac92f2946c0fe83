"""Keeps the caches of a batch's jobs in pages, so that a prefix is stored and prefilled once."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.model import Model
from jaxspec.core.types import AnyArray, PyTree
from jaxspec.decoding.loop import with_loops_in_graphs
from jaxspec.decoding.output import Generation
from jaxspec.decoding.prefill import prefill_after_prefix, prefill_from
from jaxspec.decoding.state import Decoder, DecodingState
from jaxspec.models.caches.kv_cache import cache_parts, with_states
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.budget import Budget
from jaxspec.scheduling.caches import Row, SlotCaches, bounds, rows_apart
from jaxspec.scheduling.jobs import ROWS_AT_ONCE, Histories, Job, Layout
from jaxspec.scheduling.packed_prefill import (
    LARGE_PASS,
    PageOfTokens,
    pages_of,
    rows_of_pass,
    run_pass,
)
from jaxspec.scheduling.page_pool import NO_PAGE, count_pages
from jaxspec.scheduling.page_tables import PageTables, Segment, Tables
from jaxspec.scheduling.placement import cut_by_heads, devices_of
from jaxspec.scheduling.requests import CheckedRequest
from jaxspec.scheduling.state_rows import StateRow, join_states, split_states, take_states

PAGE_SIZE = 64
"""The default number of tokens in a page, which is the attention kernel's tile."""

_FEW_ROWS, _FEWEST_ROWS = 32, 4
"""A batch that drains runs on half its rows, and so on. Each size compiles the round, so once there
are few rows, which cost little beside the weights, it shrinks to a quarter at a time."""


class PagedCaches(SlotCaches):
    """Of the cache, the state's rows hold only recurrent states.

    Each call gets the pools, and tables of the jobs' pages.
    """

    def __init__(
        self,
        batch_size: int,
        chunk_size: int | None,
        decoder: Decoder,
        blank: PagedCache,
        budget: Budget,
        mesh: Mesh | None,
    ) -> None:
        """A `mesh` is a replica's, and must be in force."""
        super().__init__(batch_size, chunk_size)
        self._budget, self._mesh = budget, mesh
        self._is_on_kernels = blank.is_on_kernels(decoder.backend)
        # A recurrent layer cannot run a sequence's pages side by side.
        is_usual = chunk_size is None and blank.page_size == PAGE_SIZE and decoder.drafter is None
        self._packs = self._is_on_kernels and is_usual and not self._budget.state_bytes
        self._blank, self._page_size = blank, blank.page_size
        self._round_tokens = decoder.max_depth + 1
        self.clear()

    @property
    def page_counts(self) -> tuple[int, int]:
        pools = [*itertools.compress(self.pages.pools, self._budget.page_bytes)]
        return sum(pool.size for pool in pools), sum(len(pool.users) for pool in pools)

    def clear(self) -> None:
        windows = filter(None, self._blank.groups)
        self.pages = PageTables(windows, self._page_size, whole_pages=self._packs)
        self._cache, self._width = self._blank, 0
        self._blank_states: StateRow | None = None
        self._wave: dict[Job, Segment] = {}
        self._to_pack: dict[int, list[PageOfTokens]] = defaultdict(list)  # By wave.

    def check(self, request: CheckedRequest) -> None:
        length, limit, budget = len(request.prompt), request.max_new_tokens, self._budget
        if (needed := count_pages(length + limit - 1, self._page_size)) > budget.widest:
            raise ValueError(
                f"a prompt and its max_new_tokens must fit the cache, of {budget.widest} pages "
                f"of {self._page_size} tokens; got {length} + {limit}, which need a cache_bytes of "
                f"{budget.bytes_for(needed)}"
            )

    def reserve(self, model: Model, layout: Layout, job: Job, queue: Iterable[Job]) -> bool:
        self._make_room_for(model, layout)
        first, fits = len(self.pages.segments), self.pages.reserve(job, queue)
        for each in self.pages.segments[first:] if self._packs else ():
            self._to_pack[each.wave] += pages_of(each, self._page_size)
        return fits

    def lacking(self, job: Job) -> int:
        own = itertools.takewhile(lambda each: each.job is job, reversed(self.pages.segments))
        return sum(len(segment.span) for segment in own)

    def fill_early(self, model: Model) -> None:
        while len(self._to_pack[0]) >= LARGE_PASS:
            self._run_next_pass(model, self._to_pack[0])

    def abandon(self, jobs: Iterable[Job]) -> None:
        self.pages.abandon(jobs)
        self._wave = {}
        self._to_pack.clear()

    def extend(self, tokens: int) -> bool:
        return self.pages.extend(tokens, can_wait=tokens > self._round_tokens)

    def states_of(self, state: DecodingState, slot: int) -> PyTree:
        return state.cache and take_states(state.cache, slot)

    def release(self, job: Job, states: PyTree) -> None:
        self.pages.release(job, states)

    def rows_for(self, running: int) -> int:
        # Only the kernels give a row the same bits in a batch of any size.
        rows = self._batch_size
        while self._is_on_kernels:
            fewer = rows // (2 if rows > _FEW_ROWS else 4)
            if fewer < max(running, _FEWEST_ROWS):
                break
            rows = fewer
        return rows

    def lend(self, state: DecodingState, jobs: Mapping[int, Job]) -> DecodingState:
        rows = {row: (self.pages.tables[job], 1) for row, job in jobs.items()}
        tables, lengths = _rows_to_read(state.output, *self._host_tables(rows, len(state.keys)))
        cache = replace(self._cache, tables=tables, lengths=lengths)
        return replace(state, cache=with_states(cache, state.cache))

    def placed(self, arrays: PyTree) -> PyTree:
        return arrays if self._mesh else jax.device_put(arrays, self._cache.lengths.sharding)

    def take_back(self, state: DecodingState) -> DecodingState:
        self._cache, states = cache_parts(state.cache)
        return replace(state, cache=states)

    @contextlib.contextmanager
    def rehearsing(self, model: Model, layout: Layout) -> Iterator[None]:
        # Padding writes to no page, so the pool serves as it is. A second might not fit.
        was_empty = not self._width
        self._make_room_for(model, layout)
        yield
        if was_empty:
            self.clear()

    def blank_row(self, model: Model, layout: Layout, drafter: Drafter | None) -> Row:
        if drafter is None:
            return self._blank_states, None
        return super().blank_row(model, layout, drafter)

    def blank_fills(
        self, model: Model, layout: Layout, drafter: Drafter | None
    ) -> list[Callable[[], object]]:
        if self._packs:
            most = min(self._batch_size * self._width, self.pages.pools[0].size)
            sizes = sorted({*map(rows_of_pass, range(most + 1))})
            prefills = [functools.partial(self._run_pass, model, [], rows) for rows in sizes]
        else:
            prefills = super().blank_fills(model, layout, drafter)
        first_pages = [0] * len(self.pages.pools)
        return [*prefills, functools.partial(self._copy_pages, [(first_pages, first_pages)])]

    def _fill(self, model: Model, layout: Layout, jobs: Sequence[Job]) -> Iterator[None]:
        segments, rows = self.pages.segments, {}
        for wave in sorted({segment.wave for segment in segments}):
            self._wave = {each.job: each for each in segments if each.wave == wave}
            self._copy_last_pages(self._wave.values())
            while pages := self._to_pack[wave]:
                yield from self._pause_before(rows_of_pass(len(pages)) * self._page_size)
                self._run_next_pass(model, pages)
            spans = {job: segment.span for job, segment in self._wave.items() if segment.runs}
            filled = {} if self._packs else (yield from self._prefill_all(model, layout, spans))
            for job, row in filled.items():
                rows[job], self._wave[job].after.row = row, row[0]
        for job, row in rows.items():
            job.prefill.row = row
        for job, first in {each.job: each for each in reversed(segments)}.items():
            self.reused_tokens += first.span.start
            job.prefill.row = job.prefill.row or (first.before.row or self._blank_states, None)
        self._wave = {}
        self.pages.end_prefill()

    def _make_room_for(self, model: Model, layout: Layout) -> None:
        """Sizes the pools for a new layout, in which no job runs yet."""
        tokens = layout.prompt_capacity + layout.capacity
        width = min(count_pages(tokens, self._page_size), self._budget.widest)
        if width == self._width:
            return
        sizes, old = self._budget.sizes(width), self.pages.sizes
        if sizes.states < old.states or any(np.less(sizes.pages, old.pages)):
            self.clear()  # Longer sequences shift the budget from windows and states to the rest.
        if not self._width:  # Committed from the start, or later calls might compile again.
            states = cache_parts(model.init_cache(1, 1))[1]
            if self._mesh:
                states = _by_heads(states, self._mesh)
            else:
                (device,) = devices_of(model)
                self._cache, states = jax.device_put((self._cache, states), device)
            self._blank_states = states and take_states(states, 0)
        if sizes.pages != self.pages.sizes.pages:
            cache, pages, mesh = self._cache, tuple(sizes.pages), self._mesh
            self._cache = _grown_by_heads(cache, pages, mesh) if mesh else cache.grown(pages)
        self.pages.grow(sizes)
        self._width = width

    def _copy_last_pages(self, segments: Iterable[Segment]) -> None:
        pairs = (
            (each.sources, [table[each.span.start // self._page_size] for table in each.tables])
            for each in segments
            if each.sources
        )
        while some := list(itertools.islice(pairs, ROWS_AT_ONCE)):
            self._copy_pages(some)

    def _copy_pages(self, pairs: Sequence[tuple[list[int], list[int]]]) -> None:
        """Each pair has a source and a target page for each group."""
        shape = ROWS_AT_ONCE, 2, len(self.pages.pools)
        padded = np.resize(np.array(pairs, np.int32), shape)  # By repeating.
        self._cache = self._cache.copied(*padded.transpose(1, 2, 0))

    def _run_next_pass(self, model: Model, pages: list[PageOfTokens]) -> None:
        """Prefills the first of `pages`, and takes them out."""
        rows = rows_of_pass(len(pages))
        self._run_pass(model, pages[:rows], rows)
        self.prefilled_tokens += sum(len(each.tokens) for each in pages[:rows])
        self.prefill_passes += 1
        del pages[:rows]

    def _run_pass(self, model: Model, chunks: Sequence[PageOfTokens], rows: int) -> None:
        self._cache = run_pass(self._cache, model, chunks, rows, self._width)

    def _prefill_chunk(
        self,
        model: Model,
        layout: Layout,
        drafter: Drafter | None,
        spans: Mapping[Job, range],
        count: int,
        size: int,
        before: Row | None,
    ) -> Row:
        histories, segments = layout.histories([*spans], count), [self._wave[job] for job in spans]
        starts, stops = bounds(spans.values(), count)
        rows = {row: (each.tables, int(starts[row])) for row, each in enumerate(segments)}
        states: list[StateRow | None] = [self._blank_states] * count
        totals = np.ones(count, np.int32)
        for row, segment in enumerate(segments):
            states[row] = segment.before.row or self._blank_states
            totals[row] = segment.span.stop + 1  # A prefill leaves out the last token.
        prompt_lengths = np.minimum(histories.prompt_lengths, totals)
        histories = histories._replace(
            prompt_lengths=prompt_lengths, lengths=totals - prompt_lengths
        )
        sizes = size, min(self._chunk_size, histories.prompts.shape[1])
        self._cache, after = _prefill_pages(
            self._cache.with_rows(*self._host_tables(rows, count)),
            before or (states, None),
            model,
            histories,
            drafter,
            stops,
            sizes,
        )
        return after

    def _apart(self, rows: Row, count: int) -> list[Row]:
        states, drafter_state = rows
        return [*zip(states, rows_apart(drafter_state, count), strict=False)]

    def _host_tables(
        self, rows: Mapping[int, tuple[Tables, int]], count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tables and lengths of `count` rows, of which some have pages and a length."""
        tables = np.full((len(self.pages.pools), count, self._width), NO_PAGE, np.int32)
        lengths = np.zeros(count, np.int32)
        for row, (own, length) in rows.items():
            tables[:, row, : len(own[0])], lengths[row] = own, length
        return tables, lengths


@jit
def _rows_to_read(
    output: Generation, tables: AnyArray, has_job: AnyArray
) -> tuple[tuple[Array, ...], Array]:
    """Each group's table, and each row's cached tokens, which the host may not know yet.

    A finished row need read none. The tables come from the host as arguments of this call,
    which takes less time than `device_put`.
    """
    return jnp.unstack(tables), jnp.where(output.running, has_job * (output.total_lengths - 1), 0)


_by_heads = jit(cut_by_heads, static_argnames="mesh")


@functools.partial(jit, static_argnames=("pages", "mesh"))
def _grown_by_heads(cache: PagedCache, pages: tuple[int, ...], mesh: Mesh) -> PagedCache:
    return cut_by_heads(cache.grown(pages), mesh)


def _prefill_into(
    cache: PagedCache,
    before: Row,
    model: Model,
    histories: Histories,
    drafter: Drafter | None,
    stops: AnyArray,
    sizes: tuple[int, int],
) -> tuple[PagedCache, Row]:
    """The pools after a prefill, and what `before` becomes.

    That is a list of each row's recurrent states, and the drafter's state, or None to start it.
    """
    (states, drafter_state), cached, until = before, cache.lengths, jnp.asarray(stops)
    whole = with_states(cache, states[0] and join_states(states))
    given = model, histories.so_far(), drafter
    if drafter_state is None:
        whole, drafter_state = prefill_after_prefix(cached, whole, *given, *sizes, until)
    else:
        whole, drafter_state = prefill_from(cached, (whole, drafter_state), *given, sizes[0], until)
    cache, after = cache_parts(whole)
    return cache, (split_states(after) if after else states, drafter_state)


_prefill_pages = with_loops_in_graphs(
    functools.partial(jit, _prefill_into, static_argnames="sizes", donate_argnames="cache")
)
