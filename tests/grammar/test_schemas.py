"""Every text that a schema's automaton allows is valid, and the usual ones are all allowed."""

import json

import jsonschema
import pytest

import jaxspec as js
from jaxspec.grammar.automaton import in_utf8
from jaxspec.grammar.json_keywords import Coverage
from jaxspec.grammar.json_schema import json_automaton, schema_automaton
from jaxspec.grammar.token_automaton import as_spellings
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
    (STRING | {"pattern": "^a[^<]*$"}, ["a\x1b[0m", "aé\n", "a<"]),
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


URL = {"format": "uri", "maxLength": 2083}
URLS = ["http://localhost:8080/", "https://a.org/docs?q=1#b", "https://example.org/caf%C3%A9"]
FRACTIONS = [0.5, 0.314159265, 0.0001]


@pytest.mark.parametrize("coverage", [Coverage.HIGH, Coverage.MEDIUM, Coverage.LOW])
@pytest.mark.parametrize(
    ("item", "count", "values"),
    [
        (URL, 102, URLS),
        ({"format": "uri", "maxLength": 300}, 102, URLS),
        ({"format": "email"}, 129, ["o'brien@my-cool-site.com"]),
        ({"format": "hostname"}, 173, ["s3.us-east-1.amazonaws.com"]),
        ({"format": "date-time"}, 595, ["2024-02-29T00:00:00-08:00"]),
        ({"type": "number"}, 2978, [6.02e23, -1e-07]),
        ({"minimum": 0, "maximum": 1}, 1927, [0, 1.0, *FRACTIONS]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, 2184, FRACTIONS),
        ({"pattern": "[A-Z]+", "maxLength": 50}, 606, ["Hello there"]),
        ({"properties": {"a": INTEGER}, "additionalProperties": True}, 2730, [{"a": 1}]),
        ({}, 111, [{"a": [1.5]}]),
    ],
)
def test_less_coverage_is_valid_and_fits_the_longest_lists(item, count, values, coverage):
    """`count` is the largest `maxItems` that release 0.2.0 built for the item."""
    characters = schema_automaton(item, coverage)
    built = automaton(characters)
    assert [value for value in values if not accepts(built, json.dumps(value))] == []
    for text in texts(built, 10):
        jsonschema.validate(json.loads(text), item)
    if coverage is Coverage.LOW:
        two, three = (
            len(in_utf8(schema_automaton({"prefixItems": [item] * n}, coverage)).moves)
            for n in (2, 3)
        )
        assert two + (three - two) * (count - 2) < 2**16


def test_a_long_list_of_uris_gives_up_only_the_longest():
    built = json_automaton({"items": URL, "maxItems": 14}, as_spellings(js.ByteTokenizer()))
    assert accepts(built, json.dumps([*URLS * 4, URLS[0] + "a" * 380, URLS[1]]))
    assert not accepts(built, json.dumps(URLS * 5))


def test_a_schema_that_must_ban_ordinary_values_says_so():
    item = {"properties": {"a": INTEGER}, "additionalProperties": True}
    with pytest.warns(UserWarning, match="some valid values are banned"):
        built = json_automaton({"items": item, "maxItems": 200}, as_spellings(js.ByteTokenizer()))
    assert accepts(built, json.dumps([{"a": 1}] * 200))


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
        (STRING | {"maxLength": 2**31}, "more than 65535 states"),
        (doubling(40), "too large"),
    ],
)
def test_refused_schemas(schema, message):
    with pytest.raises(ValueError, match=message):
        js.Constraint.json(schema, js.ByteTokenizer())


def test_the_keywords_that_jsonschema_enforces_are_supported_or_refused():
    from jaxspec.grammar.json_keywords import _SUPPORTED, _UNSUPPORTED

    assert set(jsonschema.Draft202012Validator.VALIDATORS) <= _SUPPORTED | _UNSUPPORTED
