"""Decides, on the host, which pages each job holds and what is left for it to prefill.

Layers that see every token can go on from any prefix that their pages hold. Windowed layers need
the window before that point, and recurrent layers their state there. Together those are a
*checkpoint*. One is kept where a prompt ends, where a job ends, and where requests part.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxspec.core.drafter import reads_prompt_states
from jaxspec.core.types import PyTree
from jaxspec.models.caches.window import Window
from jaxspec.scheduling.budget import PoolSizes
from jaxspec.scheduling.jobs import Job
from jaxspec.scheduling.page_pool import PagePool, Prefixes, WindowPool, count_pages

Tables = list[list[int]]
"""One sequence's pages in order, for each group of layers."""
_JOBS_AHEAD, _SEQUENCES_AHEAD = 256, 16
"""How far down the queue a job that joins looks for others that begin as it does."""


@dataclass(eq=False)
class States:
    """One row of the recurrent layers' states; None for an empty row, or until it is prefilled."""

    row: PyTree = None


@dataclass(eq=False)
class Segment:
    """A part of a job's prefill, which ends at a checkpoint.

    Jobs that join together are prefilled in waves, so that one can reuse what another computes.

    Attributes:
        span: The positions of its tokens.
        tables: Its pages while it runs.
        sources: For each group, the page to copy, if the tokens before it end inside one.
        wave: Later than that of any segment that is yet to fill what it starts from.
        runs: Whether it needs a pass of the model, if only for its drafter.
    """

    job: Job
    span: range
    tables: Tables
    sources: list[int]
    wave: int
    runs: bool
    before: States
    after: States


