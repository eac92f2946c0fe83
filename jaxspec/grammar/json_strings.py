"""The regex of the JSON strings that a schema allows: its lengths, patterns and format, escaped."""

import functools
import json
import sys
from collections.abc import Sequence

from jaxspec.core.types import JsonObject
from jaxspec.grammar.automaton import Automaton, as_graph, complement, determinize, intersection
from jaxspec.grammar.patterns import pattern_regex, search_regex
from jaxspec.grammar.regex import (
    ANY_CHARACTER,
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

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?"
_OFFSET = f"(Z|[+-]{_MINUTE})"

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_IN_URI = "A-Za-z0-9._~!$&'()*+,;=\\-"  # What RFC 3986 allows in every part.
_PERCENT = f"%{_HEX}{{2}}"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more. The last two may be in IPv4's form."""
    group = f"{_HEX}{{1,4}}"
    options = [f"({group}:){{6}}({group}:{group}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        ends = [f"({group}:){{0,{room - 1}}}{group}"] if room else []
        ends += [f"({group}:){{0,{room - 2}}}{_IPV4}"] if room >= 2 else []
        options.append(f"{':'.join([group] * before)}::({'|'.join(ends)})?")
    return f"({'|'.join(options)})"


_FORMAT_PATTERNS = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}{_OFFSET}",
    "date-time-local": f"{_DATE}T{_TIME}",
    "email": rf"{_ATOM}(\.{_ATOM})*@(({_LABEL}\.)+([A-Za-z0-9][A-Za-z0-9-]*)?[A-Za-z]|localhost)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "time": f"{_TIME}{_OFFSET}",
    "time-local": _TIME,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
# DNS allows 63 characters to a label and 253 in all. Counting both exactly takes some 30,000
# states, so the last labels share 63 characters. Each format has two such limits. The first allows
# `_LONGEST_NAME` characters, and the second needs few states beside a smaller `maxLength`.
_NAME_LIMITS = {
    "email": (r"[^@]{1,64}@[^.]{1,63}(\..{1,63})?", "[^@]{1,64}@.{1,63}"),
    "hostname": (r"[^.]{1,63}(\.[^.]{1,63}(\..{1,63})?)?", r"[^.]{1,63}(\..{1,63})?"),
}
_LONGEST_NAME = 192
# Counting a URI's characters exactly takes six states each. So from a `maxLength` of `_LONG_URI`
# on, each part has a limit of its own, and those limits add up to less.
_LONG_URI = 1000
_LONGEST_COUNTED_URI = 512


def string_regex(schema: JsonObject, *others: Regex | Automaton) -> Regex:
    """The strings that `schema` allows, quotes included, whose contents match all `others` too."""
    least, most = counts(schema, "Length")
    parts = [*others, *([search_regex(schema["pattern"])] if "pattern" in schema else [])]
    if "format" in schema:
        parts, most = [*parts, _format(schema["format"], most)], None
    contents = as_graph(intersection(repeated(ANY_CHARACTER, least, most), *parts))
    edges = [
        (before, _escaped(label, before == after), after)
        for before, label, after in contents.edges
        if isinstance(label, tuple)
    ]
    return sequence('"', Graph(edges, contents.ends), '"')


def string_other_than(names: Sequence[str]) -> Regex:
    """The strings, quotes included, that are none of `names`."""
    return string_regex({}, complement(either(map(literal, names))))


def counts(schema: JsonObject, noun: str) -> tuple[int, int | None]:
    """The values of a pair of keywords such as `minItems` and `maxItems`."""
    most = schema.get(f"max{noun}")
    return int(schema.get(f"min{noun}", 0)), None if most is None else int(most)


@functools.lru_cache(maxsize=1024)
def _escaped(characters: Characters, in_loop: bool) -> Regex:
    """One of the `characters`, as `json.dumps` writes it without `ensure_ascii`.

    Every character that is counted has states of its own, so `\\uXXXX` is allowed only in a loop
    over all characters, or where a control character is the only choice.
    """
    overlaps = ((max(a, c), min(b, d)) for a, b in characters for c, d in _UNESCAPED)
    plain = tuple((first, last) for first, last in overlaps if first <= last)
    escaped = [each for each in _ESCAPED if any(a <= ord(each) <= b for a, b in characters)]
    if not (plain or escaped):
        escaped = [chr(code) for first, last in characters for code in range(first, last + 1)]
    options = [plain, *(literal(json.dumps(each)[1:-1]) for each in escaped)]
    if in_loop and characters == ANY_CHARACTER:
        options.append(pattern_regex(_OTHER_ESCAPES))
    return as_graph(determinize(either(options))) if len(options) > 1 else plain


@functools.lru_cache(maxsize=64)
def _format(name: str, most: int | None) -> Automaton:
    """The strings of a format that have at most `most` characters."""
    if name == "uri":
        return _uri(most)
    if name not in _FORMAT_PATTERNS:
        raise ValueError(f"format must be one of {', '.join(_FORMAT_PATTERNS)}, uri; got {name!r}")
    is_short = most is not None and most < _LONGEST_NAME
    limits = [repeated(ANY_CHARACTER, 0, most)] if is_short else []
    if name in _NAME_LIMITS:
        limits.append(pattern_regex(_NAME_LIMITS[name][is_short]))
    return intersection(*limits, pattern_regex(_FORMAT_PATTERNS[name]))


def _uri(most: int | None) -> Automaton:
    """The URIs of RFC 3986 that a browser parses too, with at most `most` characters."""
    if most is None or most >= _LONG_URI:
        return _uri_by_parts(most)
    # A scheme, a user and a host have many states, so they must end early.
    late = pattern_regex(r"[^:]{16,}.*|.{32,}\].*")
    head = intersection(pattern_regex("[^:]*://[^/?#]*"), pattern_regex(".{81}"))
    too_long = either([late, sequence(as_graph(head), pattern_regex(".*"))])
    length = repeated(ANY_CHARACTER, 0, min(most, _LONGEST_COUNTED_URI))
    return intersection(complement(too_long), _uri_by_parts(None), length)


def _uri_by_parts(most: int | None) -> Automaton:
    """All URIs, or with `most`, those whose parts each keep to their share of it."""

    def up_to(count: int) -> str:
        return "*" if most is None else f"{{0,{count}}}"

    def text(more: str, blocks: int) -> str:
        """Counts blocks of four characters, or fewer and a `%XX`. Each is at most six long."""
        plain = f"[{_IN_URI}{more}]"
        return f"({plain}{{4}}|{plain}{{0,3}}{_PERCENT}){up_to(blocks)}{plain}{{0,3}}"

    # The other parts take at most 16 + 3 + (51 + 1 + 75 + 1) + 80 + 6 + 4 + (1 + 147) characters.
    path = text(":@/?", min(((most or 0) - 385) // 6, 192))
    # A host whose last label is a number must be an IPv4 address.
    name = r"([A-Za-z0-9_-]+\.)*([1-9][0-9]*)?[A-Za-z_][A-Za-z0-9_-]*\.?"
    names = intersection(pattern_regex(name), pattern_regex(f".{up_to(80)}"))
    host = either([as_graph(names), pattern_regex(rf"{_IPV4}|\[{_FORMAT_PATTERNS['ipv6']}\]")])
    user = pattern_regex(f"({text('', 8)}(:{text(':', 12)})?@)?")
    authority = sequence(user, host, pattern_regex(f"(:{_PORT})?"))

    web = pattern_regex("(?ai)https?|wss?|ftp")  # These schemes need a host.
    other = as_graph(
        intersection(pattern_regex(f"[A-Za-z][A-Za-z0-9+.-]{up_to(15)}"), complement(web))
    )
    hostless = pattern_regex(f"/?([{_IN_URI}:@?]|{_PERCENT})")
    # The authority runs from node 1 to 2, the path and query from 3 to 4, the fragment from 5 to 6.
    edges = [
        (0, sequence(either([web, other]), "://"), 1),
        (1, authority, 2),
        (2, pattern_regex("[/?]"), 3),
        (0, sequence(other, ":", either([literal("///"), hostless])), 3),
        (3, pattern_regex(path), 4),
        (2, literal("#"), 5),
        (4, literal("#"), 5),
        (5, pattern_regex(text(":@/?", 24)), 6),
    ]
    return determinize(Graph(edges, [2, 4, 6]))
