"""A deterministic automaton over bytes that has a stack, on which each frame has a counter.

A nested value is a subroutine. A call pushes a frame, and an exit pops it with an outcome, which
selects the state in which the caller goes on. So all properties of one type share their states.

The frame of an object also remembers which of its keys have come, so that they may come in many
orders, and yet each only once.
"""

import contextlib
import functools
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from jaxspec.grammar.automaton import Automaton, determinize, distinct_rows, predecessors
from jaxspec.grammar.regex import (
    END_SYMBOL,
    FIRST_SPECIAL,
    FIRST_VALUE,
    NO_LIMIT,
    Regex,
    TooLargeError,
)

MAX_PUSHDOWN_STATES = 2**17
MAX_KEYS = 256
"""The most keys that one frame can remember."""

T = TypeVar("T")
Subroutine: TypeAlias = Callable[["Builder"], int]
"""Adds a value's states to a builder, and returns the first. Its only outcome is 0."""
Scope: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes a context that adds a place, such as one in a schema, to the errors raised in it."""
_Offers: TypeAlias = Iterable[tuple[int, Sequence[int]]]  # Costs, each for some states.


class Call(NamedTuple):
    """Pushes a frame in the state `entry`. Outcome `o` returns to the state `returns[site][o]`."""

    entry: int
    site: int


class Exit(NamedTuple):
    """Pops the frame.

    Attributes:
        outcome: Which of its return states the caller takes.
        limit: The most that the frame may have counted.
        depth: How many more frames must fit, so that the caller can finish after this outcome.
        unreads: Whether the caller reads the last symbol again, as with the comma after a number.
    """

    outcome: int = 0
    limit: int = NO_LIMIT
    depth: int = 0
    unreads: bool = False


class Key(NamedTuple):
    """A key that its frame remembers, by its `number` there. Unless it `may_repeat`, it is new."""

    number: int
    may_repeat: bool


class Pushdown(NamedTuple):
    """State 0 is the start. The text may end where `END_SYMBOL` can be read.

    Attributes:
        moves: `[S, K]`: the state after a symbol of each kind, or -1. No move is to a dead end.
        starts: As in `Automaton`.
        kinds: As in `Automaton`.
        actions: The states that stand for a call or an exit, which happens on entering them.
        returns: For each call site, the state after each outcome.
        ticks: `[S]`: 1 if entering the state adds to the frame's counter, else 0.
        limits: `[S]`: the greatest count with which the frame can still reach an exit.
        depths: `[S]`: how many more frames must fit on the stack, for the text to be finished.
        fallbacks: For some states, another that treats nearly all tokens alike.
        keys: For each state that ends a remembered key, the key's number. It must be new.
        guards: For some states on the way to a key, a bit mask of keys. One of them must be new.
        scopes: The one that each state belongs to.
    """

    moves: np.ndarray
    starts: np.ndarray
    kinds: np.ndarray
    actions: Mapping[int, Call | Exit]
    returns: Sequence[Sequence[int]]
    ticks: np.ndarray
    limits: np.ndarray
    depths: np.ndarray
    fallbacks: Mapping[int, int]
    keys: Mapping[int, int]
    guards: Mapping[int, int]
    scopes: Sequence[Scope]

    def kinds_of(self, symbols: np.ndarray) -> np.ndarray:
        """The kind of each of `symbols`."""
        return self.kinds[np.searchsorted(self.starts, symbols, side="right") - 1]


class Builder:
    """Collects a `Pushdown`'s states. A state's row holds its move on each symbol."""

    def __init__(self, width: int) -> None:
        self.no_moves = np.full(width, -1, np.int32)
        self.rows: list[np.ndarray] = []
        self.scopes: list[Scope] = []
        self.actions: dict[int, Call | Exit] = {}
        self.returns: list[list[int]] = []
        self.ticks: set[int] = set()
        self.fallbacks: dict[int, int] = {}
        self.keys: dict[int, Key] = {}
        self.within_keys: dict[int, int] = {}  # Each with the most bytes that are left of its key.
        self._made: dict[Hashable, object] = {}
        self._unfilled: deque[tuple[int, Callable[[int], np.ndarray], Scope]] = deque()
        self._scope: Scope = contextlib.nullcontext

    @contextlib.contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """The states that are named here belong to `scope`, and so do those that they name."""
        outer, self._scope = self._scope, scope
        with scope():
            yield
        self._scope = outer

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which is called only the first time that `key` is seen."""
        if (made := self._made.get(key)) is None:
            made = self._made[key] = make()
        return cast(T, made)

    def row(self, moves: Mapping[int, int], others: np.ndarray | None = None) -> np.ndarray:
        """A row with these `moves`, and on the remaining symbols those of `others`."""
        row = (self.no_moves if others is None else others).copy()
        for symbol, target in moves.items():
            row[symbol] = target
        return row

    def add(self, *rows: np.ndarray) -> int:
        """Adds a state for each of the `rows`, and returns the first."""
        self.rows += rows
        self.scopes += [self._scope] * len(rows)
        if len(self.rows) > MAX_PUSHDOWN_STATES:
            refuse(f"{MAX_PUSHDOWN_STATES} states", self.scopes, np.ones(len(self.rows)))
        return len(self.rows) - len(rows)

    def state(self, key: Hashable, fill: Callable[[int], np.ndarray]) -> int:
        """The state that `key` names. Its row is `fill(state)`, called later, so it may recur."""

        def make() -> int:
            self._unfilled.append((len(self.rows), fill, self._scope))
            return self.add(self.no_moves)

        return self.once(key, make)

    def action(self, action: Call | Exit) -> int:
        """The state that stands for `action`."""

        def make() -> int:
            self.actions[len(self.rows)] = action
            return self.add(self.no_moves)

        return self.once(action, make)

    def site(self, returns: Iterable[int]) -> int:
        """A new call site, with these return states."""
        self.returns.append([*returns])
        return len(self.returns) - 1

    def calling(self, state: int, site: int) -> np.ndarray:
        """A row that reads what `state` does, and calls the state that this leads to."""
        find = functools.partial(np.unique, self.rows[state], return_inverse=True)
        targets, places = self.once(("targets", state), find)
        calls = [self.action(Call(to, site)) if to >= 0 else -1 for to in targets.tolist()]
        return np.array(calls, np.int32)[places]

    def fill(self) -> None:
        """Fills the rows of all states that have been named, and of those that they name."""
        while self._unfilled:
            state, fill, self._scope = self._unfilled.popleft()
            with self._scope():
                self.rows[state] = fill(state)


