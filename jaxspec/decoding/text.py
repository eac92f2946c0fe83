"""Turns tokens into text as they come."""

from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Decodes one sequence a token at a time, never splitting a character.

    >>> from jaxspec import ByteTokenizer
    >>> text = TextStream(ByteTokenizer())
    >>> [text.push(byte) for byte in "€".encode()]
    ['', '', '€']

    Args:
        tokenizer: Anything with `decode(ids) -> str`.
        stop_strings: The text ends with the first of these to be complete, however it is split
            into tokens. The prompt's text is not searched.
        prompt: The ids before the first token. Some tokenizers drop a leading space without them.

    Attributes:
        stopped: Whether a stop string has been found. Later tokens are ignored.
    """

    def __init__(self, tokenizer: Any, stop_strings: Any = (), prompt: Any = ()) -> None:
        self._stop_strings = as_stop_strings(stop_strings, tokenizer)
        if not callable(getattr(tokenizer, "decode", None)):
            raise TypeError(f"tokenizer must have decode(ids); got {type(tokenizer).__name__}")
        self.stopped = False
        self._decode = tokenizer.decode
        self._recent_text = ""
        # A token's text can depend on those before it, so the window opens with some whose text
        # is already out. The first `_settled` tokens end on a whole character.
        self._window = [int(token) for token in prompt[-1:]]
        if _INCOMPLETE in self._decode(self._window):
            self._window = []
        self._settled, self._sent = len(self._window), len(self._decode(self._window))

    def push(self, token: Any) -> str:
        """The text that this token completes."""
        if self.stopped:
            return ""
        self._window.append(int(token))
        decoded = self._decode(self._window)
        whole = decoded.rstrip(_INCOMPLETE)
        piece = whole[self._sent :]
        self._sent += len(piece)
        if piece and whole == decoded:
            del self._window[: self._settled]
            self._settled, self._sent = len(self._window), len(self._decode(self._window))
        return self._until_stop(piece)

    def flush(self) -> str:
        """What is held back at the end: U+FFFD for a character that was never completed."""
        piece = "" if self.stopped else self._decode(self._window)[self._sent :]
        self._sent += len(piece)
        return self._until_stop(piece)

    def _until_stop(self, piece: str) -> str:
        if not self._stop_strings:
            return piece
        text = self._recent_text + piece
        ends = [text.index(string) + len(string) for string in self._stop_strings if string in text]
        if ends:
            self.stopped = True
            return text[len(self._recent_text) : min(ends)]
        self._recent_text = text[-max(map(len, self._stop_strings)) :]
        return piece


def as_stop_strings(value: Any, tokenizer: Any) -> tuple[str, ...]:
    """The argument `stop_strings`, checked."""
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise TypeError(f"stop_strings must be a string or a list of strings; got {value!r}")
    if "" in strings:
        raise ValueError(f"stop_strings must not be empty strings; got {value!r}")
    if strings and tokenizer is None:
        raise ValueError("tokenizer must be given with stop_strings; got None")
    return tuple(strings)
