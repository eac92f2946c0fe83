"""Turns a `Pushdown` into a regex over characters, for the JSON that stands within a string."""

import functools
import itertools
from collections.abc import Iterable
from typing import TypeAlias

from jaxspec.grammar.automaton import explore
from jaxspec.grammar.pushdown import Call, Pushdown
from jaxspec.grammar.regex import END_SYMBOL, Graph, Regex

_REPEATS = 2  # How often one call site may be on the stack.
# For each length of UTF-8: the leading bytes, and the bits of theirs that are the character's.
_LEADS = (
    (range(0x80), 0x7F),
    (range(0xC2, 0xE0), 0x1F),
    (range(0xE0, 0xF0), 0xF),
    (range(0xF0, 0xF5), 7),
)

_Stack: TypeAlias = tuple[tuple[int, int], ...]  # Sites and last a state, each with its count.


def unrolled(automaton: Pushdown) -> Regex:
    """Matches the texts of `automaton` in which no call is nested in itself too often."""
    rows, kinds = automaton.moves.tolist(), automaton.kinds.tolist()

    def enter(stack: _Stack, state: int, kind: int) -> _Stack | None:
        if (
            state < 0
            or (count := stack[-1][1] + int(automaton.ticks[state])) > automaton.limits[state]
        ):
            return None
        below, action = stack[:-1], automaton.actions.get(state)
        if action is None:
            return (*below, (state, count))
        if isinstance(action, Call):
            if sum(site == action.site for site, _ in below) >= _REPEATS:
                return None
            return enter((*below, (action.site, count), (-1, 0)), action.entry, kind)
        state = automaton.returns[below[-1][0]][action.outcome]
        return enter(below, rows[state][kind] if action.unreads else state, kind)

    def successors(stack: _Stack) -> Iterable[tuple[list[int], _Stack]]:
        afters = (enter(stack, state, kind) for kind, state in enumerate(rows[stack[-1][0]]))
        return (([kind], after) for kind, after in enumerate(afters) if after)

    table, _ = explore(((0, 0),), successors, len(rows[0]))
    moves = table[:, kinds[:256]].tolist()

    @functools.cache
    def ranges(state: int, remaining: int) -> list[tuple[int, int, int]]:
        """The values of the `remaining` bytes of a character, as ranges with their targets."""
        if state < 0 or not remaining:
            return [(0, 0, state)] * (state >= 0)
        return spread(enumerate(moves[state][0x80:0xC0]), remaining - 1)

    def spread(heads: Iterable[tuple[int, int]], remaining: int) -> list[tuple[int, int, int]]:
        found: list[tuple[int, int, int]] = []
        for bits, state in heads:
            for first, last, target in ranges(state, remaining):
                first, last = first + (bits << 6 * remaining), last + (bits << 6 * remaining)
                if found and found[-1][1:] == (first - 1, target):
                    first = found.pop()[0]
                found.append((first, last, target))
        return found

    edges = [
        (state, ((first, last),), target)
        for (state, row), (remaining, (leads, mask)) in itertools.product(
            enumerate(moves), enumerate(_LEADS)
        )
        for first, last, target in spread(((byte & mask, row[byte]) for byte in leads), remaining)
    ]
    return Graph(edges, [state for state, row in enumerate(table) if row[kinds[END_SYMBOL]] >= 0])
