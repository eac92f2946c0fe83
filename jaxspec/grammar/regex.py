"""Regular expressions as data, and the functions that combine them."""

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

MAX_STATES = 2**16 - 1
"""The most states of any automaton, so that they and -1 fit in 16 bits."""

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


def literal(text: str) -> Regex:
    """Matches `text` alone."""
    return sequence(*(((ord(each), ord(each)),) for each in text))


def sequence(*parts: Regex | str) -> Regex:
    """Matches the `parts` one after another. A string stands for itself."""
    regexes = (literal(part) if isinstance(part, str) else part for part in parts)
    return Graph([(index, regex, index + 1) for index, regex in enumerate(regexes)], [len(parts)])


def either(options: Iterable[Regex]) -> Regex:
    """Matches any of the `options`."""
    return Graph([(0, option, 1) for option in options], [1])


def repeated(regex: Regex, least: int = 0, most: int | None = None) -> Regex:
    """Matches `regex` from `least` to `most` times."""
    return separated([], regex, least, most, EMPTY)


def separated(
    firsts: Sequence[Regex], other: Regex, least: int, most: int | None, separator: Regex
) -> Regex:
    """From `least` to `most` items with `separator` between them: `firsts`, then `other` ones."""
    count = max(least, len(firsts) + 1) if most is None else most
    if count > MAX_STATES:
        raise TooLargeError(f"{MAX_STATES} states")
    # Item i leads from node 2i + 1 to node 2i + 2. Without `most`, the last one repeats.
    items = [*firsts, *[other] * count][:count]
    edges = [(2 * index, separator if index else EMPTY, 2 * index + 1) for index in range(count)]
    edges += [(2 * index + 1, item, 2 * index + 2) for index, item in enumerate(items)]
    if most is None:
        edges.append((2 * count, separator, 2 * count - 1))
    return Graph(edges, range(2 * least, 2 * count + 1, 2))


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
            f"the constraint is too large: it needs more than {self.args[0]}. Lower or drop its "
            r"bounds, such as maxLength, maxItems or {n,m}, and write [A-Za-z0-9_] for \w, which "
            "is all of Unicode's letters"
        )
