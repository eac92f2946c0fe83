"""The regexes of the JSON numbers between a schema's bounds, and of the multiples of a number.

A parser reads a number with a fraction or an exponent as the nearest float64. Such a number is held
between the shortest spellings of the least and the greatest float in bounds. Rounding keeps order,
so it stays in bounds when it is parsed, and every float in bounds is allowed as Python writes it.
"""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from decimal import Decimal

from jaxspec.grammar.automaton import Automaton, as_graph, complement, determinize, intersection
from jaxspec.grammar.patterns import pattern_regex
from jaxspec.grammar.regex import (
    ANY_TEXT,
    NOTHING,
    Graph,
    Regex,
    either,
    literal,
    not_before,
    sequence,
)

MAX_DIVISOR = 2000
"""The greatest `multipleOf`, less its point and last zeros. Each remainder is a state."""

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = rf"{_WHOLE}\.[0-9]+"
_MANTISSA = r"[1-9](\.[0-9]+)?"
_UNBOUNDED = rf"{_WHOLE}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?"

# A float64 tells apart all numbers of 15 digits.
_EXACT = r"-?([0-9]+|[0-9.]{1,16})"

_ZERO, _INFINITY = Decimal(0), Decimal("inf")
_LEAST_FLOAT, _GREATEST_FLOAT = Decimal(repr(math.ulp(0))), Decimal(repr(sys.float_info.max))
_LEAST_FRACTION = Decimal("1e-20")  # Below this, a number that must not be 0 needs an exponent.
_GREATEST_FRACTION = Decimal("1e21")  # Above this, a bounded number with a point needs one too.


def number_regex(bounds: Sequence[tuple[str, float]], *, whole: bool) -> Regex:
    """The numbers within `bounds`, such as `("minimum", 0)`, or only the integers if `whole`."""
    lows = [(bound, name != "minimum") for name, bound in bounds if name.endswith("inimum")]
    # An upper bound is a lower bound on the negated number.
    highs = [(-bound, name != "maximum") for name, bound in bounds if name.endswith("aximum")]
    options, forms = [], [(_least_integer, _integers), (_least_float, _floats)]
    for least_above, spell in forms[:1] if whole else forms:
        low, negated_high = (
            max((least_above(*bound) for bound in own), default=-_INFINITY) for own in (lows, highs)
        )
        options.append(spell(max(_ZERO, low), negated_high.copy_negate()))
        if low < 0:
            options.append(sequence("-", spell(max(_ZERO, negated_high), low.copy_negate())))
    return either(options)


@functools.lru_cache(maxsize=64)
def multiples(divisor: float, holds: bool) -> Automaton:
    """Of the numbers without an exponent, the multiples of `divisor` if `holds`, else the others.

    Both are taken as the decimals that they are written as, so 0.07 is a multiple of 0.01.
    """
    whole, _, fraction = _digits(Decimal(repr(divisor))).partition(".")
    zeros = 0 if fraction else len(whole) - len(whole.rstrip("0"))
    if (size := int(whole + fraction) // 10**zeros) > MAX_DIVISOR:
        raise ValueError(
            f"multipleOf must be a power of ten times at most {MAX_DIVISOR}; got {divisor}"
        )
    # Node `size * n + r` has read the remainder r, and for n > 0 the point and n - 1 decimals.
    places, end = len(fraction), size * (len(fraction) + 2)
    edges = [(r, literal("."), size + r) for r in range(size) if places]
    for place in (0, *range(1, places + 1)):
        for remainder, digit in itertools.product(range(size), range(10)):
            after = size * (place + (place > 0)) + (10 * remainder + digit) % size
            edges.append((size * place + remainder, ((48 + digit, 48 + digit),), after))
    ends = [
        size * place + remainder
        for place, remainder in itertools.product(range(places + 2), range(size))
        if remainder * 10 ** (places - max(place - 1, 0)) % size == 0
    ]
    edges += [(end - size, literal("0"), end - size)] if places else []
    digits = (
        Graph(edges, ends)
        if places
        else sequence(
            either([sequence(Graph(edges, [0]), "0" * zeros), literal("0")]),
            pattern_regex(r"(\.0+)?"),
        )
    )
    found = sequence(pattern_regex("-?"), digits)
    return intersection(found if holds else complement(found), pattern_regex(_EXACT))


@functools.cache
def fractions() -> Automaton:
    """Numbers that are not whole, even once they are rounded to a float64."""
    short = as_graph(multiples(1, False))
    long = r"-?[0-9]{1,9}\.(?!0{6}|9{6}|0*$)[0-9]+|-?[1-9](\.[0-9]+)?[eE]-(0?[2-9]|[1-9][0-9])"
    return determinize(either([short, pattern_regex(long)]))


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


@functools.lru_cache(maxsize=256)
def _floats(low: Decimal, high: Decimal) -> Regex:
    """The unsigned numbers from `low` to `high` that have a fraction or an exponent."""
    scientific = either(_scientific(max(low, _LEAST_FLOAT), min(high, _GREATEST_FLOAT)))
    if low == 0 and high == _INFINITY:
        return either([scientific, pattern_regex(_UNBOUNDED)])
    low = low and max(low, _LEAST_FRACTION)
    high = _ZERO if 0 < high < _LEAST_FRACTION else min(high, _GREATEST_FRACTION)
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
