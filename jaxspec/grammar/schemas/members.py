"""The orders in which the members of an array or an object may come, and how deep values must nest.

Each case is a small nondeterministic automaton, whose steps read a whole item or member.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxspec.grammar.budget import spend
from jaxspec.grammar.regex import NO_LIMIT, TooLargeError
from jaxspec.grammar.schemas.cases import Array, Case, Object, Part, Rule, Schema, joined
from jaxspec.grammar.schemas.document import Node
from jaxspec.grammar.schemas.keywords import Meanings
from jaxspec.grammar.schemas.scalars import Scalar, Test, allows, has_values, opposite

_MAX_STEPS = 2**19  # In a whole schema.
_MAX_PLACES, _MAX_UNIQUE, _MAX_SOME, _MAX_KINDS_OF_KEYS = 2**14, 8, 6, 256


class Place(NamedTuple):
    """How far an array or an object has come.

    Attributes:
        position: In an object, how many of its keys that have an order are past. Where optional
            keys may come late, only a required one moves it on.
        size: How many members it has, counted as far as that matters.
        missing: The indices in the case's `some` that no member has met yet.
        used: The values so far, where they must differ.
    """

    position: int
    size: int
    missing: frozenset[int]
    used: frozenset[int] = frozenset()


class Step(NamedTuple):
    """A member, and the place after it.

    Attributes:
        key: A name, a case of other keys, or None in an array.
        value: Its schema.
        after: The next place.
        may_repeat: Whether the object may have this name already, which only its frame knows.
    """

    key: str | Scalar | None
    value: Schema
    after: Place
    may_repeat: bool = False


class Members:
    """The automaton of one case. If `is_counted`, the case's `most` is left to a counter.

    An object's keys have an order: the listed ones, other required ones, and then all others. If
    `is_strict`, they come in that order. Else a key only waits for the required ones before it.

    Attributes:
        start: The first place.
        steps: Those from each place.
        ends: The places at which it may close.
        names: The keys that have steps of their own, so that a case of other keys excludes them.
        unordered: The names that may come late. The frame must remember which of them have come.
    """

    def __init__(
        self, case: Array | Object, is_counted: bool, is_strict: bool, outline: "Outline"
    ) -> None:
        self.case, self._outline, self._number = case, outline, outline.spend(1)
        self._most = NO_LIMIT if is_counted else case.most
        if len(case.some) > _MAX_SOME:
            raise TooLargeError(f"{_MAX_SOME} conditions on some member")
        self.start = Place(0, 0, frozenset(range(len(case.some))))
        self.steps: dict[Place, list[Step]] = {self.start: []}
        self.names: dict[str, Schema | None] = {}
        self.unordered: list[str] = []
        if isinstance(case, Array):
            self._ordered, self._first_optional = [], 0
            self._unique = self._unique_values(case) if case.is_unique and case.most > 1 else None
            self._counted_to = max(len(case.prefix), case.least, 0, *(i for i, _ in case.some))
        else:
            self._read_keys(case)
            # Where members are counted or searched, the steps must know which keys are left.
            counts = case.most < NO_LIMIT or case.least > max(len(case.required), 1)
            if not (is_strict or counts or case.some):
                self.unordered = [x for x in self.names if x not in case.required]
        waiting = [self.start]
        for place in waiting:
            if place.size < self._most:
                steps = (
                    self._items(case, place)
                    if isinstance(case, Array)
                    else self._members(case, place)
                )
                self.steps[place] = [*steps]
            if len(waiting) > _MAX_PLACES:
                raise TooLargeError(f"{_MAX_PLACES} states to count one value's members")
            outline.spend(1 + len(self.steps[place]))
            for step in self.steps[place]:
                if step.after not in self.steps:
                    self.steps[step.after] = []
                    waiting.append(step.after)
        self.ends = {
            x
            for x in waiting
            if x.position >= self._first_optional and x.size >= case.least and not x.missing
        }

    def __hash__(self) -> int:
        """The same in every process, and so are the order of a set of these and the tables."""
        return self._number

    def _items(self, case: Array, place: Place) -> Iterator[Step]:
        item = case.item(place.size)
        some = {i: case.some[i][1] for i in place.missing if place.size >= case.some[i][0]}
        if self._unique is None:
            yield from self._meeting(None, item, place, some)
        for index, value in enumerate(self._unique or ()):
            if index not in place.used:
                used = place._replace(used=place.used | {index})
                yield from self._meeting(None, joined(item, value), used, some)

    def _members(self, case: Object, place: Place) -> Iterator[Step]:
        def named(name: str, position: int) -> Iterable[Step]:
            value = self.names[name]
            some = {i: case.some[i].value for i in place.missing if case.some[i].covers(name)}
            return (
                ()
                if value is None
                else self._meeting(name, value, place._replace(position=position), some)
            )

        if self.unordered:
            may_repeat = place.size > 0 or not case.least  # Else this is the first member.
            for position, name in enumerate(self.names):
                if name not in case.required:
                    for step in named(name, place.position):
                        yield step._replace(may_repeat=may_repeat)
                elif position >= place.position:
                    yield from named(name, position + 1)
                    return
            for keys, value in self._other_keys:
                yield from self._meeting(keys, value, place, {})
            return
        for position in range(place.position, len(self._ordered)):
            yield from named(self._ordered[position], position + 1)
            if self._ordered[position] in case.required:
                return
        last = len(self._ordered)
        # A later member with the same key would replace one that has met a condition on its value.
        if place.position > last:
            return
        steps = [step for name in [*self.names][last:] for step in named(name, last)]
        for keys, value in self._other_keys:
            some = {
                i: case.some[i].value for i in place.missing if {*case.some[i].tests} <= keys.tests
            }
            steps += self._meeting(keys, value, place._replace(position=last), some)
        for step in steps:
            is_final = any(
                self._is_selective(case.some[i]) for i in place.missing - step.after.missing
            )
            after = step.after._replace(position=last + is_final)
            yield step._replace(after=after, may_repeat=True)

    def _meeting(
        self, key: str | Scalar | None, value: Schema, place: Place, some: dict[int, Schema]
    ) -> Iterator[Step]:
        """A member's steps: one for each choice among the conditions in `some` that it meets."""
        size = place.size + 1 if self._most < NO_LIMIT else min(place.size + 1, self._counted_to)
        for count in range(len(some) + 1):
            for met in itertools.combinations(some, count):
                after = Place(place.position, size, place.missing.difference(met), place.used)
                yield Step(key, joined(value, *(some[i] for i in met)) if met else value, after)

    def _is_selective(self, rule: Rule) -> bool:
        return not self._outline.allows_anything(rule.value)

    def _read_keys(self, case: Object) -> None:
        self._ordered = [*case.order]
        required = [index + 1 for index, name in enumerate(self._ordered) if name in case.required]
        self._first_optional, self._counted_to = max(required, default=0), case.least
        keys = [
            x
            for x in self._outline.cases(case.keys)
            if isinstance(x, Scalar) and x.kind == "string"
        ]
        rules = case.rules + case.some
        others = [*case.by_name, *(name for rule in rules for name in sorted(rule.exempt))]
        spend((len(self._ordered) + len(others)) * (len(keys) + len(rules)))
        is_open = not self._outline.is_closed or case.patterns or case.some or not case.listed
        for index, name in enumerate(dict.fromkeys(self._ordered + others)):
            is_allowed = (is_open or index < len(self._ordered)) and any(
                allows(x, name) for x in keys
            )
            self.names[name] = case.value(name) if is_allowed else None

        # Other keys are split by the patterns that they match, until each rule covers all or none.
        keys = keys if is_open else []
        for pattern in sorted({test.value for rule in rules for test in rule.tests}):
            tests = Test("pattern", pattern), opposite(Test("pattern", pattern))
            split = (each & Scalar.passing("string", test) for each in keys for test in tests)
            if len(keys := [*filter(has_values, split)]) > _MAX_KINDS_OF_KEYS:
                raise TooLargeError(f"{_MAX_KINDS_OF_KEYS} combinations of patternProperties")
        values = (
            joined(*(x.value for x in case.rules if {*x.tests} <= each.tests)) for each in keys
        )
        self._other_keys = [x for x in zip(keys, values, strict=True) if self._outline.cases(x[1])]
        if case.least > len(case.required) + 1:
            if self._other_keys:
                raise ValueError(
                    "minProperties may exceed the number of required properties by at most 1, "
                    "unless additionalProperties is false: other keys could repeat"
                )
            self._ordered = [*self.names]

    def _unique_values(self, case: Array) -> list[Schema]:
        """A schema for each value that an item can have."""
        cases = [each for item in (*case.prefix, case.rest) for each in self._outline.cases(item)]
        lists = [each for each in cases if isinstance(each, Scalar) and each.values is not None]
        values = {(each.kind, value): value for each in lists for value in each.values or ()}
        if len(lists) < len(cases) or len(values) > _MAX_UNIQUE:
            raise ValueError(
                f"uniqueItems needs items from an enum of at most {_MAX_UNIQUE} values"
            )
        return [(Part(Node({"const": values[key]})),) for key in sorted(values, key=str)]


