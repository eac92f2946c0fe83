"""The rows that a drafter learns from. Each batch is read when it is needed."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxspec.core.checks import require
from jaxspec.core.model import Model
from jaxspec.core.types import TokenIds
from jaxspec.scheduling.many import generate_many
from jaxspec.scheduling.requests import Request
from jaxspec.training.guesses import Text
from jaxspec.training.passages import HELD_OUT_SHARE, as_ids

_ANSWERS_AT_ONCE = 32
_IDS_COUNTED_AT_ONCE = 2**22


@dataclass(frozen=True)
class Rows:
    """Passages, which may lie on disk.

    Attributes:
        tokens: `[R, T]`.
        spans: `[R, 2]`: the first token of each that the target drew, and the end. If None, all.
    """

    tokens: np.ndarray
    spans: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice) -> "Rows":
        return Rows(self.tokens[rows], None if self.spans is None else self.spans[rows])

    @property
    def num_counted(self) -> int:
        return self.tokens.size if self.spans is None else int(np.diff(self.spans).sum())

    def text(self, rows: np.ndarray) -> Text:
        tokens = self.tokens[rows].astype(np.int32)
        if self.spans is None:
            return Text(tokens, np.ones(tokens.shape, bool))
        following, (first, end) = 1 + np.arange(tokens.shape[1]), self.spans[rows].T[..., None]
        return Text(tokens, (following >= first) & (following < end))

    def frequencies(self, name: str, vocab_size: int) -> np.ndarray:
        """Of each id. It reads a few rows at a time, and checks them as the argument `name`."""
        counts, size = np.zeros(vocab_size, np.int64), _IDS_COUNTED_AT_ONCE // self.tokens.shape[1]
        for start in range(0, len(self), size or 1):
            ids = self.tokens[start : start + (size or 1)].ravel()
            if ((ids < 0) | (ids >= vocab_size)).any():
                bad = ids.max() if ids.max() >= vocab_size else ids.min()
                raise ValueError(f"{name} must be from 0 to {vocab_size - 1}; got {bad}")
            counts += np.bincount(ids.astype(np.int64), minlength=vocab_size)
        return counts


def split(rows: Rows) -> tuple[Rows, Rows]:
    """Those to train on, and the last tenth."""
    count = max(1, len(rows) // HELD_OUT_SHARE)
    return rows[:-count], rows[-count:]


def write_answers(
    target: Model, prompts: Sequence[TokenIds], length: int, seed: int, progress: bool | None
) -> Rows:
    """Each prompt and the target's answer at temperature 1, in up to `length` tokens."""
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Sequence | np.ndarray):
        raise TypeError(f"prompts must be a list of lists of ids; got {type(prompts).__name__}")
    if len(prompts) < 2:
        raise ValueError(f"prompts must be at least 2, as one is held out; got {len(prompts)}")
    ids = [as_ids(f"prompts[{index}]", prompt) for index, prompt in enumerate(prompts)]
    sizes = np.array([len(prompt) for prompt in ids])
    require("each prompt's length", sizes, lambda n: n < length, f"under passage_length, {length}")
    answers = generate_many(
        jax.random.key(seed),
        target,
        [Request(prompt, max_new_tokens=length - len(prompt)) for prompt in ids],
        max_new_tokens=length - int(sizes.min()),
        batch_size=min(len(ids), _ANSWERS_AT_ONCE),
        progress=progress,
    )
    tokens, ends = np.zeros((len(ids), length), np.int32), np.zeros_like(sizes)
    for done in answers:
        assert done.output is not None  # A bad request would have raised.
        row = [*ids[done.index], *done.output.to_lists(include_eos=True)[0]]
        tokens[done.index, : len(row)], ends[done.index] = row, len(row)
    return Rows(tokens, np.column_stack([sizes, ends]))