def pushdown(regex: Regex | Automaton, values: Sequence[Subroutine] = ()) -> Pushdown:
    """The automaton of a `regex` over symbols, which calls `values[i]` at the symbol `value(i)`.

    If `regex` is an automaton, its states keep their numbers.
    """
    outer = determinize(regex)
    is_special = (outer.starts > FIRST_SPECIAL) & (outer.starts < FIRST_VALUE)
    starts = np.append(np.arange(FIRST_SPECIAL + 1), outer.starts[is_special])
    table = outer.moves[:, outer.kinds_of(starts)]
    table[:, END_SYMBOL] = np.where(outer.may_end, np.arange(len(table)), -1)
    builder = Builder(len(starts))
    builder.add(*table)
    for index, subroutine in enumerate(values):
        first = subroutine(builder)
        after = outer.moves[:, outer.kinds_of(np.array([FIRST_VALUE + index]))[0]]
        for state in np.flatnonzero(after >= 0).tolist():
            row = builder.calling(first, builder.site([int(after[state])]))
            if (np.minimum(row, builder.rows[state]) >= 0).any():
                raise ValueError("where a JSON value may begin, no other text may begin like it")
            builder.rows[state] = np.maximum(row, builder.rows[state])
    builder.fill()

    table = np.array(builder.rows)
    firsts, kinds = distinct_rows(table.T)
    moves, ticks = np.ascontiguousarray(table[:, firsts]), np.zeros(len(table), np.int64)
    ticks[[*builder.ticks]] = 1
    sources = predecessors(moves)
    depths, limits = _needs(builder, sources, np.flatnonzero(outer.may_end).tolist())
    moves[depths[moves] == NO_LIMIT] = -1
    guards = _guards(builder, sources, depths)
    keys = {state: key.number for state, key in builder.keys.items()}
    return Pushdown(
        moves, starts, kinds, builder.actions, builder.returns, ticks, limits, depths,
        builder.fallbacks, keys, guards, builder.scopes,
    )  # fmt: skip


