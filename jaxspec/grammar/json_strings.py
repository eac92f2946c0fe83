"""The regex of the JSON strings that a schema allows: its lengths, patterns and format, escaped."""

import functools
import json
import sys
from collections.abc import Sequence

from jaxspec.core.types import JsonObject
from jaxspec.grammar.automaton import as_graph, complement, determinize, intersection
from jaxspec.grammar.json_formats import format_automaton, time_bound
from jaxspec.grammar.json_keywords import PATTERNS, TIME_BOUNDS, Coverage
from jaxspec.grammar.patterns import pattern_regex, search_regex
from jaxspec.grammar.regex import (
    ANY_CHARACTER,
    ANY_TEXT,
    Characters,
    Graph,
    Regex,
    either,
    literal,
    repeated,
    sequence,
)

_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, sys.maxunicode))
_ESCAPED = '"\\\b\f\n\r\t'
_HEX = "[0-9a-fA-F]"
# The escapes that JSON has for any character. Surrogates come in pairs.
_OTHER_ESCAPES = (
    rf"\\/|\\u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
)

# Pydantic's `\w` has all of Unicode's letters, which would take 300 states a character. These
# take 20: Latin, Greek, Cyrillic, Hebrew, Arabic, kana, the common CJK ideographs and Hangul.
_COMMON_LETTERS = (
    r"\xc0-\u024f\u1e00-\u1eff\u0386-\u03ce\u0400-\u045f\u05d0-\u05ea\u0620-\u064a"
    r"\u3041-\u30ff\u4e00-\u9fff\uac00-\ud7a3"
)
_PLAIN_TEXT = repeated((*_UNESCAPED[:2], (0x5D, 0x7E)))


def string_regex(schema: JsonObject, coverage: Coverage, *others: Regex) -> Regex:
    """The strings that `schema` allows, quotes included, whose contents match all `others` too."""
    return _string_regex(json.dumps(schema), coverage, *others)


@functools.lru_cache(maxsize=64)  # Many fields may have one type, such as a URL.
def _string_regex(schema_text: str, coverage: Coverage, *others: Regex) -> Regex:
    schema = json.loads(schema_text)
    least, most = counts(schema, "Length")
    is_plain = coverage is Coverage.LOW and most is not None
    letters, around = ("", _PLAIN_TEXT) if is_plain else (_COMMON_LETTERS, ANY_TEXT)
    parts = [*others, *(search_regex(each, letters, around) for each in schema.get(PATTERNS, []))]
    if "pattern" in schema:
        parts.append(search_regex(schema["pattern"], around=around))
    if (name := schema.get("format")) is not None:
        bounds = [time_bound(name, *each, coverage) for each in schema.get(TIME_BOUNDS, [])]
        parts, most = [format_automaton(name, most, coverage), *bounds, *parts], None
    contents = as_graph(intersection(repeated(ANY_CHARACTER, least, most), *parts))
    edges = [
        (before, _escaped(label, before == after), after)
        for before, label, after in contents.edges
        if isinstance(label, tuple)
    ]
    return sequence('"', Graph(edges, contents.ends), '"')


def string_other_than(names: Sequence[str]) -> Regex:
    """The strings, quotes included, that are none of `names`."""
    return string_regex({}, Coverage.FULL, as_graph(complement(either(map(literal, names)))))


def counts(schema: JsonObject, noun: str) -> tuple[int, int | None]:
    """The values of a pair of keywords such as `minItems` and `maxItems`."""
    most = schema.get(f"max{noun}")
    return int(schema.get(f"min{noun}", 0)), None if most is None else int(most)


@functools.lru_cache(maxsize=1024)
def _escaped(characters: Characters, in_loop: bool) -> Regex:
    """One of the `characters`, as `json.dumps` writes it without `ensure_ascii`.

    Every character that is counted has states of its own, so a control character's `\\u00XX` is
    allowed only in a loop or as the only choice. A loop over all characters has every `\\uXXXX`.
    """
    overlaps = ((max(a, c), min(b, d)) for a, b in characters for c, d in _UNESCAPED)
    plain = tuple((first, last) for first, last in overlaps if first <= last)
    escaped = [each for each in _ESCAPED if any(a <= ord(each) <= b for a, b in characters)]
    if in_loop or not (plain or escaped):
        escaped += [chr(code) for a, b in characters for code in range(a, min(b + 1, 0x20))]
    options = [plain, *(literal(json.dumps(each)[1:-1]) for each in escaped)]
    if in_loop and characters == ANY_CHARACTER:
        options.append(pattern_regex(_OTHER_ESCAPES))
    return as_graph(determinize(either(options))) if len(options) > 1 else plain
