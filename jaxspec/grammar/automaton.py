"""Minimal deterministic automata: made from a regex, intersected, complemented, put in UTF-8."""

import bisect
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxspec.grammar.regex import (
    ANY_TEXT,
    EMPTY,
    MAX_STATES,
    Characters,
    Graph,
    Regex,
    TooLargeError,
)

MAX_STEPS = 2**23
"""The most work that determinizing may take, since a short regex can have billions of states."""

_STEPS_A_NODE = 4  # What it costs to make a node of the NFA, in visits to one.
_CODE_POINTS = sys.maxunicode + 1
_SURROGATES = range(0xD800, 0xE000)

_State = TypeVar("_State", bound=Hashable)
_Pairs = tuple[tuple[int, int], ...]


class Automaton(NamedTuple):
    """A DFA whose start is state 0. Symbols that every state treats alike are of one kind.

    Attributes:
        moves: `[S, K]`: the state after a symbol of each kind, or -1.
        may_end: `[S]`: whether the text so far matches. In a `union`, a number that says what does.
        starts: `[R]`: the first symbol of each range, from 0 up. A symbol is a code point or byte.
        kinds: `[R]`: the kind of each range's symbols.
    """

    moves: np.ndarray
    may_end: np.ndarray
    starts: np.ndarray
    kinds: np.ndarray

    def kinds_of(self, symbols: np.ndarray) -> np.ndarray:
        """The kind of each of `symbols`."""
        return self.kinds[np.searchsorted(self.starts, symbols, side="right") - 1]

    def accepts(self, text: str) -> bool:
        """Whether `text` matches."""
        state = 0
        for kind in self.kinds_of(np.array([*map(ord, text)])):
            if (state := self.moves[state, kind]) < 0:
                return False
        return bool(self.may_end[state])


def determinize(regex: Regex | Automaton) -> Automaton:
    """The minimal automaton of the texts that `regex` matches in full."""
    return regex if isinstance(regex, Automaton) else _Nfa(regex).determinized()


def intersection(*regexes: Regex | Automaton) -> Automaton:
    """Matches what all of the `regexes` match. Each product is minimized before the next."""
    return functools.reduce(_product, map(determinize, regexes))


def union(
    automata: Sequence[Automaton], owners: Sequence[int]
) -> tuple[Automaton, list[frozenset[int]]]:
    """Runs the `automata` side by side, and tells whose have matched.

    Returns:
        An automaton, and the sets of `owners` that its `may_end` indexes. The first is empty.
    """
    if len(automata) == 1:
        return automata[0], [frozenset(), frozenset(owners)]
    starts = np.unique(np.concatenate([each.starts for each in automata]))
    own_kinds = np.column_stack([each.kinds_of(starts) for each in automata])
    firsts, kinds = distinct_rows(own_kinds)
    tables = [each.moves[:, own] for each, own in zip(automata, own_kinds[firsts].T, strict=True)]

    def successors(running: _Pairs) -> Iterable[tuple[list[int], _Pairs]]:
        by_target = defaultdict(list)
        rows = (tables[index][state].tolist() for index, state in running)
        for kind, targets in enumerate(zip(*rows, strict=True)):
            by_target[targets].append(kind)
        for targets, own in by_target.items():
            if after := tuple(
                (x[0], to) for x, to in zip(running, targets, strict=True) if to >= 0
            ):
                yield own, after

    moves, states = explore(tuple((i, 0) for i in range(len(automata))), successors, len(firsts))
    sets = {frozenset[int](): 0}
    matched = (frozenset(owners[i] for i, x in each if automata[i].may_end[x]) for each in states)
    labels = np.array([sets.setdefault(each, len(sets)) for each in matched])
    return minimized(Automaton(moves, labels, starts, kinds)), [*sets]


def of_length(least: int, most: int | None) -> Automaton:
    """Matches the texts that have from `least` to `most` characters."""
    counts = np.arange(_checked(least if most is None else most) + 1, dtype=np.int32)
    moves = np.append(counts[1:], np.int32(least if most is None else -1))
    return Automaton(moves[:, None], counts >= least, np.zeros(1, int), np.zeros(1, int))


