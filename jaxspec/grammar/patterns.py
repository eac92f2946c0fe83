"""Turns a pattern in Python's syntax into a `Regex`.

Python itself parses the pattern and says which characters each part matches, so `\\w`, `(?i)` and
the rest mean what they mean to `re`.
"""

import functools
import importlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from jaxspec.core.types import PyTree
from jaxspec.grammar.regex import ANY_TEXT, EMPTY, Characters, Regex, either, repeated, sequence

_Item = tuple[PyTree, PyTree]  # An operator of Python's parser, and its argument.
_SURROGATES = range(0xD800, 0xE000)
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


def pattern_regex(pattern: str | re.Pattern[str]) -> Regex:
    """Matches the strings that `re.fullmatch(pattern, ...)` matches."""
    return _translate(pattern, EMPTY, None)


def search_regex(pattern: str, unicode_letters: str = "", around: Regex = ANY_TEXT) -> Regex:
    """Matches the strings in which `pattern` is found, as a schema's `pattern` asks.

    Validators disagree on whether `\\w`, `\\d` and `\\s` are ASCII or Unicode, so a class holds
    only the characters that it holds both ways.

    Args:
        pattern: In Python's syntax.
        unicode_letters: Ranges, as between a class's brackets, in which Unicode alone decides.
        around: What may stand before and after the match, where no anchor forbids it.
    """
    return _translate(pattern, around, unicode_letters)


def _translate(pattern: str | re.Pattern[str], around: Regex, letters: str | None) -> Regex:
    text, flags = getattr(pattern, "pattern", pattern), getattr(pattern, "flags", 0)
    if not isinstance(text, str):
        raise TypeError(f"pattern must be a string; got {type(text).__name__}")
    try:
        parsed = _parser().parse(text, flags)
    except (re.error, OverflowError) as error:
        raise ValueError(f"pattern must be a regex; got {text!r:.200}: {error}") from None
    return _Place(text, letters, parsed.state.flags, around, around).items(parsed)


@functools.cache
def _parser() -> ModuleType:
    """Python's parser of patterns. It is private, so `import jaxspec` must not depend on it."""
    return importlib.import_module("re._parser")


@dataclass(frozen=True)
class _Place:
    """A place in a parsed pattern.

    Attributes:
        pattern: The whole pattern, for errors.
        letters: As `search_regex`'s `unicode_letters`, or None if Unicode decides everywhere.
        flags: Those of `re` that are on here.
        before: What may stand before the match, if this place begins it. Else None.
        after: What may stand after the match, if this place ends it. Else None.
    """

    pattern: str
    letters: str | None
    flags: int
    before: Regex | None
    after: Regex | None

    def items(self, items: Sequence[_Item]) -> Regex:
        items, before, after = list(items), self.before, self.after
        while before and items and _is_anchor(items[0], "AT_BEGINNING"):
            before, items = EMPTY, items[1:]
        while after and items and _is_anchor(items[-1], "AT_END"):
            after, items = EMPTY, items[:-1]
        if not items:
            return sequence(before or EMPTY, after or EMPTY)
        inner = [None] * (len(items) - 1)
        places = zip(items, [before, *inner], [*inner, after], strict=True)
        return sequence(*(replace(self, before=x, after=y)._item(item) for item, x, y in places))

    def _item(self, item: _Item) -> Regex:
        op, argument = item
        if op.name == "BRANCH":
            return either(map(self.items, argument[1]))
        if op.name == "SUBPATTERN":
            _, added, removed, body = argument
            removed |= re.ASCII if added & re.UNICODE else 0
            return replace(self, flags=(self.flags | added) & ~removed).items(body)
        if op.name in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, body = argument
            if most == 1:  # It may hold an anchor.
                return either([self.items(body), *[self.items([])] * (least == 0)])
            once = replace(self, before=None, after=None).items(body)
            regex = repeated(once, least, None if most == _parser().MAXREPEAT else most)
        elif op.name in _REFUSED:
            raise ValueError(
                f"pattern must not have {_REFUSED[op.name]}; got {self.pattern!r:.200}"
            )
        elif not (regex := self._characters(item)):
            raise ValueError(f"pattern has a part that matches no character: {self.pattern!r:.200}")
        if self.before or self.after:
            return sequence(self.before or EMPTY, regex, self.after or EMPTY)
        return regex

    def _characters(self, item: _Item) -> Characters:
        op, code = item
        if op.name == "LITERAL" and not self.flags & re.IGNORECASE:
            return () if code in _SURROGATES else ((code, code),)
        if op.name == "IN" and not self.flags & re.IGNORECASE and (plain := _plain_ranges(code)):
            return plain
        source = "." if op.name == "ANY" else f"[{_members(item)}]"
        if self.letters is not None:
            or_letter = f"|[{self.letters}]" if self.letters else ""
            source = f"(?=(?a:{source}){or_letter}){source}"
        return _matched_by(source, self.flags & (re.IGNORECASE | re.DOTALL | re.ASCII))


def _is_anchor(item: _Item, name: str) -> bool:
    return item[0].name == "AT" and item[1].name in (name, f"{name}_STRING")


def _plain_ranges(members: Sequence[_Item]) -> Characters:
    """The characters of a class that only lists them, else none. This spares a scan of Unicode."""
    if not all(op.name in ("LITERAL", "RANGE") for op, _ in members):
        return ()
    ranges = sorted(x if op.name == "RANGE" else (x, x) for op, x in members)
    return tuple(ranges) if max(last for _, last in ranges) < _SURROGATES.start else ()


def _members(item: _Item) -> str:
    """What stands between the brackets of a class."""
    op, argument = item
    match op.name:
        case "IN":
            return "".join(map(_members, argument))
        case "NEGATE":
            return "^"
        case "CATEGORY":
            return next(escape for escape, (_, x) in _parser().CATEGORIES.items() if x == [item])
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
