"""The strings of each `format` of JSON Schema, and the dates and times within a bound."""

import functools
from datetime import datetime, timedelta

from jaxspec.grammar.automaton import Automaton, as_graph, complement, determinize, intersection
from jaxspec.grammar.json_keywords import Coverage
from jaxspec.grammar.patterns import pattern_regex
from jaxspec.grammar.regex import (
    ANY_CHARACTER,
    Graph,
    either,
    literal,
    not_before,
    repeated,
    sequence,
)

_HEX = "[0-9a-fA-F]"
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
# Counting a URI's characters exactly takes six states each. So from these values of `maxLength` on,
# each part has a limit of its own, and those limits add up to less.
_LONG_URI, _LONG_SIMPLE_URI = 1000, 290
_LONGEST_COUNTED_URI = 512
# Those limits: the characters of the host, and the blocks of the path and of the fragment.
_URI_SHARES = {
    Coverage.FULL: (80, 192, 24),
    Coverage.HIGH: (80, 96, 16),
    Coverage.MEDIUM: (64, 40, 8),
    Coverage.LOW: (64, 40, 8),
}
# Offsets in hours. They include those of all but the rarest time zones.
_ZONES = (*range(-14, 15), -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5)
_ONE_DAY = timedelta(days=1)


@functools.lru_cache(maxsize=64)
def format_automaton(name: str, most: int | None, coverage: Coverage) -> Automaton:
    """The strings of a format that have at most `most` characters."""
    if name == "uri":
        return _uri(most, coverage)
    if name not in _FORMAT_PATTERNS:
        raise ValueError(f"format must be one of {', '.join(_FORMAT_PATTERNS)}, uri; got {name!r}")
    is_short = most is not None and most < _LONGEST_NAME
    limits = [repeated(ANY_CHARACTER, 0, most)] if is_short else []
    if name in _NAME_LIMITS:
        limits.append(pattern_regex(_NAME_LIMITS[name][is_short or coverage is not Coverage.FULL]))
    return intersection(*limits, pattern_regex(_FORMAT_PATTERNS[name]))


@functools.lru_cache(maxsize=64)
def time_bound(name: str, relation: str, bound: str, coverage: Coverage) -> Automaton:
    """Of the dates or times of the format `name`, those that are in `relation` to `bound`.

    As in Pydantic, offsets count only if both times have one. An offset that is not in `_ZONES`
    is allowed only where any offset would be.
    """
    is_time, is_lower = name.startswith("time"), relation in ("gt", "ge")
    moment = datetime.fromisoformat(f"0001-01-01T{bound}" if is_time else bound)
    # The edge is the first moment inside a lower bound, or outside an upper one.
    edge = moment.replace(tzinfo=None) - datetime.min
    edge += (_ONE_DAY if name == "date" else timedelta.resolution) * (relation in ("gt", "le"))

    def inside(edge: timedelta) -> Automaton:
        if edge < timedelta(0):
            text = ""
        elif edge > (datetime.max - datetime.min) or (is_time and edge >= _ONE_DAY):
            text = "never"
        else:
            day, clock = (datetime.min + edge).isoformat(timespec="microseconds").split("T")
            clock = clock.rstrip("0").rstrip(".")
            text = clock if is_time else day if name == "date" else f"{day}T{clock}"
        return determinize(not_before(text)) if is_lower else complement(not_before(text))

    if (own := moment.utcoffset()) is None or name.endswith("-local"):
        return inside(edge)
    zones = [timedelta(hours=each) for each in (_ZONES if coverage is Coverage.FULL else [0])]
    endings = {offset_pattern(zone): zone for zone in [*zones, own]}
    endings[_OFFSET] = _ONE_DAY if is_lower else -_ONE_DAY
    options = (
        as_graph(intersection(inside(edge - own + zone), pattern_regex(f".*{ending}")))
        for ending, zone in endings.items()
    )
    return determinize(either(options))


def offset_pattern(offset: timedelta) -> str:
    """The pattern of the ways to write a time's `offset` from UTC."""
    hours, minutes = divmod(abs(offset).seconds // 60, 60)
    return (
        f"[{'-' if offset.days < 0 else '+'}]{hours:02}:{minutes:02}" if offset else "(Z|[+-]00:00)"
    )


def _uri(most: int | None, coverage: Coverage) -> Automaton:
    """The URIs of RFC 3986 that a browser parses too, with at most `most` characters."""
    if most is None:
        return _uri_by_parts(None, Coverage.FULL)
    if most >= (_LONG_URI if coverage is Coverage.FULL else _LONG_SIMPLE_URI):
        return _uri_by_parts(most, coverage)
    # A scheme, a user and a host have many states, so they must end early.
    late = pattern_regex(r"[^:]{16,}.*|.{32,}\].*")
    head = intersection(pattern_regex("[^:]*://[^/?#]*"), pattern_regex(".{81}"))
    too_long = either([late, sequence(as_graph(head), pattern_regex(".*"))])
    length = repeated(ANY_CHARACTER, 0, min(most, _LONGEST_COUNTED_URI))
    return intersection(complement(too_long), _uri(None, coverage), length)


def _uri_by_parts(most: int | None, coverage: Coverage) -> Automaton:
    """All URIs, or with `most`, those whose parts each keep to their share of it."""
    is_full = coverage is Coverage.FULL

    def up_to(count: int) -> str:
        return "*" if most is None else f"{{0,{count}}}"

    def text(more: str, blocks: int) -> str:
        """Counts blocks of four characters, or fewer and a `%XX`. Each is at most six long."""
        plain = f"[{_IN_URI}{more}]"
        return f"({plain}{{4}}|{plain}{{0,3}}{_PERCENT}){up_to(blocks)}{plain}{{0,3}}"

    # Beside the path's blocks, the scheme takes at most 19 characters, the port 6, the ends of
    # the path and the fragment 11, and the user 128.
    host_length, path_blocks, fragment_blocks = _URI_SHARES[coverage]
    taken = 36 + 128 * is_full + host_length + 6 * fragment_blocks
    path = text(":@/?", min(((most or 0) - taken) // 6, path_blocks))
    # A host whose last label is a number must be an IPv4 address.
    last_label = (
        r"([1-9][0-9]*)?[A-Za-z_][A-Za-z0-9_-]*\.?" if is_full else "[A-Za-z][A-Za-z0-9_-]*"
    )
    name = rf"([A-Za-z0-9_-]+\.)*{last_label}"
    names = intersection(pattern_regex(name), pattern_regex(f".{up_to(host_length)}"))
    ipv6 = rf"|\[{_FORMAT_PATTERNS['ipv6']}\]" * is_full
    host = either([as_graph(names), pattern_regex(_IPV4 + ipv6)])
    user = pattern_regex(f"({text('', 8)}(:{text(':', 12)})?@)?" * is_full)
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
        (5, pattern_regex(text(":@/?", fragment_blocks)), 6),
    ]
    return determinize(Graph(edges, [2, 4, 6]))