def complement(regex: Regex | Automaton) -> Automaton:
    """Matches the texts that `regex` does not."""
    moves, may_end, starts, kinds = determinize(regex)
    moves = np.pad(moves, ((0, 1), (0, 0)), constant_values=-1)
    moves[moves < 0] = len(may_end)
    return minimized(Automaton(moves, ~np.append(may_end, False), starts, kinds))


def as_graph(automaton: Automaton) -> Graph:
    """`automaton` as a regex, each of whose edges matches one character."""
    bounds = np.append(automaton.starts, _CODE_POINTS)

    @functools.cache
    def characters(kinds: tuple[int, ...]) -> Characters:
        changes = np.diff(np.isin(automaton.kinds, kinds), prepend=False, append=False)
        return tuple((first, stop - 1) for first, stop in bounds[changes].reshape(-1, 2).tolist())

    edges = []
    for state, row in enumerate(automaton.moves.tolist()):
        by_target = defaultdict(list)
        for kind, target in enumerate(row):
            by_target[target].append(kind)
        edges += [(state, characters(tuple(own)), to) for to, own in by_target.items() if to >= 0]
    return Graph(edges, np.flatnonzero(automaton.may_end).tolist())


def in_utf8(automaton: Automaton) -> Automaton:
    """The automaton over bytes. It has new states for the places inside a character."""
    size, starts = len(automaton.moves), automaton.starts.tolist()
    banned = np.full(size, -1, np.int32)
    inner: dict[bytes, int] = {}  # The new states, by their moves on the 64 continuation bytes.

    def states_before(columns: list[np.ndarray]) -> np.ndarray:
        rows, states = np.column_stack(columns), banned.copy()
        for state in np.flatnonzero(rows.max(axis=1) >= 0).tolist():
            states[state] = _checked(inner.setdefault(rows[state].tobytes(), size + len(inner)))
        return states

    @functools.cache
    def after_kind(kind: int, count: int) -> np.ndarray:
        if count == 1:
            return automaton.moves[:, kind]
        return states_before([after_kind(kind, count // 64)] * 64)

    def after(first: int, count: int, valid: range) -> np.ndarray:
        """Each state's successor on the bytes that `count` code points from `first` begin with."""
        last = first + count - 1
        if last < valid.start or first >= valid.stop or first in _SURROGATES:
            return banned
        index = bisect.bisect(starts, first)
        is_valid = first in valid and last in valid and last not in _SURROGATES
        if is_valid and index == bisect.bisect(starts, last):
            return after_kind(int(automaton.kinds[index - 1]), count)
        step = count // 64
        return states_before([after(code, step, valid) for code in range(first, last + 1, step)])

    columns = [after(code, 1, range(0x80)) for code in range(0x80)] + [banned] * 64
    columns += [after(bits << 6, 1 << 6, range(0x80, 0x800)) for bits in range(32)]
    columns += [after(bits << 12, 1 << 12, range(0x800, 0x10000)) for bits in range(16)]
    columns += [after(bits << 18, 1 << 18, range(0x10000, _CODE_POINTS)) for bits in range(16)]
    table = np.pad(np.column_stack(columns), ((0, len(inner)), (0, 0)), constant_values=-1)
    table[size:, 0x80:0xC0] = np.frombuffer(b"".join(inner), np.int32).reshape(-1, 64)
    firsts, kinds = distinct_rows(table.T)
    may_end = np.pad(automaton.may_end, (0, len(inner)))
    return Automaton(table[:, firsts], may_end, np.arange(256), kinds)


def in_bytes(regex: Regex | Automaton) -> Automaton:
    """The automaton over symbols that reads the UTF-8 of a regex over characters."""
    table = in_utf8(determinize(regex))
    moves = np.pad(table.moves, ((0, 0), (0, 1)), constant_values=-1)  # For all other symbols.
    kinds = np.append(table.kinds, table.moves.shape[1])
    return Automaton(moves, table.may_end, np.arange(257), kinds)


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first stands, in order, and each row's place among those."""
    _, firsts, places = np.unique(_as_bytes(table), return_index=True, return_inverse=True)
    return np.sort(firsts), firsts.argsort().argsort()[places]


def predecessors(moves: np.ndarray, size: int = 0) -> list[list[int]]:
    """For each state, the rows that have a move to it. There may be more states, up to `size`."""
    sources: list[list[int]] = [[] for _ in range(max(size, len(moves)))]
    targets = np.sort(moves, axis=1)
    states, places = np.nonzero(np.diff(targets, prepend=np.int32(-1)))
    for state, target in zip(states.tolist(), targets[states, places].tolist(), strict=True):
        sources[target].append(state)
    return sources


class _Nfa:
    """A regex with every nested graph written out. It starts at node 0 and ends at node 1."""

    def __init__(self, regex: Regex) -> None:
        self.steps = 0
        self.labels: dict[Characters, int] = {}
        self.edges: list[list[tuple[int, int]]] = [[], []]  # Each node's labels and targets.
        self.skips: list[list[int]] = [[], []]  # Each node's targets without reading anything.
        self.loops: list[int] = []  # The nodes of `ANY_TEXT`.
        self._add(regex, 0, 1)

    def determinized(self) -> Automaton:
        """The subset construction."""
        bounds = {code for label in self.labels for low, high in label for code in (low, high + 1)}
        starts = np.array(sorted({0, *bounds} - {_CODE_POINTS}))
        members = np.zeros((len(self.labels) + 1, len(starts)), bool)
        for label, index in self.labels.items():
            for first, stop in np.searchsorted(starts, np.add(label, [0, 1])).tolist():
                members[index, first:stop] = True
        firsts, kinds = distinct_rows(members.T)
        kinds_in = [np.flatnonzero(row).tolist() for row in members[:, firsts]]
        # Once a search has found its pattern, the other partial matches no longer matter.
        found = {node for node in self.loops if 1 in self._closure([node])}

        @functools.cache
        def closure(nodes: tuple[int, ...]) -> tuple[int, ...]:
            reached = self._closure(nodes)
            return reached if found.isdisjoint(reached) else self._closure([min(found)])

        @functools.cache
        def split(labels: tuple[int, ...]) -> list[tuple[tuple[int, ...], list[int]]]:
            """The groups of kinds that the same edges read, each after those edges' indices."""
            readers, groups = defaultdict(list), defaultdict(list)
            for index, label in enumerate(labels):
                self._spend(len(kinds_in[label]))
                for kind in kinds_in[label]:
                    readers[kind].append(index)
            for kind, indices in readers.items():
                groups[tuple(indices)].append(kind)
            return list(groups.items())

        def successors(nodes: tuple[int, ...]) -> Iterable[tuple[list[int], tuple[int, ...]]]:
            edges = [edge for node in nodes for edge in self.edges[node]]
            for indices, own in split(tuple(label for label, _ in edges)):
                self._spend(len(indices))
                yield own, closure(tuple(edges[index][1] for index in indices))

        moves, subsets = explore(closure((0,)), successors, len(firsts))
        return minimized(Automaton(moves, np.array([1 in x for x in subsets]), starts, kinds))

    def _add(self, regex: Regex, source: int, target: int) -> None:
        if regex is EMPTY:
            self.skips[source].append(target)
        elif isinstance(regex, Graph):
            nodes = defaultdict(self._new_node)
            self.skips[source].append(nodes[0])
            for before, label, after in regex.edges:
                self._add(label, nodes[before], nodes[after])
            for end in regex.ends:
                self.skips[nodes[end]].append(target)
            if regex is ANY_TEXT:
                self.loops.append(nodes[0])
        elif regex:
            self.edges[source].append((self.labels.setdefault(regex, len(self.labels)), target))

    def _new_node(self) -> int:
        self._spend(_STEPS_A_NODE)
        self.edges.append([])
        self.skips.append([])
        return len(self.edges) - 1

    def _closure(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """The nodes that skips reach from `nodes`. Only the end and those with edges are kept."""
        reached = set(nodes)
        waiting = list(reached)
        while waiting:
            for node in self.skips[waiting.pop()]:
                if node not in reached:
                    reached.add(node)
                    waiting.append(node)
        self._spend(len(reached))
        return tuple(sorted(node for node in reached if self.edges[node] or node == 1))

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise TooLargeError(f"{MAX_STEPS} steps to build")


def _product(one: Automaton, other: Automaton) -> Automaton:
    starts = np.union1d(one.starts, other.starts)
    pairs = np.column_stack([one.kinds_of(starts), other.kinds_of(starts)])
    firsts, kinds = distinct_rows(pairs)
    mine, theirs = (
        one.moves[:, pairs[firsts, 0]].tolist(),
        other.moves[:, pairs[firsts, 1]].tolist(),
    )

    def successors(pair: tuple[int, int]) -> Iterable[tuple[list[int], tuple[int, int]]]:
        by_target = defaultdict(list)
        for kind, target in enumerate(zip(mine[pair[0]], theirs[pair[1]], strict=True)):
            by_target[target].append(kind)
        return [(own, target) for target, own in by_target.items() if -1 not in target]

    moves, states = explore((0, 0), successors, len(firsts))
    left, right = np.array(states).T
    return minimized(Automaton(moves, one.may_end[left] & other.may_end[right], starts, kinds))


def explore(
    start: _State,
    successors: Callable[[_State], Iterable[tuple[list[int], _State]]],
    num_kinds: int,
) -> tuple[np.ndarray, list[_State]]:
    """The table of moves among the states that `start` leads to, and those states in its order."""
    states, numbers, rows = [start], {start: 0}, []
    for state in states:
        row = [-1] * num_kinds
        for kinds, target in successors(state):
            number = numbers.setdefault(target, len(states))
            if _checked(number) == len(states):
                states.append(target)
            for kind in kinds:
                row[kind] = number
        rows.append(np.array(row, np.int32))
    return np.array(rows), states


def minimized(automaton: Automaton) -> Automaton:
    """Merges the states that no text tells apart, and drops those from which none matches.

    As in Hopcroft's algorithm, a block that splits leaves its number to its largest part, and only
    the predecessors of the other parts are looked at again.
    """
    dead = len(automaton.moves)
    moves = np.pad(automaton.moves, ((0, 1), (0, 0)), constant_values=-1)
    moves[moves < 0] = dead
    sources = predecessors(moves)
    block_of = np.append(automaton.may_end, False).astype(np.int32)
    blocks = [set(np.flatnonzero(block_of == n).tolist()) for n in range(block_of.max() + 1)]
    stale = list(range(dead + 1))
    while stale:
        splits = defaultdict(lambda: defaultdict(set))
        rows = _as_bytes(block_of[moves[stale]]).tolist()
        for state, number, row in zip(stale, block_of[stale].tolist(), rows, strict=True):
            splits[number][row].add(state)
        moved = []
        for number, parts in splits.items():
            blocks[number].difference_update(*parts.values())
            *smaller, blocks[number] = sorted([blocks[number], *parts.values()], key=len)
            for part in filter(None, smaller):
                block_of[list(part)] = len(blocks)
                blocks.append(part)
                moved += part
        stale = list({source for state in moved for source in sources[state]})

    live = np.flatnonzero(block_of != block_of[dead])
    if not live.size or live[0] != 0:
        return automaton._replace(
            moves=np.full_like(automaton.moves[:1], -1), may_end=np.zeros(1, bool)
        )
    firsts, places = distinct_rows(block_of[live, None])
    numbers = np.full(dead + 1, -1, np.int32)
    numbers[live] = places
    moves = numbers[moves[live[firsts]]]
    columns, kinds = distinct_rows(moves.T)
    may_end = automaton.may_end[live[firsts]]
    return Automaton(moves[:, columns], may_end, automaton.starts, kinds[automaton.kinds])


def _as_bytes(table: np.ndarray) -> np.ndarray:
    """Each row as one value."""
    return np.ascontiguousarray(table).view((np.void, table[0].nbytes))[:, 0]


def _checked(state: int) -> int:
    if state >= MAX_STATES:
        raise TooLargeError(f"{MAX_STATES} states")
    return state
