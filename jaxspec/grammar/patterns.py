"""Turns a pattern in Python's syntax into a `Regex`.

Python itself parses the pattern and says which characters each part matches, so `\\w`, `(?i)` and
the rest mean what they mean to `re`.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxspec.grammar.assertions import FIRST_MARK, MAX_MARKS, Assertion, mark, with_assertions
from jaxspec.grammar.automaton import Automaton, complement, determinize, of_length
from jaxspec.grammar.character_classes import Item, Reading, characters, parser
from jaxspec.grammar.dialects import in_pythons_syntax, is_rust
from jaxspec.grammar.regex import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Regex,
    TooLargeError,
    either,
    literal,
    repeated,
    sequence,
)

_REFUSED = {
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}
_MAX_NESTING = 2  # Each level multiplies the work.
_ANYTHING = of_length(0, None)
_UNMARKED_TEXT = repeated(((0, FIRST_MARK - 1), (FIRST_MARK + MAX_MARKS, 0x10FFFF)))


def pattern_regex(pattern: str | re.Pattern[str]) -> Regex:
    """Matches the strings that `re.fullmatch(pattern, ...)` matches."""
    text, flags = getattr(pattern, "pattern", pattern), getattr(pattern, "flags", 0)
    if not isinstance(text, str):
        raise TypeError(f"pattern must be a string; got {type(text).__name__}")
    return _translate(text, flags, Reading.PYTHON, EMPTY)


def search_regex(pattern: str, reading: Reading = Reading.NARROW) -> Regex:
    """Matches the strings in which `pattern` is found, as a schema's `pattern` asks."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Of "[[" and "--".
        return _translate(in_pythons_syntax(pattern, reading), 0, reading, ANY_TEXT)


def _translate(text: str, flags: int, reading: Reading, around: Regex) -> Regex:
    try:
        parsed = parser().parse(text, flags)
    except (re.error, OverflowError) as error:
        raise ValueError(f"pattern must be a regex; got {text!r:.200}: {error}") from None
    return _Place(text, reading, parsed.state.flags, around, around).whole(parsed)


