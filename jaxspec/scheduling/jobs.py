"""Jobs: each is one sample of one request, from the queue to its completion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.types import AnyArray, KeyLike, PyTree
from jaxspec.decoding.options import Settings
from jaxspec.decoding.output import Generation, with_keys
from jaxspec.decoding.reading import RowReader, Snapshot, decode_text
from jaxspec.scheduling.kinds import Kind
from jaxspec.scheduling.requests import CheckedRequest
from jaxspec.text.streaming import TextStream
from jaxspec.text.tokenizer import TextDecoder

T = TypeVar("T")

JobId = tuple[int, int]
"""A request's index, and the number of one of its samples."""
ROWS_AT_ONCE = 16
"""The most jobs that one call prefills or starts."""


@dataclass(frozen=True)
class Completion:
    """One finished sample of one request.

    Attributes:
        index: The request's place in `prompts`, or what `Scheduler.add` returned for it.
        sample: Which of its `num_samples` this is.
        finish_reason: Why it ended.
        tokens: The new tokens, without an EOS.
        text: Their text; None without a tokenizer.
        output: Its log-probs, statistics and the rest, as a batch of one.
        error: Why the request was not run, if it was not; `output` is then None.
    """

    index: int
    sample: int
    finish_reason: FinishReason
    tokens: list[int] = field(default_factory=list)
    text: str | None = None
    output: Generation | None = field(default=None, repr=False)
    error: str | None = None


@dataclass(eq=False)
class Prefill:
    """What the samples of a request share: one row's cache and drafter state, once prefilled."""

    row: tuple[PyTree, PyTree] | None = None


class Job:
    """One sample of a request, with all that it needs to go on in any slot, on the host.

    Attributes:
        drawn: Its tokens so far, a final EOS included.
        output: Its row of the output, from when it last left a slot.
    """

    def __init__(
        self,
        job_id: JobId,
        request: CheckedRequest,
        prefill: Prefill,
        tokenizer: TextDecoder | None,
    ) -> None:
        self.index, self.sample = self.id = job_id
        self.request, self.prefill, self._tokenizer = request, prefill, tokenizer
        self.restart()

    def restart(self) -> None:
        """Forgets what it has drawn, and its prefill."""
        self.prefill.row = None
        self.drawn = np.zeros(0, np.int32)
        self.output: Generation | None = None
        self._reader: RowReader | None = None
        self._pieces: list[str] = []

    @property
    def cache_length(self) -> int:
        """How many tokens its cache holds between rounds: all but the last."""
        return len(self.request.prompt) + len(self.drawn) - 1

    def cache_tokens(self) -> np.ndarray:
        """The tokens that `cache_length` counts."""
        return np.concatenate([self.request.prompt, self.drawn])[:-1]

    def read(self, slot: int, snapshot: Snapshot, output: Generation) -> bool:
        """Reads the job's new tokens from `slot`, and tells whether it has finished."""
        reason, strings = int(snapshot.finish_reason[slot]), self.request.stop_strings
        count = int(snapshot.lengths[slot]) + (reason == FinishReason.EOS)
        self.drawn = snapshot.tokens[slot, :count].copy()
        if not (reason or strings):
            return False
        # Without stop strings, the text can wait until the device has work again.
        tokenizer = self._tokenizer if strings else None
        self._reader = self._reader or RowReader(slot, tokenizer, strings, self.request.prompt)
        self._reader.row = slot
        chunk = self._reader.read(snapshot, output)
        self._pieces.append(chunk.text or "")
        self.output = chunk.output
        return chunk.output is not None

    def completion(self, settings: Settings) -> Completion:
        """The result, once `read` has said that there is one."""
        assert self.output is not None
        tokens, text = self.output.to_lists()[0], None
        if self.request.stop_strings:
            text = "".join(self._pieces)
        elif self._tokenizer is not None:
            stream = TextStream(self._tokenizer, (), self.request.prompt)
            text, _ = decode_text(stream, tokens, is_last=True)
        output, reason = self.output, FinishReason(self.output.finish_reason[0])
        if self.request.kind.chain.takes_keys:
            keys = job_keys(self.request.key[None], np.array([self.sample]), settings)
            output = jax.tree.map(np.array, with_keys(output, keys))
        return Completion(self.index, self.sample, reason, tokens, text, output)


def job_keys(request_keys: KeyLike, samples: AnyArray, settings: Settings) -> KeyLike:
    """The keys that `generate` would give these samples of these requests."""
    if settings.num_samples == 1:
        return request_keys
    return draw_keys(request_keys, samples, Role.SAMPLE)


class Histories(NamedTuple):
    """Jobs as arrays: the fields of `Sequences` that the host knows."""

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
        """`rows` rows, the first for `jobs`. The rest have one token, so nothing to prefill."""
        prompts = np.zeros((rows, self.prompt_capacity), np.int32)
        tokens = np.full((rows, self.capacity), -1, np.int32)
        sizes = np.tile(np.array([[1], [0], [0]], np.int32), rows)
        for row, job in enumerate(jobs):
            prompt = job.request.prompt
            prompts[row, : len(prompt)], tokens[row, : len(job.drawn)] = prompt, job.drawn
            sizes[:, row] = len(prompt), job.request.max_new_tokens, len(job.drawn)
        return Histories(prompts, sizes[0], sizes[1], tokens, sizes[2])


def group_sizes(most: int) -> list[int]:
    """The batch sizes that `in_groups` gives."""
    return sorted({rows for count in range(most + 1) for _, rows in in_groups(range(count), most)})


def in_groups(items: Sequence[T], most: int) -> Iterator[tuple[Sequence[T], int]]:
    """Groups of `items`, each with its batch size: `most` or 1, so only two programs compile."""
    while items:
        rows = most if 2 * len(items) > most else 1
        yield items[:rows], rows
        items = items[rows:]
