"""Fills the caches of the jobs that join a batch, several in one pass."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax

from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.rows import take_row
from jaxspec.core.limits import bucket
from jaxspec.core.model import Model
from jaxspec.core.types import PyTree
from jaxspec.decoding.loop import compilable_ahead
from jaxspec.decoding.prefill import CHUNK_SIZE, prefill
from jaxspec.decoding.state import DecodingState
from jaxspec.scheduling.jobs import ROWS_AT_ONCE, Histories, Job, Layout, group_sizes, in_groups
from jaxspec.scheduling.requests import CheckedRequest

Row = tuple[PyTree, PyTree]
"""A cache and a drafter's state."""
_TOKENS_PER_PASS = 2048


class SlotCaches:
    """Each slot has a cache of its own, in its row of the state. Any model can run so.

    Such a cache always has room, so most methods do nothing here. `PagedCaches` overrides them.
    """

    def __init__(self, batch_size: int, chunk_size: int | None) -> None:
        self._batch_size, self._chunk_size = batch_size, chunk_size or CHUNK_SIZE
        self.prefilled_tokens = self.reused_tokens = self.prefill_passes = 0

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

    def fill(self, model: Model, layout: Layout, jobs: Sequence[Job]) -> None:
        """Prefills the jobs that were just reserved, and sets each one's `prefill.row`."""
        lacking = {job.prefill: job for job in jobs if job.prefill.row is None}
        spans = {job: range(job.cache_length) for job in lacking.values()}
        for job, row in self._prefill_all(model, layout, spans).items():
            job.prefill.row = row
        self.reused_tokens += sum(job.cache_length for job in {*jobs} - {*lacking.values()})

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
        return self._prefill_group(model, layout, drafter, {}, 1, self._chunk_for(0))[0]

    def blank_fills(
        self, model: Model, layout: Layout, drafter: Drafter | None
    ) -> list[Callable[[], object]]:
        """A call of each program that `fill` may run."""
        sizes = {*map(self._chunk_for, range(layout.prompt_capacity + layout.capacity - 1))}
        return [
            functools.partial(self._prefill_group, model, layout, drafter, {}, rows, size)
            for size in sorted(sizes)
            for rows in group_sizes(self._most_rows(size))
        ]

    def _chunk_for(self, lacking: int) -> int:
        return min(self._chunk_size, bucket(lacking + 1))

    def _most_rows(self, chunk_size: int) -> int:
        return max(min(self._batch_size, ROWS_AT_ONCE, _TOKENS_PER_PASS // chunk_size), 1)

    def _prefill_all(self, model: Model, layout: Layout, spans: dict[Job, range]) -> dict[Job, Row]:
        """Prefills a span of each job's tokens, with others of about the same length."""
        alike: dict[tuple[int, int], list[Job]] = defaultdict(list)
        for job in sorted(spans, key=lambda job: -len(spans[job])):
            alike[self._chunk_for(len(spans[job])), id(job.request.drafter)].append(job)
        filled: dict[Job, Row] = {}
        for (size, _), jobs in alike.items():
            drafter = jobs[0].request.drafter
            for group, count in in_groups(jobs, self._most_rows(size)):
                own = {job: spans[job] for job in group}
                rows = self._prefill_group(model, layout, drafter, own, count, size)
                filled.update(zip(group, rows, strict=True))
                self.prefilled_tokens += sum(map(len, own.values()))
                self.prefill_passes += -(-max(map(len, own.values())) // size)
        return filled

    def _prefill_group(
        self,
        model: Model,
        layout: Layout,
        drafter: Drafter | None,
        spans: Mapping[Job, range],
        count: int,
        size: int,
    ) -> list[Row]:
        """Runs `count` rows. Returns each job's, or one of padding if there is no job."""
        histories = layout.histories([*spans], count)
        return rows_apart(_prefill_rows(model, histories, drafter, size), len(spans) or 1)


def rows_apart(batch: PyTree, count: int) -> list[PyTree]:
    """The first `count` rows of a batch, each as a batch of one."""
    is_one_row = all(len(leaf) == 1 for leaf in jax.tree.leaves(batch))
    return [batch if is_one_row else take_row(batch, row) for row in range(count)]


@compilable_ahead
@jit_on_mesh(static_argnames="size")
def _prefill_rows(model: Model, histories: Histories, drafter: Drafter | None, size: int) -> Row:
    return prefill(model, histories.so_far(), drafter, size)
