"""Every text that a schema's automaton allows is valid, and the usual ones are all allowed."""

import gc
import itertools
import json
import string

import jsonschema
import numpy as np
import pydantic
import pytest

import jaxspec as js
from jaxspec.grammar.budget import building
from jaxspec.grammar.pushdown import MAX_KEYS
from jaxspec.grammar.schemas.document import KEYWORDS
from jaxspec.grammar.stack import MAX_NESTING
from tests.grammar.automata import accepts, dumps, of_schema, read, texts, wander

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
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
    (TREE, [{"kids": [{"kids": [{}, {"kids": []}]}]}, {"kids": [1]}, {"kids": [], "more": 1}]),
    (STRING | {"maxLength": 2, "pattern": "^[^a]"}, ["\x1b\x00", "\x1b\x00\x01"]),
    ({"not": {"enum": [None, True, 1]}}, [None, True, False, 1, 1.0, 2]),
    (  # Zod's email, and Pydantic's Decimal.
        {"prefixItems": [STRING | {"pattern": x} for x in (ZOD_EMAIL, DECIMAL)], "items": False},
        [["a.b@c.org", "-1.50"], ["a..b@c.org"], ["a@c.org", "-."]],
    ),
    ({"enum": [{"a": 1}, {}], "unevaluatedProperties": False}, [{"a": 1}, {}]),
    ({"const": {"b": 1, "a": {"d": [], "c": 2}}}, [{"b": 1, "a": {"d": [], "c": 2}}, {"b": 1}]),
    (STRING | {"maxLength": 4000}, ["é" * 4000, "é" * 4001]),
    (STRING | {"maxLength": 2**31, "format": "colour", "_format": "date", "//pattern": "b"}, ["a"]),
    ({"items": INTEGER, "maxItems": 1000}, [[1] * 1000, [1] * 1001]),
    ({"type": "object", "maxProperties": 2}, [{"a": [1, 2, 3], "b": {}}, dict.fromkeys("abc")]),
    ({"items": {"enum": ["a", "b", 1]}, "uniqueItems": True}, [["b", 1, "a"], ["a", "b", "a"]]),
    ({"contains": INTEGER, "maxItems": 2}, [["a", 1], ["a"], ["a", "b", 1]]),
    ({"oneOf": [INTEGER, {"type": "number"}]}, [1, 1.5, 0.1 + 0.2, 1e-07, 2.0]),
    (
        {"oneOf": [STRING | {"maxLength": 3}, STRING | {"pattern": "a"}]},
        ["b", "ba", "bbba", "bbbb"],
    ),
    (
        {
            "patternProperties": {"^x-": STRING, "n$": {"maxLength": 1}},
            "additionalProperties": False,
        },
        [{"x-a": "ab", "n": 1, "x-n": "a"}, {"x-n": "ab"}, {"y": ""}],
    ),
    (
        {"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}},
        [{"a": 1}, {"a": 1, "b": 1}, {"b": 1}],
    ),
    (
        {"properties": {"a": {}, "b": {}}, "if": {"properties": {"a": {"const": 1}}}}
        | {"then": {"required": ["b"]}, "else": {"not": {"required": ["b"]}}},
        [{"a": 1}, {"a": 1, "b": 1}, {"a": 2}, {"a": 2, "b": 1}],
    ),
    (
        {
            "allOf": [{"properties": {"a": {}}}],
            "properties": {"b": {}},
            "unevaluatedProperties": False,
        },
        [{"a": 1, "b": 1}, {"a": 1, "c": 1}],
    ),
    (
        {"$id": "https://a.org/root", "items": {"$ref": "inner"}}
        | {
            "$defs": {
                "x": {"$id": "inner", "$ref": "#y", "$defs": {"y": {"$anchor": "y"} | INTEGER}}
            }
        },
        [[1], ["a"]],
    ),
    (
        DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
        [1, 2],
    ),
    (DRAFT_4 | {"items": [INTEGER, STRING], "additionalItems": False}, [[1, ""], [""], [1, "", 1]]),
    (
        DRAFT_7
        | {"properties": {"a": {"$id": "#/properties/a", "$ref": "#/definitions/b", "maximum": 0}}}
        | {"definitions": {"b": INTEGER}, "dependencies": {"a": {"required": ["c"]}}},
        [{"a": 1, "c": 1}, {"a": 1}, {"a": "", "c": 1}],
    ),
]


