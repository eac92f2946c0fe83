"""What each token of a vocabulary adds to a text."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from jaxspec.text.tokenizer import ByteTokenizer, PretrainedTokenizer

TokenBytes: TypeAlias = PretrainedTokenizer | ByteTokenizer | Sequence[bytes]


class Spellings:
    """The bytes of all tokens, in the forms that building an automaton needs.

    Attributes:
        ids: Each token by its bytes. Of two alike it has the later, as fallback bytes come first.
        text: All tokens' bytes in a row.
        starts: Where each token's are in `text`.
        lengths: How many each has. A token with none is never allowed.
    """

    def __init__(self, tokens: tuple[bytes, ...]) -> None:
        self.ids = {token: index for index, token in enumerate(tokens) if token}
        self.text = np.frombuffer(b"".join(tokens), np.uint8)
        self.lengths = np.array([len(token) for token in tokens])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.longest = int(self.lengths.max())

    def first_token(self, text: bytes) -> int:
        """The longest token that `text` begins with, or -1."""
        prefixes = (text[:size] for size in range(len(text), 0, -1))
        return next((self.ids[prefix] for prefix in prefixes if prefix in self.ids), -1)

    def can_spell(self, text: bytes) -> bool:
        """Whether any tokens join to give `text`."""
        ends = {0}
        for end in range(1, len(text) + 1):
            starts = range(end - 1, max(end - self.longest, 0) - 1, -1)
            if any(start in ends and text[start:end] in self.ids for start in starts):
                ends.add(end)
        return len(text) in ends


def as_spellings(tokenizer: TokenBytes) -> Spellings:
    """The argument `tokenizer`, checked."""
    tokens = getattr(tokenizer, "token_bytes", tokenizer)
    if not (isinstance(tokens, list | tuple) and set(map(type, tokens)) == {bytes}):
        raise TypeError(
            "tokenizer must come from load_tokenizer, or be a ByteTokenizer or a list of each "
            f"id's bytes; got {tokenizer!r:.80}"
        )
    return _spellings(tuple(tokens))


_spellings = functools.lru_cache(maxsize=4)(Spellings)
