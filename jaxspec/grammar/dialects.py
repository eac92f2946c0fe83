"""Rewrites a schema's pattern for Python's parser.

JSON Schema's patterns are JavaScript's. Those of a Pydantic field are by default Rust's.
"""

import re

from jaxspec.grammar.character_classes import Reading, property_ranges

_SYNTAX = re.compile(
    r"\\[pPuUx]\{[^}]*\}|\\[pPc][A-Za-z]|\\[wdsWDS]-|-(?=\\[wdsWDS])|\\.|\[\^?\]?|\]|\(\?<(?=\w)",
    re.DOTALL,
)
# Each ends with a range, so that a "-" after it starts none.
_POSIX_RANGES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t\x20-\x20",
    "cntrl": r"\x00-\x1f\x7f-\x7f",
    "digit": "0-9",
    "graph": r"!-\x7e",
    "lower": "a-z",
    "print": r"\x20-\x7e",
    "punct": r"!-/:-@\x5b-`{-\x7e",
    "space": r"\t-\r\x20-\x20",
    "upper": "A-Z",
    "word": "0-9A-Z_a-z",
    "xdigit": "0-9A-Fa-f",
}
_POSIX_CLASS = re.compile(r"(?<=.)\[:(\w+):\]")
# An escape, a count or a class.
_RUST_PART = re.compile(r"\\b\{|\\.|\{[\d\s,]+\}|\[\^?\]?(\[:\w+:\]|\\.|[^]\\])*\]", re.DOTALL)


def is_rust(pattern: str, reading: Reading) -> bool:
    """Whether Pydantic gives it to Rust's engine. Those that `re` runs begin with its flags."""
    return reading is Reading.PYDANTIC and not pattern.startswith(("(?u", "(?a"))


def in_pythons_syntax(pattern: str, reading: Reading) -> str:
    """Rewrites what only JavaScript or Rust has, such as `\\p{L}` and `(?<name>...)`."""
    in_class = False

    def rewritten(match: re.Match[str]) -> str:
        nonlocal in_class
        text = match[0]
        if text[:2] in (r"\p", r"\P") and len(text) > 2:
            ranges = property_ranges(text[2:].strip("{}"), text[1] == "p")
            return ranges if in_class else f"[{ranges}]"
        if text[1:3] in ("u{", "U{", "x{") and text[0] == "\\":
            return rf"\U{text[3:-1]:0>8}"
        if text.startswith(r"\c") and len(text) > 2:
            return rf"\x{ord(text[2]) % 32:02x}"
        if in_class and text.endswith("-") and text != r"\-":  # Beside a class, it makes no range.
            return rf"{text[:-1]}\-"
        if text == "[^]" and not in_class and reading is not Reading.PYDANTIC:
            return r"[\s\S]"  # Only in JavaScript does this bracket close the class.
        if not in_class and (same := {"(?<": "(?P<", r"\z": r"\Z"}.get(text)):
            return same
        in_class = (
            not text.endswith("]") if in_class and text[0] in "[]" else in_class or text[0] == "["
        )
        return text

    if is_rust(pattern, reading):
        pattern = _RUST_PART.sub(_from_rust, pattern)
    flags_first = re.sub(r"^\^(\(\?[is]+\))", r"\1^", pattern)
    return _SYNTAX.sub(rewritten, flags_first)


def _from_rust(match: re.Match[str]) -> str:
    """Rewrites a part that `re` would take too, but with another meaning. Or else it raises."""
    if match[0][0] == "{":
        return "".join(match[0].split())
    text = _POSIX_CLASS.sub(lambda named: _POSIX_RANGES.get(named[1], named[0]), match[0])
    members = re.sub(r"(?s)^\[\^?-*|\\.", "_", text) if text[0] == "[" else ""
    if text in (r"\<", r"\>", r"\b{") or re.search(r"\[|&&|--|~~", members):
        raise ValueError(
            "pattern must have no nested class, operation on classes or one-sided word boundary; "
            f"got {match[0]!r:.80}"
        )
    if re.search(r"\(\?[a-z]*x", match.string) and re.search(r"[\s#]", members):
        raise ValueError(f"pattern must escape a class's spaces and # under (?x); got {text!r:.80}")
    return text
