"""Lays out the subroutines that read JSON values, spaced as `json.dumps` does.

Alternatives are followed side by side. Where they disagree on a member's schema, one subroutine
reads the member for them all, and its outcome tells which of those candidates the value fits.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxspec.grammar.automaton import in_utf8, union
from jaxspec.grammar.budget import spend
from jaxspec.grammar.pushdown import MAX_KEYS, Builder, Call, Exit, Key
from jaxspec.grammar.regex import END_SYMBOL, NO_LIMIT, TooLargeError
from jaxspec.grammar.schemas.cases import Array, Case, Object, Schema
from jaxspec.grammar.schemas.document import Node
from jaxspec.grammar.schemas.formats import COUNTED_IN_BYTES
from jaxspec.grammar.schemas.keywords import MAX_CASES
from jaxspec.grammar.schemas.members import Members, Outline, Place, Step, can_count, first_node
from jaxspec.grammar.schemas.scalars import Scalar, Test, allows, counted_length, scalar_automaton
from jaxspec.grammar.schemas.strings import QUOTE, string_moves

_SPACE, _COMMA, _COLON, _OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b" ,:[]{}"
_AFTER_A_NUMBER = [_COMMA, _CLOSE_ARRAY, _CLOSE_OBJECT, END_SYMBOL]
_SPARE_STATES = 2**14  # What an object's alternatives may add by letting keys come late.
_STEPS_A_THREAD = 4  # What it costs to move one on.

_Owned: TypeAlias = tuple[tuple[int, Scalar], ...]  # Cases, each after its candidate's index.
_Words: TypeAlias = tuple[tuple[bytes, int], ...]  # Texts, each with the state after it, or -1.


class _Outcomes:
    """A subroutine's outcomes: the sets of its candidates that a value can fit, as they are found.

    Attributes:
        depths: For each candidate, how many frames its caller needs beyond this one's.
    """

    def __init__(self, builder: Builder, depths: Sequence[int]) -> None:
        self.depths, self._builder = depths, builder
        self._numbers: dict[frozenset[int], int] = {}
        self._callers: list[tuple[int, Callable[[frozenset[int]], int]]] = []

    def exit(self, fitting: frozenset[int], limit: int = NO_LIMIT, unreads: bool = False) -> int:
        """The state that exits with this outcome."""
        if fitting not in self._numbers:
            self._numbers[fitting] = len(self._numbers)
            for site, resume in self._callers:
                self._builder.returns[site].append(resume(fitting))
        depth = min(self.depths[index] for index in fitting)
        return self._builder.action(Exit(self._numbers[fitting], limit, depth, unreads))

    def site(self, resume: Callable[[frozenset[int]], int]) -> int:
        """A call site that goes on in the state `resume(outcome)`."""
        site = self._builder.site(map(resume, self._numbers))
        self._callers.append((site, resume))
        return site


class _Thread(NamedTuple):
    """One case of one candidate, at one place."""

    candidate: int
    members: Members
    place: Place


class _Frame(NamedTuple):
    """What the states of one array or object share.

    Attributes:
        outcomes: Those of its subroutine.
        limit: The most commas that it may have.
        keys: The names of which it remembers whether they have come.
    """

    outcomes: _Outcomes
    limit: int
    keys: tuple[str, ...]


_Threads: TypeAlias = frozenset[_Thread]
_Steps: TypeAlias = Sequence[tuple[_Thread, Step]]
_Choices: TypeAlias = Sequence[tuple[Schema, _Thread]]  # Values, each with the thread after it.


class Values:
    """Adds the subroutines of one document's values to `builder`."""

    def __init__(self, builder: Builder, outline: Outline) -> None:
        self._builder, self._outline = builder, outline
        self._trie_states: dict[tuple[_Words, int, int, bool], int] = {}

    def start(self, schema: Schema) -> int:
        """The first state of the subroutine of `schema`."""
        with self._builder.within(first_node(schema).placing_errors):
            return self._subroutine((self._outline.cases(schema),), (0,))[0]

    def _subroutine(
        self, candidates: tuple[tuple[Case, ...], ...], depths: tuple[int, ...]
    ) -> tuple[int, _Outcomes]:
        builder = self._builder

        def make() -> tuple[int, _Outcomes]:
            outcomes = self._outcomes(candidates, depths)
            cases = [(index, case) for index, own in enumerate(candidates) for case in own]
            scalars = [(index, case) for index, case in cases if isinstance(case, Scalar)]
            moves, others = {}, None
            if bare := tuple(each for each in scalars if each[1].kind != "string"):
                others = builder.rows[self._bare(outcomes, bare)]
            if strings := tuple(each for each in scalars if each[1].kind == "string"):
                moves[QUOTE] = self._string(outcomes, strings, is_key=False, any_escape=True)
            for kind, opener in ((Array, _OPEN_ARRAY), (Object, _OPEN_OBJECT)):
                if own := [(index, case) for index, case in cases if isinstance(case, kind)]:
                    moves[opener] = self._container(outcomes, own)
            return builder.add(builder.row(moves, others)), outcomes

        return builder.once(("value", candidates, depths), make)

    def _outcomes(self, candidates: Sequence[object], depths: tuple[int, ...]) -> _Outcomes:
        """All subroutines with one candidate have the same one outcome, and so can share states."""
        key = ("outcomes", candidates if len(candidates) > 1 else None, depths)
        return self._builder.once(key, lambda: _Outcomes(self._builder, depths))

    def _bare(self, outcomes: _Outcomes, cases: _Owned) -> int:
        """The first state of numbers, booleans and null. A number's end shows only after it."""
        builder = self._builder

        def make() -> int:
            characters, fitting = union(
                [scalar_automaton(x) for _, x in cases], [i for i, _ in cases]
            )
            automaton = in_utf8(characters)
            table = self._widened(automaton.moves[:, automaton.kinds])
            first = builder.add(*table)
            for state in np.flatnonzero(automaton.may_end).tolist():
                outcome = fitting[int(automaton.may_end[state])]
                if table[state].max() < 0:
                    table[table == first + state] = outcomes.exit(outcome)
                else:
                    table[state, _AFTER_A_NUMBER] = outcomes.exit(outcome, unreads=True)
            return first

        return builder.once(("bare", outcomes, frozenset(cases)), make)

    def _string(self, outcomes: _Outcomes, cases: _Owned, is_key: bool, any_escape: bool) -> int:
        """The state after the opening quote."""
        builder = self._builder

        def make() -> int:
            limit = NO_LIMIT if is_key else counted_length([case for _, case in cases])
            automata = [scalar_automaton(case, case.most < limit) for _, case in cases]
            characters, fitting = union(automata, [index for index, _ in cases])
            size, moves = len(characters.moves), string_moves(characters, any_escape)
            # Entering a state counts a character, so the opening quote enters a copy of the first.
            table = self._widened(np.concatenate([moves, moves[:1]]))
            first = builder.add(*table)
            for state in np.flatnonzero(characters.may_end).tolist():
                table[state, QUOTE] = outcomes.exit(fitting[int(characters.may_end[state])], limit)
            if limit == NO_LIMIT:
                table[-1] = -1
                return first
            table[-1] = table[0]
            counts_bytes = any(
                Test("format", x) in y.tests for x in COUNTED_IN_BYTES for _, y in cases
            )
            builder.ticks.update(range(first, first + (len(moves) if counts_bytes else size)))
            return first + len(moves)

        return builder.once(("string", outcomes, frozenset(cases), is_key, any_escape), make)

    def _widened(self, moves: np.ndarray) -> np.ndarray:
        """A table of moves on bytes, as the rows of the states that the builder adds next."""
        moves = np.where(moves < 0, -1, moves + len(self._builder.rows)).astype(np.int32)
        return np.pad(moves, ((0, 0), (0, len(self._builder.no_moves) - 256)), constant_values=-1)

    def _container(self, outcomes: _Outcomes, cases: Sequence[tuple[int, Array | Object]]) -> int:
        """The state after the opening bracket. The counter enforces the greatest size."""
        most = max(case.most for _, case in cases)
        counts = all(can_count(case) for _, case in cases if case.most == most)
        outline, limit = self._outline, most - 1 if counts else NO_LIMIT

        def started(is_strict: bool) -> tuple[_Frame, set[_Thread]]:
            threads, keys = set(), set()
            for index, case in cases:
                for each in (
                    (case,) if is_strict or isinstance(case, Array) else case.in_both_orders
                ):
                    members = outline.members(each, counts and case.most == most, is_strict)
                    if outline.place_depths(members)[members.start] < NO_LIMIT:
                        threads.add(_Thread(index, members, members.start))
                        keys.update(members.unordered)
            return _Frame(outcomes, limit, tuple(sorted(keys))), threads

        frame, threads = started(outline.is_strict)
        if len(frame.keys) > MAX_KEYS or (
            not outline.is_strict and _needs_too_many_states(threads)
        ):
            frame, threads = started(is_strict=True)
        if len(threads) > MAX_CASES:
            raise TooLargeError(f"{MAX_CASES} combinations of alternatives")
        return self._between(frame, frozenset(threads), is_first=True) if threads else -1

    def _between(self, frame: _Frame, threads: _Threads, is_first: bool = False) -> int:
        """The state after a member, or before the first."""
        builder, is_array = self._builder, isinstance(next(iter(threads)).members.case, Array)

        def first_member(state: int, steps: _Steps) -> np.ndarray:
            if is_array:
                return builder.calling(*self._call(frame, [*map(_choice, steps)]))
            if (keys := self._keys(frame, steps, b"")) in builder.fallbacks:
                builder.fallbacks[state] = builder.fallbacks[keys]
            return builder.rows[keys]

        def next_member(steps: _Steps) -> int:
            if not is_array:
                return self._keys(frame, steps, b" ")
            call = Call(*self._call(frame, [*map(_choice, steps)]))
            return builder.add(builder.row({_SPACE: builder.action(call)}))

        def fill(state: int) -> np.ndarray:
            steps = [(each, step) for each in threads for step in self._live_steps(each)]
            row = builder.no_moves
            if steps and is_first:
                row = first_member(state, steps)
            elif steps:
                row = builder.row({_COMMA: (member := next_member(steps))})
                if frame.limit < NO_LIMIT:
                    builder.ticks.add(member)
            if fitting := frozenset(x.candidate for x in threads if x.place in x.members.ends):
                closer = _CLOSE_ARRAY if is_array else _CLOSE_OBJECT
                row = builder.row({closer: frame.outcomes.exit(fitting, frame.limit)}, row)
            return row

        return builder.state(("between", frame, threads, is_first), fill)

    def _live_steps(self, thread: _Thread) -> Iterable[Step]:
        depths, depth = self._outline.place_depths(thread.members), self._outline.depth
        steps = thread.members.steps[thread.place]
        self._outline.spend(len(steps))
        return (x for x in steps if depths[x.after] < NO_LIMIT and depth(x.value) < NO_LIMIT)

    def _call(self, frame: _Frame, choices: _Choices) -> tuple[int, int]:
        """The first state and the call site of a value that may fit any of the `choices`."""
        outline, by_value, by_threads = self._outline, defaultdict(set), defaultdict(dict)
        for value, thread in choices:
            by_value[outline.cases(value)].add(thread)
        for cases, threads in by_value.items():
            by_threads[frozenset(threads)].update(dict.fromkeys(cases))
        candidates = [(tuple(cases), threads) for threads, cases in by_threads.items()]

        def depth(thread: _Thread) -> int:
            own = outline.place_depths(thread.members)[thread.place]
            return max(own, frame.outcomes.depths[thread.candidate])

        # The call makes sure of room for the least of these. Exits check for any more.
        needs = [min(map(depth, threads)) for _, threads in candidates]
        depths = tuple(need - 1 if need > min(needs) else 0 for need in needs)
        nodes = (part.node for value, _ in choices for part in value)
        node = min(nodes, key=lambda node: node.place, default=Node({}))
        with self._builder.within(node.placing_errors):
            start, outcomes = self._subroutine(tuple(cases for cases, _ in candidates), depths)

        def resume(fitting: frozenset[int]) -> int:
            return self._between(frame, frozenset().union(*(candidates[i][1] for i in fitting)))

        key = ("site", frame, tuple(candidates))
        return start, self._builder.once(key, lambda: outcomes.site(resume))

    def _after_key(self, frame: _Frame, choices: _Choices, key: Key | None = None) -> int:
        """The state after a key's closing quote, or -1 if there are no `choices`."""
        builder = self._builder

        def fill(state: int) -> np.ndarray:
            if key:
                builder.keys[state] = key
            value, site = self._call(frame, choices)
            return builder.row({_COLON: builder.action(Call(self._before(b" ", value), site))})

        return builder.state(("after key", frame, frozenset(choices), key), fill) if choices else -1

    def _before(self, text: bytes, state: int) -> int:
        """The state from which `text` leads to `state`."""
        builder = self._builder
        for byte in reversed(text):
            state = builder.once(
                ("before", byte, state), functools.partial(builder.add, builder.row({byte: state}))
            )
        return state

    def _keys(self, frame: _Frame, steps: _Steps, space: bytes) -> int:
        """The state before `space` and a key. Names form a trie, and other keys are a call."""
        named, others = defaultdict(list), defaultdict(list)
        for each in steps:
            (named if isinstance(each[1].key, str) else others)[each[1].key].append(_choice(each))
        for members in {thread.members for choices in others.values() for _, thread in choices}:
            named |= {name: [] for name in members.names if name not in named}  # Not other keys.
        spend(len(named) * sum(map(len, others.values())))
        for name, choices in named.items():
            for case, own in others.items():
                unnamed = [x for x in own if name not in x[1].members.names]
                if unnamed and allows(case, name):
                    choices += unnamed
        new = {step.key for _, step in steps if not step.may_repeat}
        keys = {name: Key(index, name not in new) for index, name in enumerate(frame.keys)}
        ends = {name: self._after_key(frame, x, keys.get(name)) for name, x in named.items()}
        words = tuple(sorted((space + _dumps(name), end) for name, end in ends.items()))
        if not others:
            return self._trie(words, -1, -1)

        cases = tuple(others)
        outcomes = self._outcomes(cases, (0,) * len(cases))
        string = self._string(outcomes, tuple(enumerate(cases)), is_key=True, any_escape=not named)

        def resume(fitting: frozenset[int]) -> int:
            return self._after_key(frame, [each for i in fitting for each in others[cases[i]]])

        key = ("key site", frame, cases, tuple(frozenset(others[each]) for each in cases))
        site = self._builder.once(key, lambda: outcomes.site(resume))
        return self._trie(words, self._before(space + b'"', string), site)

    def _trie(self, words: _Words, other: int, site: int) -> int:
        """The state that reads any of `words`, or else goes on as `other` does, by a call.

        Tries have most of a schema's states and are quick to make. So each is made whole at once,
        and a schema with too many states is refused before much else is done.
        """
        builder, waiting = self._builder, []

        def named(words: _Words, other: int, site: int, is_root: bool = False) -> int:
            key = words, other, site, is_root
            if (state := self._trie_states.get(key)) is None:
                state = self._trie_states[key] = builder.add(builder.no_moves)
                waiting.append((state, words, other, site))
            return state

        root = named(words, other, site, is_root=True)
        while waiting:
            state, words, other, site = waiting.pop()
            by_byte, row, longest = {}, builder.no_moves, 0
            for text, target in words:
                longest = max(longest, len(text))
                if target >= 0 or other >= 0:
                    by_byte.setdefault(text[0], []).append((text[1:], target))
            builder.within_keys[state] = longest
            if words and other >= 0:
                builder.fallbacks[state] = named((), other, site)
            if other >= 0:
                calling = functools.partial(builder.calling, other, site)
                row = builder.once(("calling", other, site), calling)
            builder.rows[state] = row = row.copy()
            for byte, own in by_byte.items():
                after = builder.rows[other].item(byte) if other >= 0 else -1
                rest, target = own[0]
                row[byte] = named(tuple(own), after, site if after >= 0 else -1) if rest else target
        return root


def _needs_too_many_states(threads: set[_Thread]) -> bool:
    """Whether named keys lead to too many sets of threads. Each set spells the names anew."""
    names = {name for each in threads for name in each.members.names}
    spare = _SPARE_STATES // (1 + sum(len(f', "{name}": ') for name in names))
    most = sum(len(each.members.steps) for each in threads) + spare
    waiting = [frozenset(threads)] * (len(threads) > 1)
    seen = {*waiting}
    for running in waiting:
        by_name = defaultdict(set)
        for candidate, members, place in running:
            spend(_STEPS_A_THREAD * len(steps := members.steps[place]))
            for step in steps:
                if isinstance(step.key, str):
                    by_name[step.key].add((candidate, members, step.after))
        waiting += (new := {*map(frozenset, by_name.values())} - seen)
        seen |= new
        if len(seen) > most:
            return True
    return False


def _choice(taken: tuple[_Thread, Step]) -> tuple[Schema, _Thread]:
    (candidate, members, _), step = taken
    return step.value, _Thread(candidate, members, step.after)


@functools.lru_cache(maxsize=4096)
def _dumps(name: str) -> bytes:
    return json.dumps(name, ensure_ascii=False).encode(errors="backslashreplace")
