"""A batch on the device, whose slots jobs join and leave."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.rows import map_nodes, take_row
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain
from jaxspec.core.sequences import FinishReason
from jaxspec.core.stop import Stop
from jaxspec.core.types import AnyArray, PyTree
from jaxspec.decoding.costs import untimed, with_costs
from jaxspec.decoding.loop import compile_in_parallel, run_in_place
from jaxspec.decoding.options import Settings
from jaxspec.decoding.output import Completion, Generation, resized
from jaxspec.decoding.reading import Snapshot, copy_output, fetch_row, ready_to_fetch
from jaxspec.decoding.slots import put_in_place, repeat_rows, with_room
from jaxspec.decoding.start import blank_state
from jaxspec.decoding.state import Decoder, DecodingState, jit_with_state
from jaxspec.ops.backend import backend_scope
from jaxspec.processors.replay import Replay, state_after_all
from jaxspec.scheduling.caches import SlotCaches
from jaxspec.scheduling.jobs import (
    ROWS_AT_ONCE,
    Histories,
    Job,
    Layout,
    Prefill,
    group_sizes,
    in_groups,
    job_keys,
)
from jaxspec.scheduling.kinds import batch_chain
from jaxspec.scheduling.requests import CheckedRequest
from jaxspec.scheduling.state_rows import StateRow, join_states

T = TypeVar("T")


class Call(NamedTuple):
    """Rounds that were launched, and whose results the host has yet to read.

    Attributes:
        slots: Those of its jobs that have not ended or left since.
        rounds: The most that it runs.
        version: That of its weights.
    """

    output: Generation
    slots: set[int]
    rounds: int
    version: int


class Batch:
    """The slots of one layout. Between `launch` and `collect`, the device works on them.

    Attributes:
        jobs: Those that run, by slot, oldest first.
        joining: Likewise those that have a slot, but whose prefill has not ended.
        calls: Those in flight, oldest first.
    """

    def __init__(self, size: int, layout: Layout, settings: Settings, caches: SlotCaches) -> None:
        self.size, self.layout, self._settings, self._caches = size, layout, settings, caches
        self.jobs: dict[int, Job] = {}
        self.joining: dict[int, Job] = {}
        self.calls: list[Call] = []
        self._filling: Iterator[None] | None = None
        self._state: DecodingState | None = None

    @property
    def in_slots(self) -> list[Job]:
        return [*self.jobs.values(), *self.joining.values()]

    def free_slots(self) -> list[int]:
        """Those in which no job runs."""
        return [slot for slot in range(self.size) if slot not in self.jobs]

    def prefill(self, decoder: Decoder, pauses: bool) -> None:
        """Prefills the joining jobs, and starts them. If it `pauses`, only until a round is due."""
        if not self.joining:
            return
        if self._filling is None:
            jobs = [*self.joining.values()]
            self._filling = self._caches.fill(decoder.model, self.layout, jobs, pauses)
        with backend_scope(decoder.backend):
            for _ in self._filling:
                if pauses:
                    return
        joined, self.joining, self._filling = self.joining, {}, None
        self.jobs |= joined
        self._write_rows([*joined])

    def abandon_prefill(self) -> list[Job]:
        """Frees the slots of the joining jobs, and returns those."""
        jobs, self.joining, self._filling = [*self.joining.values()], {}, None
        self._caches.abandon(jobs)
        return jobs

    def launch(self, decoder: Decoder, version: int, rounds: int, stride: int) -> None:
        """Starts up to `rounds` rounds. Past a `stride` of them, a finished row ends the call.

        Args:
            version: That of the decoder's weights.
        """
        output = self._run(decoder, rounds, stride, self._caches.rows_for(len(self.jobs)))
        self.calls.append(Call(output, set(self.jobs), rounds, version))

    def collect(self) -> list[int]:
        """Waits for the oldest call. Returns the slots of the jobs that ended, oldest first."""
        output, slots, _, version = self.calls.pop(0)
        snapshot = Snapshot.of(output)
        count = np.count_nonzero(snapshot.finish_reason[[*slots]])
        output = ready_to_fetch(output, count, is_busy=bool(self.calls))
        ended = [slot for slot in slots if self.jobs[slot].read(slot, snapshot, output, version)]
        self._leave_calls(ended)
        return sorted(ended, key=lambda slot: self.jobs[slot].id)

    def vacate(self, slot: int) -> Job:
        """Frees a slot."""
        is_ahead_of_job = any(slot in call.slots for call in self.calls)
        self._caches.release(self.jobs[slot], None if is_ahead_of_job else self._states_of(slot))
        self._leave_calls([slot])
        return self.jobs.pop(slot)

    def preempt(self, slot: int) -> Job:
        """Frees a slot, whose job can then go on from where it is. No call may be in flight."""
        self.jobs[slot].output = fetch_row(self._output, slot)
        return self.vacate(slot)

    def rehearse(self, decoder: Decoder, request: CheckedRequest) -> None:
        """Compiles all that this layout runs for requests like `request`. It uses up a new batch.

        It calls what jobs would call, with padding in their place. The shapes come from applying
        the functions that choose them to every count that there can be.
        """
        caches, model, layout = self._caches, decoder.model, self.layout
        decoder = untimed(decoder)  # Padding would not show what drafts cost.

        def on_backend(call: Callable[[], T]) -> T:
            with backend_scope(decoder.backend):
                return call()

        def join(count: int, output: Generation | None = None) -> Job:
            blank = Completion(0, 0, FinishReason.RUNNING)
            self.jobs = {i: Job(blank, request, Prefill(), None) for i in range(count)}
            for job in self.jobs.values():
                job.prefill.row, job.output = row, output
            self._write_rows(range(count))
            job, self.jobs = self.jobs[0], {}
            return job

        row = on_backend(lambda: caches.blank_row(model, layout, request.drafter))
        join(1)
        fills = caches.blank_fills(model, layout, request.drafter)
        fills = [partial(on_backend, fill) for fill in fills]
        rounds = [
            partial(self._run, decoder, 1, 1, size)
            for size in sorted({*map(caches.rows_for, range(self.size + 1))})
        ]
        compile_in_parallel([*rounds, *fills])
        # Real calls compile the small programs. On a mesh, what ran last also decides how the
        # state is split, so rounds follow other rounds and every way of joining.
        preempted = fetch_row(self._output, 0)
        for fill in fills:
            fill()
        for count in group_sizes(self._most_to_start):
            self._state = None
            for output in (None, None, preempted):
                join(count, output)
                for run in rounds * 2:
                    fetch_row(run(), 0)
        self._states_of(0)
        join(1, fetch_row(self._output, 0)).completion(self._settings)

    @property
    def _output(self) -> Generation:
        assert self._state is not None
        return self._state.output

    @property
    def _most_to_start(self) -> int:
        return min(self.size, ROWS_AT_ONCE)

    def _states_of(self, slot: int) -> PyTree:
        assert self._state is not None
        return self._caches.states_of(self._state, slot)

    def _leave_calls(self, slots: Sequence[int]) -> None:
        for call in self.calls:
            call.slots.difference_update(slots)
        self.calls = [call for call in self.calls if call.slots]

    def _run(self, decoder: Decoder, rounds: int, stride: int, size: int) -> Generation:
        assert self._state is not None
        kinds, state, jobs, slots = self.layout.kinds, self._state, self.jobs, None
        decoder = replace(decoder, processors=batch_chain(kinds, kinds[0]))
        if size < self.size:  # The running rows, and a few empty ones, run as a smaller batch.
            slots = np.array([*jobs, *self.free_slots()][:size], np.int32)
            state, jobs = _take_rows(state, slots), dict(enumerate(jobs.values()))
        decoder, state = with_costs(decoder, self._caches.lend(state, jobs), run_in_place)
        occupied = np.isin(np.arange(size), list(jobs))
        state = self._caches.take_back(run_in_place(decoder, state, occupied, rounds, stride))
        self._state = state if slots is None else put_in_place(self._state, slots, state)
        return copy_output(self._output)

    def _write_rows(self, slots: Sequence[int]) -> None:
        for places, rows in self._first_rows(slots):
            if self._state is None:
                self._state = self._caches.placed(repeat_rows(take_row(rows, 0), self.size))
            # Tables of ids grow first, since one that grew inside the call could not be donated.
            self._state = put_in_place(with_room(self._state, rows), places, rows)

    def _first_rows(self, slots: Sequence[int]) -> Iterator[tuple[np.ndarray, DecodingState]]:
        """The rows of the prefilled jobs in `slots`, in groups, with each row's slot or -1."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for slot in slots:
            alike[_group_key(self.jobs[slot])].append(slot)
        for some in alike.values():
            for group, count in in_groups(some, self._most_to_start):
                places = np.array([*group, *[-1] * (count - len(group))], np.int32)
                yield places, self._rows_of([self.jobs[slot] for slot in group], count)
                for slot in group:  # The shared row is freed when its last sample has started.
                    self.jobs[slot].prefill = Prefill()

    def _rows_of(self, jobs: Sequence[Job], count: int) -> DecodingState:
        """A state of `count` rows, of which the first are those of `jobs`."""
        first, layout = jobs[0], self.layout
        padded = [*jobs, *[first] * (count - len(jobs))]
        own = (
            (job.request.key[None], np.array([job.key_split]), job.request.params, job.request.stop)
            for job in padded
        )
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *own)
        chain = batch_chain(layout.kinds, first.request.kind)
        rows = _started(layout.histories(jobs, count), joined, chain, self._settings)
        if first.output is not None:
            saved = resized(first.output, layout.prompt_capacity, layout.capacity)
            rows = _resumed(rows, saved, chain, self._settings.vocab_size)
        prefilled: PyTree = [job.prefill.row for job in padded]
        caches, states = zip(*prefilled, strict=True)
        cache = join_states(caches) if isinstance(caches[0], StateRow) else caches[0]
        drafter_state = (
            states[0] if count == 1 or not jax.tree.leaves(states) else _concatenated(states)
        )
        return replace(rows, cache=cache, drafter_state=drafter_state)


