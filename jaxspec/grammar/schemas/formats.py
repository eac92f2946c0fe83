"""The strings of each `format` of JSON Schema, and the dates and times within a bound."""

from datetime import datetime, timedelta

from jaxspec.grammar.automaton import Automaton, as_graph, complement, determinize, intersection
from jaxspec.grammar.patterns import pattern_regex
from jaxspec.grammar.regex import either, not_before

BROWSER_URL, BYTES = COUNTED_IN_BYTES = "x-jaxspec-url", "x-jaxspec-bytes"
"""Private formats: the URLs that Pydantic takes, as a browser does, and its `bytes`."""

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


def _uri(more: str = "", in_path: str = "") -> tuple[str, str]:
    """The URIs of RFC 3986 that a browser parses too, and its relative references.

    Args:
        more: Characters that are also allowed in names, paths, queries and fragments.
        in_path: Those that are allowed only after the host.
    """

    def character(own: str) -> str:
        return f"([{_IN_URI}{more}{own}]|{_PERCENT})"

    # A host whose last label is a number must be an IPv4 address.
    name = rf"([A-Za-z0-9_{more}-]+\.)*([1-9][0-9]*)?[A-Za-z_{more}][A-Za-z0-9_{more}-]*\.?"
    authority = rf"({character(':')}*@)?({name}|{_IPV4}|\[{_ipv6()}\])(:{_PORT})?"
    text = character(":@/?" + in_path) + "*"
    fragment, after_host = f"(#{text})?", f"//{authority}([/?]{text})?"
    scheme, needs_host = "[A-Za-z][A-Za-z0-9+.-]*:", "(?ai:https?|wss?|ftp):"
    hostless = f"(///|/?{character(':@?' + in_path)}){text}"
    absolute = f"({scheme}{after_host}|(?!{needs_host}){scheme}{hostless}){fragment}"
    relative = f"({after_host}|(?!//){character('@')}*([/?]{text})?){fragment}"
    return absolute, relative


def _regex() -> str:
    """The usual regexes, which Python and JavaScript both take. Groups nest three deep."""
    escape = rf"\\([dDsSwWfnrtv -/:-@\[-`{{-~]|x{_HEX}{{2}}|u{_HEX}{{4}})"
    ranges = "|".join(["a-[a-z]|[a-z]-z|A-[A-Z]|[A-Z]-Z", *(f"{n}-[{n}-9]" for n in range(10))])
    one_of = rf"\[(?!\^\])\^?-?([^][\\-]|{escape}|{ranges})+-?\]"
    counts = ["[0-9]{1,4},?|[0-9],[1-9][0-9]{1,3}", *(f"{n},[{n}-9]" for n in range(10))]
    repeat, group = rf"(([*+?]|\{{({'|'.join(counts)})\}})\??)?", ""
    pattern = ""
    for _ in range(4):
        pattern = rf"(([^][\\^$*+?(){{}}|]|{escape}|{one_of}{group}){repeat}|[|^$]|\\[bB])*"
        group = rf"|\((\?[:=!])?{pattern}\)"
    return pattern


_EMAIL = rf"{_ATOM}(\.{_ATOM})*@(({_LABEL}\.)+([A-Za-z0-9][A-Za-z0-9-]*)?[A-Za-z]|localhost)"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
# DNS allows 63 characters to a label and 253 in all. Counting both exactly takes some 30,000
# states, so the last labels share 63 characters.
_NAME_LIMITS = {
    _EMAIL: r"[^@]{1,64}@[^.]{1,63}(\..{1,63})?",
    _HOSTNAME: r"[^.]{1,63}(\.[^.]{1,63}(\..{1,63})?)?",
}
_IN_IRI = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
# The letters that a browser takes in any host: lower-case Latin, Greek and Cyrillic, and CJK.
_IN_HOST = r"\xdf-\xf6\xf8-\xff\u03ac-\u03ce\u0430-\u045f\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3"
_DURATION = (
    r"P[0-9]+W|P(?=.)([0-9]+Y)?([0-9]+M)?([0-9]+D)?"
    r"(T(?=.)([0-9]+H)?([0-9]+M)?([0-9]+(\.[0-9]+)?S)?)?"
)
_POINTER = "(/([^~/]|~[01])*)*"
_VARIABLE = rf"([A-Za-z0-9_]|{_PERCENT})+(\.([A-Za-z0-9_]|{_PERCENT})+)*(:[1-9][0-9]{{0,3}}|\*)?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"

FORMATS = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}{_OFFSET}",
    "date-time-local": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "iri": _uri(_IN_IRI)[0],
    "iri-reference": "|".join(_uri(_IN_IRI)),
    "json-pointer": _POINTER,
    "regex": _regex(),
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "time": f"{_TIME}{_OFFSET}",
    "time-local": _TIME,
    "uri": _uri()[0],
    "uri-reference": "|".join(_uri()),
    "uri-template": rf"([!#$&(-;=?-\[\]_a-z~{_IN_IRI}]|{_PERCENT}|{_EXPRESSION})*",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    BYTES: "(?s).*",
    BROWSER_URL: _uri(_IN_HOST, r"\[\]|{}^" + _IN_IRI)[0],
}
"""The pattern of each format that is enforced. Any other is an annotation."""

# Offsets in hours. They include those of all but the rarest time zones.
_ZONES = (*range(-14, 15), -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5)
_ONE_DAY = timedelta(days=1)


def format_automaton(name: str) -> Automaton:
    """The strings of one of `FORMATS`."""
    pattern = FORMATS[name]
    return intersection(*map(pattern_regex, filter(None, [pattern, _NAME_LIMITS.get(pattern)])))


def time_bound(name: str, relation: str, bound: str) -> Automaton:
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
    zones = [timedelta(hours=each) for each in _ZONES]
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