@dataclass(frozen=True)
class _Place:
    """A place in a parsed pattern.

    Attributes:
        pattern: The whole pattern, for errors.
        reading: What its classes mean.
        flags: Those of `re` that are on here.
        before: What may stand before the match, if this place begins it. Else None.
        after: What may stand after the match, if this place ends it. Else None.
        context: Within a lookahead, a character like the one before it, or "" at the start.
        nesting: How many lookarounds it is in.
        assertions: Those that have been marked so far.
    """

    pattern: str
    reading: Reading
    flags: int
    before: Regex | None
    after: Regex | None
    context: str = ""
    nesting: int = 0
    assertions: list[Assertion] = field(default_factory=list)

    def whole(self, items: Sequence[Item]) -> Regex:
        place = replace(self, assertions=[])
        regex = place._items(items)
        if not place.assertions:
            return regex
        # What stands around the match must not swallow the marks.
        ends = {x: _UNMARKED_TEXT for x in ("before", "after") if getattr(self, x) is ANY_TEXT}
        place = replace(self, assertions=[], **ends)
        return with_assertions(place._items(items), place.assertions, self.context)

    def _items(self, items: Sequence[Item]) -> Regex:
        items, before, after = list(items), self.before, self.after
        while before and items and self._is_plain_anchor(items[0], "AT_BEGINNING"):
            before, items = EMPTY, items[1:]
        while after and items and self._is_plain_anchor(items[-1], "AT_END"):
            may_have_line_end = after is not EMPTY and items[-1][1].name == "AT_END"
            after, items = self._line_end() if may_have_line_end else EMPTY, items[:-1]
        if not items:
            return sequence(before or EMPTY, after or EMPTY)
        inner = [None] * (len(items) - 1)
        places = zip(items, [before, *inner], [*inner, after], strict=True)
        return sequence(*(replace(self, before=x, after=y)._item(item) for item, x, y in places))

    def _item(self, item: Item) -> Regex:
        op, argument = item
        if op.name == "BRANCH":
            return either(map(self._items, argument[1]))
        if op.name == "SUBPATTERN":
            _, added, removed, body = argument
            removed |= re.ASCII if added & re.UNICODE else 0
            return replace(self, flags=(self.flags | added) & ~removed)._items(body)
        if op.name in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, body = argument
            if most == 1:  # It may hold an anchor.
                return either([self._items(body), *[self._items([])] * (least == 0)])
            once = replace(self, before=None, after=None)._items(body)
            regex = repeated(once, least, None if most == parser().MAXREPEAT else most)
        elif op.name in ("ASSERT", "ASSERT_NOT"):
            regex = self._lookaround(op.name == "ASSERT", *argument)
        elif op.name in ("AT", "FAILURE"):
            regex = self._anchor(argument.name) if op.name == "AT" else NOTHING
        elif op.name in _REFUSED:
            raise self._refusal(_REFUSED[op.name])
        elif not (regex := self._characters(item)) and self.reading is Reading.PYTHON:
            raise ValueError(f"pattern has a part that matches no character: {self.pattern!r:.200}")
        if self.before or self.after:
            return sequence(self.before or EMPTY, regex, self.after or EMPTY)
        return regex

    def _characters(self, item: Item) -> Regex:
        has_marks = is_rust(self.pattern, self.reading)
        return characters(item, self.flags, self.reading, has_marks)

    def _is_plain_anchor(self, item: Item, name: str) -> bool:
        """Whether `item` is an anchor that only rules out text around the match."""
        is_anchor = item[0].name == "AT" and item[1].name in (name, f"{name}_STRING")
        return (
            is_anchor and not self.flags & re.MULTILINE and not (self.context and "BEGIN" in name)
        )

    def _line_end(self) -> Regex:
        """What may follow `$`. Only Python allows a last newline."""
        is_python = self.reading in (Reading.PYTHON, Reading.WIDE)
        return repeated(literal("\n"), 0, 1) if is_python else EMPTY

    def _anchor(self, name: str) -> Regex:
        newline = literal("\n") if self.flags & re.MULTILINE else NOTHING
        if newline is not NOTHING and name == "AT_BEGINNING" and self.nesting:
            raise self._refusal("a multiline ^ within a lookaround")
        if "BOUNDARY" not in name:
            newline = NOTHING if name.endswith("STRING") else newline
            if "BEGINNING" in name:
                return self._marked(behind=_edge(newline, is_behind=True))
            last = EMPTY if name.endswith("STRING") else self._line_end()
            return self._marked(ahead=either([last, sequence(newline, ANY_TEXT)]))
        word, other = (self._characters(parser().parse(each)[0]) for each in (r"\w", r"\W"))
        behinds = sequence(ANY_TEXT, word), _edge(other, is_behind=True)
        aheads = sequence(word, ANY_TEXT), _edge(other, is_behind=False)
        if name == "AT_BOUNDARY":
            return either(map(self._marked, behinds, aheads[::-1]))
        # In Python, `\B` does not match the empty text.
        within = self._marked(behinds[1], sequence(other, ANY_TEXT))
        return either(
            [
                self._marked(behinds[0], aheads[0]),
                within,
                self._marked(sequence(ANY_TEXT, other), EMPTY),
            ]
        )

    def _lookaround(self, holds: bool, direction: int, body: Sequence[Item]) -> Regex:
        if self.nesting == _MAX_NESTING:
            raise self._refusal(f"lookarounds nested more than {_MAX_NESTING} deep")
        reading = self.reading if holds else self.reading.negated
        inner = replace(self, reading=reading, nesting=self.nesting + 1, assertions=[])

        def side(regex: Regex) -> Regex | Automaton:
            return regex if holds else complement(regex)

        if direction < 0:
            regex = replace(inner, before=None, after=None, context=" ")._items(body)
            if inner.assertions or self.nesting:
                raise self._refusal("a lookbehind within a lookaround, or with an assertion in it")
            return self._marked(behind=side(sequence(ANY_TEXT, regex)))
        inner = replace(inner, before=EMPTY, after=ANY_TEXT)
        replace(inner, context=" ")._items(body)
        if not inner.assertions:
            return self._marked(ahead=side(replace(inner, context=" ").whole(body)))
        # An anchor or `\b` within it depends on what came before.
        word, other = (self._characters(parser().parse(each)[0]) for each in (r"\w", r"\W"))
        behinds = {"": EMPTY, "a": sequence(ANY_TEXT, word), " ": sequence(ANY_TEXT, other)}
        return either(
            self._marked(y, side(replace(inner, context=x).whole(body))) for x, y in behinds.items()
        )

    def _marked(
        self, behind: Regex | Automaton = _ANYTHING, ahead: Regex | Automaton = _ANYTHING
    ) -> Regex:
        if len(self.assertions) == MAX_MARKS:
            raise TooLargeError(f"{MAX_MARKS} assertions")
        self.assertions.append(Assertion(determinize(behind), determinize(ahead)))
        return mark(len(self.assertions) - 1)

    def _refusal(self, part: str) -> ValueError:
        return ValueError(f"pattern must not have {part}; got {self.pattern!r:.200}")


def _edge(character: Regex, is_behind: bool) -> Regex:
    """No text, or text whose nearest character is `character`."""
    parts = (ANY_TEXT, character) if is_behind else (character, ANY_TEXT)
    return either([EMPTY, sequence(*parts)])