@jit_on_mesh()
def _concatenated(rows: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *rows)


@jit_with_state
def _take_rows(state: DecodingState, rows: AnyArray) -> DecodingState:
    return jax.tree.map(lambda leaf: leaf[rows], state)


def _group_key(job: Job) -> Hashable:
    """Equal for jobs that can start in one call. One that brings a cache or tokens starts alone."""
    assert job.prefill.row is not None
    cache = job.prefill.row[0]
    if job.output is not None or (jax.tree.leaves(cache) and not isinstance(cache, StateRow)):
        return job
    return id(job.request.kind.chain), *map(np.shape, jax.tree.leaves(job.request.stop))


@partial(jit_with_state, like="histories", static_argnames="settings")
def _started(
    histories: Histories,
    own: tuple[AnyArray, AnyArray, SamplingParams, Stop],
    chain: ProcessorChain,
    settings: Settings,
) -> DecodingState:
    """Rows before their first token. `own` is each one's key, `key_split`, `params` and `stop`."""

    def one_row(histories: Histories, own: PyTree) -> DecodingState:
        keys, splits, params, stop = own
        keys, sequences = job_keys(keys, splits), histories.started(settings.logprobs)
        state = blank_state(keys, sequences, params, stop, ProcessorChain(), settings)
        # As at the start of any turn, so that the states of all rows have one shape.
        replay = Replay(chain, sequences, state.stop, settings.vocab_size, state.keys)
        return replace(state, processor_states=replay.first_state())

    # Each as a batch of one, which is what the processors' settings were checked for.
    rows = map_nodes(one_row, *jax.tree.map(lambda leaf: leaf[None], (histories, own)))
    return jax.tree.map(lambda leaf: leaf[0], rows)


@partial(jit_with_state, static_argnames="vocab_size")
def _resumed(
    state: DecodingState, saved: Generation, chain: ProcessorChain, vocab_size: int
) -> DecodingState:
    """A row that has just started, taken to the end of `saved`."""
    states = state_after_all(chain, saved, state.stop, vocab_size, state.keys)
    return replace(state, output=saved, processor_states=states)
