"""The text that a drafter learns from: given ids or the target's own answers, in passages."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxspec.core.checks import require, setting
from jaxspec.core.model import Model
from jaxspec.core.types import TokenIds
from jaxspec.scheduling.many import generate_many
from jaxspec.scheduling.requests import Request
from jaxspec.training.trainer import TrainingBatch

HELD_OUT_SHARE = 10
"""One passage in so many is held out."""

_ANSWERS_AT_ONCE = 32
_IDS_READ_AT_ONCE = 2**22


@dataclass(frozen=True)
class Passages:
    """Rows of ids, all of one length. They may lie on disk, and are read when they are needed.

    Attributes:
        tokens: `[P, T]`.
        spans: `[P, 2]`: where the target's answer begins and ends in each row. Only that is learnt.
            If None, whole rows are.
    """

    tokens: np.ndarray
    spans: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | np.ndarray) -> "Passages":
        return Passages(self.tokens[rows], None if self.spans is None else self.spans[rows])

    @property
    def length(self) -> int:
        """The number of ids in a row."""
        return self.tokens.shape[1]

    @property
    def num_learnt(self) -> int:
        """The number of positions that are in the loss."""
        return self.tokens.size if self.spans is None else int(np.diff(self.spans).sum())

    def batch(self, rows: np.ndarray) -> TrainingBatch:
        tokens = self.tokens[rows].astype(np.int32)
        if self.spans is None:
            return TrainingBatch(tokens, np.ones(tokens.shape, bool))
        following, spans = 1 + np.arange(self.length), self.spans[rows]
        return TrainingBatch(tokens, (following >= spans[:, :1]) & (following < spans[:, 1:]))

    def batches(self, size: int) -> Iterator[TrainingBatch]:
        """Every passage once, in order. The last batch is filled with rows that are masked out."""
        for start in range(0, len(self), size):
            rows = np.arange(start, start + size)
            batch = self.batch(np.minimum(rows, len(self) - 1))
            yield batch._replace(mask=batch.mask & (rows < len(self))[:, None])

    def frequencies(self, name: str, vocab_size: int) -> np.ndarray:
        """How often each id occurs. One out of range is an error in the argument `name`."""
        counts = np.zeros(vocab_size, np.int64)
        for ids in self._chunks():
            if ((ids < 0) | (ids >= vocab_size)).any():
                bad = ids.max() if ids.max() >= vocab_size else ids.min()
                raise ValueError(f"{name} must be from 0 to {vocab_size - 1}; got {bad}")
            counts += np.bincount(ids.astype(np.int64), minlength=vocab_size)
        return counts

    def digest(self) -> str:
        """The SHA-256 of all ids and spans, whatever their dtype."""
        digest = hashlib.sha256()
        for numbers in self._chunks():
            digest.update(numbers.astype("<i4").tobytes())
        if self.spans is not None:
            digest.update(self.spans.astype("<i4").tobytes())
        return digest.hexdigest()

    def _chunks(self) -> Iterator[np.ndarray]:
        size = max(1, _IDS_READ_AT_ONCE // self.length)
        return (self.tokens[start : start + size].ravel() for start in range(0, len(self), size))


@dataclass(frozen=True)
class Text:
    """A trainer's text.

    Attributes:
        whole: All the passages of `tokens` or `prompts`.
        frequencies: Of each id in those.
        train: The passages to learn from.
        held_out: The passages to measure on.
    """

    whole: Passages
    frequencies: np.ndarray
    train: Passages
    held_out: Passages

    def describe(self) -> dict[str, object]:
        """What a stored run records of its text."""
        return {"text": self.whole.digest(), "train_passages": len(self.train)}


def read_text(
    target: Model,
    tokens: TokenIds | None,
    prompts: Sequence[TokenIds] | None,
    held_out: TokenIds | None,
    length: int,
    seed: int,
    progress: bool | None,
    most_answers: int | None = None,
) -> Text:
    """The arguments of `train_eagle`, as passages of `length`. All is checked before any answer.

    Args:
        most_answers: Of more prompts than this, the target answers only so many, chosen at random.
    """
    rest = None
    if held_out is not None:
        rest = _cut("held_out", held_out, length, at_least=1)
        rest.frequencies("held_out", target.vocab_size)  # Raises at an id out of range.
    fewest = 2 if rest is None else 1  # One passage to learn from, and one to hold out.
    if tokens is not None and prompts is None:
        whole = _cut("tokens", tokens, length, at_least=fewest)
    elif prompts is not None and tokens is None:
        ids = _as_prompts(prompts, length, at_least=fewest)
        chosen = np.sort(np.random.default_rng(seed).permutation(len(ids))[:most_answers])
        whole = write_answers(target, [ids[index] for index in chosen], length, seed, progress)
    else:
        got = "neither" if tokens is None else "both"
        raise ValueError(f"one of tokens and prompts must be given; got {got}")
    frequencies = whole.frequencies("tokens", target.vocab_size)
    if rest is not None:
        return Text(whole, frequencies, whole, rest)
    count = max(1, len(whole) // HELD_OUT_SHARE)
    return Text(whole, frequencies, whole[:-count], whole[-count:])


def write_answers(
    target: Model, prompts: Sequence[TokenIds], length: int, seed: int, progress: bool | None
) -> Passages:
    """Each prompt and the target's answer at temperature 1, in up to `length` tokens."""
    sizes = np.array([len(prompt) for prompt in prompts])
    answers = generate_many(
        jax.random.key(seed),
        target,
        [Request(prompt, max_new_tokens=length - len(prompt)) for prompt in prompts],
        max_new_tokens=length - int(sizes.min()),
        batch_size=min(len(prompts), _ANSWERS_AT_ONCE),
        progress=progress,
    )
    tokens, ends = np.zeros((len(prompts), length), np.int32), np.zeros_like(sizes)
    for done in answers:
        assert done.output is not None  # A bad request would have raised.
        row = [*prompts[done.index], *done.output.to_lists(include_eos=True)[0]]
        tokens[done.index, : len(row)], ends[done.index] = row, len(row)
    return Passages(tokens, np.column_stack([sizes, ends]))