@pytest.mark.parametrize(("schema", "values"), CASES)
def test_against_jsonschema(schema, values):
    built, validator = of_schema(schema), jsonschema.validators.validator_for(schema)(schema)
    assert [x for x in values if accepts(built, dumps(x))] == [*filter(validator.is_valid, values)]
    for text in texts(built, 10):
        validator.validate(json.loads(text))


def test_a_free_string_has_every_escape_but_half_a_character():
    built = of_schema(STRING)
    assert accepts(built, json.dumps("é😀\x1b"))
    assert accepts(built, r'"\/"')
    assert not accepts(built, r'"\ud83d"')
    assert not accepts(built, r'"\ude00"')


def test_another_property_cannot_spell_the_name_of_a_listed_one():
    built = of_schema({"properties": {"a": INTEGER}, "additionalProperties": STRING})
    assert not accepts(built, '{"a": 1, "a": ""}')
    assert not accepts(built, r'{"\u0061": ""}')


def orders(schema, keys, **options):
    """The runs of up to four of the one-letter `keys` that an object may have."""
    built = of_schema(schema, **options)
    runs = (run for size in range(5) for run in itertools.product(keys, repeat=size))
    return {
        "".join(x) for x in runs if accepts(built, "{" + ", ".join(f'"{y}": 1' for y in x) + "}")
    }


def closed(keys, required="", **keywords):
    properties = {"properties": dict.fromkeys(keys, INTEGER), "additionalProperties": False}
    return {"type": "object", "required": [*required], **properties, **keywords}


@pytest.mark.parametrize(
    ("schema", "strict", "others"),
    [
        (closed("ab", "ab"), "ab", ""),
        (closed("ab"), "- a b ab", "ba"),
        (closed("abc", "b"), "b ab bc abc", "ba bac bca"),
        (closed("ab", "ba"), "ab", "ba"),
        (closed("ab", minProperties=1), "a b ab", "ba"),
        (closed("abc", "c", maxProperties=2), "c ac bc", ""),
        ({"anyOf": [closed("ab", "b"), closed("ac", "ac")]}, "b ab ac", "ba"),
    ],
)
def test_a_key_comes_once_and_after_the_required_ones_before_it(schema, strict, others):
    wanted = {each.strip("-") for each in strict.split()}
    assert orders(schema, "abc", strict_order=True) == wanted
    assert orders(schema, "abc") == wanted | {*others.split()}


def test_other_keys_wait_for_all_required_ones():
    found = orders(closed("ab", "a", additionalProperties=True), "abx")
    assert {"axb", "abx"} <= found
    assert not {"xa", "ba", "abxb", "axa"} & found


def test_a_pydantic_class_keeps_its_order():
    fields = dict.fromkeys("ab", (int, 0))
    assert orders(pydantic.create_model("Pair", **fields), "ab") == {"", "a", "b", "ab"}


def test_a_file_may_begin_by_naming_its_schema():
    schema, text = closed("a", "a", additionalProperties=True), '{"$schema": "", "a": 1}'
    assert accepts(of_schema(DRAFT_7 | schema), text)
    assert not accepts(of_schema(schema), text)
    assert not accepts(of_schema(DRAFT_7 | closed("a", "a")), text)


def test_an_object_with_too_many_keys_to_remember_keeps_its_order():
    for count, may_swap in ((MAX_KEYS, True), (MAX_KEYS + 1, False)):
        built = of_schema(closed([f"{n:03}" for n in range(count)]))
        assert accepts(built, '{"000": 1, "255": 1}')
        assert accepts(built, '{"255": 1, "000": 1}') == may_swap


def test_alternatives_that_would_multiply_keep_their_order():
    keys = [each * 30 for each in "abcdefg"]
    built = of_schema(closed(keys, anyOf=[{"required": [each]} for each in keys]))
    assert accepts(built, dumps({keys[1]: 1, keys[4]: 1}))
    assert not accepts(built, dumps({keys[4]: 1, keys[1]: 1}))


def test_a_counted_string_counts_an_escape_as_one_character():
    built = of_schema(STRING | {"minLength": 2, "maxLength": 2})
    assert [n for n in range(4) if accepts(built, json.dumps("😀" * n))] == [2]


