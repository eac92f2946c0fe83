"""Writes regexes in the syntax of outlines-core, in ways that Python would read alike."""

import re
from collections.abc import Iterable

Characters = tuple[tuple[int, int], ...]
"""Ranges of code points, in order, each with both of its ends."""


def literal(text: str) -> str:
    """Matches `text` alone."""
    return re.sub("[^0-9A-Za-z]", lambda found: _escaped(ord(found[0])), text)


def one_of(characters: Characters) -> str:
    """Matches one of the `characters`, which are not none."""
    return f"[{''.join(f'{_escaped(first)}-{_escaped(last)}' for first, last in characters)}]"


def either(options: Iterable[str]) -> str:
    """Matches any of the `options`, which are not none."""
    return f"(?:{'|'.join(dict.fromkeys(options))})"


def repeated(regex: str, least: int = 0, most: int | None = None) -> str:
    """Matches `regex` from `least` to `most` times."""
    return f"(?:{regex}){{{least},{'' if most is None else most}}}"


def _escaped(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x80 else f"\\U{code:08x}"
