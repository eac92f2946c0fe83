"""Runs a scheduler on a mesh: a replica of the model on each slice of its data axes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxspec.core.model import Model
from jaxspec.core.types import PyTree
from jaxspec.decoding.options import Settings
from jaxspec.decoding.output import Completion
from jaxspec.decoding.state import Decoder
from jaxspec.decoding.weights import WeightWatch
from jaxspec.scheduling.budget import free_bytes
from jaxspec.scheduling.caches import SlotCaches
from jaxspec.scheduling.jobs import Job, JobId
from jaxspec.scheduling.kinds import Kind
from jaxspec.scheduling.ledger import Ledger, SchedulerStats
from jaxspec.scheduling.placement import Slices
from jaxspec.scheduling.processes import from_each_process
from jaxspec.scheduling.replica import Replica, SliceThread
from jaxspec.scheduling.requests import CheckedRequest

T = TypeVar("T")

_ROUNDS_PER_TURN = 16


class _Status(NamedTuple):
    """What every process knows of a replica."""

    stats: SchedulerStats
    has_begun: bool


class Replicas(Ledger):
    """Gives each request to one replica.

    The replicas take their turns side by side, each in a thread: a call with collectives may keep
    its thread until it ends. Between turns nothing runs, and the processes tell one another what
    has ended. No clock takes part, so all processes make the same decisions.

    Args:
        caches: Makes a replica's, given its decoder, its slice and a device's free memory.
    """

    def __init__(
        self,
        decoder: Decoder,
        batch_size: int,
        settings: Settings,
        mesh: Mesh,
        caches: Callable[[Decoder, Mesh, int | None], SlotCaches],
    ) -> None:
        self._slices, self._weights = Slices(mesh, decoder.model), WeightWatch(decoder.model)
        meshes = self._slices.meshes
        super().__init__(decoder, len(meshes))
        self._threads = {i: SliceThread(x) for i, x in enumerate(meshes) if x.local_devices}
        decoders, free = self._spread(decoder), free_bytes(mesh.devices.flat)

        def start(index: int) -> Replica:
            own = decoders[index]
            return Replica(own, batch_size, settings, caches(own, meshes[index], free))

        self._local = self._on_threads(start)
        self._status = [_Status(SchedulerStats(0, 0, 0, 0, 0, 0), False)] * len(meshes)
        self._loads = [0] * len(meshes)  # The most tokens that their unfinished jobs can hold.
        self._group: list[Job] = []  # The latest jobs, while they have one prompt.
        self._latest_kinds: dict[int, tuple[Kind, Kind]] = {}  # As given, and on the replica.

    def check(self, request: CheckedRequest) -> None:
        self._any.check(request)

    def cancel(self, index: int) -> bool:
        ids = self.ids_of(index)
        with self._changing():
            if any(each in self.unfinished for each in ids):
                self._take_turn(lambda replica: replica.cancel(index))
            for each in ids:
                if each in self.unfinished:
                    self._retire(each)
                self.finished.pop(each, None)
        return bool(ids)

    def so_far(self, ids: Sequence[JobId]) -> dict[JobId, Completion]:
        jobs = [self.unfinished[each] for each in ids if each in self.unfinished]
        own = [job for job in jobs if job.request.replica in self._local]
        for news in self._exchange([*map(self._progress, own)]):
            self._follow(news)
        return super().so_far(ids)

    def stats(self) -> SchedulerStats:
        self.recover()
        totals = map(sum, zip(*(astuple(each.stats) for each in self._status), strict=True))
        stats = SchedulerStats(*totals)
        return replace(stats, waiting=len(self.unfinished) - stats.running)

    def version(self) -> int:
        with self._changing():
            self._follow_weights()
        return self._weights.version

    def set_model(self, model: Model) -> None:
        with self._changing():
            decoder = replace(self.decoder, model=model).held()
            self._hand_out(decoder, self._weights.version + 1)
            self._weights = WeightWatch(decoder.model, self._weights.version + 1)
            self.decoder = decoder

    def finish_begun(self) -> bool:
        with self._changing():
            has_weights = not self._follow_weights()
            while has_weights and any(each.has_begun for each in self._status):
                self._run(_ROUNDS_PER_TURN, only_begun=True)
        return not any(each.has_begun for each in self._status)

    def compile(self, request: CheckedRequest, capacities: tuple[int, int]) -> None:
        with self._changing():
            requests = {index: self._request_for(index, request) for index in self._local}
            self._on_threads(lambda i: self._local[i].compile(requests[i], capacities))

    def run_until_one_ends(self) -> None:
        with self._changing():
            self._follow_weights()
            while self.unfinished and not self.finished:
                self._run(_ROUNDS_PER_TURN)

    def run_one_round(self) -> None:
        with self._changing():
            self._follow_weights()
            self._run(1)

    def _enqueue(self, request: CheckedRequest, jobs: Sequence[Job]) -> None:
        chosen = self._choose(request, jobs)
        request = self._request_for(chosen, request)
        for job in jobs:
            job.request = request
            self._loads[chosen] += _load(job)
        for index, replica in self._local.items():  # All then have the same capacities.
            replica.num_requests = self.num_requests
            replica.add(request, jobs if index == chosen else [])

    def _choose(self, request: CheckedRequest, jobs: Sequence[Job]) -> int:
        """The replica that has the request's prefix, or else the one with the least to do."""
        group = self._group
        has_room = 0 < len(group) <= self._any.batch.size - len(jobs)
        is_same = has_room and np.array_equal(group[0].request.prompt, request.prompt)
        self._group = [*group, *jobs] if is_same else [*jobs]
        known = request.replica
        if known is None and is_same:
            known = group[0].request.replica
        return self._loads.index(min(self._loads)) if known is None else known % self.num_replicas

    def _request_for(self, index: int, request: CheckedRequest) -> CheckedRequest:
        """`request`, with its arrays on the devices of a replica."""
        if index not in self._local:
            return request._replace(replica=index)

        def move(leaf: PyTree) -> PyTree:
            return self._slices.move(leaf, [self._slices.meshes[index]])[0]

        def move_own(own: PyTree, shared: PyTree, moved: PyTree) -> PyTree:
            return moved if own is shared else move(own)

        # Jobs start together only if they have the very same processors and drafter.
        given, kind = self._latest_kinds.get(index, (None, request.kind))
        if given is not request.kind:
            kind = replace(request.kind, chain=jax.tree.map(move, request.kind.chain))
            self._latest_kinds[index] = request.kind, kind
        drafter = self._local[index].decoder.drafter
        if request.drafter is not self.decoder.drafter:
            drafter = jax.tree.map(move_own, request.drafter, self.decoder.drafter, drafter)
        return request._replace(replica=index, kind=kind, drafter=drafter)

    def _run(self, rounds: int, only_begun: bool = False) -> None:
        self._take_turn(lambda each: each.run_rounds(rounds, self.num_replicas == 1, only_begun))

    def _take_turn(self, work: Callable[[Replica], object]) -> None:
        """Lets each replica work, and then takes in what became of all of them."""
        self._on_threads(lambda index: work(self._local[index]))
        own = [
            {
                "index": index,
                "stats": [*astuple(replica.stats())],
                "has_begun": replica.has_begun,
                "ended": [self._progress(self.unfinished[each]) for each in replica.finished],
            }
            for index, replica in self._local.items()
        ]
        for index, news in sorted({each["index"]: each for each in self._exchange(own)}.items()):
            self._status[index] = _Status(SchedulerStats(*news["stats"]), news["has_begun"])
            for job in map(self._follow, news["ended"]):
                self.finished[job.id] = job
                self._retire(job.id)
        for replica in self._local.values():
            replica.finished.clear()

    def _exchange(self, own: list[PyTree]) -> list[PyTree]:
        """The lists of all processes, joined; or `own`, if they all have the same replicas."""
        if self._is_everywhere:
            return own
        return [x for each in from_each_process(self._slices.mesh.devices.flat, own) for x in each]

    @functools.cached_property
    def _is_everywhere(self) -> bool:
        meshes = self._slices.meshes
        return len({frozenset(x.process_index for x in each.devices.flat) for each in meshes}) == 1

    def _progress(self, job: Job) -> PyTree:
        return [*job.id, None if self._is_everywhere else job.progress()]

    def _follow(self, news: PyTree) -> Job:
        index, sample, progress = news
        job = self.unfinished[index, sample]
        if job.request.replica not in self._local:
            job.follow(progress)
        return job

    def _retire(self, job_id: JobId) -> None:
        job = self.unfinished.pop(job_id)
        self._loads[job.request.replica or 0] -= _load(job)

    def _follow_weights(self) -> bool:
        """Hands out weights that were updated in place, and tells whether they were."""
        if has_changed := self._weights.has_changed():
            self._hand_out(self.decoder, self._weights.version)
        return has_changed

    def _hand_out(self, decoder: Decoder, version: int) -> None:
        self._take_turn(Replica.drop_caches)  # First, which frees room for the new weights.
        decoders = self._spread(decoder)
        self._on_threads(lambda i: self._local[i].set_decoder(decoders[i], version))

    def _spread(self, decoder: Decoder) -> dict[int, Decoder]:
        meshes = [thread.mesh for thread in self._threads.values()]
        copies = self._slices.spread(decoder.model, replace(decoder, model=None), meshes)
        return {
            index: replace(rest, model=model).held()
            for index, (model, rest) in zip(self._threads, copies, strict=True)
        }

    def _start_again(self) -> None:
        self._on_threads(lambda _: None)  # Ctrl-C does not stop them.
        self._loads, self._group = [0] * self.num_replicas, []
        for job in self.unfinished.values():
            self._loads[job.request.replica or 0] += _load(job)
        for index, replica in self._local.items():
            own = [job for job in self.unfinished.values() if job.request.replica == index]
            replica.reset(own, self.num_requests)
        self._weights.has_changed()
        self._weights = WeightWatch(self.decoder.model, self._weights.version)
        self._hand_out(self.decoder, self._weights.version)

    def _on_threads(self, work: Callable[[int], T]) -> dict[int, T]:
        """`work(index)` for each of this process's replicas, side by side."""
        futures = {i: each.submit(functools.partial(work, i)) for i, each in self._threads.items()}
        return {index: future.result() for index, future in futures.items()}

    @property
    def _any(self) -> Replica:
        return next(iter(self._local.values()))


def _load(job: Job) -> int:
    return len(job.request.prompt) + job.request.max_new_tokens