class PageTables:
    """The account of all pages and checkpoints.

    Attributes:
        pools: For each group of layers. The first is for those without a window.
        tables: Each running job's pages.
        segments: What the jobs that were just reserved still need, each job's in order.
    """

    def __init__(self, windows: Iterable[Window], page_size: int, *, whole_pages: bool) -> None:
        """With `whole_pages`, a prefill can start only where a page does."""
        self._size, self._whole_pages = page_size, whole_pages
        self._full = PagePool(page_size)
        self._windowed = [WindowPool(page_size, window) for window in windows]
        self.pools = [self._full, *self._windowed]
        self._states: OrderedDict[Hashable, States] = OrderedDict()
        self._most_states = 0
        self.tables: dict[Job, Tables] = {}
        self.segments: list[Segment] = []
        self._writers: dict[tuple[int, int] | States, Segment] = {}  # Pages go by their group.
        self._borrowed: Tables = [[] for _ in self.pools]

    @property
    def sizes(self) -> PoolSizes:
        return PoolSizes([pool.size for pool in self.pools], self._most_states)

    def grow(self, sizes: PoolSizes) -> None:
        self._most_states = sizes.states
        for pool, size in zip(self.pools, sizes.pages, strict=True):
            pool.grow(size)

    def reserve(self, job: Job, queue: Iterable[Job]) -> bool:
        """Gives `job` its pages and segments, if there is room. `queue` holds those that wait."""
        tokens = job.cache_tokens()
        found, length = self._full.index.match(tokens)
        prefixes = self._full.index.prefixes(tokens, found)
        for cached, runs in self._ways_to_start(job, length, prefixes):
            used = [found[: self._count(cached)]]
            used += [pool.find(prefixes, cached) for pool in self._windowed]
            before = self._states_at(prefixes, cached)
            partings = self._partings(job, cached, length, queue)
            for ends in ([*partings, len(tokens)], [len(tokens)]):
                spans = [*itertools.starmap(range, itertools.pairwise([cached, *ends]))]
                if self._has_room(job, used, spans):
                    assert before is not None
                    self._plan(job, used, before, spans, runs)
                    return True
        return False

    def end_prefill(self) -> None:
        """Lets go of the pages that only the segments needed."""
        for pool, pages in zip(self.pools, self._borrowed, strict=True):
            pool.release(pages)
        self.segments, self._writers, self._borrowed = [], {}, [[] for _ in self.pools]

    def abandon(self, jobs: Iterable[Job]) -> None:
        """Undoes `reserve` for all the jobs with segments, and forgets what those were to fill."""
        for group, page in (each for each in self._writers if isinstance(each, tuple)):
            self.pools[group].unpublish(page)
        for name in [name for name, states in self._states.items() if states in self._writers]:
            del self._states[name]
        for job in jobs:
            for pool, table in zip(self.pools, self.tables.pop(job), strict=True):
                pool.release(table)
        self.end_prefill()

    def extend(self, tokens: int, *, can_wait: bool) -> bool:
        """Frees the pages that windows have passed, and adds those for `tokens` more, if it can.

        Args:
            can_wait: Whether fewer tokens would do. Such a call spares half of the checkpoints.
        """
        for job, tables in self.tables.items():
            for pool, table in zip(self._windowed, tables[1:], strict=True):
                pool.release(pool.drop_passed(table, job.cache_length))
        lacking = self._lacking(tokens)
        room = [pool.available - can_wait * (len(pool.idle) // 2) for pool in self._windowed]
        if sum(lacking.values()) > min([self._full.available, *room]):
            return False
        for job, count in lacking.items():
            for pool, table in zip(self.pools, self.tables[job], strict=True):
                table += pool.take(count)
        return True

    def release(self, job: Job, states: PyTree) -> None:
        """Takes back a job's pages, and keeps a checkpoint at its end."""
        tables, tokens = self.tables.pop(job), job.cache_tokens()
        known = [self._full.publish(tokens, tables[0])]
        prefixes = self._full.index.prefixes(tokens, known[0])
        if job.is_invalid:  # Its states have absorbed the token that `tokens` lacks.
            states = None
        known += self._keep(prefixes, len(tokens), tables, States(states) if states else None)
        # If other pages had the same tokens first, those are the ones to mark as recently used.
        for pool, own, first in zip(self.pools, tables, known, strict=True):
            pool.hold(first)
            pool.release(own)
            pool.release(first)

    def _ways_to_start(self, job: Job, found: int, prefixes: Prefixes) -> list[tuple[int, bool]]:
        """How many tokens to take as they are, and whether a prefill follows; the best first."""

        def latest(length: int, step: int) -> int:
            lengths = range(length - length % step, -1, -step)
            return next(each for each in lengths if self._has_checkpoint(prefixes, each))

        usable = min(found, _most_reusable(job))
        # The last way needs no page to copy from, so it fits whenever the request does.
        steps = [self._size] if self._whole_pages else [1, self._size]
        ways = [(latest(usable, step), True) for step in steps]
        has_row = job.prefill.row or any(each.job.prefill is job.prefill for each in self.segments)
        is_ready = found == job.cache_length and (job.request.drafter is None or has_row)
        if is_ready and self._has_checkpoint(prefixes, found):
            ways.insert(0, (found, False))
        # While others run, it is better to wait for a page than to prefill much more.
        return [way for way in ways if not self.tables or ways[0][0] - way[0] <= self._size]

    def _has_checkpoint(self, prefixes: Prefixes, length: int) -> bool:
        return self._states_at(prefixes, length) is not None and all(
            pool.has(prefixes, length) for pool in self._windowed
        )

    def _states_at(self, prefixes: Prefixes, length: int) -> States | None:
        return self._states.get(prefixes(length)) if length and self._most_states else States()

    def _partings(self, job: Job, cached: int, found: int, queue: Iterable[Job]) -> list[int]:
        """Where known or waiting sequences part from this one, back to the start of that page."""
        has_checkpoints = self._windowed or self._most_states
        if not has_checkpoints or (most := _most_reusable(job)) - cached < self._size:
            return []
        tokens = job.cache_tokens()
        shared = [found, *(_common_length(tokens, other) for other in _others(job, queue))]
        # One that shares all of it can start from the checkpoint at its end.
        lengths = {min(length, most) for length in shared} - {len(tokens)}
        starts = {length - length % self._size for length in lengths}
        return sorted(start for start in starts if start - cached >= self._size)

    def _has_room(self, job: Job, used: Tables, spans: Sequence[range]) -> bool:
        """A job joins only if all can then go on for a page, or it would soon be preempted."""
        ahead = self._wanted(job, self._size) - self._count(job.cache_length)
        spare = min(
            pool.available
            - sum(len({*pool.turns(span)}) for span in spans)
            - sum(page in pool.idle for page in pages)
            for pool, pages in zip(self.pools, used, strict=True)
        )
        # No job lacks more than one page, which most often saves counting.
        return spare - ahead >= len(self.tables) or spare - ahead >= sum(
            self._lacking(self._size).values()
        )

    def _plan(
        self, job: Job, used: Tables, before: States, spans: Sequence[range], runs: bool
    ) -> None:
        """Gives `job` a segment for each span, which go on from the `used` pages."""
        if part := spans[0].start % self._size:
            used[0][-1] = self._earliest_with(used[0][-1], part)
        for pool, pages, borrowed in zip(self.pools, used, self._borrowed, strict=True):
            pool.hold(pages)
            borrowed += pages
        first = len(self.segments)
        for span in spans:
            segment = self._add_segment(job, span, used, before, runs)
            used, before = [[*table] for table in segment.tables], segment.after
            for pool, table in zip(self._windowed, used[1:], strict=True):
                pool.drop_passed(table, span.stop)
        self.tables[job], tokens = used, job.cache_tokens()
        for pool, table in zip(self.pools, used, strict=True):
            pool.hold(table)
        prefixes = self._full.index.prefixes(tokens, self._full.publish(tokens, used[0]))
        self._keep_states(prefixes, spans[0].start, self.segments[first].before)
        for segment in self.segments[first:]:
            self._keep(prefixes, segment.span.stop, segment.tables, segment.after)

    def _add_segment(
        self, job: Job, span: range, used: Tables, before: States, runs: bool
    ) -> Segment:
        needs = [before, *((group, page) for group, pages in enumerate(used) for page in pages)]
        waves = [self._writers[each].wave for each in needs if each in self._writers]
        whole, part = divmod(span.start, self._size)
        sources, wave = [pages[-1] for pages in used if part], max(waves, default=-1) + 1
        segment = Segment(job, span, [], sources, wave, runs, before, States() if runs else before)
        for group, (pool, pages) in enumerate(zip(self.pools, used, strict=True)):
            turns = pool.turns(span)
            own = pool.take(len({*turns}))
            segment.tables.append([*pages[:whole], *(own[turn] for turn in turns)])
            self._borrowed[group] += own
            self._writers |= {(group, page): segment for page in own}
        if runs:
            self._writers[segment.after] = segment
        self.segments.append(segment)
        return segment

    def _earliest_with(self, page: int, count: int) -> int:
        """The page from which `page` is to get its first `count` tokens, or else itself."""
        while (segment := self._writers.get((0, page))) is not None:
            place, copied = divmod(segment.span.start, self._size)
            if copied < count or segment.tables[0][place] != page:
                break
            page = segment.sources[0]
        return page

    def _keep(
        self, prefixes: Prefixes, length: int, tables: Tables, states: States | None
    ) -> Tables:
        """Lets others find a checkpoint. Returns the pages in which they find its windows."""
        if states is not None:
            self._keep_states(prefixes, length, states)
        pools = zip(self._windowed, tables[1:], strict=True)
        return [pool.publish(prefixes, length, table) for pool, table in pools]

    def _keep_states(self, prefixes: Prefixes, length: int, states: States) -> None:
        if length and self._most_states:
            self._states.setdefault(prefixes(length), states)
            self._states.move_to_end(prefixes(length))
            if len(self._states) > self._most_states:
                self._states.popitem(last=False)

    def _count(self, tokens: int) -> int:
        return count_pages(tokens, self._size)

    def _wanted(self, job: Job, more: int) -> int:
        """The length of a job's tables with room for `more` tokens, or to its limit."""
        return self._count(
            job.cache_length + min(more, job.request.max_new_tokens - len(job.drawn))
        )

    def _lacking(self, more: int) -> dict[Job, int]:
        """The running jobs that need pages for `more` tokens, and how many in each group."""
        return {
            job: count
            for job, tables in self.tables.items()
            if (count := self._wanted(job, more) - len(tables[0])) > 0
        }


def _most_reusable(job: Job) -> int:
    """The most tokens that a job's prefill may skip. A drafter sees the target run at least one."""
    if (drafter := job.request.drafter) is None:
        return job.cache_length
    return 0 if reads_prompt_states(drafter) else max(job.cache_length - 1, 0)


def _others(job: Job, queue: Iterable[Job]) -> Iterator[np.ndarray]:
    """The tokens of the next few waiting jobs, with a request's samples counted once."""
    ahead = {each.prefill: each for each in itertools.islice(queue, _JOBS_AHEAD)}
    ahead.pop(job.prefill, None)
    return (each.cache_tokens() for each in itertools.islice(ahead.values(), _SEQUENCES_AHEAD))


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())
