"""Makes the rows of a state for the jobs that join a batch, several in one call."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxspec.core.jax_utils.rows import map_nodes
from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain
from jaxspec.core.stop import Stop
from jaxspec.core.types import AnyArray
from jaxspec.decoding.output import Generation
from jaxspec.decoding.records import Records
from jaxspec.decoding.start import Outline, blank_state
from jaxspec.decoding.state import DecodingState, jit_with_state
from jaxspec.scheduling.jobs import Job, Prefill
from jaxspec.scheduling.kinds import batch_chain
from jaxspec.scheduling.layout import ROWS_AT_ONCE, Histories, Layout, in_groups


@dataclass(frozen=True)
class RowOptions:
    """What all of a scheduler's rows have in common, whatever the layout."""

    logprobs: bool
    records: Records
    num_samples: int


class _Settings(NamedTuple):
    """Every leaf has an entry a row."""

    keys: AnyArray
    samples: AnyArray
    params: SamplingParams
    stop: Stop

    @staticmethod
    def of(job: Job) -> "_Settings":
        request = job.request
        own = _Settings(request.key[None], np.array([job.sample]), request.params, request.stop)
        return jax.tree.map(np.atleast_1d, own)


def fresh_rows(
    jobs: Mapping[int, Job], layout: Layout, size: int, outline: Outline, options: RowOptions
) -> Iterator[tuple[np.ndarray, DecodingState]]:
    """Slots in a batch of `size`, or -1, and their rows. The `jobs` are by slot, and prefilled."""

    def rows_of(group: Sequence[Job], count: int) -> DecodingState:
        first, settings = group[0], [*map(_Settings.of, group)]
        settings += settings[:1] * (count - len(group))
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *settings)
        chain = batch_chain(layout.kinds, first.request.kind)
        rows = _started(layout.histories(group, count), joined, chain, outline, options)
        if first.output is not None:
            rows = _resumed(rows, first.output, chain)
        assert first.prefill.memory is not None
        cache, drafter_state = first.prefill.memory
        return replace(rows, cache=cache, drafter_state=drafter_state)

    alike: dict[Hashable, list[int]] = defaultdict(list)
    for slot, job in jobs.items():
        alike[_likeness(job)].append(slot)
    for slots in alike.values():
        for some, count in in_groups(slots, min(size, ROWS_AT_ONCE)):
            places = np.array([*some, *[-1] * (count - len(some))], np.int32)
            yield places, rows_of([jobs[slot] for slot in some], count)
            for slot in some:
                jobs[slot].prefill = Prefill()  # So the memory goes with the last sample.


def _likeness(job: Job) -> Hashable:
    """Equal for jobs that can start in one call. One that brings arrays of its own starts alone."""
    if job.output is not None or jax.tree.leaves(job.prefill.memory):
        return job
    return id(job.request.kind.chain), *map(np.shape, jax.tree.leaves(job.request.stop))


@functools.partial(jit_with_state, like="histories", static_argnames=("outline", "options"))
def _started(
    histories: Histories,
    settings: _Settings,
    chain: ProcessorChain,
    outline: Outline,
    options: RowOptions,
) -> DecodingState:
    def one_row(histories: Histories, settings: _Settings) -> DecodingState:
        keys, samples, params, stop = settings
        keys = keys if options.num_samples == 1 else draw_keys(keys, samples, Role.SAMPLE)
        sequences = histories.started(options.logprobs)
        return blank_state(keys, sequences, params, stop, chain, outline, options.records)

    # Each as a batch of one, which is what the processors' settings were checked for.
    rows = map_nodes(one_row, *jax.tree.map(lambda leaf: leaf[None], (histories, settings)))
    return jax.tree.map(lambda leaf: leaf[0], rows)


@jit_with_state
def _resumed(state: DecodingState, saved: Generation, chain: ProcessorChain) -> DecodingState:
    """A row that has just started, taken to the end of `saved`, whose buffers may be shorter."""
    output = jax.tree.map(
        lambda blank, old: blank.at[tuple(map(slice, old.shape))].set(old), state.output, saved
    )
    states = chain.advance_through(state.processor_states, output.tokens)
    return replace(state, output=output, processor_states=states)
