"""The cases of strings, numbers, booleans and null, and the automata of their texts."""

import functools
import json
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.core.types import JsonValue
from jaxspec.grammar.automaton import Automaton, complement, determinize, intersection, of_length
from jaxspec.grammar.budget import spend
from jaxspec.grammar.character_classes import Reading
from jaxspec.grammar.patterns import search_regex
from jaxspec.grammar.regex import NO_LIMIT, Regex, either, literal
from jaxspec.grammar.schemas.document import CONTENTS, PATTERNS, TIME_BOUNDS
from jaxspec.grammar.schemas.formats import format_automaton, time_bound
from jaxspec.grammar.schemas.numbers import fractions, multiples, number_regex

_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_BOUNDS |= {opposite: name for name, opposite in _BOUNDS.items()}
_LONG_STRING, _MOST_COUNTING_STATES = 255, 512
_AS_FLOATS = "floats"  # Marks a list of numbers in which a whole one is written as a float.


class Test(NamedTuple):
    """A keyword and its value, which a string or number must fit if `holds`, and else must not."""

    name: str
    value: JsonValue
    holds: bool = True


def opposite(test: Test) -> Test:
    """The test that passes where `test` fails."""
    name, value, holds = test
    if name in _BOUNDS:
        return Test(_BOUNDS[name], value)
    if name in ("minLength", "maxLength"):
        return Test("maxLength", value - 1) if name == "minLength" else Test("minLength", value + 1)
    return Test(name, value, not holds)


class Scalar(NamedTuple):
    """The values of one `kind` that pass the `tests`, and are among `values` if there are any."""

    kind: str
    values: frozenset[Hashable] | None = None
    tests: frozenset[Test] = frozenset()

    @staticmethod
    def passing(kind: str, *tests: Test) -> "Scalar":
        """The values that pass the `tests`."""
        return Scalar(kind, None, frozenset(tests))

    @staticmethod
    def listing(kind: str, values: frozenset[Hashable]) -> "Scalar":
        """These `values`. As 1 equals 1.0, a test keeps note of how they were written."""
        has_floats = any(isinstance(each, float) and each.is_integer() for each in values)
        return Scalar(kind, values, frozenset([Test(_AS_FLOATS, None)] * has_floats))

    @property
    def least(self) -> int:
        """A string's fewest characters."""
        return int(max((x.value for x in self.tests if x.name == "minLength"), default=0))

    @property
    def most(self) -> int:
        """A string's most characters."""
        limits = [NO_LIMIT, *(x.value for x in self.tests if x.name == "maxLength")]
        if self.kind == "string" and self.values:
            limits.append(max(len(str(each)) for each in self.values))
        return int(min(limits))

    def __and__(self, other: "Scalar") -> "Scalar":
        lists = [each for each in (self.values, other.values) if each is not None]
        tests = self.tests | other.tests
        if not lists:
            return Scalar(self.kind, None, tests)
        bans = {test for test in tests if test.name == "enum"}
        values = frozenset.intersection(*lists).difference(*(test.value for test in bans))
        return Scalar(self.kind, values, tests - bans)


@functools.lru_cache(maxsize=4096)
def allows(case: Scalar, text: str) -> bool:
    """Whether the string `text` is in `case`."""
    return len(text) <= case.most and scalar_automaton(case).accepts(text)


def counted_length(cases: Sequence[Scalar]) -> int:
    """The length to which a counter holds strings that may be in any of the `cases`.

    A case with a lower `most` needs states for each character. Where that is too many, cases with
    no `most` are held to the greatest that another has.
    """
    limited = [case for case in cases if case.values is None and case.most < NO_LIMIT]
    if not limited:
        return NO_LIMIT
    most = max(case.most for case in cases if case.most < NO_LIMIT)
    states = sum(case.most * len(scalar_automaton(case).moves) for case in limited)
    shortened = (case & Scalar.passing("string", Test("maxLength", most)) for case in cases)
    if most >= _LONG_STRING and states > _MOST_COUNTING_STATES and all(map(has_values, shortened)):
        return most
    return max(case.most for case in cases)