def _cut(name: str, tokens: TokenIds, length: int, at_least: int) -> Passages:
    """Whole passages only: what is left over is dropped."""
    ids = _as_ids(name, tokens)
    if len(ids) < at_least * length:
        raise ValueError(
            f"{name} must hold at least {at_least * length} ids with passages of {length}; "
            f"got {len(ids)}. Give more text, or a smaller passage_length"
        )
    return Passages(ids[: len(ids) - len(ids) % length].reshape(-1, length))


def _as_prompts(prompts: Sequence[TokenIds], length: int, at_least: int) -> list[np.ndarray]:
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Sequence | np.ndarray):
        raise TypeError(f"prompts must be a list of lists of ids; got {type(prompts).__name__}")
    if len(prompts) < at_least:
        reason = ", as one is held out" if at_least > 1 else ""
        raise ValueError(f"prompts must be at least {at_least}{reason}; got {len(prompts)}")
    ids = [_as_ids(f"prompts[{index}]", prompt) for index, prompt in enumerate(prompts)]
    sizes = np.array([len(prompt) for prompt in ids])
    require("each prompt's length", sizes, lambda n: n < length, f"under passage_length, {length}")
    return ids


def _as_ids(name: str, tokens: TokenIds) -> np.ndarray:
    """One sequence. An array of integers is not copied, so it may lie on disk."""
    if isinstance(tokens, str | bytes):
        raise TypeError(f"{name} must be token ids; got text, which a tokenizer must encode")
    if isinstance(tokens, list | tuple) and tokens and np.ndim(tokens[0]):
        raise ValueError(f"{name} must be one sequence of ids; got several. Join them end to end")
    is_ready = isinstance(tokens, np.ndarray) and tokens.dtype.kind in "iu"
    ids = np.asarray(tokens if is_ready else setting(name, tokens, int))
    if ids.ndim != 1:
        raise ValueError(f"{name} must be one sequence of ids; got shape {ids.shape}")
    return ids
