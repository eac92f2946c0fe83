"""Every text that a schema's automaton allows is valid, and the usual ones are all allowed."""

import datetime
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import jaxspec as js
from jaxspec.grammar.json_numbers import number_regex
from jaxspec.grammar.json_schema import schema_regex
from tests.grammar.automata import accepts, automaton, wander

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}

# Each schema with values, valid or not, that it must treat as `jsonschema` does.
CASES = [
    ({}, [None, -1.5, 'a"\n', [[1], {"a": True}], {"é": [1e-07]}]),
    ({"type": ["integer", "null"]}, [None, 0, -12, 1.5, "1"]),
    (STRING | {"minLength": 1, "maxLength": 3}, ["", "é", "a\n😀", "abcd"]),
    (STRING | {"pattern": r'^(a|"|\d\D)$'}, ["a", '"', "1\\", "12", "ab"]),
    (STRING | {"pattern": "^a.b"}, ["a-b", 'a"b and more', "ba-b", "a\nb"]),
    (STRING | {"pattern": "^x[a-z]+$", "maxLength": 3}, ["x", "xa", "xab", "xabc"]),
    (
        {"enum": ["a", "ab", 'q"', 1, 12, None, {"k.": [1]}]},
        ["ab", 'q"', 12, {"k.": [1]}, {"kx": [1]}],
    ),
    (STRING | {"enum": ["a", "bcd", 1], "maxLength": 2}, ["a", "bcd", 1]),
    (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        [[1] * n for n in range(5)],
    ),
    ({"type": "array", "items": {}, "maxItems": 0}, [[], [1]]),
    (
        {"prefixItems": [INTEGER, STRING], "items": False, "minItems": 1},
        [[], [1], [1, ""], [1, "", 1]],
    ),
    (
        {"prefixItems": [STRING], "items": INTEGER, "minItems": 3},
        [["", 1], ["", 1, 2], ["", 1, 2, 3]],
    ),
    ({"properties": dict.fromkeys("abc", INTEGER)}, [{}, {"b": 1}, {"a": 1, "c": 1}, {"a": ""}]),
    (
        {"properties": {"a": INTEGER, 'b"': {}, "c": INTEGER, "d": False}, "required": ['b"', "e"]},
        [
            {'b"': [], "e": 1},
            {"a": 1, 'b"': 1, "c": 1, "e": 1},
            {'b"': 1},
            {'b"': 1, "d": 1, "e": 1},
        ],
    ),
    (
        {
            "additionalProperties": INTEGER,
            "propertyNames": {"enum": ["a", "b"]},
            "maxProperties": 1,
        },
        [{}, {"b": 1}, {"c": 1}, {"a": ""}, {"a": 1, "b": 1}],
    ),
    (
        {
            "allOf": [
                {"properties": {"a": INTEGER}, "required": ["a"]},
                {"properties": {"a": {"minimum": 3}}},
            ]
        },
        [{"a": 3}, {"a": 2}, {"a": 3.5}, {}],
    ),
    (INTEGER | {"anyOf": [{"maximum": -1}, {"minimum": 10}]}, [-5, 0, 10, 10**19]),
    ({"oneOf": [INTEGER, {"const": "a"}, {"enum": ["b"]}]}, [1, "a", "b", "c"]),
    ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": INTEGER}, "maximum": 2}, [2, 3]),
    (TREE, [{"kids": [{"kids": [{}, {"kids": []}]}]}, {"kids": [1]}]),
]


def texts(built, count=25):
    rng = np.random.default_rng(0)
    return [bytes(wander(built, rng)).decode() for _ in range(count)]


@pytest.mark.parametrize(("schema", "values"), CASES)
def test_against_jsonschema(schema, values):
    built, validator = automaton(schema_regex(schema)), jsonschema.Draft202012Validator(schema)
    for value in values:
        assert accepts(built, json.dumps(value, ensure_ascii=False)) == validator.is_valid(value), (
            value
        )
    for text in texts(built):
        validator.validate(json.loads(text))


