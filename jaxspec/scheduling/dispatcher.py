"""Decides which jobs run, and for how many rounds."""

import contextlib
import heapq
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from jaxspec.core.model import Model
from jaxspec.decoding.state import Decoder
from jaxspec.ops.logits.xla.control import on_cpu
from jaxspec.scheduling.batch import Batch
from jaxspec.scheduling.caches import SlotCaches
from jaxspec.scheduling.fresh_rows import RowOptions
from jaxspec.scheduling.jobs import Completion, Job
from jaxspec.scheduling.layout import Layout

_SECONDS_A_CALL = 0.25
"""About how long the device runs on its own, which is how long Ctrl-C may have to wait."""
_SLOTS_A_ROUND, _LONGEST_STRIDE = 4, 32
_MOST_KINDS = 8
"""In one batch, where every row pays for all."""


class Dispatcher:
    """Jobs take slots in the order that they came, so none waits for ever.

    Attributes:
        waiting: A heap.
        finished: Until they are handed out.
        room: The `prompt_capacity` and `capacity` for the next layout, which only grow.
        suspensions: How often a job has left its slot unfinished.
    """

    def __init__(
        self, decoder: Decoder, batch_size: int, options: RowOptions, caches: SlotCaches
    ) -> None:
        self.decoder, self.caches, self._options = decoder.held(), caches, options
        self.batch = Batch(batch_size, Layout(0, 0, ()), options, caches)
        self.waiting: list[Job] = []
        self.finished: deque[Job | Completion] = deque()
        self.room: tuple[int, int] = 0, 0
        self.suspensions = 0
        self._rounds = self._stride = _stride(batch_size)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.batch.jobs)

    def enqueue(self, job: Job) -> None:
        heapq.heappush(self.waiting, job)

    def run_until_one_ends(self) -> None:
        """It leaves a round running, for the host to hand out results and take requests in."""
        with self._recovering():
            self._collect()
            while self.has_work and not self.finished:
                start = time.perf_counter()
                rounds = self._launch(self._rounds)
                self._collect()
                ran_them_all = rounds == self._rounds and not self.finished
                paced = _paced(self._rounds, time.perf_counter() - start, ran_them_all)
                self._rounds = max(paced, self._stride)
            if self.has_work:
                self._launch(1)

    def run_one_round(self) -> None:
        with self._recovering():
            if self.has_work and not self.batch.is_busy:
                self._launch(1)
            self._collect()

    def cancel(self, index: int) -> bool:
        """Forgets the jobs of a request, and tells whether there were any."""
        with self._recovering():
            self._collect()
        slots = [slot for slot, job in self.batch.jobs.items() if job.index == index]
        for slot in slots:
            self.batch.vacate(slot)
        before = len(self.waiting) + len(self.finished)
        self.waiting = sorted(job for job in self.waiting if job.index != index)
        self.finished = deque(each for each in self.finished if each.index != index)
        return bool(slots) or len(self.waiting) + len(self.finished) < before

    def set_model(self, model: Model) -> None:
        with self._recovering():
            # A job that got its slot only for the round that runs ahead has not begun, as the
            # caller sees it, so all its tokens are to come from the new weights.
            for slot in [slot for slot, job in self.batch.jobs.items() if not len(job.drawn)]:
                self.enqueue(self.batch.vacate(slot))
            self._collect()
            self._suspend_all()
            self.caches.clear()
            self.decoder = replace(self.decoder, model=model).held()

    def _launch(self, rounds: int) -> int:
        """Fills the free slots and starts up to `rounds` rounds. Returns how many."""
        self._admit()
        if any(job.request.stop_strings for job in self.batch.jobs.values()):
            rounds = 1
        # Any job fits the pool on its own, so this ends, and the oldest always goes on.
        while not self.caches.extend(rounds * (self.decoder.max_depth + 1)):
            if rounds > 1:
                rounds //= 2
            else:
                self._suspend(max(self.batch.jobs, key=self.batch.jobs.__getitem__))
        self.batch.launch(self.decoder, rounds, self._stride)
        return rounds

    def _collect(self) -> None:
        for slot in self.batch.collect():
            self.finished.append(self.batch.vacate(slot))

    def _admit(self) -> None:
        free = self.batch.size - len(self.batch.jobs)
        if not all(map(self.batch.layout.fits, heapq.nsmallest(free, self.waiting))):
            self._lay_out_anew()
        batch, taken = self.batch, []
        for slot in batch.free_slots()[: len(self.waiting)]:
            first = self.waiting[0]
            if not (batch.layout.fits(first) and self.caches.reserve(batch.layout, first)):
                break
            batch.jobs[slot] = heapq.heappop(self.waiting)
            taken.append(slot)
        if taken:
            batch.start(self.decoder, taken)

    def _lay_out_anew(self) -> None:
        """Makes room for all that wait, but for kinds past the limit, which need an empty batch."""
        old, wanted = self.batch.layout, [job.request.kind for job in sorted(self.waiting)]
        kinds = [*dict.fromkeys([*old.kinds, *wanted])]
        if len(kinds) > _MOST_KINDS and not self.batch.jobs:
            kinds = [*dict.fromkeys(wanted)]
        layout = Layout(*self.room, tuple(kinds[:_MOST_KINDS]))
        if layout != old:
            self._suspend_all()
            self.batch = Batch(self.batch.size, layout, self._options, self.caches)

    def _suspend(self, slot: int) -> None:
        self.enqueue(self.batch.suspend(slot))
        self.suspensions += 1

    def _suspend_all(self) -> None:
        for slot in list(self.batch.jobs):
            self._suspend(slot)
        for job in self.waiting:
            job.prefill.memory = None

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """A call that is cut short, as by Ctrl-C, may have consumed the state. Its jobs restart."""
        try:
            yield
        except BaseException:
            old = self.batch
            self.batch = Batch(old.size, old.layout, self._options, self.caches)
            for job in old.jobs.values():
                job.restart()
                self.enqueue(job)
            self._suspend_all()
            self.caches.clear()
            raise


def _stride(batch_size: int) -> int:
    """The rounds between two looks for rows that have ended. No clock decides when one is yielded.

    A return to the host costs an accelerator a round or two, and an empty slot next to nothing.
    """
    return 1 if on_cpu() else min(max(batch_size // _SLOTS_A_ROUND, 1), _LONGEST_STRIDE)


def _paced(rounds: int, seconds: float, ran_them_all: bool) -> int:
    """The most rounds for the next call, given how long the last one took."""
    if seconds > 2 * _SECONDS_A_CALL:
        return rounds // 2
    return 2 * rounds if ran_them_all and seconds < _SECONDS_A_CALL else rounds
