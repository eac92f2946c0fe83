"""The account of a scheduler's jobs, and what a scheduler asks of whatever runs them."""

import contextlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxspec.core.model import Model
from jaxspec.decoding.output import Completion
from jaxspec.decoding.state import Decoder
from jaxspec.scheduling.jobs import Job, JobId
from jaxspec.scheduling.requests import CheckedRequest


@dataclass(frozen=True)
class SchedulerStats:
    """What a `Scheduler` holds, and has done so far. Each sample and each replica counts.

    Attributes:
        waiting: Samples without a slot.
        running: Samples in a slot, those that are still being prefilled included.
        prefilled_tokens: Prompt tokens that went through the model, and any that were recomputed.
            A prompt's last token is not among them: the first round runs it.
        reused_tokens: Prompt tokens whose cache was there already.
        prefill_passes: The passes of the model that prefill took.
        suspensions: How often a sample was preempted: it left its slot, to go on later.
        pages: The size of the pool, once it has run; 0 without pages. Layers with a window have
            pages of their own, which count too.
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


class Ledger(ABC):
    """Every job is in `unfinished` or in `finished`.

    All else that a subclass holds can be rebuilt from those two, and after an exception such as
    Ctrl-C it is.

    Attributes:
        num_requests: How many requests have been added.
        unfinished: The jobs that wait or run, oldest first.
        finished: What is yet to be handed out, in the order that it ended.
    """

    def __init__(self, decoder: Decoder, num_replicas: int = 1) -> None:
        self.decoder, self.num_replicas, self.num_requests = decoder, num_replicas, 0
        self.unfinished: dict[JobId, Job] = {}
        self.finished: OrderedDict[JobId, Job | Completion] = OrderedDict()
        self._most_samples = 0  # No job's number as a sample has reached this.
        self._is_consistent = True

    def add(self, request: CheckedRequest, jobs: Sequence[Job]) -> None:
        """Queues the next request. It counts for the capacities even if it has no `jobs`."""
        with self._changing():
            self._most_samples = max(self._most_samples, request.samples.stop)
            self.unfinished.update((job.id, job) for job in jobs)
            self._enqueue(request, jobs)
            self.num_requests += 1

    def add_refused(self, completions: Sequence[Completion]) -> None:
        """Counts the next request, which is not run and has these `completions`."""
        with self._changing():
            self._most_samples = max([self._most_samples, *(x.sample + 1 for x in completions)])
            self.finished.update(((each.index, each.sample), each) for each in completions)
            self.num_requests += 1

    def ids_of(self, index: int) -> list[JobId]:
        """The jobs of a request that are yet to be handed out."""
        self.recover()
        ids = ((index, sample) for sample in range(self._most_samples))
        return [each for each in ids if each in self.unfinished or each in self.finished]

    def so_far(self, ids: Sequence[JobId]) -> dict[JobId, Completion]:
        """What those of these jobs that are unfinished have drawn."""
        return {each: self.unfinished[each].so_far() for each in ids if each in self.unfinished}

    def recover(self) -> None:
        """If a change was cut short, starts all unfinished jobs again, with empty caches.

        That change may have consumed a batch's state. This method may be cut short too.
        """
        if self._is_consistent:
            return
        for table in (self.unfinished, self.finished):  # Undoes half of an `add`.
            for job_id in [job_id for job_id in table if job_id[0] >= self.num_requests]:
                del table[job_id]
        for job_id in self.finished:
            self.unfinished.pop(job_id, None)
        self._start_again()
        self._is_consistent = True

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Surrounds every change. It has no handler, which a second Ctrl-C could interrupt."""
        self.recover()
        self._is_consistent = False
        yield
        self._is_consistent = True

    @abstractmethod
    def check(self, request: CheckedRequest) -> None:
        """Raises for a request that could never fit."""

    @abstractmethod
    def cancel(self, index: int) -> bool:
        """Forgets the jobs of a request, and tells whether there were any."""

    @abstractmethod
    def stats(self) -> SchedulerStats: ...

    @abstractmethod
    def version(self) -> int:
        """The number of the weights that the next round will run."""

    @abstractmethod
    def set_model(self, model: Model) -> None:
        """Goes on with other weights."""

    @abstractmethod
    def finish_begun(self) -> bool:
        """Runs the jobs that have begun to their ends. False if their weights are gone."""

    @abstractmethod
    def compile(self, request: CheckedRequest, capacities: tuple[int, int]) -> None:
        """Compiles what requests like this one need, in a batch apart from the running one."""

    @abstractmethod
    def run_until_one_ends(self) -> None: ...

    @abstractmethod
    def run_one_round(self) -> None: ...

    @abstractmethod
    def _enqueue(self, request: CheckedRequest, jobs: Sequence[Job]) -> None: ...

    @abstractmethod
    def _start_again(self) -> None:
        """Restarts the unfinished jobs, and rebuilds all but the two tables."""