def refuse(limit: str, scopes: Sequence[Scope], sizes: np.ndarray) -> NoReturn:
    """Raises that `limit` is passed, in the scope whose states' `sizes` have the greatest sum."""
    totals = Counter[Scope]()
    for scope, size in zip(scopes, sizes.tolist(), strict=False):  # A reader adds a banned state.
        totals[scope] += size
    [(largest, _)] = totals.most_common(1)
    with largest():
        raise TooLargeError(limit)


def _guards(
    builder: Builder, sources: Sequence[Sequence[int]], depths: np.ndarray
) -> dict[int, int]:
    """`Pushdown.guards`. It raises `depths` too, since the key with the least may have come."""
    guards = {state: 1 << key.number for state, key in builder.keys.items() if key.may_repeat}
    if not guards:
        return guards
    targets, raised = [list[int]() for _ in sources], depths.tolist()
    for target in np.flatnonzero(depths < NO_LIMIT).tolist():
        for source in sources[target]:
            targets[source].append(target)
    for state in sorted(builder.within_keys, key=builder.within_keys.__getitem__):
        if unguarded := [raised[each] for each in targets[state] if each not in guards]:
            raised[state] = min(unguarded)
        elif own := targets[state]:
            guards[state] = functools.reduce(operator.or_, (guards[each] for each in own))
            raised[state] = max(raised[each] for each in own)
    depths[:] = raised
    return guards


def _needs(
    builder: Builder, sources: Sequence[Sequence[int]], ends: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """`Pushdown.depths` and `limits`. Both are costs of the best way to an exit or to the end."""
    exits = {state: each for state, each in builder.actions.items() if isinstance(each, Exit)}
    calls = {state: each for state, each in builder.actions.items() if isinstance(each, Call)}
    entering, returning = defaultdict(list), defaultdict(list)
    for state, call in calls.items():
        entering[call.entry].append(state)
        for target in builder.returns[call.site]:
            returning[target].append(state)

    def deeper(state: int, depths: list[int]) -> _Offers:
        yield depths[state], sources[state]
        for source in (*entering.get(state, ()), *returning.get(state, ())):
            entry, site = calls[source]
            after = min((depths[each] for each in builder.returns[site]), default=NO_LIMIT)
            yield max(depths[entry] + 1, after), [source]

    def counted(state: int, negated_limits: list[int]) -> _Offers:
        cost = negated_limits[state] + (state in builder.ticks)
        return (cost, sources[state]), (cost, returning.get(state, ()))

    goals = [(0, state) for state in ends] + [(each.depth, state) for state, each in exits.items()]
    limited = [(-each.limit, state) for state, each in exits.items() if each.limit < NO_LIMIT]
    negated = _least_costs(len(sources), limited, counted)
    limits = np.where(negated == NO_LIMIT, NO_LIMIT, -negated)
    return _least_costs(len(sources), goals, deeper), limits


def _least_costs(
    size: int, goals: Sequence[tuple[int, int]], offers: Callable[[int, list[int]], _Offers]
) -> np.ndarray:
    """Dijkstra's algorithm. Once a state's cost is known, it `offers` costs to other states."""
    costs, by_cost = [NO_LIMIT] * size, defaultdict(list)
    for cost, state in goals:
        by_cost[cost].append(state)
    while by_cost:
        for state in by_cost[cost := min(by_cost)]:  # The list grows meanwhile.
            if cost < costs[state]:
                costs[state] = cost
                for offer, states in offers(state, costs):
                    by_cost[offer] += states
        del by_cost[cost]
    return np.array(costs)
