"""The keywords of JSON Schema: which are supported, and how two schemas combine into one."""

import enum
import json
import re

from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonObject, JsonValue

PATTERNS = "x-jaxspec-patterns"
"""A private keyword: patterns, as Pydantic reads them, for a string or for a number's text."""
CONTENTS = "x-jaxspec-contents"
"""A private keyword: the schema of the JSON that a string holds, such as the key of an integer."""
TIME_BOUNDS = "x-jaxspec-time-bounds"
"""A private keyword: pairs of "gt", "ge", "lt" or "le" and a date or a time in ISO 8601."""

BY_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format", CONTENTS, TIME_BOUNDS),
    "number": ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": (
        *("properties", "additionalProperties", "propertyNames", "required"),
        *("minProperties", "maxProperties"),
    ),
}
_TYPES = {
    **{str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"},
    **{list: "array", dict: "object"},
}
_GENERAL = ("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", PATTERNS)
_SUPPORTED = frozenset(_GENERAL).union(*BY_TYPE.values())
_UNSUPPORTED = frozenset(
    {"not", "if", "multipleOf", "uniqueItems", "contains", "patternProperties", "dependencies"}
    | {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
    | {"$dynamicRef", "$recursiveRef"}
)
_BY_LETTERS = {re.sub("[^a-z]", "", name.lower()): name for name in _SUPPORTED | _UNSUPPORTED}
# In each pair, the meaning of one keyword depends on whether the other is in the same schema.
_LINKED = ({"properties", "additionalProperties"}, {"prefixItems", "items"})


class Coverage(enum.Enum):
    """How many of a schema's valid values are allowed. Each level needs fewer states than the last.

    Attributes:
        FULL: All that the formats can count.
        HIGH: No exponents of three digits, and no very long host names. A URI with a `maxLength`
            is shorter, and has no user and no IPv6 address.
        MEDIUM: Such a URI is shorter still.
        LOW: Bans some ordinary values: exponents within bounds, unlisted properties beside listed
            ones, and non-ASCII text beside a `maxLength` and a pattern that does not name it.
    """

    FULL = enum.auto()
    HIGH = enum.auto()
    MEDIUM = enum.auto()
    LOW = enum.auto()


def check_valid(schema: JsonValue) -> None:
    """Raises unless `schema` is a valid JSON Schema."""
    jsonschema = import_extra("jsonschema", "Constraint.json", "grammar")
    try:
        jsonschema.Draft202012Validator.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        place = "/".join(map(str, ("#", *error.path)))
        raise ValueError(
            f"schema must follow JSON Schema 2020-12; at {place}: {error.message:.200}"
        ) from None


def keywords(schema: JsonObject) -> JsonObject:
    """The part of `schema` that restricts values. Raises if it cannot all be enforced."""
    for name, value in schema.items():
        if name in _UNSUPPORTED and (name, value) != ("uniqueItems", False):
            raise ValueError(f"the keyword {name} is not supported")
        meant = _BY_LETTERS.get(re.sub("[^a-z]", "", name.lower()), name)
        if meant != name:
            raise ValueError(f"{name!r} is no keyword; write {meant!r}")
    return {name: value for name, value in schema.items() if name in _SUPPORTED}


def combined(one: JsonValue, other: JsonValue) -> JsonValue:
    """A schema of the values that both allow."""
    if one is False or other is False:
        return False
    one, other = (keywords({} if each is True else each) for each in (one, other))
    both = one | other
    for linked in _LINKED:
        mine, theirs = ({name: x[name] for name in linked & x.keys()} for x in (one, other))
        if mine and theirs and mine != theirs and {*mine, *theirs} != {"properties"}:
            raise ValueError(f"schemas that each have {' or '.join(sorted(linked))} cannot combine")
    for name in one.keys() & other.keys():
        mine, theirs = one[name], other[name]
        if name == "required":
            both[name] = [*dict.fromkeys(mine + theirs)]
        elif name == "properties":
            shared = {key: {"allOf": [mine[key], theirs[key]]} for key in mine if key in theirs}
            both[name] = mine | theirs | shared
        elif name in (PATTERNS, TIME_BOUNDS):
            both[name] = mine + theirs
        elif name == "type":
            both[name] = sorted(types_of(one) & types_of(other))
        elif json.dumps(mine) != json.dumps(theirs):
            raise ValueError(f"schemas that each have their own {name} cannot combine")
    return both


def types_of(schema: JsonObject) -> set[str]:
    """The types in `type`, else those of the listed values, else all. "number" brings "integer"."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    named = schema.get("type", [_TYPES[kind] for kind in (map(type, values) if values else _TYPES)])
    types = {named} if isinstance(named, str) else set(named)
    return types | {"integer"} if "number" in types else types
