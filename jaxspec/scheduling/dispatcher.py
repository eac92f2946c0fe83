"""Decides which jobs run, and for how many rounds."""

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxspec.core.limits import bucket
from jaxspec.core.model import Model
from jaxspec.decoding.options import Settings
from jaxspec.decoding.state import Decoder
from jaxspec.decoding.weights import WeightWatch
from jaxspec.ops.backend import backend_scope, on_cpu
from jaxspec.scheduling.batch import Batch
from jaxspec.scheduling.caches import SlotCaches
from jaxspec.scheduling.jobs import Job, JobId, Layout, Prefill
from jaxspec.scheduling.kinds import Kind
from jaxspec.scheduling.ledger import Ledger, SchedulerStats
from jaxspec.scheduling.placement import off_mesh
from jaxspec.scheduling.requests import CheckedRequest

_SECONDS_PER_CALL = 0.25
"""About how long a CPU runs on its own, which is how long Ctrl-C may have to wait."""
_ROUNDS_PER_CALL = 16
"""On an accelerator. They last as long as the host needs to read one call and prepare another."""
_SLOTS_PER_ROUND_OF_STRIDE = 4
_CHUNKS_PER_ADMISSION = 4
"""Jobs that join together wait for one another, so they bring about this many chunks at most."""
_MOST_KINDS = 8
"""A batch holds this many different sets of processors, since every row runs them all."""