@pytest.mark.parametrize(
    "wrapped",
    [
        {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": TREE}},
        {"type": "json_schema", "name": "a", "schema": TREE},
        {"type": "function", "function": {"name": "a", "parameters": TREE}},
        {"name": "a", "description": "b", "input_schema": TREE},
    ],
)
def test_a_schema_may_come_in_an_apis_wrapper(wrapped):
    built = of_schema(wrapped)
    assert accepts(built, '{"kids": [{"kids": []}]}')
    assert not accepts(built, '{"kids": [{"kids": 1}]}')


def test_draft_3s_required():
    built = of_schema({"properties": {"a": {"required": True}, "b": {"required": False}}})
    assert accepts(built, '{"a": 1}')
    assert not accepts(built, '{"b": 1}')


def test_openapis_nullable():
    built = of_schema({"items": STRING | {"enum": ["a"], "nullable": True}})
    assert accepts(built, '["a", null]')
    assert not accepts(built, '["b"]')


def test_values_nest_to_the_stated_depth():
    built = of_schema({})
    assert accepts(built, "[" * MAX_NESTING + "1" + "]" * MAX_NESTING)
    assert read(built, "[" * (MAX_NESTING + 1) + "1") is None


def test_near_the_greatest_depth_only_what_can_be_finished_may_begin():
    def node(tag, **children):
        properties = {"op": {"const": tag}, **children}
        return {"type": "object", "properties": properties, "required": [*properties]}

    built = of_schema({"anyOf": [node("leaf"), node("not", of={"$ref": "#"})]})
    deepest = '{"op": "not", "of": ' * (MAX_NESTING - 1)
    assert read(built, deepest + '{"op": "n') is None
    json.loads(bytes(wander(built, np.random.default_rng(0), deepest.encode())))


def test_near_the_greatest_depth_a_key_that_has_come_opens_no_way():
    deep = {"type": "array", "minItems": 1}
    last = closed("", properties={"flat": INTEGER, "deep": deep})
    built = of_schema({"anyOf": [last, {"type": "array", "items": {"$ref": "#"}}]})
    assert read(built, "[" * (MAX_NESTING - 2) + '{"flat": 1, "deep": [1') is not None
    assert read(built, "[" * (MAX_NESTING - 1) + "{}") is not None
    assert read(built, "[" * (MAX_NESTING - 1) + '{"flat": 1,') is None


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "string"}, "allows any JSON"),
        (STRING | {"max_length": 3}, "the keyword is 'maxLength'"),
    ],
)
def test_what_is_likely_a_mistake_gets_a_warning(schema, message):
    with pytest.warns(UserWarning, match=message):
        of_schema(schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "schema must be a dict, JSON text or a Pydantic class"),
        ({"type": "text"}, "at #: type must be integer or one of"),
        ({"properties": {"a": "string"}}, "at #/properties/a: a schema must be an object"),
        ({"properties": {"a": {"multipleOf": 2001}}}, "at #/properties/a: multipleOf must be"),
        ({"properties": {"a": {"pattern": r"(a)\1"}}}, "at #/properties/a: .* a backreference"),
        ({"items": {"uniqueItems": True}}, "at #/items: uniqueItems needs items from an enum"),
        ({"items": {"$dynamicRef": "#a"}}, r"at #/items: the keyword \$dynamicRef"),
        ({"not": {"uniqueItems": True}}, "at #/not: uniqueItems is not supported under not"),
        ({"items": {"minItems": 10**6}}, "at #/items: .* too large"),
        ({"minProperties": 2}, "other keys could repeat"),
        (STRING | {"pattern": "^a{6}", "maxLength": 5}, "allows none"),
        ({"minimum": float("nan")}, "minimum must be a number; got nan"),
        ({"$ref": "other.json"}, r"\$ref must point into the schema"),
        ({"$ref": "#"}, "leads back here"),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "allows none"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "allows none"),
        (
            {
                "allOf": [
                    {"anyOf": [{"required": [x]} for x in y]}
                    for y in ("abcdefghi", "jklmnopqr", "stuvwxyz")
                ]
            },
            "at #: .* too large",
        ),
        (  # Each of these is small, but one value would have to be read by all of them.
            {
                "anyOf": [
                    {"items": {"anyOf": [closed([f"{x}.{y}"]) for x in range(23)]}}
                    for y in range(23)
                ]
            },
            "at #/anyOf/0/items: .* 512 combinations",
        ),
    ],
)
def test_refused_schemas(schema, message):
    with pytest.raises(ValueError, match=message):
        js.Constraint.json(schema, js.ByteTokenizer())


