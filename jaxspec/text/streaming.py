"""Turns tokens into text as they come."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import SupportsInt, cast

from jaxspec.core.checks import flag
from jaxspec.core.protocols import implements
from jaxspec.core.types import TokenIds
from jaxspec.text.tokenizer import HasSpecialTokens, TextDecoder

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_HELD_BACK = 3
"""An unfinished character has up to three bytes, and some tokenizers mark each."""
_LONGEST_CONTEXT = 16


class TextStream:
    """Decodes one sequence a token at a time, never splitting a character.

    Args:
        tokenizer: Anything with `decode(ids) -> str`.
        stop_strings: The text ends with the first of these to be complete, however it is split
            into tokens. The prompt's text is not searched. One may spell out special tokens,
            which still add nothing to the text.
        prompt: The ids before the first token. Some tokenizers drop a leading space without them.
        include_stop_string: If false, the text ends before the stop string. Text that may be the
            start of one is then held back until that is decided.

    Attributes:
        stopped: Whether a stop string has been found. Later tokens are ignored.

    Examples:
        >>> from jaxspec import ByteTokenizer
        >>> text = TextStream(ByteTokenizer())
        >>> [text.push(byte) for byte in "€".encode()]
        ['', '', '€']
    """

    def __init__(
        self,
        tokenizer: TextDecoder,
        stop_strings: str | Sequence[str] = (),
        prompt: TokenIds = (),
        *,
        include_stop_string: bool = True,
    ) -> None:
        strings = as_stop_strings(stop_strings, tokenizer)
        if not callable(getattr(tokenizer, "decode", None)):
            raise TypeError(f"tokenizer must have decode(ids); got {type(tokenizer).__name__}")
        self.stopped = False
        self._recent_tokens = _RecentTokens(
            cast(Callable[[list[int]], str], tokenizer.decode), prompt
        )
        special = tokenizer.special_tokens if implements(tokenizer, HasSpecialTokens) else None
        self._special: Mapping[int, str] = special if isinstance(special, Mapping) else {}
        # Special tokens are searched only for stop strings that spell a whole one. Otherwise "end"
        # would match "<|im_end|>".
        spelled = [each for each in strings if any(x in each for x in self._special.values())]
        self._in_text, self._with_special = _StringSearch(strings), _StringSearch(spelled)
        self._held, self._left_out = "", []
        if not flag("include_stop_string", include_stop_string):
            self._left_out = [*strings, *map(self._as_decoded, spelled)]

    def push(self, token: SupportsInt) -> str:
        """The text that this token completes."""
        if self.stopped:
            return ""
        piece = self._until_stop(self._recent_tokens.push(int(token)))
        if not self.stopped and self._with_special.end_in(self._special.get(int(token), "")):
            piece += self._until_stop(self._recent_tokens.flush())
            self.stopped = True
        return self._release(piece, is_last=self.stopped)

    def flush(self) -> str:
        """What is held back at the end, with U+FFFD for a character that was never completed."""
        if self.stopped:
            return ""
        return self._release(self._until_stop(self._recent_tokens.flush()), is_last=True)

    def _release(self, piece: str, is_last: bool) -> str:
        """The held text and `piece`, up to where a stop string that is left out may begin."""
        text, self._held = self._held + piece, ""
        if is_last and self._left_out:
            found = self._in_text.found, self._as_decoded(self._with_special.found)
            return min((text.removesuffix(each) for each in found), key=len)
        starts = (i for x in self._left_out for i in range(len(text)) if x.startswith(text[i:]))
        start = min(starts, default=len(text))
        self._held = text[start:]
        return text[:start]

    def _as_decoded(self, string: str) -> str:
        """`string` without the special tokens that it spells."""
        spelled = (re.escape(each) for each in self._special.values() if each in string)
        return re.sub("|".join(spelled), "", string)

    def _until_stop(self, piece: str) -> str:
        ends = {self._in_text.end_in(piece), self._with_special.end_in(piece)}
        end = min((end for end in ends if end is not None), default=None)
        self.stopped = end is not None
        return piece[:end]


class _RecentTokens:
    """The last few tokens, since a token's text can depend on those before it.

    The `DecodeStream` of `tokenizers` will not do. It is quadratic on runs of special tokens and
    of stray bytes, raises on a stray byte after a character of byte tokens, and cannot be flushed.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: TokenIds) -> None:
        self._decode = decode
        latest = (int(token) for token in prompt[::-1])
        self._keep_context((token for token in latest if not self._is_textless(token, [])), 0)

    def push(self, token: int) -> str:
        text = self._decode([*self._ids, token])
        if text == self._text and self._is_textless(token, self._ids):
            return ""
        self._ids.append(token)
        if self._changes_sent_text(token, text):  # Then decode the new tokens on their own.
            self._ids, self._sent, self._context = self._ids[self._context :], "", 0
            text = self._decode(self._ids)
        self._text = text
        return self._take(min(len(text) - len(text.rstrip(_INCOMPLETE)), _MAX_HELD_BACK))

    def flush(self) -> str:
        return self._take(0)

    def _take(self, held: int) -> str:
        """The text that has not been sent, except for the last `held` characters."""
        # The prompt may have ended within a character that is now complete.
        sent = self._sent if self._text.startswith(self._sent) else self._sent.rstrip(_INCOMPLETE)
        piece = self._text[len(sent) : len(self._text) - held]
        if piece:
            self._keep_context(reversed(self._ids), held)
        return piece

    def _keep_context(self, latest_first: Iterable[int], held: int) -> None:
        """Keeps the fewest tokens that spell whole characters, or else a fixed number."""
        self._ids, self._text = [], ""
        for token in itertools.islice(latest_first, _LONGEST_CONTEXT):
            self._ids = [token, *self._ids]
            self._text = self._decode(self._ids)
            if self._text and not held and _INCOMPLETE not in self._text:
                break
        self._sent, self._context = self._text[: len(self._text) - held], len(self._ids)

    def _changes_sent_text(self, token: int, text: str) -> bool:
        """In `tokenizers`, one unfinished character turns all the bytes before it into U+FFFD."""
        more = text.count(_INCOMPLETE) - self._text.count(_INCOMPLETE)
        is_spreading = more > 1 and more > self._decode([token]).count(_INCOMPLETE)
        return is_spreading or not text.startswith(self._sent.rstrip(_INCOMPLETE))

    def _is_textless(self, token: int, around: list[int]) -> bool:
        """Whether `token` never adds text, unlike a stripped space or a byte of a character."""
        run = [token] * (_MAX_HELD_BACK + 1)
        return self._decode(around + run + around) == self._decode(around + around)


class _StringSearch:
    """Looks for strings in a text that comes in pieces.

    Attributes:
        found: The first to be complete, and the longest on a tie; empty until there is one.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._recent, self.found = sorted(strings, key=len, reverse=True), "", ""

    def end_in(self, piece: str) -> int | None:
        """How much of the next piece it takes to complete a string, if it does."""
        if not self._strings:
            return None
        before, text = len(self._recent), self._recent + piece
        self._recent = text[-max(map(len, self._strings)) :]
        ends = {x: text.index(x) + len(x) - before for x in self._strings if x in text}
        self.found = min(ends, key=ends.__getitem__, default=self.found)
        return ends.get(self.found)


def as_stop_strings(value: object, tokenizer: TextDecoder | None) -> tuple[str, ...]:
    """The argument `stop_strings`, checked."""
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise TypeError(f"stop_strings must be a string or a list of strings; got {value!r}")
    if "" in strings:
        raise ValueError(f"stop_strings must not be empty strings; got {value!r}")
    if strings and tokenizer is None:
        raise ValueError("tokenizer must be given with stop_strings; got None")
    return tuple(strings)
