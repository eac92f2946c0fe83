"""The regex of the JSON strings that a schema allows."""

import json
import sys

from jaxspec.core.types import JsonObject
from jaxspec.grammar.limits import MAX_STATES, too_large
from jaxspec.grammar.patterns import Pattern
from jaxspec.grammar.regex import Characters, either, literal, one_of, repeated

_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, sys.maxunicode))
_ESCAPED = '"\\\b\f\n\r\t'
# A surrogate is half a character.
_CODE_POINT = r"\\u(?:[0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}"

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = "[2468][048]|[13579][26]"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9](0[48]|{_BY_FOUR})|({_BY_FOUR})00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_MINUTE})"
_HOST = r"([a-z0-9]{1,24}(-[a-z0-9]{1,24})?\.){1,3}[a-z]{2,12}"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_+-]{{1,20}}(\.[A-Za-z0-9_+-]{{1,20}}){{0,2}}@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "time": _TIME,
    "uri": f"https?://{_HOST}(/[A-Za-z0-9._~/?&=+:@,-]{{0,120}})?",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


def string_regex(schema: JsonObject) -> str | None:
    """The strings that `schema` allows, quotes included, or None."""
    least = int(schema.get("minLength", 0))
    most = int(schema["maxLength"]) if "maxLength" in schema else None
    if most is not None and most < least:
        return None
    anything, is_bounded = _spell(((0, sys.maxunicode),)), bool(least) or most is not None
    source = _source(schema)
    if source is None:
        if max(least, most or 0) > MAX_STATES:
            raise too_large(f"{MAX_STATES} states")
        # Each counted character has states of its own, so it gets no second spelling.
        character = anything if is_bounded else either([anything, _CODE_POINT])
        return f'"{repeated(character, least, most)}"'
    pattern = Pattern(source, _spell, portable=True)
    pattern.limit_length(least, most)
    inside = pattern.regex()
    # A schema's pattern need only be found somewhere in the string.
    before, after = (
        "" if is_bounded or end in pattern.anchors else repeated(anything)
        for end in ("start", "end")
    )
    return f'"{before}{inside}{after}"'


def _source(schema: JsonObject) -> str | None:
    if "format" not in schema:
        return schema.get("pattern")
    if "pattern" in schema:
        raise ValueError("a string may have a format or a pattern; got both")
    if schema["format"] not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}; got {schema['format']!r}")
    return f"^{_FORMATS[schema['format']]}$"


def _spell(characters: Characters) -> str:
    """One of the `characters`, as JSON writes it."""
    overlaps = ((max(a, c), min(b, d)) for a, b in characters for c, d in _UNESCAPED)
    plain = tuple((first, last) for first, last in overlaps if first <= last)
    escaped = [each for each in _ESCAPED if any(a <= ord(each) <= b for a, b in characters)]
    if not (plain or escaped):  # Only control characters.
        escaped = [chr(code) for first, last in characters for code in range(first, last + 1)]
    options = [literal(json.dumps(each)[1:-1]) for each in escaped]
    return either([one_of(plain), *options] if plain else options)
