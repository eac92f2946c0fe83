"""Respells a Python pattern for outlines-core, so that it means what it means to `re.fullmatch`.

The two read `\\w`, `\\s`, `(?i)`, `[[a]]`, `a*+` and more differently. So Python parses the pattern
and says which characters each part matches, and outlines-core gets only ranges of code points.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxspec.core.types import PyTree
from jaxspec.grammar.limits import MAX_STATES, too_large
from jaxspec.grammar.regex import Characters, either, one_of, repeated

_parser = importlib.import_module("re._parser")  # Python has no public parser of patterns.

_Item = tuple[PyTree, PyTree]
_SURROGATES = range(0xD800, 0xE000)
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_CATEGORIES = {
    items[0][1]: escape for escape, (op, items) in _parser.CATEGORIES.items() if op.name == "IN"
}
_REFUSED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "AT": r"\b, \B, or an anchor that is not at an end",
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


def pattern_regex(pattern: str | re.Pattern[str]) -> str:
    """Matches the strings that `pattern` matches in full."""
    return Pattern(pattern).regex()


@dataclass
class Pattern:
    """A parsed pattern.

    Attributes:
        spell: Gives the regex of one character out of some.
        portable: Whether a class holds only what it holds both with `re.ASCII` and without.
        anchors: After `regex`, the ends that have one: "start", "end" or both.
    """

    source: str | re.Pattern[str]
    spell: Callable[[Characters], str] = one_of
    portable: bool = False
    anchors: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        text, flags = getattr(self.source, "pattern", self.source), getattr(self.source, "flags", 0)
        if not isinstance(text, str):
            raise TypeError(f"pattern must be a string; got {type(text).__name__}")
        try:
            self._parsed = _parser.parse(text, flags)
        except (re.error, OverflowError) as error:
            raise ValueError(f"pattern must be a regex; got {text!r:.200}: {error}") from None

    def regex(self) -> str:
        """Matches the same strings, with each character as `spell` has it."""
        return self._sequence(self._parsed, self._parsed.state.flags, True, True)

    def limit_length(self, least: int, most: int | None) -> None:
        """Leaves only the strings of these lengths, if they all are, or one repeat decides that."""
        shortest, longest = self._parsed.getwidth()
        if least <= shortest and (most is None or longest <= most):
            return
        widths = [_parser.SubPattern(self._parsed.state, [x]).getwidth() for x in self._parsed]
        match [(i, *self._parsed[i]) for i, (low, high) in enumerate(widths) if low < high]:
            case [(index, op, (low, high, body))] if body.getwidth() == (1, 1):
                others = shortest - low
                low, high = max(low, least - others), min(high, (most or high + others) - others)
                if low <= high and most != 0:
                    self._parsed[index] = op, (low, high, body)
                    return
        raise ValueError(
            f"the pattern {self.source!r:.200} cannot be held to minLength and maxLength; "
            "put those in its repeats, as {n,m}"
        )

    def _sequence(self, items: Sequence[_Item], flags: int, first: bool, last: bool) -> str:
        """`first` and `last` are whether nothing can come before `items`, and after."""
        items = list(items)
        while first and items and _is_anchor(items[0], "AT_BEGINNING"):
            self.anchors.add("start")
            del items[0]
        while last and items and _is_anchor(items[-1], "AT_END"):
            self.anchors.add("end")
            del items[-1]
        return "".join(
            self._item(item, flags, first and index == 0, last and index == len(items) - 1)
            for index, item in enumerate(items)
        )

    def _item(self, item: _Item, flags: int, first: bool, last: bool) -> str:
        op, argument = item
        if op.name == "BRANCH":
            return either(self._sequence(each, flags, first, last) for each in argument[1])
        if op.name == "SUBPATTERN":
            _, added, removed, body = argument
            removed |= re.ASCII if added & re.UNICODE else 0
            return self._sequence(body, (flags | added) & ~removed, first, last)
        if op.name in _REPEATS:
            least, most, body = argument
            most = None if most == _parser.MAXREPEAT else most
            if max(least, most or 0) > MAX_STATES:
                raise too_large(f"{MAX_STATES} states")
            once = most == 1
            return repeated(self._sequence(body, flags, first and once, last and once), least, most)
        if op.name in _REFUSED:
            raise ValueError(f"pattern must not have {_REFUSED[op.name]}; got {self.source!r:.200}")
        if characters := self._characters(item, flags):
            return self.spell(characters)
        raise ValueError(f"pattern has a part that matches no character: {self.source!r:.200}")

    def _characters(self, item: _Item, flags: int) -> Characters:
        op, code = item
        if op.name == "LITERAL" and not flags & re.IGNORECASE:
            return () if code in _SURROGATES else ((code, code),)
        source = "." if op.name == "ANY" else f"[{_members(item)}]"
        source = f"(?=(?a:{source})){source}" if self.portable else source
        return _matched_by(source, flags & (re.IGNORECASE | re.DOTALL | re.ASCII))


def _is_anchor(item: _Item, name: str) -> bool:
    return item[0].name == "AT" and item[1].name in (name, f"{name}_STRING")


def _members(item: _Item) -> str:
    """What stands between the brackets of a class."""
    op, argument = item
    match op.name:
        case "IN":
            return "".join(map(_members, argument))
        case "NEGATE":
            return "^"
        case "CATEGORY":
            return _CATEGORIES[argument]
        case "RANGE":
            return "-".join(f"\\U{code:08x}" for code in argument)
        case "LITERAL" | "NOT_LITERAL":
            return "^" * (op.name == "NOT_LITERAL") + f"\\U{argument:08x}"
    raise ValueError(f"pattern has a part of an unknown kind, {op.name}")


@functools.lru_cache(maxsize=1024)
def _matched_by(source: str, flags: int) -> Characters:
    runs, found = re.compile(f"(?:{source})++", flags), []
    for start, stop in ((0, _SURROGATES.start), (_SURROGATES.stop, sys.maxunicode + 1)):
        found += [(run.start(), run.end() - 1) for run in runs.finditer(_unicode(), start, stop)]
    return tuple(found)


@functools.cache
def _unicode() -> str:
    """Every code point, at its own index."""
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