class Outline:
    """Knows which of a document's schemas have any value, and how deep the flattest one nests.

    Attributes:
        is_closed: Whether an object that lists properties has no others, unless it describes them.
        is_strict: Whether keys come only in the order of `properties`.
    """

    def __init__(self, meanings: Meanings, is_closed: bool, is_strict: bool) -> None:
        self.is_closed, self.is_strict = is_closed, is_strict
        self._meanings, self._steps = meanings, 0
        self._depths: dict[Schema, int] = {}
        self._cases: dict[Schema, tuple[Case, ...]] = {}
        self._members: dict[tuple[Array | Object, bool, bool], Members] = {}
        self._place_depths: dict[Members, dict[Place, int]] = {}

    def cases(self, schema: Schema) -> tuple[Case, ...]:
        """The cases of `schema`, less those that plainly have no values."""
        if schema not in self._cases:
            cases = itertools.chain(*self._meanings.cases(schema).values())
            with first_node(schema).placing_errors():
                self._cases[schema] = tuple(x for x in cases if not self._meanings.is_empty(x, 0))
        return self._cases[schema]

    def allows_anything(self, schema: Schema) -> bool:
        """Whether `schema` plainly does."""
        return self.cases(schema) == self.cases(())

    def members(self, case: Array | Object, is_counted: bool, is_strict: bool = False) -> Members:
        """The automaton of `case`."""
        key = case, is_counted, is_strict or self.is_strict
        if key not in self._members:
            self._members[key] = Members(*key, self)
        return self._members[key]

    def depth(self, schema: Schema) -> int:
        """How deep the flattest value of `schema` nests, or `NO_LIMIT` if it has no value."""
        if schema not in self._depths:
            self._settle(schema)
        return self._depths[schema]

    def place_depths(self, members: Members) -> dict[Place, int]:
        """For each place, how deep the members must nest that are needed to close from there."""
        if members not in self._place_depths:
            for step in itertools.chain(*members.steps.values()):
                self.depth(step.value)
            self._place_depths[members] = self._depths_so_far(members)
        return self._place_depths[members]

    def spend(self, steps: int) -> int:
        """Counts the document's work, and returns the total. Raises once that is too much."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise TooLargeError(f"{_MAX_STEPS} ways for one member to follow another")
        return self._steps

    def _settle(self, root: Schema) -> None:
        """Finds the depths of `root` and all within it. It iterates, as they may recur."""
        schemas, containers = [root], dict[Schema, Sequence[Members]]()
        self._depths[root] = NO_LIMIT
        for schema in schemas:
            cases = self.cases(schema)
            with first_node(schema).placing_errors():
                own = [self.members(x, can_count(x)) for x in cases if not isinstance(x, Scalar)]
            if len(own) < len(cases):
                self._depths[schema] = 0
            elif own:
                containers[schema] = own
            for members in own:
                for step in itertools.chain(*members.steps.values()):
                    if step.value not in self._depths:
                        self._depths[step.value] = NO_LIMIT
                        schemas.append(step.value)
        has_changed = True
        while has_changed:
            has_changed = False
            for schema, own in reversed(containers.items()):
                depth = min(self._depths_so_far(members)[members.start] for members in own)
                has_changed |= depth < self._depths[schema]
                self._depths[schema] = depth

    def _depths_so_far(self, members: Members) -> dict[Place, int]:
        depths = {place: 0 if place in members.ends else NO_LIMIT for place in members.steps}
        # A step leads to a place that comes later in this order, or back to its own.
        order = sorted(
            depths.keys() - members.ends,
            key=lambda x: (x.position, x.size, -len(x.missing), len(x.used)),
        )
        for place in reversed(order):
            spend(len(members.steps[place]))
            needs = (max(self._depths[x.value] + 1, depths[x.after]) for x in members.steps[place])
            depths[place] = min([NO_LIMIT, *needs])
        return depths


def can_count(case: Array | Object) -> bool:
    """Whether a counter can enforce the case's `most`, and never lead to a dead end."""
    return 0 < case.most < NO_LIMIT and not case.some


def first_node(schema: Schema) -> Node:
    return schema[0].node if schema else Node({})
