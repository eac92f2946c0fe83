"""A schema as it is written: its parts, the shapes of their keywords, and where a `$ref` points."""

import contextlib
import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote, urldefrag, urljoin

from jaxspec.core.types import JsonObject, JsonValue

PATTERNS = "x-jaxspec-patterns"
"""A private keyword: patterns, as Pydantic reads them, for a string or for a number's text."""
CONTENTS = "x-jaxspec-contents"
"""A private keyword: the schema of the JSON that a string holds, such as the key of an integer."""
TIME_BOUNDS = "x-jaxspec-time-bounds"
"""A private keyword: pairs of "gt", "ge", "lt" or "le" and a date or a time in ISO 8601."""
ROOT = "schema, at #"
"""The place of a whole schema."""

KINDS = ("null", "boolean", "number", "string", "array", "object")
"""The types of JSON. An integer is a number."""
BY_KIND = {
    "string": ("minLength", "maxLength", "pattern", "format", CONTENTS, TIME_BOUNDS),
    "number": ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "contains", "uniqueItems"),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "propertyNames", "required"),
        *("minProperties", "maxProperties"),
    ),
}


def _is_schema(value: JsonValue) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: JsonValue) -> bool:
    return type(value) in (int, float) and value == value


def _is_names(value: JsonValue) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_types(value: JsonValue) -> bool:
    names = [value] if isinstance(value, str) else value
    return _is_names(names) and set(names) <= {*KINDS, "integer"}


