"""Regular expressions as data, and the functions that combine them."""

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

MAX_STATES = 2**16 - 1
"""The most states of any finite automaton."""
NO_LIMIT = 2**30
"""Stands for a count that has no bound. No row is this long."""

Characters: TypeAlias = tuple[tuple[int, int], ...]
"""Ranges of code points, each with both of its ends. As a regex, any one of them."""


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Matches the texts along the paths from node 0 to one of `ends`.

    Attributes:
        edges: Each has the node it leaves, the regex it matches, and the node it enters.
        ends: The nodes at which a match may end.
    """

    edges: Sequence[tuple[int, "Characters | Graph", int]]
    ends: Collection[int]


Regex: TypeAlias = Characters | Graph

EMPTY = Graph([], [0])
"""Matches the empty text."""
NOTHING = Graph([], [])
"""Matches no text."""
ANY_CHARACTER: Characters = ((0, sys.maxunicode),)
ANY_TEXT = Graph([(0, ANY_CHARACTER, 0)], [0])

# A constraint as a whole is a regex over symbols, not characters. The first 256 are the bytes.
END_SYMBOL, FIRST_SPECIAL, FIRST_VALUE = 256, 257, 2**20
ANY_BYTE: Characters = ((0, 255),)


def special(token: int) -> Characters:
    """The symbol of a token that has no bytes."""
    return ((FIRST_SPECIAL + token, FIRST_SPECIAL + token),)


def value(index: int) -> Characters:
    """The symbol that stands for the whole text of one of `token_automaton`'s `values`."""
    return ((FIRST_VALUE + index, FIRST_VALUE + index),)


def literal(text: str | bytes) -> Regex:
    """Matches `text` alone."""
    codes = map(ord, text) if isinstance(text, str) else text
    return sequence(*(((code, code),) for code in codes))


def sequence(*parts: Regex | str | bytes) -> Regex:
    """Matches the `parts` one after another. Text stands for itself."""
    regexes = (literal(part) if isinstance(part, str | bytes) else part for part in parts)
    return Graph([(index, regex, index + 1) for index, regex in enumerate(regexes)], [len(parts)])


def either(options: Iterable[Regex]) -> Regex:
    """Matches any of the `options`."""
    return Graph([(0, option, 1) for option in options], [1])


def repeated(regex: Regex, least: int = 0, most: int | None = None) -> Regex:
    """Matches `regex` from `least` to `most` times."""
    count = max(least, 1) if most is None else most
    if count > MAX_STATES:
        raise TooLargeError(f"{MAX_STATES} states")
    edges = [(index, regex, index + 1) for index in range(count)]
    if most is None:  # The last one repeats.
        edges.append((count, EMPTY, count - 1))
    return Graph(edges, range(least, count + 1))


def not_before(text: str) -> Regex:
    """Matches what begins with `text`, or has a greater digit where it first differs from it."""
    edges = [(index, literal(each), index + 1) for index, each in enumerate(text)]
    for index, each in enumerate(text):
        if "0" <= each < "9":
            edges.append((index, ((ord(each) + 1, ord("9")),), len(text)))
    return sequence(Graph(edges, [len(text)]), ANY_TEXT)


class TooLargeError(ValueError):
    """A constraint is too large. The argument is the limit that it passes."""

    def __str__(self) -> str:
        return (
            f"the constraint is too large: it needs more than {self.args[0]}. Use fewer "
            "alternatives or strict_order=True, lower its counts, such as {n,m}, or write "
            r"[A-Za-z0-9_] for \w"
        )
