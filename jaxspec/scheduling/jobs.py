"""One sample of one request, from the queue to its completion."""

from dataclasses import dataclass, field

import numpy as np

from jaxspec.core.sequences import FinishReason
from jaxspec.core.types import PyTree
from jaxspec.decoding.output import Generation
from jaxspec.decoding.reading import RowReader, Snapshot, decode_text
from jaxspec.scheduling.requests import CheckedRequest
from jaxspec.text.streaming import TextStream
from jaxspec.text.tokenizer import TextDecoder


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
    """Holds one row's cache and drafter's state, for the samples of a request to share."""

    memory: tuple[PyTree, PyTree] | None = None


class Job:
    """It keeps on the host all that it needs to go on in any slot, or to start again.

    Attributes:
        drawn: Its tokens so far, a final EOS included.
        output: Its row of the output, from when it last left a slot.
    """

    def __init__(
        self,
        place: tuple[int, int],
        request: CheckedRequest,
        prefill: Prefill,
        tokenizer: TextDecoder | None,
    ) -> None:
        self.index, self.sample = place
        self.request, self.prefill, self._tokenizer = request, prefill, tokenizer
        self.restart()

    def __lt__(self, other: "Job") -> bool:
        return (self.index, self.sample) < (other.index, other.sample)

    def restart(self) -> None:
        """Forgets what it has drawn."""
        self.drawn = np.zeros(0, np.int32)
        self.output: Generation | None = None
        self._reader: RowReader | None = None
        self._pieces: list[str] = []

    @property
    def known(self) -> int:
        """How many tokens its cache holds between rounds: all but the last."""
        return len(self.request.prompt) + len(self.drawn) - 1

    def known_tokens(self) -> list[int]:
        """Those that `known` counts."""
        return np.concatenate([self.request.prompt, self.drawn])[:-1].tolist()

    def read(self, slot: int, snapshot: Snapshot, output: Generation) -> bool:
        """Takes in the rounds that ran, and tells whether they ended it."""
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

    def completion(self) -> Completion:
        """The result, once `read` has said that there is one."""
        assert self.output is not None
        tokens, text = self.output.to_lists()[0], None
        if self.request.stop_strings:
            text = "".join(self._pieces)
        elif self._tokenizer is not None:
            stream = TextStream(self._tokenizer, (), self.request.prompt)
            text, _ = decode_text(stream, tokens, is_last=True)
        reason = FinishReason(self.output.finish_reason[0])
        return Completion(self.index, self.sample, reason, tokens, text, self.output)