@pytest.mark.parametrize(
    ("limit", "size", "unit"),
    [
        ("pushdown.MAX_PUSHDOWN_STATES", 300, "states"),
        ("token_moves.MAX_ENTRIES", 3000, "entries"),
        ("token_automaton.MAX_CLASSES", 30, "classes"),
    ],
)
@pytest.mark.parametrize(("large", "small"), ["ab", "ba"])
def test_the_place_that_takes_most_room_is_blamed(monkeypatch, limit, size, unit, large, small):
    monkeypatch.setattr(f"jaxspec.grammar.{limit}", size)
    parts = {large: closed([string.ascii_letters * 4]), small: closed(["0" * 60])}
    schema = closed("", properties=dict(sorted(parts.items())))
    message = f"schema, at #/properties/{large}: .* {size} {unit}"
    with pytest.raises(ValueError, match=f"^{message}"):
        js.Constraint.json(schema, js.ByteTokenizer())
    with pytest.raises(ValueError, match=f"^in .* 'f': {message}"):
        js.Constraint.tools(
            [{"name": "f", "parameters": schema}], js.ByteTokenizer(), call_format="hermes"
        )


@pytest.mark.parametrize(
    "large",
    [STRING | {"minLength": 90}, {"prefixItems": [INTEGER] * 300, "type": "array", "items": False}],
    ids=["rows", "returns"],
)
def test_a_table_that_outgrows_the_limit_early_is_blamed_on_a_place(monkeypatch, large):
    monkeypatch.setattr("jaxspec.grammar.token_moves.MAX_ENTRIES", 400)
    monkeypatch.delattr("jaxspec.grammar.token_automaton._tables")
    schema = closed("", properties={"a": INTEGER, "b": large, "c": {"type": "null"}})
    with pytest.raises(ValueError, match=r"^schema, at #/properties/b: .* 400 entries"):
        js.Constraint.json(schema, js.ByteTokenizer())


def test_the_work_on_many_small_automata_is_bounded_for_each_constraint(monkeypatch):
    monkeypatch.setattr("jaxspec.grammar.budget.MAX_WORK", 100_000)
    either = [{"anyOf": [{"pattern": f"{x}.{y}"} for y in "vwxyz"]} for x in "abc"]
    with pytest.raises(ValueError, match=r"^schema, at #/items: .* 100000 steps"):
        js.Constraint.json({"items": STRING | {"allOf": either}}, js.ByteTokenizer())
    assert gc.isenabled()
    js.Constraint.json(STRING | either[0], js.ByteTokenizer())


def test_a_long_enum_is_not_built_anew_for_each_pattern_that_picks_from_it(monkeypatch):
    monkeypatch.setattr("jaxspec.grammar.budget.MAX_WORK", 1_500_000)
    names = [f"{x}{x * 7919}{x * 104729}" for x in range(100)]
    schema = {"enum": names, "anyOf": [{"pattern": f"^{x}$"} for x in names[:40]]}
    with building("schema"):
        built = of_schema(schema)
    assert [x for x in names if accepts(built, dumps(x))] == names[:40]


def test_overlapping_patterns_are_merged_before_their_states_multiply():
    """Side by side, these would have a state for each set of the 17 letters."""
    built = of_schema(STRING | {"anyOf": [{"pattern": x} for x in string.ascii_lowercase[:17]]})
    assert accepts(built, '"xqx"')
    assert not accepts(built, '"xyz"')


def test_long_keys_are_refused_before_the_values_after_them_are_laid_out(monkeypatch):
    monkeypatch.setattr("jaxspec.grammar.pushdown.MAX_PUSHDOWN_STATES", 300)
    monkeypatch.delattr("jaxspec.grammar.schemas.values.Values._bare")
    with pytest.raises(ValueError, match="300 states"):
        of_schema(closed(["a" * 400]))


def test_a_tag_that_is_required_beside_one_of_keeps_its_branches_apart():
    branches = [
        {"properties": {"tag": {"const": x}, x: INTEGER}, "required": [x]} for x in "abcdefg"
    ]
    built = of_schema({"type": "object", "required": ["tag"], "oneOf": branches})
    assert accepts(built, '{"tag": "c", "c": 1, "a": 1, "b": 1}')
    assert not accepts(built, '{"tag": "c", "a": 1}')


def test_the_keywords_that_jsonschema_enforces_are_supported_or_refused():
    assert set(jsonschema.Draft202012Validator.VALIDATORS) <= KEYWORDS
