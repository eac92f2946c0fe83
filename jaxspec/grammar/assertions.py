"""Lookarounds, `\\b` and inner anchors, which restrict the text on either side of a place."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxspec.grammar.automaton import (
    MAX_STEPS,
    Automaton,
    as_graph,
    determinize,
    distinct_rows,
    explore,
)
from jaxspec.grammar.budget import spend
from jaxspec.grammar.regex import Characters, Regex, TooLargeError

FIRST_MARK, MAX_MARKS = 0xD800, 0x800
"""Surrogates are in no text, so in a regex they can mark the places of assertions."""

# The regex's state, the state of each `behind`, and each `ahead` that has begun, with its state.
_Thread: TypeAlias = tuple[int, tuple[int, ...], frozenset[tuple[int, int]]]


class Assertion(NamedTuple):
    """Holds where all the text before matches `behind`, and all the text after matches `ahead`."""

    behind: Automaton
    ahead: Automaton


def mark(index: int) -> Characters:
    """Stands for `assertions[index]` in the argument of `with_assertions`."""
    return ((FIRST_MARK + index, FIRST_MARK + index),)


def with_assertions(regex: Regex, assertions: Sequence[Assertion], context: str = "") -> Regex:
    """Matches what `regex` does if its marks stand for `assertions`, and `context` came before."""
    main, marks = determinize(regex), FIRST_MARK + np.arange(len(assertions))
    parts = [main, *(each.behind for each in assertions), *(each.ahead for each in assertions)]
    starts = np.unique(
        np.concatenate([[FIRST_MARK, FIRST_MARK + MAX_MARKS], *(x.starts for x in parts)])
    )
    is_text = (starts < FIRST_MARK) | (starts >= FIRST_MARK + MAX_MARKS)
    own_kinds = np.column_stack([*(each.kinds_of(starts) for each in parts), is_text])
    firsts, kinds = distinct_rows(own_kinds)
    # Each table gains a last row, for the state -1.
    tables = [
        np.pad(x.moves[:, own], ((0, 1), (0, 0)), constant_values=-1).tolist()
        for x, own in zip(parts, own_kinds[firsts].T, strict=False)
    ]
    behinds, aheads = tables[1 : 1 + len(marks)], tables[1 + len(marks) :]
    after_marks = main.moves[:, main.kinds_of(marks)].tolist()

    def passing_marks(threads: Iterable[_Thread]) -> frozenset[_Thread]:
        reached = set(threads)
        waiting = [*reached]
        for state, before, begun in waiting:
            for index, target in enumerate(after_marks[state]):
                if (
                    target >= 0
                    and before[index] >= 0
                    and assertions[index].behind.may_end[before[index]]
                ):
                    thread = target, before, begun | {(index, 0)}
                    waiting += {thread} - reached
                    reached.add(thread)
        return frozenset(reached)

    def behind_after(before: tuple[int, ...], kind: int) -> tuple[int, ...]:
        return tuple(table[state][kind] for table, state in zip(behinds, before, strict=True))

    def read(threads: frozenset[_Thread], kind: int) -> Iterable[_Thread]:
        for state, before, begun in threads:
            if (target := tables[0][state][kind]) >= 0:
                later = {(index, aheads[index][own][kind]) for index, own in begun}
                if all(own >= 0 for _, own in later):
                    yield target, behind_after(before, kind), frozenset(later - settled)

    def successors(threads: frozenset[_Thread]) -> Iterable[tuple[list[int], frozenset[_Thread]]]:
        nonlocal steps
        if (steps := steps + len(threads) * len(firsts) * len(parts)) > MAX_STEPS:
            raise TooLargeError(f"{MAX_STEPS} steps to build")
        afters = (
            (x, passing_marks(read(threads, x))) for x in range(len(firsts)) if is_text[firsts[x]]
        )
        return (([kind], after) for kind, after in afters if after)

    def may_end(thread: _Thread) -> bool:
        state, _, begun = thread
        return all([main.may_end[state], *(assertions[i].ahead.may_end[x] for i, x in begun)])

    # The states in which an `ahead` holds whatever follows.
    settled = {
        (index, state)
        for index, (_, ahead) in enumerate(assertions)
        for state, row in enumerate(ahead.moves)
        if ahead.may_end[state] and (row == state).all()
    }
    before, steps = (0,) * len(marks), 0
    for code in map(ord, context):
        before = behind_after(before, kinds[np.searchsorted(starts, code, side="right") - 1])
    moves, states = explore(passing_marks([(0, before, frozenset())]), successors, len(firsts))
    spend(steps)
    ends = np.array([any(map(may_end, threads)) for threads in states])
    return as_graph(Automaton(moves, ends, starts, kinds))
