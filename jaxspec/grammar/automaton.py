"""Minimal deterministic automata: made from a regex, intersected, complemented, put in UTF-8."""

import bisect
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxspec.grammar.budget import spend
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

_STEPS_A_LEVEL = 256  # What a few calls of NumPy cost.
_STEPS_A_NODE = 4  # What it costs to make a node of the NFA, in visits to one.
_HASHED_ROUNDS = 32  # Enough for all but the automata that count far.
_WEIGHTS = np.random.default_rng(0).integers(2**62, size=256)
_CODE_POINTS = sys.maxunicode + 1
_SURROGATES = range(0xD800, 0xE000)

_State = TypeVar("_State", bound=Hashable)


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

    def both(one: Automaton, other: Automaton) -> Automaton:
        product = _product(one, other, np.logical_and)
        return minimized(product._replace(may_end=product.may_end.all(axis=1)))

    return functools.reduce(both, map(determinize, regexes))


def union(
    automata: Sequence[Automaton], owners: Sequence[int]
) -> tuple[Automaton, list[frozenset[int]]]:
    """Runs the `automata` side by side, and tells whose have matched.

    Returns:
        An automaton, and the sets of `owners` that its `may_end` indexes. The first is empty.
    """
    alike: dict[int, tuple[Automaton, set[int]]] = {}
    for automaton, owner in zip(automata, owners, strict=True):
        alike.setdefault(id(automaton), (automaton, set()))[1].add(owner)
    parts = deque((each, [frozenset[int](), frozenset(own)]) for each, own in alike.values())
    while len(parts) > 1:
        (one, mine), (other, theirs) = parts.popleft(), parts.popleft()
        product, sets = _product(one, other, np.logical_or), {frozenset[int](): 0}
        matched = (mine[x] | theirs[y] for x, y in product.may_end.tolist())
        labels = np.array([sets.setdefault(each, len(sets)) for each in matched])
        parts.append((minimized(product._replace(may_end=labels)), [*sets]))
    return parts[0]


def of_length(least: int, most: int | None) -> Automaton:
    """Matches the texts that have from `least` to `most` characters."""
    counts = np.arange(_checked(least if most is None else most) + 1, dtype=np.int32)
    moves = np.append(counts[1:], np.int32(least if most is None else -1))
    return Automaton(moves[:, None], counts >= least, np.zeros(1, int), np.zeros(1, int))


def complement(regex: Regex | Automaton) -> Automaton:
    """Matches the texts that `regex` does not."""
    moves, may_end, starts, kinds = determinize(regex)
    return minimized(Automaton(_completed(moves), ~np.append(may_end, False), starts, kinds))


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
        spend(self.steps)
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


def _product(one: Automaton, other: Automaton, goes_on: np.ufunc) -> Automaton:
    """Runs two automata side by side, for as long as `goes_on` holds of whether each has a move.

    Its `may_end` is `[S, 2]`, with that of each. All states at one distance are found at once.
    """
    starts = np.union1d(one.starts, other.starts)
    pairs = np.column_stack([one.kinds_of(starts), other.kinds_of(starts)])
    firsts, kinds = distinct_rows(pairs)
    mine, theirs = (_completed(x.moves[:, pairs[firsts, i]]) for i, x in enumerate((one, other)))
    # The pair of the states x and y has the code `x * len(theirs) + y`.
    codes, numbers, levels, done = [0], {-1: -1, 0: 0}, [], 0
    while done < len(codes):
        spend((len(codes) - done) * len(firsts) + _STEPS_A_LEVEL)
        left, right = np.divmod(codes[done:], len(theirs))
        left, right, done = mine[left].astype(np.int64), theirs[right], len(codes)
        has_move = goes_on(left < len(one.moves), right < len(other.moves))
        targets = np.where(has_move, left * len(theirs) + right, -1).ravel().tolist()
        for code in dict.fromkeys(targets):
            if code not in numbers:
                numbers[code] = _checked(len(codes))
                codes.append(code)
        levels.append(np.fromiter(map(numbers.__getitem__, targets), np.int32))
    left, right = np.divmod(codes, len(theirs))
    may_end = np.column_stack([np.append(one.may_end, 0)[left], np.append(other.may_end, 0)[right]])
    return Automaton(np.concatenate(levels).reshape(len(codes), -1), may_end, starts, kinds)


def _completed(moves: np.ndarray) -> np.ndarray:
    """`moves` with one more state, a dead end to which all missing moves lead."""
    moves = np.concatenate([moves, np.full_like(moves[:1], -1)])
    moves[moves < 0] = len(moves) - 1
    return moves


def explore(
    start: _State,
    successors: Callable[[_State], Iterable[tuple[list[int], _State]]],
    num_kinds: int,
) -> tuple[np.ndarray, list[_State]]:
    """The table of moves among the states that `start` leads to, and those states in its order."""
    states, numbers, rows = [start], {start: 0}, []
    for state in states:
        spend(num_kinds)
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
    """Merges the states that no text tells apart, and drops those from which none matches."""
    dead, moves = len(automaton.moves), _completed(automaton.moves)
    block_of = _refined(moves, _hashed_blocks(moves, np.append(automaton.may_end, 0)))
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


def _hashed_blocks(moves: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each state's block after some rounds of Moore's algorithm, which are quick in NumPy.

    A round tells states apart by their labels, and by a hash of the blocks that they move to. So
    it may miss a difference, but never finds one that is not there.
    """
    weights = np.resize(_WEIGHTS, moves.shape[1])
    block_of, count = labels, 0
    for _ in range(_HASHED_ROUNDS):
        hashes = block_of.take(moves) @ weights << MAX_STATES.bit_length() | labels
        distinct, block_of = np.unique(hashes, return_inverse=True)
        if count == (count := len(distinct)):
            break
    return block_of.astype(np.int32)


def _refined(moves: np.ndarray, block_of: np.ndarray) -> np.ndarray:
    """Splits the blocks until all states of one move to the same blocks.

    As in Hopcroft's algorithm, a block that splits leaves its number to its largest part, and only
    the predecessors of the other parts are looked at again.
    """
    targets, firsts = block_of.take(moves), np.unique(block_of, return_index=True)[1]
    stale = np.flatnonzero((targets != targets[firsts[block_of]]).any(axis=1)).tolist()
    if not stale:
        return block_of
    sources, blocks = predecessors(moves), [set[int]() for _ in firsts]
    for state, number in enumerate(block_of.tolist()):
        blocks[number].add(state)
    while stale:
        spend(len(stale) * moves.shape[1] + _STEPS_A_LEVEL)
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
    return block_of


def _as_bytes(table: np.ndarray) -> np.ndarray:
    """Each row as one value."""
    return np.ascontiguousarray(table).view((np.void, table[0].nbytes))[:, 0]


def _checked(state: int) -> int:
    if state >= MAX_STATES:
        raise TooLargeError(f"{MAX_STATES} states")
    return state
