"""Finds a marker, such as `</think>`, in text that comes as tokens."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxspec.grammar.automaton import distinct_rows
from jaxspec.grammar.spellings import TokenBytes, as_spellings
from jaxspec.text.tokenizer import PretrainedTokenizer

WHITE_SPACE = b" \t\n\r"
MAX_SPACES = 4
"""The most characters of white space between a marker and the constrained text."""
MAX_MARKER_BYTES = 64
NO_TEXT = b"\xfe"
"""Spells a token that has no text. UTF-8 never uses this byte."""


def as_marker(name: str, text: object) -> bytes:
    """The argument `name`, checked."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, such as '</think>'; got {text!r:.80}")
    if not 0 < len(text.encode()) <= MAX_MARKER_BYTES:
        raise ValueError(f"{name} must have from 1 to {MAX_MARKER_BYTES} bytes; got {text!r:.80}")
    return text.encode()


def token_texts(tokenizer: TokenBytes) -> tuple[bytes, ...]:
    """Each id's bytes, with the special tokens spelled out."""
    as_spellings(tokenizer)  # Checks the argument.
    texts = list(tokenizer if isinstance(tokenizer, Sequence) else tokenizer.token_bytes)
    if isinstance(tokenizer, PretrainedTokenizer):
        for token, text in tokenizer.special_tokens.items():
            texts[token] = text.encode()
    return tuple(text or NO_TEXT for text in texts)


def endings(marker: bytes) -> list[bytes]:
    """How a text can end: with none of the marker, with part of it, or with all and white space.

    A text's index in this list is its progress.
    """
    parts = [marker[:size] for size in range(len(marker))]
    return parts + [marker + b" " * count for count in range(MAX_SPACES + 1)]


@functools.lru_cache(maxsize=8)
def marker_tables(marker: bytes, texts: tuple[bytes, ...]) -> tuple[np.ndarray, np.ndarray]:
    """What tokens do to a text's progress. Those that do the same form a class.

    Returns:
        `[C, S]`: twice the progress after a token of each class, plus 1 if the marker was completed
        on the way. Then `[V]`: each token's class. Class 0 only sets the progress back to 0.
    """
    known, size = endings(marker), len(marker)

    def after(progress: int, byte: int) -> int:
        if progress >= size and byte in WHITE_SPACE:
            return min(progress + 1, size + MAX_SPACES)
        text = known[progress] + bytes([byte])
        return next(count for count in range(size, -1, -1) if text.endswith(marker[:count]))

    moves = np.array([[after(each, byte) for each in range(len(known))] for byte in range(256)])
    moves, texts = moves.astype(np.uint8), (NO_TEXT, *texts)
    joined, lengths = np.frombuffer(b"".join(texts), np.uint8), np.array([*map(len, texts)])
    starts = np.cumsum(lengths) - lengths
    progress = np.tile(np.arange(len(known), dtype=np.uint8), (len(texts), 1))
    completed, reading = np.zeros(progress.shape, bool), np.arange(len(texts))
    for offset in range(lengths.max()):
        reading = reading[lengths[reading] > offset]
        progress[reading] = moves[joined[starts[reading] + offset, None], progress[reading]]
        completed[reading] |= progress[reading] == size
    effects = 2 * progress + completed
    firsts, classes = distinct_rows(effects)
    return effects[firsts].astype(np.int16), classes[1:].astype(np.int16)
