"""The shapes of a scheduler's batch, and jobs as arrays of those shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxspec.core.sequences import Sequences
from jaxspec.core.types import AnyArray
from jaxspec.scheduling.jobs import Job
from jaxspec.scheduling.kinds import Kind

T = TypeVar("T")

ROWS_AT_ONCE = 16


class Histories(NamedTuple):
    """The fields of `Sequences` that the host knows."""

    prompts: AnyArray
    prompt_lengths: AnyArray
    limits: AnyArray
    tokens: AnyArray
    lengths: AnyArray

    def started(self, logprobs: bool = False) -> Sequences:
        """The sequences before their first token."""
        return Sequences.start(
            (self.prompts, self.prompt_lengths),
            self.limits,
            logprobs=logprobs,
            capacity=self.tokens.shape[1],
            prompt_capacity=self.prompts.shape[1],
        )

    def so_far(self) -> Sequences:
        """The sequences as they stand."""
        tokens, lengths = jnp.asarray(self.tokens), jnp.asarray(self.lengths)
        return replace(self.started(), tokens=tokens, lengths=lengths)


@dataclass(frozen=True)
class Layout:
    """What a batch has room for. Each layout has compiled programs of its own."""

    prompt_capacity: int
    capacity: int
    kinds: tuple[Kind, ...]

    def fits(self, job: Job) -> bool:
        request = job.request
        return (
            len(request.prompt) <= self.prompt_capacity
            and request.max_new_tokens <= self.capacity
            and request.kind in self.kinds
        )

    def histories(self, jobs: Sequence[Job], rows: int) -> Histories:
        """A row for each job. The others have one token, and so nothing to prefill."""
        prompts = np.zeros((rows, self.prompt_capacity), np.int32)
        tokens = np.full((rows, self.capacity), -1, np.int32)
        sizes = np.tile(np.array([[1], [0], [0]], np.int32), rows)
        for row, job in enumerate(jobs):
            prompt = job.request.prompt
            prompts[row, : len(prompt)], tokens[row, : len(job.drawn)] = prompt, job.drawn
            sizes[:, row] = len(prompt), job.request.max_new_tokens, len(job.drawn)
        return Histories(prompts, sizes[0], sizes[1], tokens, sizes[2])


def in_groups(items: Sequence[T], most: int) -> Iterator[tuple[Sequence[T], int]]:
    """Each group, and the rows to run it in: `most` or 1. So two programs serve, mostly full."""
    while items:
        rows = most if 2 * len(items) > most else 1
        yield items[:rows], rows
        items = items[rows:]
