"""The automaton of a regex, over classes of tokens that lead from each state to the same one."""

from typing import NamedTuple

import numpy as np

from jaxspec.grammar.byte_automaton import ByteAutomaton, byte_automaton, distinct_rows
from jaxspec.grammar.limits import MAX_ENTRIES, too_large
from jaxspec.grammar.spellings import Spellings

BANNED, END = 0, 1
"""The classes of the tokens that no state allows, and of the EOS ids."""

_TOO_MANY_ENTRIES = f"{MAX_ENTRIES} entries in its table of states by kinds of token"


class TokenAutomaton(NamedTuple):
    """State 0 is the start, and every move leads to a state from which the text can be finished.

    Attributes:
        moves: `[S, C]`: the state after a token of each class, or -1.
        classes: `[V]`: each token's class.
        forced: `[S]`: the longest token that spells only bytes that must come next, or -1.
    """

    moves: np.ndarray
    classes: np.ndarray
    forced: np.ndarray


def token_automaton(regex: str, spellings: Spellings) -> TokenAutomaton:
    """The automaton of the sequences of tokens whose bytes `regex` matches in full."""
    automaton = byte_automaton(regex)
    effects, of_token = _effects(automaton, spellings)
    used, of_token = np.unique(of_token, return_inverse=True)
    effects = effects[used]

    live = _can_finish(effects, automaton.may_end)
    if not live[0]:
        raise ValueError("the tokenizer cannot spell any text that the constraint allows")
    effects = np.where(live[effects], effects, -1)
    banned = np.full(len(automaton.moves), -1, np.int16)
    effects = np.vstack([banned, effects])
    firsts, places = distinct_rows(effects)
    end = np.where(automaton.may_end, np.arange(len(banned), dtype=np.int16), banned)
    moves = np.insert(effects[firsts], END, end, axis=0).T
    if moves.size > MAX_ENTRIES or moves.shape[1] > np.iinfo(np.int16).max:
        raise too_large(_TOO_MANY_ENTRIES)
    classes = (places + (places >= END))[1 + of_token].astype(np.int16)
    return TokenAutomaton(moves, classes, _forced_tokens(automaton, spellings))


def _effects(automaton: ByteAutomaton, spellings: Spellings) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ways `[E, S]` in which tokens lead from state to state, and each token's.

    Tokens are read side by side, a byte at a time. Few of their prefixes differ in effect, so this
    never makes a table of all states by all tokens.
    """
    size, num_kinds = automaton.moves.shape
    after = np.ascontiguousarray(np.pad(automaton.moves, ((0, 1), (0, 0)), constant_values=-1).T)
    known = [np.full(size, -1, np.int16).tobytes(), np.arange(size, dtype=np.int16).tobytes()]
    numbers = {effect: index for index, effect in enumerate(known)}

    def extended(pair: int) -> int:
        before, kind = divmod(pair, num_kinds)
        effect = after[kind].take(np.frombuffer(known[before], np.int16)).tobytes()
        if numbers.setdefault(effect, len(known)) == len(known):
            known.append(effect)
            if len(known) * size > 4 * MAX_ENTRIES:  # Most prefixes are tokens too.
                raise too_large(_TOO_MANY_ENTRIES)
        return numbers[effect]

    of_token = np.where(spellings.lengths > 0, 1, 0)
    reading = np.flatnonzero(of_token)
    for offset in range(spellings.longest):
        reading = reading[(spellings.lengths[reading] > offset) & (of_token[reading] > 0)]
        kinds = automaton.kinds[spellings.text[spellings.starts[reading] + offset]]
        pairs, places = np.unique(of_token[reading] * num_kinds + kinds, return_inverse=True)
        of_token[reading] = np.array([*map(extended, pairs.tolist())], int)[places]
    return np.frombuffer(b"".join(known), np.int16).reshape(-1, size), of_token


def _can_finish(effects: np.ndarray, may_end: np.ndarray) -> np.ndarray:
    """From which states tokens lead to an end. A vocabulary may lack some bytes."""
    sources: list[list[int]] = [[] for _ in may_end]
    for state, targets in enumerate(effects.T):
        for target in np.unique(targets[targets >= 0]).tolist():
            sources[target].append(state)
    live, waiting = may_end.copy(), np.flatnonzero(may_end).tolist()
    while waiting:
        found = [state for state in sources[waiting.pop()] if not live[state]]
        live[found] = True
        waiting += found
    return live


def _forced_tokens(automaton: ByteAutomaton, spellings: Spellings) -> np.ndarray:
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