class Dispatcher(Ledger):
    """Gives jobs their slots in the order that they came, so that none waits for ever.

    While rows are decoding, the jobs that join are prefilled a chunk at a time, between rounds.

    The host's work for a call does not grow with the queue, except to recover from an exception.

    An accelerator is given its next call before the host reads the last, so it never waits. After
    a few rounds (a stride), a call ends if a row has finished. Rounds with drafts take longer, so a
    stride has fewer of them, and a draining batch shrinks as soon as it would without.

    Attributes:
        waiting: The unfinished jobs without a slot, oldest first.
        preemptions: How often a job has left its slot unfinished.
    """

    def __init__(
        self, decoder: Decoder, batch_size: int, settings: Settings, caches: SlotCaches
    ) -> None:
        super().__init__(decoder)
        self.caches, self._settings = caches, settings
        self.batch = Batch(batch_size, Layout(0, 0, ()), settings, caches)
        self.preemptions = 0
        self.waiting: OrderedDict[JobId, Job] = OrderedDict()
        self._capacities = 0, 0  # For prompts and for new tokens in the next layout.
        self._newest_started = -1  # The highest index of a request that has had a slot.
        self._rounds = 1 if on_cpu() else _ROUNDS_PER_CALL
        # In plain rounds. One finished row among many slots can wait longer.
        self._stride = min(max(batch_size // _SLOTS_PER_ROUND_OF_STRIDE, 1), self._rounds)
        self._given, self._weights = decoder.model, WeightWatch(decoder.model)

    def check(self, request: CheckedRequest) -> None:
        self.caches.check(request)

    def stats(self) -> SchedulerStats:
        self.recover()
        caches = self.caches
        return SchedulerStats(
            waiting=len(self.waiting),
            running=len(self.batch.in_slots),
            prefilled_tokens=caches.prefilled_tokens,
            reused_tokens=caches.reused_tokens,
            prefill_passes=caches.prefill_passes,
            suspensions=self.preemptions,
            pages=caches.page_counts[0],
            pages_in_use=caches.page_counts[1],
        )

    def cancel(self, index: int) -> bool:
        ids = self.ids_of(index)
        with self._changing():
            if any(job.index == index for job in self.batch.joining.values()):
                self._requeue(self.batch.abandon_prefill())
            if any(job.index == index for job in self.batch.jobs.values()):
                self._collect()
                for slot in [slot for slot, job in self.batch.jobs.items() if job.index == index]:
                    self.batch.vacate(slot)
            tables = self.waiting, self.unfinished, self.finished
            removed = [table.pop(each) for each in ids for table in tables if each in table]
        return bool(removed)

    def version(self) -> int:
        with self._changing():
            self._follow_weights()
        return self._weights.version

    def set_model(self, model: Model) -> None:
        self.set_decoder(replace(self.decoder, model=model).held(), self._weights.version + 1)

    def set_decoder(self, decoder: Decoder, version: int) -> None:
        """Goes on with a decoder that differs only in its weights, which have this number."""
        with self._changing():
            self._drop_caches()
            # The old rows lie on the old model's device, which may not be the new one's.
            self.batch = Batch(self.batch.size, self.batch.layout, self._settings, self.caches)
            self._weights, self._given = WeightWatch(decoder.model, version), decoder.model
            self._take_weights(decoder)

    def finish_begun(self) -> bool:
        with self._changing():
            has_weights = not self._follow_weights()
            self._requeue_not_begun()
            self._collect()
            while has_weights and (self.batch.in_slots or self._next_has_begun):
                self._advance(only_begun=True)
        return has_weights or not self._next_has_begun

    def compile(self, request: CheckedRequest, capacities: tuple[int, int]) -> None:
        with self._changing():
            kinds = tuple(dict.fromkeys([*self.batch.layout.kinds, request.kind]))
            layout = Layout(*capacities, kinds)
            with self.caches.rehearsing(self.decoder.model, layout):
                batch = Batch(self.batch.size, layout, self._settings, self.caches)
                batch.rehearse(self.decoder, request)

    def run_until_one_ends(self) -> None:
        """Runs until a job has finished, and leaves a call in flight while the caller works."""
        with self._changing():
            self._follow_weights()
            while self.unfinished and not self.finished:
                self._advance()
            if self.unfinished and not self.batch.calls:
                self._launch(1)

    def run_one_round(self) -> None:
        """Waits for the rounds in flight, or for a new one if there are none."""
        with self._changing():
            self._follow_weights()
            if self.unfinished and not self.batch.calls:
                self._launch(1)
            self._collect()

    def _enqueue(self, request: CheckedRequest, jobs: Sequence[Job]) -> None:
        settings, (prompt_capacity, capacity) = self._settings, self._capacities
        self._capacities = (
            max(prompt_capacity, settings.prompt_capacity or bucket(len(request.prompt))),
            max(capacity, settings.capacity or bucket(request.max_new_tokens)),
        )
        last = next(reversed(self.waiting.values()), None)
        shared = last.prefill if last and last.is_prefilled_like(request) else None
        for job in jobs:
            job.prefill = shared or job.prefill
            self.waiting[job.id] = job

    def _start_again(self) -> None:
        for job in self.unfinished.values():
            job.restart()
        self.waiting = OrderedDict(self.unfinished)
        self.batch = Batch(self.batch.size, self.batch.layout, self._settings, self.caches)
        self.caches.clear()
        self._weights.has_changed()
        self._weights = WeightWatch(self._given, self._weights.version)
        self._take_weights(self.decoder)

    def _take_weights(self, decoder: Decoder) -> None:
        """Runs `decoder` with the model last given, or with a copy if that lies on a mesh."""
        self.decoder = replace(decoder, model=off_mesh(self._given, self.decoder.model)).held()

    @property
    def _next_has_begun(self) -> bool:
        """Whether any waiting job has begun. Those that have are the oldest."""
        return bool(self.waiting) and next(iter(self.waiting.values())).has_begun

    def _follow_weights(self) -> bool:
        """Drops the caches if the weights were updated in place, and tells whether they were."""
        if has_changed := self._weights.has_changed():
            self._drop_caches()
            self._take_weights(self.decoder)
        return has_changed

    def _drop_caches(self) -> None:
        """Preempts every job, and forgets all that the weights so far have computed."""
        self._requeue_not_begun()
        self._preempt_all()
        self.caches.clear()

    def _requeue_not_begun(self) -> None:
        """Takes the slots of the jobs that are joining, or that have yet to draw a token."""
        # A job that got its slot only for the call in flight has not begun, as the caller sees
        # it. So that call is discarded, and all of the job's tokens come from the new weights.
        slots = [slot for slot, job in self.batch.jobs.items() if not job.has_begun]
        joining = self.batch.abandon_prefill()
        self._requeue([*map(self.batch.vacate, slots), *joining])

    def _advance(self, only_begun: bool = False) -> None:
        """Reads one call. An accelerator gets the next one first, and a CPU's calls are paced."""
        start, num_finished, rounds = time.perf_counter(), len(self.finished), 0
        if not self.batch.calls:
            rounds = self._launch(self._rounds, only_begun)
        if not (on_cpu() or self._has_stop_strings):
            self._launch(self._rounds, only_begun)
        if self.batch.calls:
            self._collect_oldest()
        if on_cpu() and rounds:
            ran_them_all = rounds == self._rounds and len(self.finished) == num_finished
            self._rounds = _paced(self._rounds, time.perf_counter() - start, ran_them_all)

    @property
    def _has_stop_strings(self) -> bool:
        """Whether the host must read each round before the next one runs."""
        return any(job.request.stop_strings for job in self.batch.jobs.values())

    def _launch(self, rounds: int, only_begun: bool = False) -> int:
        """Fills the free slots and starts up to `rounds` rounds. Returns how many."""
        is_admitting = self._admit(only_begun)
        if is_admitting or self._has_stop_strings:
            rounds = 1
        jobs, unread = self.batch.jobs, sum(call.rounds for call in self.batch.calls)
        # Any job fits the pool on its own, so this loop ends, and the oldest job always goes on.
        while not self.caches.extend((unread + rounds) * (self.decoder.max_depth + 1)):
            if rounds > 1:
                rounds //= 2
            elif unread:  # Those rounds may yet free some pages.
                return 0
            else:
                self._requeue(self.batch.abandon_prefill() or [self._preempt([*jobs][-1])])
        if jobs:
            self.batch.launch(self.decoder, self._weights.version, rounds, self._stride)
        return rounds

    def _collect(self) -> None:
        while self.batch.calls:
            self._collect_oldest()

    def _collect_oldest(self) -> None:
        for slot in self.batch.collect():
            job = self.batch.vacate(slot)
            self.finished[job.id] = job
            del self.unfinished[job.id]

    def _admit(self, only_begun: bool) -> bool:
        """Starts waiting jobs. Tells whether it stopped early, to give running ones a round."""
        if only_begun and not all(job.has_begun for job in self.batch.joining.values()):
            self._requeue(self.batch.abandon_prefill())
        ahead = itertools.islice(self.waiting.values(), self.batch.size - len(self.batch.jobs))
        if not (self.batch.joining or all(map(self.batch.layout.fits, ahead))):
            self._lay_out_anew()
        batch, chunk = self.batch, self.caches.prefill_per_round
        if not batch.jobs:  # No row can stall. Preempted jobs could, so they join first, alone.
            self._reserve(math.inf, only_begun or self._next_has_begun)
            batch.prefill(self.decoder, pauses=False)
        is_cut = self._reserve(_CHUNKS_PER_ADMISSION * chunk, only_begun)
        batch.prefill(self.decoder, pauses=True)
        return is_cut or bool(batch.joining)

    def _reserve(self, tokens: float, only_begun: bool) -> bool:
        """Gives jobs slots until they lack so many `tokens`. Tells whether more could follow."""
        batch, model = self.batch, self.decoder.model
        if batch.joining:
            return bool(self.waiting)
        lacking: dict[Prefill, int] = {}
        for slot in batch.free_slots()[: len(self.waiting)]:
            if sum(lacking.values()) >= tokens:
                return True
            job = next(iter(queue := self.waiting.values()))
            may_join = batch.layout.fits(job) and (job.has_begun or not only_begun)
            if not (may_join and self.caches.reserve(model, batch.layout, job, queue)):
                break
            batch.joining[slot] = self.waiting.pop(job.id)
            lacking.setdefault(job.prefill, self.caches.lacking(job))
            self._newest_started = max(self._newest_started, job.index)
            if not batch.jobs:
                with backend_scope(self.decoder.backend):
                    self.caches.fill_early(model)
        return False

    def _lay_out_anew(self) -> None:
        """Makes room for the waiting jobs. Kinds past the limit wait until the batch is empty."""
        old = self.batch.layout

        def wanted() -> Iterator[Kind]:
            return (job.request.kind for job in self.waiting.values())

        room = _MOST_KINDS if self.batch.jobs else _MOST_KINDS + 1
        kinds = _first_distinct(itertools.chain(old.kinds, wanted()), room)
        if len(kinds) > _MOST_KINDS:
            kinds = _first_distinct(wanted(), _MOST_KINDS)
        layout = Layout(*self._capacities, kinds)
        if layout != old:
            self._preempt_all()
            self.batch = Batch(self.batch.size, layout, self._settings, self.caches)

    def _preempt(self, slot: int) -> Job:
        self.preemptions += 1
        return self.batch.preempt(slot)

    def _preempt_all(self) -> None:
        """Empties the batch, and drops the prefilled rows that waiting samples share with it."""
        self._collect()
        self._requeue([*map(self._preempt, list(self.batch.jobs))])
        for job in self.waiting.values():
            job.prefill.row = None
            if job.index > self._newest_started:  # Those behind it share with it or with none.
                break

    def _requeue(self, jobs: Sequence[Job]) -> None:
        """Puts jobs that had slots, oldest first, at the front of the queue: the rest are newer."""
        for job in reversed(jobs):
            self.waiting[job.id] = job
            self.waiting.move_to_end(job.id, last=False)


def _first_distinct(kinds: Iterable[Kind], count: int) -> tuple[Kind, ...]:
    """The first `count` different kinds. It reads no further than it must."""
    found: dict[Kind, None] = {}
    for kind in kinds:
        found[kind] = None
        if len(found) == count:
            break
    return tuple(found)


def _paced(rounds: int, seconds: float, ran_them_all: bool) -> int:
    """The most rounds for the next call, given how long the last one took."""
    if seconds > 2 * _SECONDS_PER_CALL:
        return max(rounds // 2, 1)
    return 2 * rounds if ran_them_all and seconds < _SECONDS_PER_CALL else rounds
