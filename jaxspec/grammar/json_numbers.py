"""The regex of the JSON numbers between two bounds."""

import math
from collections.abc import Iterator
from fractions import Fraction

from jaxspec.core.types import JsonObject
from jaxspec.grammar.json_keywords import BY_TYPE
from jaxspec.grammar.regex import either

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?"
_FAR = 10**20  # How far a side with no bound, or a larger one, is spelled out.
_DECIMALS = 6


def number_regex(schema: JsonObject, *, whole: bool) -> str | None:
    """The numbers that `schema` allows, or None. Those with a bound have no exponent."""
    bounds = {
        name: Fraction(str(schema[name]))
        for name in BY_TYPE["number"]
        if name in schema and abs(schema[name]) != math.inf
    }
    if not bounds:
        return _INTEGER if whole else _NUMBER
    finest = max(len(str(bound.denominator)) for bound in bounds.values())
    options = []
    for decimals in range(1 if whole else max(_DECIMALS, finest + 1) + 1):
        low, high = _scaled(bounds, 10**decimals)
        for sign, least, most in (("", max(low, 0), high), ("-", max(-high, 1), -low)):
            options += [sign + each for each in _magnitudes(least, most, decimals)]
    return either(options) if options else None


def _scaled(bounds: dict[str, Fraction], scale: int) -> tuple[int, int]:
    """The least and the greatest integer that is in bounds when divided by `scale`."""
    lows, highs = [], []
    for name, bound in bounds.items():
        floor, ceiling = math.floor(bound * scale), math.ceil(bound * scale)
        if name.endswith("inimum"):
            lows.append(ceiling if name == "minimum" else floor + 1)
        else:
            highs.append(floor if name == "maximum" else ceiling - 1)
    far = _FAR * scale - 1
    return max([*lows, 2 * min([0, *highs]) - far]), min([*highs, 2 * max([0, *lows]) + far])


def _magnitudes(least: int, most: int, decimals: int) -> Iterator[str]:
    """The integers from `least` to `most`, with a point before their last `decimals` digits."""
    for digits in _runs(least, most):
        digits = ["0"] * (decimals + 1 - len(digits)) + digits
        if decimals:
            digits.insert(-decimals, r"\.")
        yield "".join(digits)


def _runs(least: int, most: int) -> Iterator[list[str]]:
    """Cuts a range into runs like 12[3-7][0-9][0-9], each a list of its digits' regexes."""
    while least <= most:
        free = 0
        while least and least % 10 ** (free + 1) == 0 and least + 10 ** (free + 1) <= most + 1:
            free += 1
        *fixed, first = str(least // 10**free)
        count = min(10 - int(first), (most + 1 - least) // 10**free)
        yield [*fixed, f"[{first}-{int(first) + count - 1}]", *["[0-9]"] * free]
        least += count * 10**free
