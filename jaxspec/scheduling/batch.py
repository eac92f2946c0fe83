"""A batch on the device, whose slots jobs join and leave."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxspec.core.jax_utils.rows import take_row
from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.reading import Snapshot, fetch_row
from jaxspec.decoding.slots import put_in_place, repeat_rows, with_room
from jaxspec.decoding.start import Outline
from jaxspec.decoding.state import Decoder, DecodingState
from jaxspec.ops.backend import backend_scope
from jaxspec.scheduling.caches import SlotCaches
from jaxspec.scheduling.fresh_rows import RowOptions, fresh_rows
from jaxspec.scheduling.jobs import Job
from jaxspec.scheduling.kinds import batch_chain
from jaxspec.scheduling.layout import Layout

_BYTES_A_FETCH = 2**22
"""Fetching one row takes about as long as a transfer of this size."""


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
        joining = dict(zip(slots, jobs, strict=True))
        for places, rows in fresh_rows(joining, self.layout, self.size, outline, self._options):
            if self._state is None:
                self._state = repeat_rows(take_row(rows, 0), self.size)
            # Tables grow first, since one that grew inside the call could not be donated.
            self._state = put_in_place(with_room(self._state, rows), places, rows)

    def launch(self, decoder: Decoder, rounds: int, stride: int) -> None:
        """Starts up to `rounds` rounds, which end at a multiple of `stride` after a row does."""
        assert self._state is not None
        occupied = np.isin(np.arange(self.size), list(self.jobs))
        decoder = self._with_processors(decoder)
        state = self._caches.lend(self._state, self.jobs)
        self._state = self._caches.take_back(run_in_place(decoder, state, occupied, rounds, stride))
        self.is_busy = True

    def collect(self) -> list[int]:
        """Waits for the device, and returns the slots of the jobs that have ended, oldest first."""
        if not self.is_busy:
            return []
        assert self._state is not None
        output, slots = self._state.output, list(self.jobs)
        snapshot = Snapshot.of(output)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(output))
        if np.count_nonzero(snapshot.finish_reason[slots]) * _BYTES_A_FETCH > size:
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
