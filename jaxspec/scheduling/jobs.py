"""Jobs: each is one sample of one request, from the queue to its completion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.keys import Role, draw_keys, key_words
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.types import AnyArray, KeyLike, PyTree
from jaxspec.decoding.options import Settings
from jaxspec.decoding.output import Completion, Generation, Stats, with_keys
from jaxspec.decoding.reading import RowReader, Snapshot, decode_text
from jaxspec.scheduling.kinds import Kind
from jaxspec.scheduling.requests import CheckedRequest, PreviousTurn, RolloutSettings, records_of
from jaxspec.text.streaming import TextStream
from jaxspec.text.tokenizer import TextDecoder

T = TypeVar("T")

JobId = tuple[int, int]
"""A request's index, and the number of one of its samples."""
ROWS_AT_ONCE = 16
"""The most jobs that one call prefills or starts."""


def as_previous_turn(after: Completion) -> PreviousTurn:
    """The argument `after`, checked."""
    is_valid = after.finish_reason != FinishReason.INVALID
    if not is_valid or after.output is None or after._rollout is None:
        raise ValueError(
            "after must be a completion that ran to a valid end; "
            f"got one whose finish_reason is {after.finish_reason.name}"
        )
    return PreviousTurn(after.sample, after.output, after.versions, after._rollout)


@dataclass(eq=False)
class Prefill:
    """What the samples of a prompt share: one row's cache and drafter state, once prefilled."""

    row: tuple[PyTree, PyTree] | None = None


class Job:
    """One sample of a request, with all that it needs to go on in any slot, on the host.

    Attributes:
        drawn: Its tokens after the prompt, a final EOS and those of earlier turns included.
        output: Its row of the output, from when it last left a slot or its turn began.
    """

    def __init__(
        self,
        blank: Completion,
        request: CheckedRequest,
        prefill: Prefill,
        tokenizer: TextDecoder | None,
    ) -> None:
        """`blank` is its completion so far, which says whose it is."""
        self.index, self.sample = self.id = blank.index, blank.sample
        self.request, self.prefill, self._tokenizer = request, prefill, tokenizer
        self._blank = blank
        self._start = len(request.turn_start.tokens) if request.turn_start else 0
        self.restart()

    def restart(self) -> None:
        """Forgets what it has drawn in this turn, and its prefill."""
        start, self.prefill.row = self.request.turn_start, None
        self.drawn = start.tokens if start else np.zeros(0, np.int32)
        self.output: Generation | None = start.output if start else None
        self._versions = list(start.versions) if start else []
        self._reader: RowReader | None = None
        self._decoding: tuple[TextStream, int] | None = None
        self._text = ""

    @property
    def has_begun(self) -> bool:
        """Whether it has drawn a token in this turn."""
        return len(self.drawn) > self._start

    @property
    def is_invalid(self) -> bool:
        """Whether it has ended with the reason `INVALID`."""
        return self.output is not None and int(self.output.finish_reason[0]) == FinishReason.INVALID

    @property
    def key_split(self) -> int:
        """The number by which its key is derived from its request's; -1 if it is the same."""
        return self.sample if self.request.splits_key else -1

    @property
    def cache_length(self) -> int:
        """How many tokens its cache holds between rounds: all but the last."""
        return len(self.request.prompt) + len(self.drawn) - 1

    def cache_tokens(self) -> np.ndarray:
        """The tokens that `cache_length` counts."""
        return np.concatenate([self.request.prompt, self.drawn])[:-1]

    def is_prefilled_like(self, request: CheckedRequest) -> bool:
        """Whether its prefill would also serve the samples of `request`."""
        own = self.request
        are_fresh = not (len(self.drawn) or own.turn_start or request.turn_start)
        is_alike = own.drafter is request.drafter and np.array_equal(own.prompt, request.prompt)
        return are_fresh and is_alike

    def read(self, slot: int, snapshot: Snapshot, output: Generation, version: int) -> bool:
        """Reads from `slot` what the weights of `version` drew, and tells whether it has ended."""
        reason, strings = int(snapshot.finish_reason[slot]), self.request.stop_strings
        count = int(snapshot.lengths[slot]) + (reason == FinishReason.EOS)
        self._versions += [version] * (count - len(self.drawn))
        self.drawn = snapshot.tokens[slot, :count].copy()
        if not (reason or strings):
            return False
        if self._reader is None:
            # Without stop strings, the text can wait until the device has work again.
            self._reader = RowReader(0, self._new_stream() if strings else None)
            if self.request.turn_start:
                self._reader.skip(Snapshot.of(self.request.turn_start.output))
        self._reader.row = slot
        chunk = self._reader.read(snapshot, output)
        self._text += chunk.text or ""
        self.output = chunk.output
        return chunk.output is not None

    def progress(self) -> list[PyTree]:
        """What `read` has found, as plain data for another process."""
        output = self.output and vars(self.output) | {"stats": vars(self.output.stats)}
        return [self.drawn, self._versions, self._text, output]

    def follow(self, progress: list[PyTree]) -> None:
        """Takes on the `progress` of the same job in the process that runs it."""
        self.drawn, self._versions, text, output = progress
        if self.request.stop_strings:
            self._text = text
        if output:
            output = jax.tree.map(np.array, output)
            self.output = Generation(**output | {"stats": Stats(**output["stats"])})

    def so_far(self) -> Completion:
        """What it has drawn, while `read` has not said that it has ended."""
        tokens = self.drawn[self._start :].tolist()
        text = self._text_of(tokens, is_last=False)
        return replace(self._blank, tokens=tokens, text=text, versions=list(self._versions))

    def completion(self, settings: Settings) -> Completion:
        """The result, once `read` has said that there is one."""
        assert self.output is not None
        output, request = self.output, self.request
        tokens = output.to_lists()[0][self._start :]
        if request.kind.chain.takes_keys:
            keys = job_keys(request.key[None], np.array([self.key_split]))
            output = jax.tree.map(np.array, with_keys(output, keys))
        return replace(
            self._blank,
            finish_reason=FinishReason(output.finish_reason[0]),
            tokens=tokens,
            text=self._text_of(tokens, is_last=True),
            output=output,
            versions=self._versions[: output.num_drawn[0]],
            _rollout=RolloutSettings(
                request.own, request.key, request.splits_key, request.replica, records_of(settings)
            ),
        )

    def _text_of(self, tokens: list[int], is_last: bool) -> str | None:
        """The text of this turn's `tokens`. It decodes only those that it has not seen."""
        if self._tokenizer is None:
            return None
        if self.request.stop_strings:
            return self._text
        # Taken out meanwhile, so that after Ctrl-C it starts again.
        decoding, self._decoding = self._decoding, None
        stream, count = decoding or (self._new_stream(), 0)
        self._text = (self._text if count else "") + decode_text(stream, tokens[count:], is_last)[0]
        self._decoding = None if is_last else (stream, len(tokens))
        return self._text

    def _new_stream(self) -> TextStream:
        assert self._tokenizer is not None
        request = self.request
        before = np.concatenate([request.prompt, self.drawn[: self._start]])
        include = request.include_stop_string
        return TextStream(
            self._tokenizer, request.stop_strings, before, include_stop_string=include
        )


def job_keys(request_keys: KeyLike, splits: AnyArray) -> KeyLike:
    """The keys that `generate` would give the jobs that have these `key_split`s."""
    derived = key_words(draw_keys(request_keys, jnp.maximum(splits, 0), Role.SAMPLE))
    return jnp.where(splits[:, None] < 0, request_keys, derived)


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
