"""The automaton over tokens. Tokens that lead from each state to the same one form a class."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxspec.grammar.automaton import Automaton, determinize, distinct_rows, in_utf8, predecessors
from jaxspec.grammar.regex import Regex, TooLargeError
from jaxspec.text.tokenizer import ByteTokenizer, PretrainedTokenizer

MAX_ENTRIES = 2**25
"""The most entries in the table of states by classes of tokens, of which each row holds a copy."""

BANNED, END = 0, 1
"""The classes of the tokens that no state allows, and of the EOS ids."""
MUST_END = -2
"""In `TokenAutomaton.forced`, marks the states at which only an EOS can follow."""

_TOO_MANY_ENTRIES = f"{MAX_ENTRIES} entries in its table of states by classes of tokens"

TokenBytes: TypeAlias = PretrainedTokenizer | ByteTokenizer | Sequence[bytes]


class Spellings:
    """The bytes of all tokens, in the forms that building an automaton needs.

    Attributes:
        ids: Each token by its bytes. Of two with the same bytes it has the later one, since
            byte-fallback tokens come first.
        text: All tokens' bytes in a row.
        starts: Where each token's bytes begin in `text`.
        lengths: How many bytes each token has. A token with none is never allowed.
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


class TokenAutomaton(NamedTuple):
    """State 0 is the start, and every move leads to a state from which the text can be finished.

    Attributes:
        moves: `[S, C]`: the state after a token of each class, or -1.
        classes: `[V]`: each token's class.
        forced: `[S]`: the longest token that spells only bytes that must come next, `MUST_END`,
            or -1.
    """

    moves: np.ndarray
    classes: np.ndarray
    forced: np.ndarray


def token_automaton(regex: Regex | Automaton, spellings: Spellings) -> TokenAutomaton:
    """The automaton of the sequences of tokens whose bytes `regex` matches in full."""
    automaton = in_utf8(determinize(regex))
    effects, of_token = _effects(automaton, spellings)
    used, of_token = np.unique(of_token, return_inverse=True)
    effects = effects[used]

    live = _can_finish(effects, automaton.may_end)
    if not live[0]:
        raise ValueError("the tokenizer cannot spell any text that the constraint allows")
    effects = np.where(live[effects], effects, -1)
    banned = np.full(len(automaton.moves), -1, np.int32)
    effects = np.vstack([banned, effects])
    firsts, places = distinct_rows(effects)
    end = np.where(automaton.may_end, np.arange(len(banned), dtype=np.int32), banned)
    moves = np.insert(effects[firsts], END, end, axis=0).T
    if moves.size > MAX_ENTRIES or moves.shape[1] > np.iinfo(np.int16).max:
        raise TooLargeError(_TOO_MANY_ENTRIES)
    classes = (places + (places >= END))[1 + of_token].astype(np.int16)
    must_end = automaton.may_end & (effects[firsts] < 0).all(axis=0)
    forced = np.where(must_end, MUST_END, _forced_tokens(automaton, spellings))
    return TokenAutomaton(moves, classes, forced)


def _effects(automaton: Automaton, spellings: Spellings) -> tuple[np.ndarray, np.ndarray]:
    """The distinct effects `[E, S]` of tokens, and the index of each token's effect.

    An effect is the state to which a token leads from each state. Tokens are read side by side, a
    byte at a time. Few prefixes differ in effect, so no table of all states by all tokens is made.
    """
    size, num_kinds = automaton.moves.shape
    after = np.ascontiguousarray(np.pad(automaton.moves, ((0, 1), (0, 0)), constant_values=-1).T)
    known = [np.full(size, -1, np.int32).tobytes(), np.arange(size, dtype=np.int32).tobytes()]
    numbers = {effect: index for index, effect in enumerate(known)}

    def extended(pair: int) -> int:
        before, kind = divmod(pair, num_kinds)
        effect = after[kind].take(np.frombuffer(known[before], np.int32)).tobytes()
        if numbers.setdefault(effect, len(known)) == len(known):
            known.append(effect)
            if len(known) * size > 2 * MAX_ENTRIES:  # Most prefixes are tokens too.
                raise TooLargeError(_TOO_MANY_ENTRIES)
        return numbers[effect]

    of_token = np.where(spellings.lengths > 0, 1, 0)
    reading = np.flatnonzero(of_token)
    for offset in range(spellings.longest):
        reading = reading[(spellings.lengths[reading] > offset) & (of_token[reading] > 0)]
        kinds = automaton.kinds[spellings.text[spellings.starts[reading] + offset]]
        pairs, places = np.unique(of_token[reading] * num_kinds + kinds, return_inverse=True)
        of_token[reading] = np.array([*map(extended, pairs.tolist())], int)[places]
    return np.frombuffer(b"".join(known), np.int32).reshape(-1, size), of_token


def _can_finish(effects: np.ndarray, may_end: np.ndarray) -> np.ndarray:
    """From which states tokens lead to an end. A vocabulary may lack some bytes."""
    sources = predecessors(np.ascontiguousarray(effects.T))
    live, waiting = may_end.copy(), np.flatnonzero(may_end).tolist()
    while waiting:
        found = [state for state in sources[waiting.pop()] if not live[state]]
        live[found] = True
        waiting += found
    return live


def _forced_tokens(automaton: Automaton, spellings: Spellings) -> np.ndarray:
    moves = automaton.moves[:, automaton.kinds]
    is_forced = (((moves >= 0).sum(axis=1) == 1) & ~automaton.may_end).tolist()
    bytes_, targets = moves.argmax(axis=1).tolist(), moves.max(axis=1).tolist()

    def first_token(state: int) -> int:
        text = bytearray()
        while is_forced[state] and len(text) < spellings.longest:
            text.append(bytes_[state])
            state = targets[state]
        return spellings.first_token(bytes(text))

    return np.array([first_token(state) for state in range(len(moves))], np.int32)
