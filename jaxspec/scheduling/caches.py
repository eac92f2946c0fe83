"""Fills the caches of the jobs that join a batch, several in one pass."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.rows import take_row
from jaxspec.core.limits import MAX_TOKENS, bucket
from jaxspec.core.model import Model
from jaxspec.core.types import AnyArray, PyTree
from jaxspec.decoding.loop import compilable_ahead
from jaxspec.decoding.prefill import CHUNK_SIZE, prefill, prefill_from
from jaxspec.decoding.state import DecodingState
from jaxspec.ops.backend import on_cpu
from jaxspec.scheduling.jobs import ROWS_AT_ONCE, Histories, Job, Layout, group_sizes, in_groups
from jaxspec.scheduling.requests import CheckedRequest

Row = tuple[PyTree, PyTree]
"""A cache and a drafter's state."""
_TOKENS_PER_PASS = 2048
_PREFILL_PER_ROUND, _PREFILL_PER_CPU_ROUND = 8192, 512
"""Each takes as long as many rounds, so the rounds in between slow a prefill little."""


class SlotCaches:
    """Each slot has a cache of its own, in its row of the state. Any model can run so.

    Such a cache always has room, so most methods do nothing here. `PagedCaches` overrides them.

    Attributes:
        prefill_per_round: The most tokens to prefill between two rounds, or else one pass.
    """

    def __init__(self, batch_size: int, chunk_size: int | None) -> None:
        self._batch_size, self._chunk_size = batch_size, chunk_size or CHUNK_SIZE
        self.prefilled_tokens = self.reused_tokens = self.prefill_passes = 0
        self.prefill_per_round = _PREFILL_PER_CPU_ROUND if on_cpu() else _PREFILL_PER_ROUND
        self._allowed = self._spent = 0  # The tokens between two pauses, and those since the last.

    @property
    def page_counts(self) -> tuple[int, int]:
        """The pages in all, and those in use."""
        return 0, 0

    def clear(self) -> None:
        """Forgets all that it holds."""

    def check(self, request: CheckedRequest) -> None:
        """Raises for a request that could never fit."""

    def reserve(self, model: Model, layout: Layout, job: Job, queue: Iterable[Job]) -> bool:
        """Sets room aside for the first job of `queue`, or says that it must wait."""
        return True

    def lacking(self, job: Job) -> int:
        """How many tokens `fill` must run for the job that was just reserved."""
        return job.cache_length if job.prefill.row is None else 0

    def fill_early(self, model: Model) -> None:
        """Does any part of `fill` that more jobs would not change, while those are reserved."""

    def fill(
        self, model: Model, layout: Layout, jobs: Sequence[Job], pauses: bool
    ) -> Iterator[None]:
        """Prefills the jobs that were just reserved, and at the end sets each one's `prefill.row`.

        If it `pauses`, it yields whenever a round is due. No job may be reserved until it ends.
        """
        self._allowed, self._spent = self.prefill_per_round if pauses else MAX_TOKENS, 0
        return self._fill(model, layout, jobs)

    def abandon(self, jobs: Iterable[Job]) -> None:
        """Takes back the room of the jobs of a `fill` that will not go on."""

    def extend(self, tokens: int) -> bool:
        """Makes room for each running job to gain `tokens`, or says that there is none."""
        return True

    def states_of(self, state: DecodingState, slot: int) -> PyTree:
        """What `release` may keep of a slot's row."""

    def release(self, job: Job, states: PyTree) -> None:
        """Takes back the room of a job that has left its slot. `states` may be None."""

    def rows_for(self, running: int) -> int:
        """The size of the batch that runs so many jobs."""
        return self._batch_size

    def lend(self, state: DecodingState, jobs: Mapping[int, Job]) -> DecodingState:
        """The state with the caches of `jobs`, which are by row, for one call."""
        return state

    def placed(self, arrays: PyTree) -> PyTree:
        """New parts of a state, put where a round returns them, or the next would compile again."""
        return arrays

    def take_back(self, state: DecodingState) -> DecodingState:
        """Undoes `lend`, for the state that the call gave."""
        return state

    @contextlib.contextmanager
    def rehearsing(self, model: Model, layout: Layout) -> Iterator[None]:
        """Surrounds the use of the next two methods, whose calls hold only padding."""
        yield

    def blank_row(self, model: Model, layout: Layout, drafter: Drafter | None) -> Row:
        """What `fill` gives a job of one token."""
        chunk = self._prefill_chunk(model, layout, drafter, {}, 1, self._chunk_for(0), None)
        return self._apart(chunk, 1)[0]

    def blank_fills(
        self, model: Model, layout: Layout, drafter: Drafter | None
    ) -> list[Callable[[], object]]:
        """A call of each program that `fill` may run."""
        longest = layout.prompt_capacity + layout.capacity - 2

        def run(rows: int, size: int) -> None:
            step = _step(self.prefill_per_round, rows, size)
            has_more = size == self._chunk_size and longest > step
            chunk = None
            for _ in range(1 + has_more):
                chunk = self._prefill_chunk(model, layout, drafter, {}, rows, size, chunk)
                self._apart(chunk, 1)

        return [
            functools.partial(run, rows, size)
            for size in sorted({*map(self._chunk_for, range(longest + 1))})
            for rows in group_sizes(self._most_rows(size))
        ]

    def _fill(self, model: Model, layout: Layout, jobs: Sequence[Job]) -> Iterator[None]:
        lacking = {job.prefill: job for job in jobs if job.prefill.row is None}
        spans = {job: range(job.cache_length) for job in lacking.values()}
        filled = yield from self._prefill_all(model, layout, spans)
        for job, row in filled.items():
            job.prefill.row = row
        self.reused_tokens += sum(job.cache_length for job in {*jobs} - {*lacking.values()})

    def _pause_before(self, tokens: int) -> Iterator[None]:
        """Yields if a round is due before so many more tokens, padding included, are prefilled."""
        if self._spent and self._spent + tokens > self._allowed:
            yield
            self._spent = 0
        self._spent += tokens

    def _chunk_for(self, lacking: int) -> int:
        return min(self._chunk_size, bucket(lacking + 1))

    def _most_rows(self, chunk_size: int) -> int:
        return max(min(self._batch_size, ROWS_AT_ONCE, _TOKENS_PER_PASS // chunk_size), 1)

    def _prefill_all(
        self, model: Model, layout: Layout, spans: dict[Job, range]
    ) -> Generator[None, None, dict[Job, Row]]:
        """Prefills a span of each job's tokens, with others of about the same length."""
        alike: dict[tuple[int, int], list[Job]] = defaultdict(list)
        for job in sorted(spans, key=lambda job: -len(spans[job])):
            alike[self._chunk_for(len(spans[job])), id(job.request.drafter)].append(job)
        filled: dict[Job, Row] = {}
        for (size, _), jobs in alike.items():
            drafter = jobs[0].request.drafter
            for group, count in in_groups(jobs, self._most_rows(size)):
                rows, step = None, _step(self._allowed, count, size)
                for done in range(0, len(spans[group[0]]) or 1, step):
                    chunk = {job: spans[job][done : done + step] for job in group}
                    passes = -(-len(chunk[group[0]]) // size)
                    yield from self._pause_before(passes * count * size)
                    rows = self._prefill_chunk(model, layout, drafter, chunk, count, size, rows)
                    self.prefilled_tokens += sum(map(len, chunk.values()))
                    self.prefill_passes += passes
                assert rows is not None
                filled.update(zip(group, self._apart(rows, len(group)), strict=True))
        return filled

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
        """Runs `count` rows, in passes of `size`. `before` is what their last chunk gave."""
        histories = layout.histories([*spans], count)
        return _prefill_rows(model, histories, drafter, size, bounds(spans.values(), count), before)

    def _apart(self, rows: Row, count: int) -> list[Row]:
        """The first `count` rows of what `_prefill_chunk` gave."""
        return rows_apart(rows, count)


def rows_apart(batch: PyTree, count: int) -> list[PyTree]:
    """The first `count` rows of a batch, each as a batch of one."""
    is_one_row = all(len(leaf) == 1 for leaf in jax.tree.leaves(batch))
    return [batch] * count if is_one_row else _each_row(batch)[:count]


@jit_on_mesh()
def _each_row(batch: PyTree) -> list[PyTree]:
    return [take_row(batch, row) for row in range(len(jax.tree.leaves(batch)[0]))]


def bounds(spans: Iterable[range], count: int) -> np.ndarray:
    """`[2, count]`: where each span starts and stops, and then zeros."""
    pairs = np.zeros((2, count), np.int32)
    for row, span in enumerate(spans):
        pairs[:, row] = span.start, span.stop
    return pairs


def _step(tokens: int, rows: int, size: int) -> int:
    """Each row's share of `tokens`, in whole passes of `size`, and at least one."""
    return max(tokens // (rows * size), 1) * size


@compilable_ahead
@jit_on_mesh(static_argnames="size")
def _prefill_rows(
    model: Model,
    histories: Histories,
    drafter: Drafter | None,
    size: int,
    spans: AnyArray,
    before: Row | None,
) -> Row:
    sequences, size = histories.so_far(), min(size, histories.prompts.shape[1])
    starts, stops = jnp.asarray(spans)
    if before is None:
        return prefill(model, sequences, drafter, size, stops)
    return prefill_from(starts, before, model, sequences, drafter, size, stops)
