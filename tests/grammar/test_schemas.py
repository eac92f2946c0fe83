"""Every text that a schema's automaton allows is valid, and the usual ones are all allowed."""

import json

import jsonschema
import pytest

import jaxspec as js
from jaxspec.grammar.json_schema import schema_automaton
from tests.grammar.automata import accepts, automaton, texts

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
    (
        STRING | {"pattern": "^https://", "maxLength": 20},
        ["https://example.com", "https://" + "a" * 13, "http://a"],
    ),
    (STRING | {"pattern": "^[A-Z]", "maxLength": 5}, ["Alice", "Alicia", "alice", "Zoë"]),
    (STRING | {"pattern": r"\S", "minLength": 2}, ["hello", " a", "a", "  "]),
    (STRING | {"pattern": "^a+b+$", "maxLength": 4}, ["aabb", "abbb", "aabbb"]),
    (STRING | {"pattern": r"^img|s$"}, ["img1", "cats", "cats!", "an img"]),
    (
        {"properties": {"a": INTEGER}, "additionalProperties": STRING, "maxProperties": 3},
        [{"a": 1, "ab": "", "": ""}, {"b": ""}, {"a": ""}, {"b": 1}, dict.fromkeys("bcde", "")],
    ),
    ({"type": "object", "required": ["a"]}, [{"a": 1, "b": [2]}, {"b": 2}]),
    (TREE, [{"kids": [{"kids": [{}, {"kids": []}]}]}, {"kids": [1]}]),
]


@pytest.mark.parametrize(("schema", "values"), CASES)
def test_against_jsonschema(schema, values):
    built, validator = automaton(schema_automaton(schema)), jsonschema.Draft202012Validator(schema)
    for value in values:
        assert accepts(built, json.dumps(value, ensure_ascii=False)) == validator.is_valid(value), (
            value
        )
    for text in texts(built):
        validator.validate(json.loads(text))


def test_a_free_string_has_every_escape_but_half_a_character():
    built = automaton(schema_automaton(STRING))
    assert accepts(built, json.dumps("é😀\x1b"))
    assert accepts(built, r'"\/"')
    assert not accepts(built, r'"\ud83d"')
    assert not accepts(built, r'"\ude00"')


def test_another_property_cannot_spell_the_name_of_a_listed_one():
    built = automaton(
        schema_automaton({"properties": {"a": INTEGER}, "additionalProperties": STRING})
    )
    assert not accepts(built, '{"a": 1, "a": ""}')
    assert not accepts(built, r'{"\u0061": ""}')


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
        (STRING | {"pattern": "^a{6}", "maxLength": 5}, "allows none"),
        ({"minimum": float("nan")}, "must not be NaN"),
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
