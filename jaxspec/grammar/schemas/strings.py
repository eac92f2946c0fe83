"""Writes the characters of a JSON string in bytes, with their escapes."""

import functools
import json

import numpy as np

from jaxspec.grammar.automaton import Automaton, determinize, in_utf8, union
from jaxspec.grammar.patterns import pattern_regex
from jaxspec.grammar.regex import literal

QUOTE, _BACKSLASH = b'"\\'
_ESCAPED = [*range(0x20), QUOTE, _BACKSLASH]
_HEX = "[0-9a-fA-F]"
# What may follow a backslash. Surrogates come in pairs.
_ANY_ESCAPE = (
    r'["\\/bfnrt]'
    rf"|u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
)


def string_moves(characters: Automaton, any_escape: bool) -> np.ndarray:
    """`[S, 256]`: the moves on bytes between the quotes. The states of `characters` come first.

    Characters are escaped as `json.dumps` does without `ensure_ascii`. With `any_escape`, a state
    that treats all characters alike has every other escape too.
    """
    in_bytes = in_utf8(characters)
    table = in_bytes.moves[:, in_bytes.kinds]
    size, blocks, entries = len(table), [table], dict[bytes, int]()
    all_alike = any_escape & (characters.moves == characters.moves[:, :1]).all(axis=1)
    for state, targets in enumerate(table[: len(characters.moves), _ESCAPED]):
        key = targets.tobytes() + all_alike[state].tobytes()
        if key not in entries and targets.max() >= 0:
            moves, count = _escapes(bool(all_alike[state]))
            states = np.concatenate([np.arange(size, size + count), targets, [-1]])
            blocks.append(states[moves])
            entries[key], size = size, size + count
        table[state, _ESCAPED] = -1
        table[state, _BACKSLASH] = entries.get(key, -1)
    return np.concatenate(blocks, dtype=np.int32)


@functools.cache
def _escapes(any_escape: bool) -> tuple[np.ndarray, int]:
    """The moves after a backslash, and their number of states, `n`.

    The target `n + i` means that the escape is complete, and stands for `_ESCAPED[i]`.
    """
    usual = (literal(json.dumps(chr(code))[2:-1]) for code in _ESCAPED)
    escapes = [*map(determinize, [pattern_regex(_ANY_ESCAPE)] if any_escape else usual)]
    automaton, matched = union(escapes, range(len(escapes)))
    inner = np.flatnonzero(automaton.may_end == 0)
    numbers = np.array(
        [len(inner) + min(matched[x], default=0) for x in automaton.may_end.tolist()] + [-1]
    )
    numbers[inner] = np.arange(len(inner))
    return numbers[automaton.moves[inner][:, automaton.kinds_of(np.arange(256))]], len(inner)