@functools.lru_cache(maxsize=4096)
def has_values(case: Scalar) -> bool:
    """Whether any value is in `case`."""
    if case.values is not None and not (case.values and case.tests):
        return bool(case.values)
    if case.least > case.most:
        return False
    moves, may_end, _, _ = scalar_automaton(case)
    reached, seen, length = {0}, {0, -1}, 0
    while reached and not may_end[[*reached]].any():
        reached, length = set(np.unique(moves[[*reached]]).tolist()) - seen, length + 1
        seen |= reached
    return bool(reached) and length <= case.most


@functools.lru_cache(maxsize=1024)
def scalar_automaton(case: Scalar, with_most: bool = False) -> Automaton:
    """Matches a string's characters, without quotes or escapes, or another value's JSON.

    A string's `most` is left to a counter, unless `with_most`.
    """
    tests = sorted(case.tests, key=lambda test: (test.name, str(test.value), test.holds))
    parts: list[Regex | Automaton] = []
    own = tuple(test for test in tests if case.kind == "string" and "Length" not in test.name)
    if case.values is not None:
        texts = sorted(_texts(case))
        for test in own:  # To try each string is quicker than a product with all of them.
            spend(sum(map(len, texts)))
            texts = [*filter(_string_test(*test).accepts, texts)]
        parts.append(either(map(literal, texts)))
    elif own:
        parts.append(_string_tests(own))
    if case.kind == "string":
        is_bounded = with_most and case.values is None and case.most < NO_LIMIT
        parts.append(of_length(case.least, max(case.most, 0) if is_bounded else None))
    elif case.kind == "number":
        if case.values is None or any(test.name in (*_BOUNDS, "integer") for test in tests):
            whole = Test("integer", None) in tests
            parts.append(number_regex([x[:2] for x in tests if x.name in _BOUNDS], whole=whole))
        parts += [each for test in tests for each in _number_test(*test)]
    return intersection(*parts)


def _texts(case: Scalar) -> set[str]:
    values: frozenset[JsonValue] = case.values or frozenset()
    if case.kind == "string":
        return {each for each in values if len(each) <= case.most}
    if case.kind == "number":
        whole = [int(each) for each in values if each % 1 == 0]
        floats = [*map(float, whole)] if Test(_AS_FLOATS, None) in case.tests else []
        fractional = [each for each in values if each % 1 != 0]
        return {json.dumps(each, allow_nan=False) for each in (*whole, *floats, *fractional)}
    return set(map(json.dumps, values))


@functools.lru_cache(maxsize=1024)
def _string_tests(tests: tuple[Test, ...]) -> Automaton:
    """The strings that pass all `tests`. Cases whose tests begin alike share that work."""
    last = _string_test(*tests[-1])
    return intersection(_string_tests(tests[:-1]), last) if len(tests) > 1 else last


@functools.lru_cache(maxsize=256)
def _string_test(name: str, value: JsonValue, holds: bool) -> Automaton:
    if name == "pattern":
        matches = search_regex(value, Reading.NARROW if holds else Reading.WIDE)
    elif name == PATTERNS:
        matches = search_regex(value, Reading.PYDANTIC)
    elif name == "format":
        matches = format_automaton(value)
    elif name == TIME_BOUNDS:
        matches = time_bound(*value)
    else:
        matches = value if name == CONTENTS else either(map(literal, sorted(value)))
    return determinize(matches) if holds else complement(matches)


def _number_test(name: str, value: JsonValue, holds: bool) -> list[Regex | Automaton]:
    if name == "multipleOf":
        return [multiples(value, holds)]
    if name == "enum":
        sides = ("exclusiveMinimum", "exclusiveMaximum")
        return [
            either(number_regex([(x, each)], whole=False) for x in sides) for each in sorted(value)
        ]
    if name == PATTERNS:
        return [search_regex(value, Reading.NARROW)]
    return [fractions()] if name == "integer" and not holds else []
