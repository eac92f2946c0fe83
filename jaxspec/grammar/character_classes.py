"""The characters that one part of a pattern matches. Python's `re` is asked about each of them."""

import contextlib
import enum
import functools
import importlib
import re
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TypeAlias

import numpy as np
import regex

from jaxspec.core.types import PyTree
from jaxspec.grammar.regex import Characters

Item: TypeAlias = tuple[PyTree, PyTree]
"""An operator of Python's parser, and its argument."""

_SURROGATES = range(0xD800, 0xE000)
_RARE_LETTER = 0x10300  # Of Old Italic.
# All of Unicode's letters would take 300 states a character. These are the scripts from Latin to
# Arabic, those of India and South-East Asia, Georgian, Ethiopic, kana, the common CJK ideographs
# and Hangul.
_COMMON_SCRIPTS = (
    r"\xc0-\u024f\u0300-\u06ff\u0900-\u0eff\u1000-\u10ff\u1200-\u137f\u1780-\u17ff\u1e00-\u1eff"
    r"\u3041-\u30ff\u4e00-\u9fff\uac00-\ud7a3"
)


class Reading(enum.Enum):
    """What `\\w`, `\\d`, `\\s` and `$` mean. Validators disagree on that.

    Attributes:
        PYTHON: As in `re`.
        NARROW: Only what they match both as ASCII and as Unicode.
        WIDE: All that they match either way, for a pattern that must not be found.
        PYDANTIC: As `NARROW`, but Unicode alone decides in the common scripts, and a combining
            mark belongs to a word, as in Rust. A pattern that has flags is one that `re` runs.
    """

    PYTHON = enum.auto()
    NARROW = enum.auto()
    WIDE = enum.auto()
    PYDANTIC = enum.auto()

    @property
    def negated(self) -> "Reading":
        """The reading for a part that must not match."""
        if self is Reading.PYTHON:
            return self
        return Reading.NARROW if self is Reading.WIDE else Reading.WIDE


@functools.cache
def parser() -> ModuleType:
    """Python's parser of patterns. It is private, so `import jaxspec` must not depend on it."""
    return importlib.import_module("re._parser")


def characters(item: Item, flags: int, reading: Reading, has_marks: bool = False) -> Characters:
    """What `item` matches. With `has_marks`, a word's characters include combining marks."""
    op, code = item
    if op.name == "LITERAL" and not flags & re.IGNORECASE:
        return () if code in _SURROGATES else ((code, code),)
    if op.name == "IN" and not flags & re.IGNORECASE and (plain := _plain_ranges(code)):
        return plain
    source = "." if op.name == "ANY" else f"[{_members(item)}]"
    return _matched_by(source, flags & (re.IGNORECASE | re.DOTALL | re.ASCII), reading, has_marks)


@functools.cache
def property_ranges(name: str, holds: bool = True) -> str:
    """The characters with a Unicode property, such as "Lu" or "Han", as in a class's brackets."""
    with contextlib.suppress(regex.error):
        # `regex` would read a name of another form as literal text.
        if re.fullmatch(r"(?a)\w+(=\w+)?", name) and (
            ranges := _ranges(_with_property(name) == holds)
        ):
            return "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in ranges)
    raise ValueError(
        rf"pattern's \p must name a Unicode property, such as L or Greek; got {name!r:.40}"
    )


def _plain_ranges(members: Sequence[Item]) -> Characters:
    """The characters of a class that only lists them, else none. This spares a scan of Unicode."""
    if not all(op.name in ("LITERAL", "RANGE") for op, _ in members):
        return ()
    ranges = sorted(x if op.name == "RANGE" else (x, x) for op, x in members)
    are_valid = all(last < _SURROGATES.start or first >= _SURROGATES.stop for first, last in ranges)
    return tuple(ranges) if are_valid else ()


def _members(item: Item) -> str:
    """What stands between the brackets of a class."""
    op, argument = item
    match op.name:
        case "IN":
            return "".join(map(_members, argument))
        case "NEGATE":
            return "^"
        case "CATEGORY":
            return next(escape for escape, (_, x) in parser().CATEGORIES.items() if x == [item])
        case "RANGE":
            return "-".join(f"\\U{code:08x}" for code in argument)
        case "LITERAL" | "NOT_LITERAL":
            return "^" * (op.name == "NOT_LITERAL") + f"\\U{argument:08x}"
    raise ValueError(f"pattern has a part of an unknown kind, {op.name}")


@functools.lru_cache(maxsize=1024)
def _matched_by(source: str, flags: int, reading: Reading, has_marks: bool) -> Characters:
    is_in = _scanned(source, flags)
    in_ascii = is_in if reading is Reading.PYTHON else _scanned(source, flags | re.ASCII)
    if has_marks and re.search(r"\\[wW]", source):
        # Marks are matched as any letter is that the class does not name.
        is_in = np.where(_with_property("M"), is_in[_RARE_LETTER], is_in)
    if reading is Reading.PYDANTIC and (is_in != in_ascii).any():
        # Rust has no fractions, such as "৴", among a word's characters.
        in_ascii = in_ascii | _scanned(f"[{_COMMON_SCRIPTS}]", 0) & ~_with_property("No")
    is_in = is_in | in_ascii if reading is Reading.WIDE else is_in & in_ascii
    is_in[_SURROGATES.start : _SURROGATES.stop] = False
    return _ranges(is_in)


def _scanned(source: str, flags: int) -> np.ndarray:
    """Whether each code point is in the class `source`."""
    return _covered(run.span() for run in re.finditer(f"{source}{source}*+", _unicode(), flags))


@functools.lru_cache(maxsize=8)
def _with_property(name: str) -> np.ndarray:
    return _covered(run.span() for run in regex.finditer(rf"\p{{{name}}}+", _unicode()))


def _covered(spans: Iterable[tuple[int, int]]) -> np.ndarray:
    is_in = np.zeros(sys.maxunicode + 1, bool)
    for start, stop in spans:
        is_in[start:stop] = True
    return is_in


def _ranges(is_in: np.ndarray) -> Characters:
    bounds = np.flatnonzero(np.diff(is_in, prepend=False, append=False)).reshape(-1, 2)
    return tuple((first, stop - 1) for first, stop in bounds.tolist())


@functools.cache
def _unicode() -> str:
    """Every code point, at its own index."""
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
