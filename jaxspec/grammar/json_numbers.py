"""The regex of the JSON numbers between a schema's bounds.

A parser reads a number with a fraction or an exponent as the nearest float64. Such a number is held
between the shortest spellings of the least and the greatest float in bounds. Rounding keeps order,
so it stays in bounds when it is parsed, and every float in bounds is allowed as Python writes it.
"""

import functools
import math
import operator
import sys
from collections.abc import Iterator
from decimal import Decimal

from jaxspec.core.types import JsonObject
from jaxspec.grammar.automaton import as_graph, complement, intersection
from jaxspec.grammar.json_keywords import Coverage
from jaxspec.grammar.patterns import pattern_regex
from jaxspec.grammar.regex import ANY_TEXT, NOTHING, Regex, either, not_before, sequence

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = rf"{_WHOLE}\.[0-9]+"
_MANTISSA = r"[1-9](\.[0-9]+)?"
_UNBOUNDED = rf"{_WHOLE}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?"

_ZERO, _INFINITY = Decimal(0), Decimal("inf")
_ALL_FLOATS = Decimal(repr(math.ulp(0))), Decimal(repr(sys.float_info.max))
_COMMON_FLOATS = Decimal("1e-99"), Decimal("1e99")


def number_regex(schema: JsonObject, coverage: Coverage = Coverage.FULL, *, whole: bool) -> Regex:
    """The numbers within `schema`'s bounds, or only the integers if `whole`."""
    lows = [(schema[x], x != "minimum") for x in ("minimum", "exclusiveMinimum") if x in schema]
    # An upper bound is a lower bound on the negated number.
    highs = [(-schema[x], x != "maximum") for x in ("maximum", "exclusiveMaximum") if x in schema]
    if any(bound != bound for bound, _ in lows + highs):
        raise ValueError("a number's bounds must not be NaN")
    floats = functools.partial(_floats, coverage=coverage)
    options, forms = [], [(_least_integer, _integers), (_least_float, floats)]
    for least_above, spell in forms[:1] if whole else forms:
        low, negated_high = (
            max((least_above(*bound) for bound in bounds), default=-_INFINITY)
            for bounds in (lows, highs)
        )
        options.append(spell(max(_ZERO, low), negated_high.copy_negate()))
        if low < 0:
            options.append(sequence("-", spell(max(_ZERO, negated_high), low.copy_negate())))
    return either(options)


def _least_integer(bound: float, exclusive: bool) -> Decimal:
    """The least integer in bounds, whether `bound` is read as a float or as it is written."""
    exact = max(Decimal(bound), Decimal(repr(bound)))
    if exact.is_infinite():
        return exact
    return Decimal(math.floor(exact) + 1 if exclusive else math.ceil(exact))


def _least_float(bound: float, exclusive: bool) -> Decimal:
    """The shortest spelling of the least float in bounds."""
    value, fits = float(Decimal(bound)), operator.gt if exclusive else operator.ge
    while math.isfinite(value) and not (
        fits(value, bound) and fits(Decimal(repr(value)), Decimal(repr(bound)))
    ):
        value = math.nextafter(value, math.inf)
    return Decimal(repr(value))


def _integers(low: Decimal, high: Decimal) -> Regex:
    return _between(_WHOLE, low, high)


def _floats(low: Decimal, high: Decimal, coverage: Coverage) -> Regex:
    """The unsigned numbers from `low` to `high` that have a fraction or an exponent."""
    least, greatest = _ALL_FLOATS if coverage is Coverage.FULL else _COMMON_FLOATS
    scientific = either(_scientific(max(low, least), min(high, greatest)))
    # Below this, a number that must not be 0 needs an exponent.
    least_fraction = Decimal("1e-9" if coverage is Coverage.LOW else "1e-20")
    if coverage is Coverage.LOW and high > least_fraction:
        scientific = NOTHING
    if low == 0 and high == _INFINITY:
        return either([scientific, pattern_regex(_UNBOUNDED)])
    low = low and max(low, least_fraction)
    high = _ZERO if 0 < high < least_fraction else high
    return either([scientific, _between(_FRACTION, low, high)])


def _scientific(low: Decimal, high: Decimal) -> Iterator[Regex]:
    """The numbers from `low` to `high`, both above 0, with one digit before the point."""
    if low > high:
        return
    first, last = low.adjusted(), high.adjusted()
    # Only the first and the last exponent bound the mantissa.
    for least, most in {(first, first), (first + 1, last - 1), (last, last)}:
        mantissas = _between(
            _MANTISSA,
            _mantissa(low) if least == first else _ZERO,
            _mantissa(high) if most == last else _INFINITY,
        )
        positive = sequence(
            pattern_regex(r"\+?0?"), _integers(Decimal(max(least, 0)), Decimal(most))
        )
        negative = sequence(
            pattern_regex("-0?"), _integers(Decimal(max(-most, 0)), Decimal(-least))
        )
        yield sequence(mantissas, pattern_regex("[eE]"), either([positive, negative]))


def _mantissa(number: Decimal) -> Decimal:
    digits = number.as_tuple().digits
    return Decimal((0, digits, 1 - len(digits)))


@functools.lru_cache(maxsize=256)
def _between(shape: str, low: Decimal, high: Decimal) -> Regex:
    """The unsigned numbers from `low` to `high` that match `shape`, which has no exponent."""
    if low > high or low == _INFINITY:
        return NOTHING
    limits = [_at_least(low)] if low else []
    if high != _INFINITY:
        digits = _digits(high)
        equal = sequence(digits, pattern_regex("0*" if "." in digits else r"(\.0+)?"))
        limits.append(either([equal, as_graph(complement(_at_least(high)))]))
    return as_graph(intersection(pattern_regex(shape), *limits))


def _at_least(bound: Decimal) -> Regex:
    """Of the unsigned numbers without an exponent, matches those that are at least `bound`."""
    digits = _digits(bound)
    whole = pattern_regex(f"[0-9]{{{len(digits.partition('.')[0])}}}")
    longer = sequence(whole, pattern_regex("[0-9]"), ANY_TEXT)
    # Among whole parts of one length, the order is the alphabet's.
    return either([longer, as_graph(intersection(sequence(whole, ANY_TEXT), not_before(digits)))])


def _digits(number: Decimal) -> str:
    """`number` without sign, exponent, or zeros at the end of its fraction."""
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return f"{whole}.{fraction.rstrip('0')}".rstrip(".")
