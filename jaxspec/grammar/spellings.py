"""A tokenizer's vocabulary, prepared once for all the automata that are built over it."""

import functools
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from jaxspec.grammar.regex import END_SYMBOL, FIRST_SPECIAL, FIRST_VALUE
from jaxspec.text.tokenizer import ByteTokenizer, PretrainedTokenizer

TokenBytes: TypeAlias = PretrainedTokenizer | ByteTokenizer | Sequence[bytes]

_AFTER_A_VALUE = re.compile(rb'(?<=["\]}])|(?=[,\]}])')


class Spellings:
    """The trie of the tokens' symbols. Its nodes are numbered level by level, from the root, 0.

    A token with no bytes has one symbol of its own. One more token follows the tokenizer's, and
    spells `END_SYMBOL`.

    Attributes:
        ids: Each token by its bytes. Of two with the same bytes it has the later one, since
            byte-fallback tokens come first.
        nodes: Each token's node.
        tokens: Each node's token, chosen as in `ids`, or -1.
        parents: Each node's parent.
        symbols: The symbol that leads to each node.
        children: Each node's first child. Those of the next node follow its last.
        levels: The nodes at each depth from 1 on.
        tails: What may be left of a token after a JSON value has ended within it.
    """

    def __init__(self, tokens: tuple[bytes, ...]) -> None:
        self.ids = {token: index for index, token in enumerate(tokens) if token}
        text = np.frombuffer(b"".join(token or b"\0" for token in tokens) + b"\0", np.uint8)
        sizes = np.array([*map(len, tokens), 0])
        lengths, text = np.maximum(sizes, 1), text.astype(int)
        starts = np.cumsum(lengths) - lengths
        text[starts[sizes == 0]] = FIRST_SPECIAL + np.flatnonzero(sizes == 0)
        text[-1] = END_SYMBOL

        self.nodes, self.levels = np.zeros(len(lengths), int), list[slice]()
        keys, size, reading = [np.array([-1])], 1, np.arange(len(lengths))
        for offset in range(lengths.max()):
            reading = reading[lengths[reading] > offset]
            edges = self.nodes[reading] * FIRST_VALUE + text[starts[reading] + offset]
            level, places = np.unique(edges, return_inverse=True)
            self.nodes[reading] = size + places
            self.levels.append(slice(size, size := size + len(level)))
            keys.append(level)
        self._keys = np.concatenate(keys)
        self.parents, self.symbols = np.divmod(self._keys, FIRST_VALUE)
        self.children = np.searchsorted(self.parents, np.arange(size + 1))
        self.tokens = np.full(size, -1)
        np.maximum.at(self.tokens, self.nodes, np.arange(len(lengths)))
        self.tails = sorted({x[m.end() :] for x in tokens for m in _AFTER_A_VALUE.finditer(x)})

    def child(self, nodes: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """The child of each of the `nodes` by its symbol, or -1."""
        keys = nodes * FIRST_VALUE + symbols
        found = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[found] == keys, found, -1)

    def can_spell(self, text: bytes) -> bool:
        """Whether any tokens join to give `text`."""
        ends = {0}
        for end in range(1, len(text) + 1):
            starts = range(end - 1, max(end - len(self.levels), 0) - 1, -1)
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
