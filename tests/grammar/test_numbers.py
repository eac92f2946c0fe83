"""A number is allowed exactly if it is in bounds, however many digits it has."""

import json
import math
import sys
from decimal import Decimal
from fractions import Fraction

import jsonschema
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxspec.grammar.schemas.numbers import number_regex
from tests.grammar.automata import accepts, automaton, of_schema, texts

USUAL = [
    0,
    0.0,
    1,
    3.14159265,
    6.02e23,
    1e-07,
    0.1 + 0.2,
    1e100,
    5e-324,
    sys.float_info.max,
    10**40,
]
floats = st.floats(allow_nan=False, allow_infinity=False)
numbers = st.one_of(floats, st.integers(), st.sampled_from([0, 1, 0.1, 1e23, 2**63 - 1]))


def assert_as_jsonschema(schema, values, whole=False):
    schema = schema | {"type": "integer" if whole else "number"}
    is_valid, regex = (
        jsonschema.Draft202012Validator(schema).is_valid,
        number_regex([*schema.items()], whole=whole),
    )
    wanted = [is_valid(value) and (isinstance(value, int) or not whole) for value in values]
    if not any(wanted):
        assert (automaton(regex).moves < 0).all()
        return
    built = automaton(regex)
    assert [
        x for x, y in zip(values, wanted, strict=True) if accepts(built, json.dumps(x)) != y
    ] == []
    for text in texts(built, 10):
        assert is_valid(json.loads(text)), text
        assert Decimal(text) >= Decimal(repr(schema.get("minimum", -math.inf))), text


@pytest.mark.parametrize("whole", [True, False])
def test_between_everyday_bounds(whole):
    rng = np.random.default_rng(0)
    values = [*range(-1200, 1200, 7), *range(-12, 12), *(n / 100 for n in range(-1500, 1500, 13))]
    for _ in range(40):
        low, high = (int(n) / 10 ** int(rng.integers(3)) for n in rng.integers(-1100, 1100, 2))
        schema = {
            str(rng.choice(["minimum", "exclusiveMinimum", "title"])): min(low, high),
            str(rng.choice(["maximum", "exclusiveMaximum"])): max(low, high),
        }
        near = [math.floor(x) + step for x in (low, high) for step in (-1, 0, 1)]
        assert_as_jsonschema(schema, [*values, low, high, low / 2 + high / 2, *near], whole)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(
        st.sampled_from(["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"]),
        numbers,
        max_size=2,
    ),
    st.lists(floats, min_size=10),
)
@example({}, [])
@example({"minimum": 0}, [])
@example({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [])
@example({"minimum": 5e-324}, [])
@example({"maximum": 2**63 - 1}, [])
def test_floats_next_to_any_bound_and_of_any_size(schema, values):
    near = [math.nextafter(x, to) for x in schema.values() for to in (-math.inf, x, math.inf)]
    values = [x for x in [*values, *near, *USUAL, *(-x for x in USUAL if x)] if math.isfinite(x)]
    assert_as_jsonschema(schema, [x for x in values if repr(x) != "-0.0"])


@pytest.mark.parametrize(
    ("schema", "allowed", "banned"),
    [
        (
            {"minimum": 0},
            ["6.02e23", "6.02E+23", "12.5e-3", "1.50"],
            ["-1e-9", "1e999", "01", "1."],
        ),
        ({"maximum": 100}, ["1e2", "1.00e+02", "100.000"], ["1.01e2", "100.0000000000001"]),
        # These would be parsed as the bound itself.
        ({"exclusiveMaximum": 1}, ["0.9999999999999999"], ["0.99999999999999999"]),
        ({"exclusiveMinimum": 0}, ["0.000000000001"], ["1e-400", "0." + "0" * 400 + "1"]),
    ],
)
def test_other_spellings(schema, allowed, banned):
    built = automaton(number_regex([*schema.items()], whole=False))
    assert [text for text in allowed + banned if accepts(built, text)] == allowed


@pytest.mark.parametrize("divisor", [1, 7, 1.5, 0.01, 0.25, 300, 86400, 1e-07])
@pytest.mark.parametrize("holds", [True, False])
def test_multiples_are_those_of_the_decimal(divisor, holds):
    keyword = {"multipleOf": divisor}
    built = of_schema({"type": "number"} | (keyword if holds else {"not": keyword}))
    step = Decimal(repr(divisor))
    values = [f"{step * n / 4:f}" for n in range(-9, 50)] + ["0", "10", "3.000", "0.07"]
    for text in values:
        assert accepts(built, text) == ((Fraction(text) % Fraction(step) == 0) == holds), text
