"""A batch on the device, whose slots jobs join and leave."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Array

from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain
from jaxspec.core.stop import Stop
from jaxspec.decoding.caches import SlotCaches
from jaxspec.decoding.jobs import Job, Prefill
from jaxspec.decoding.kinds import batch_chain
from jaxspec.decoding.layout import Histories, Layout
from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.output import Generation
from jaxspec.decoding.reading import Snapshot, fetch_row
from jaxspec.decoding.records import Records
from jaxspec.decoding.samples import repeat_rows
from jaxspec.decoding.slots import put_in_place
from jaxspec.decoding.start import Outline, blank_state
from jaxspec.decoding.state import Decoder, DecodingState, jit_with_state
from jaxspec.ops.backend import backend_scope

_FETCH_ALL_FROM = 1 / 8
"""When this share of the rows end together, one transfer of all is cheaper than one for each."""


@dataclass(frozen=True)
class RowOptions:
    """What all of a scheduler's rows have in common, whatever the layout."""

    logprobs: bool
    records: Records
    num_samples: int


class Batch:
    """The slots of one layout. Between `launch` and `collect`, the device works on them.

    Attributes:
        jobs: By slot.
    """

    def __init__(self, size: int, layout: Layout, options: RowOptions, caches: SlotCaches) -> None:
        self.size, self.layout, self._options, self._caches = size, layout, options, caches
        self.jobs: dict[int, Job] = {}
        self.is_busy = False
        self._state: DecodingState | None = None

    def free_slots(self) -> list[int]:
        return [slot for slot in range(self.size) if slot not in self.jobs]

    def start(self, decoder: Decoder, slots: Sequence[int]) -> None:
        """Prefills the jobs that were just given these slots, and writes their rows."""
        jobs = [self.jobs[slot] for slot in slots]
        with backend_scope(decoder.backend):
            self._caches.fill(decoder.model, self.layout, jobs)
        outline = Outline.of(self._with_processors(decoder))
        for slot, job in zip(slots, jobs, strict=True):
            row = self._row(job, outline)
            if self._state is None:
                self._state = repeat_rows(row, self.size)
            self._state = put_in_place(self._state, slot, row)
            job.prefill = Prefill()  # So the memory goes when the last sample has a slot.

    def launch(self, decoder: Decoder, rounds: int) -> None:
        """Starts up to `rounds` rounds, which end when a row does."""
        assert self._state is not None
        occupied = np.isin(np.arange(self.size), list(self.jobs))
        decoder = self._with_processors(decoder)
        state = self._caches.lend(self._state, self.jobs)
        self._state = self._caches.take_back(run_in_place(decoder, state, occupied, rounds, True))
        self.is_busy = True

    def collect(self) -> list[int]:
        """Waits for the device, and returns the slots of the jobs that have ended, oldest first."""
        if not self.is_busy:
            return []
        assert self._state is not None
        output, slots = self._state.output, list(self.jobs)
        snapshot = Snapshot.of(output)
        if np.count_nonzero(snapshot.finish_reason[slots]) > max(self.size * _FETCH_ALL_FROM, 1):
            output = jax.tree.map(np.array, jax.device_get(output))
        ended = [slot for slot in slots if self.jobs[slot].read(slot, snapshot, output)]
        self.is_busy = False
        return sorted(ended, key=self.jobs.__getitem__)

    def vacate(self, slot: int) -> Job:
        """Frees a slot."""
        self._caches.release(self.jobs[slot])
        return self.jobs.pop(slot)

    def suspend(self, slot: int) -> Job:
        """Frees a slot, whose job can then go on from where it is."""
        assert self._state is not None
        self.jobs[slot].output = fetch_row(self._state.output, slot)
        return self.vacate(slot)

    def _with_processors(self, decoder: Decoder) -> Decoder:
        kinds = self.layout.kinds
        return replace(decoder, processors=batch_chain(kinds, kinds[0]))

    def _row(self, job: Job, outline: Outline) -> DecodingState:
        request, histories = job.request, self.layout.histories([job], 1)
        chain = batch_chain(self.layout.kinds, request.kind)
        settings = request.key, job.sample, request.params, request.stop, chain
        row = _started_row(histories, *settings, outline, self._options)
        if job.output is not None:
            row = _resumed(row, job.output, chain)
        assert job.prefill.memory is not None
        cache, drafter_state = job.prefill.memory
        return replace(row, cache=cache, drafter_state=drafter_state)


@functools.partial(jit_with_state, like="histories", static_argnames=("outline", "options"))
def _started_row(
    histories: Histories,
    key: np.ndarray | Array,
    sample: int | Array,
    params: SamplingParams,
    stop: Stop,
    chain: ProcessorChain,
    outline: Outline,
    options: RowOptions,
) -> DecodingState:
    keys = key[None] if options.num_samples == 1 else draw_keys(key[None], sample, Role.SAMPLE)
    sequences = histories.started(options.logprobs)
    return blank_state(keys, sequences, params, stop, chain, outline, options.records)


@jit_with_state
def _resumed(state: DecodingState, saved: Generation, chain: ProcessorChain) -> DecodingState:
    """A row that has just started, taken to the end of `saved`, whose buffers may be shorter."""
    output = jax.tree.map(
        lambda blank, old: blank.at[tuple(map(slice, old.shape))].set(old), state.output, saved
    )
    states = chain.advance_through(state.processor_states, output.tokens)
    return replace(state, output=output, processor_states=states)