@pytest.mark.parametrize("whole", [True, False])
def test_numbers_between_any_bounds(whole):
    rng = np.random.default_rng(0)
    values = [*range(-1200, 1200, 7), *range(-12, 12), *(n / 100 for n in range(-1500, 1500, 13))]
    for _ in range(40):
        low, high = (int(n) / 10 ** int(rng.integers(3)) for n in rng.integers(-1100, 1100, 2))
        schema = {
            str(rng.choice(["minimum", "exclusiveMinimum", "title"])): min(low, high),
            str(rng.choice(["maximum", "exclusiveMaximum"])): max(low, high),
        }
        allowed = re.compile(number_regex(schema, whole=whole) or "none").fullmatch
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        for value in [*values, low, high, int(low), int(high)]:
            wanted = is_valid(value) and (isinstance(value, int) or not whole)
            assert bool(allowed(json.dumps(value))) == wanted, (schema, value)


def test_dates_are_those_of_the_calendar():
    built = automaton(schema_regex(STRING | {"format": "date"}))
    for year in (1900, 2000, 2023, 2024):
        days = (datetime.date(year, 1, 1) + datetime.timedelta(n) for n in range(366))
        spelled = (f"{year}-{month:02}-{day:02}" for month in range(14) for day in range(33))
        wanted = [str(day) for day in days if day.year == year]
        assert [each for each in spelled if accepts(built, f'"{each}"')] == wanted


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Colour | None = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    weight: Annotated[float, pydantic.Field(gt=0, le=99.5)] = 1


class Owner(pydantic.BaseModel):
    id: uuid.UUID
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    seen: tuple[datetime.datetime, datetime.time]
    site: pydantic.HttpUrl
    host: Annotated[str, pydantic.Field(json_schema_extra={"format": "ipv4"})]
    scores: dict[Colour, bool]


def test_a_pydantic_class():
    for text in texts(automaton(schema_regex(Owner))):
        Owner.model_validate_json(text)
        checker = jsonschema.FormatChecker(["ipv4", "uuid"])
        jsonschema.validate(json.loads(text), Owner.model_json_schema(), format_checker=checker)


def doubling(depth):
    """A small schema of a huge value."""
    pair = lambda n: {"prefixItems": [{"$ref": f"#/$defs/{n + 1}"}] * 2}  # noqa: E731
    return {"$ref": "#/$defs/0", "$defs": {n: pair(n) for n in range(depth)} | {depth: INTEGER}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "schema must be a dict, JSON text or a Pydantic class"),
        ({"type": "text"}, "must follow JSON Schema 2020-12; at #/type"),
        ({"name": "string"}, r"must have a keyword .* got only \['name'\]"),
        (STRING | {"max_length": 3}, "'max_length' is no keyword; write 'maxLength'"),
        ({"properties": {"a": {"multipleOf": 2}}}, "at #/properties/a: the keyword multipleOf"),
        ({"items": {"uniqueItems": True}}, "at #/items: the keyword uniqueItems"),
        (STRING | {"format": "duration"}, "format must be one of date, "),
        (STRING | {"pattern": "^a+b+$", "maxLength": 5}, "cannot be held to minLength"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "the branches of oneOf must differ"),
        ({"allOf": [{"minimum": 1}, {"minimum": 2}]}, "their own minimum cannot combine"),
        ({"$ref": "other.json"}, r"\$ref must point into the schema"),
        ({"$ref": "#"}, "allows none"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "allows none"),
        (STRING | {"maxLength": 2**31}, "more than 32767 states"),
        (doubling(40), "too large"),
    ],
)
def test_refused_schemas(schema, message):
    with pytest.raises(ValueError, match=message):
        js.Constraint.json(schema, js.ByteTokenizer())


def test_the_keywords_that_jsonschema_enforces_are_supported_or_refused():
    from jaxspec.grammar.json_keywords import _SUPPORTED, _UNSUPPORTED

    assert set(jsonschema.Draft202012Validator.VALIDATORS) <= _SUPPORTED | _UNSUPPORTED