_ONE_SCHEMA = (
    *("not", "if", "then", "else", "contains", "additionalItems", "unevaluatedItems", CONTENTS),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_BY_NAME = ("properties", "patternProperties", "dependencies", "dependentSchemas")
_COUNTS = [x + y for x in ("min", "max") for y in ("Length", "Items", "Contains", "Properties")]
# What each keyword's value must be. Any other key is an annotation.
_SHAPES: dict[str, tuple[str, Callable[[JsonValue], bool]]] = {
    name: (wanted, check)
    for names, wanted, check in [
        (["type"], f"integer or one of {', '.join(KINDS)}, or a list of them", _is_types),
        (["const", PATTERNS, TIME_BOUNDS], "a value", lambda _: True),
        (["enum", "allOf", "anyOf", "oneOf", "prefixItems"], "a list", lambda x: type(x) is list),
        (_ONE_SCHEMA, "a schema", _is_schema),
        (["items"], "a schema or a list", lambda x: isinstance(x, dict | bool | list)),
        ([*_BY_NAME, "dependentRequired"], "an object", lambda x: type(x) is dict),
        (["required"], "a list of names", lambda x: _is_names(x) or type(x) is bool),
        (["$ref", "$dynamicRef", "$recursiveRef"], "a string", lambda x: type(x) is str),
        (["pattern", "format"], "a string", lambda x: type(x) is str),
        (_COUNTS, "a count", lambda x: _is_number(x) and x >= 0 and x % 1 == 0),
        (["minimum", "maximum"], "a number", _is_number),
        (
            ["exclusiveMinimum", "exclusiveMaximum"],
            "a number",
            lambda x: x is True or x is False or _is_number(x),
        ),
        (["multipleOf"], "a number above 0", lambda x: _is_number(x) and 0 < x < float("inf")),
        (["uniqueItems"], "true or false", lambda x: type(x) is bool),
    ]
    for name in names
}
KEYWORDS = frozenset(_SHAPES)
_BY_LETTERS = {name.lower(): name for name in KEYWORDS if not name.islower()}


class PlacedError(ValueError):
    """An error whose message names its place in the schema."""


@dataclass(frozen=True, eq=False)
class Node:
    """A schema within a document. Those that are written alike are the same node.

    Attributes:
        keywords: Its keywords, spelled as in draft 2020-12, without annotations.
        place: Where it was first seen, as errors say it. It ends with a JSON pointer.
        base: The URI against which its `$ref` is resolved.
    """

    keywords: JsonObject
    place: str = ROOT
    base: str = ""

    @contextlib.contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Adds this node's place to a `ValueError` that has none."""
        try:
            yield
        except PlacedError:
            raise
        except ValueError as error:
            raise PlacedError(f"{self.place:.300}: {error}") from None


class Document:
    """Makes the nodes of one schema, each when it is first needed."""

    def __init__(self, schema: JsonValue, place: str = ROOT) -> None:
        draft = str(schema.get("$schema", "")) if isinstance(schema, dict) else ""
        self._ignores_siblings = bool(re.search("draft-0[3-7]", draft))
        self._id = "id" if re.search("draft-0[34]", draft) else "$id"
        self._nodes: dict[tuple[str, str], Node] = {}
        self._named: dict[str, tuple[JsonValue, str, str]] = {"": (schema, place, "")}
        self._find_names(schema, place, "")
        self.root = self._node(schema, place, "")

    def child(self, parent: Node, schema: JsonValue, *steps: str | int) -> Node:
        """The node of `schema`, which stands these `steps` below `parent`."""
        return self._node(schema, "/".join(map(str, (parent.place, *steps))), parent.base)

    def target(self, node: Node) -> Node:
        """The node that the `$ref` of `node` points to."""
        ref = node.keywords["$ref"]
        uri, fragment = _joined(node.base, ref), urldefrag(ref).fragment
        is_pointer = fragment[:1] in ("", "/")
        schema, place, base = self._named.get(
            uri if is_pointer else f"{uri}#{fragment}", (None, "", "")
        )
        for step in unquote(fragment).split("/")[1:]:
            base = self._base_in(schema, base)
            if isinstance(schema, list):
                schema = {str(index): item for index, item in enumerate(schema)}
            name = step.replace("~1", "/").replace("~0", "~")
            schema, place = (
                schema.get(name) if isinstance(schema, dict) else None,
                f"{place}/{step}",
            )
        if schema is None:
            raise ValueError(f"$ref must point into the schema, like #/$defs/x; got {ref!r:.200}")
        return self._node(schema, place, base)

    def _node(self, schema: JsonValue, place: str, base: str) -> Node:
        key = json.dumps(schema), base
        if key not in self._nodes:
            with Node({}, place).placing_errors():
                self._nodes[key] = Node(
                    self._keywords(schema, place), place, self._base_in(schema, base)
                )
        return self._nodes[key]

    def _keywords(self, schema: JsonValue, place: str) -> JsonObject:
        if not _is_schema(schema):
            raise ValueError(f"a schema must be an object, true or false; got {schema!r:.80}")
        if isinstance(schema, bool):
            return {} if schema else {"enum": []}
        if self._ignores_siblings and "$ref" in schema:
            schema = {"$ref": schema["$ref"]}
        for name, value in schema.items():
            if name in _SHAPES and not _SHAPES[name][1](value):
                raise ValueError(f"{name} must be {_SHAPES[name][0]}; got {value!r:.80}")
            meant = _BY_LETTERS.get(re.sub("(?<=[a-z])_(?=[a-z])", "", name).lower(), name)
            if meant != name:
                message = f"{place:.300}: {name!r} is ignored; the keyword is {meant!r}"
                warnings.warn(message, stacklevel=1)
        keywords = _in_latest_draft({x: y for x, y in schema.items() if x in KEYWORDS})
        if schema.get("nullable") is True:  # OpenAPI 3.0.
            return {"anyOf": [keywords, {"type": "null"}]}
        return keywords

    def _base_in(self, schema: JsonValue, base: str) -> str:
        """The base URI within `schema`, given the one around it."""
        if not isinstance(schema, dict) or (self._ignores_siblings and "$ref" in schema):
            return base
        return _joined(base, own) if isinstance(own := schema.get(self._id), str) else base

    def _find_names(self, schema: JsonValue, place: str, base: str) -> None:
        """Notes the parts that have a URI or an anchor of their own."""
        if isinstance(schema, list):
            for index, item in enumerate(schema):
                self._find_names(item, f"{place}/{index}", base)
        elif isinstance(schema, dict):
            inner = self._base_in(schema, base)
            self._named.setdefault(inner, (schema, place, base))
            for name in ("$anchor", "$id", "id"):
                if isinstance(own := schema.get(name), str):
                    self._named.setdefault(
                        f"{inner}#{own.rpartition('#')[2]}", (schema, place, base)
                    )
            for name, value in schema.items():
                if isinstance(value, dict | list):
                    self._find_names(value, f"{place}/{name}", inner)


def _joined(base: str, reference: str) -> str:
    """The URI that `reference` means, without its fragment."""
    return urljoin(base, reference.partition("#")[0])


def _in_latest_draft(keywords: JsonObject) -> JsonObject:
    if isinstance(keywords.get("required"), bool):  # Draft 3 says so within each property.
        del keywords["required"]
    for name, schema in keywords.get("properties", {}).items():
        if isinstance(schema, dict) and schema.get("required") is True:
            keywords["required"] = [*keywords.get("required", []), name]
    others = keywords.pop("additionalItems", True)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        keywords |= {} if others is True else {"items": others}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if (
            isinstance(keywords.get(exclusive), bool)
            and keywords.pop(exclusive)
            and bound in keywords
        ):
            keywords[exclusive] = keywords.pop(bound)
    return keywords
