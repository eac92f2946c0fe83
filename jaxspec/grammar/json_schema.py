"""The regex of the JSON texts that a schema allows, laid out as `json.dumps` would.

outlines-core has such a function, but passes over what it cannot enforce, such as `maximum`, and
gets `allOf` and `pattern` wrong. Here every text is valid, or the schema is refused.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.grammar.json_keywords import (
    BY_TYPE,
    as_schema,
    check_valid,
    combined,
    keywords,
    types_of,
)
from jaxspec.grammar.json_lists import in_order, separated
from jaxspec.grammar.json_numbers import number_regex
from jaxspec.grammar.json_strings import string_regex
from jaxspec.grammar.limits import MAX_PARTS, MAX_REGEX_LENGTH, MAX_STATES, too_large
from jaxspec.grammar.regex import either, literal

_RECURSIONS = 3  # How often a `$ref` may stand within itself.
_FREE_DEPTH = 2  # How deeply arrays and objects nest where the schema allows anything.


class _PlacedError(ValueError):
    """One that already says where in the schema it arose."""


def schema_regex(schema: object) -> str:
    """Matches only JSON that is valid under the argument `schema`."""
    root = as_schema(schema)
    regex = _Place(root, {"#": root}, itertools.count()).value(root)
    if regex is None:
        raise ValueError("schema must allow some value of finite depth; got one that allows none")
    return regex


@dataclass(frozen=True)
class _Place:
    """A place in a schema. Its methods give a regex, or None where no value is allowed."""

    root: JsonValue
    targets: JsonObject
    visits: Iterator[int]
    path: str = "#"
    refs: tuple[str, ...] = ()
    free_depth: int = _FREE_DEPTH

    def value(self, schema: JsonValue, *steps: str | int) -> str | None:
        if next(self.visits) > MAX_PARTS:
            raise _PlacedError(*too_large(f"{MAX_PARTS} parts, with each $ref written out").args)
        place = replace(self, path="/".join(map(str, (self.path, *steps))))
        try:
            regex = place._value(schema)
        except _PlacedError:
            raise
        except ValueError as error:
            raise _PlacedError(f"schema, at {place.path:.200}: {error}") from None
        if len(regex or "") > MAX_REGEX_LENGTH:
            raise _PlacedError(*too_large(f"{MAX_REGEX_LENGTH} characters as a regex").args)
        return regex

    def _value(self, schema: JsonValue) -> str | None:
        place, schema = self._flattened(schema)
        if schema is False:
            return None
        if "enum" in schema or "const" in schema:
            return _any_of([literal(_dumps(value)) for value in place._listed(schema)])
        for name in ("anyOf", "oneOf"):
            if name in schema:
                return place._branches(name, schema)
        return _any_of([place._typed(name, schema) for name in place._types(schema)])

    def _flattened(self, schema: JsonValue) -> tuple["_Place", JsonValue]:
        """`schema` without `$ref` and `allOf`, and the place that knows of those references."""
        if isinstance(schema, bool):
            return self, schema and {}
        if "$id" in schema and schema is not self.root and "$ref" in json.dumps(schema):
            raise ValueError("a $ref below an inner $id is not supported")
        schema, inner = keywords(schema), self
        parts, refs = schema.pop("allOf", []), self.refs
        if "$ref" in schema:
            ref = schema.pop("$ref")
            if self.refs.count(ref) >= _RECURSIONS:
                return self, False
            parts, inner = [self._target(ref), *parts], replace(self, refs=(*self.refs, ref))
        for part in parts:
            place, part = inner._flattened(part)
            schema, refs = combined(schema, part), refs + place.refs[len(self.refs) :]
        return replace(self, refs=refs), schema

    def _target(self, ref: str) -> JsonValue:
        if ref not in self.targets:
            target = self.root if ref.startswith("#/") else None
            for step in unquote(ref).split("/")[1:]:
                if isinstance(target, list):
                    target = {str(index): item for index, item in enumerate(target)}
                name = step.replace("~1", "/").replace("~0", "~")
                target = target.get(name) if isinstance(target, dict) else None
            if target is None:
                raise ValueError(f"$ref must point into the schema, like #/$defs/x; got {ref!r}")
            check_valid(target)
            self.targets[ref] = target
        return self.targets[ref]

    def _listed(self, schema: JsonObject) -> list[JsonValue]:
        """The values of `enum` or `const` that the other keywords allow."""
        jsonschema = import_extra("jsonschema", "Constraint.json", "grammar")
        if '"$ref"' in json.dumps(schema):
            raise ValueError("enum and const cannot stand beside keywords that hold a $ref")
        name, values = (
            ("enum", schema["enum"]) if "enum" in schema else ("const", [schema["const"]])
        )
        others = {key: value for key, value in schema.items() if key != name}
        return list(filter(jsonschema.Draft202012Validator(others).is_valid, values))

    def _branches(self, name: str, schema: JsonObject) -> str | None:
        shared = {key: value for key, value in schema.items() if key != name}
        branches = [{"allOf": [shared, branch]} for branch in schema[name]]
        if name == "oneOf":
            tags = self._tags(branches)
            branches = [{"required": tags} | branch for branch in branches]
        return _any_of([self.value(each, name, index) for index, each in enumerate(branches)])

    def _tags(self, branches: Sequence[JsonValue]) -> list[str]:
        """The properties that a value must have, so as to fit no more than one of `branches`."""
        tags = []
        flat = (replace(self, refs=())._flattened(each)[1] for each in branches)
        for one, other in itertools.combinations([each for each in flat if each is not False], 2):
            if self._are_apart(one, other):
                continue
            mine, theirs = one.get("properties", {}), other.get("properties", {})
            names = (x for x in mine if x in theirs and self._are_apart(mine[x], theirs[x]))
            tag = next(names, None)
            if tag is None or types_of(one) & types_of(other) != {"object"}:
                raise ValueError(
                    "the branches of oneOf must differ in type, in const or enum, or as objects in "
                    "a property that does; use anyOf"
                )
            tags.append(tag)
        return tags

    def _are_apart(self, *pair: JsonValue) -> bool:
        one, other = (replace(self, refs=())._flattened(each)[1] for each in pair)
        if one is False or other is False or not types_of(one) & types_of(other):
            return True
        if not all("enum" in each or "const" in each for each in (one, other)):
            return False
        theirs = self._listed(other)
        return not any(value in theirs for value in self._listed(one))

    def _types(self, schema: JsonObject) -> list[str]:
        """Without a `type`, those that the other keywords speak of, or else all."""
        types = types_of(schema)
        if "type" not in schema:
            implied = {name for name, own in BY_TYPE.items() if schema.keys() & own}
            types = implied or types - (set() if self.free_depth else {"array", "object"})
        return sorted(types - {"integer"} if "number" in types else types)

    def _typed(self, name: str, schema: JsonObject) -> str | None:
        inner = self if schema else replace(self, free_depth=self.free_depth - 1)
        match name:
            case "string":
                return string_regex(schema)
            case "integer" | "number":
                return number_regex(schema, whole=name == "integer")
            case "array":
                return inner._array(schema)
            case "object":
                has_names = schema.get("properties") or schema.get("required")
                return inner._record(schema) if has_names else inner._mapping(schema)
        return "null" if name == "null" else "(?:true|false)"

    def _array(self, schema: JsonObject) -> str | None:
        least, most = _counts(schema, "Items")
        firsts = enumerate(schema.get("prefixItems", [])[:most])
        items = [self.value(each, "prefixItems", index) for index, each in firsts]
        if None in items:
            items, other = items[: items.index(None)], None
        else:  # A tuple gets more items only if the schema describes or needs them.
            other = self.value(schema.get("items", not items or least > len(items)), "items")
        inside = separated([each for each in items if each], other, least, most)
        return None if inside is None else rf"\[{inside}\]"

    def _mapping(self, schema: JsonObject) -> str | None:
        least, most = _counts(schema, "Properties")
        if least > 1:
            raise ValueError("minProperties above 1 needs as many required properties")
        names = {"allOf": [{"type": "string"}, schema.get("propertyNames", True)]}
        key = self.value(names, "propertyNames")
        value = self.value(schema.get("additionalProperties", True), "additionalProperties")
        inside = separated([], key and value and f"{key}: {value}", least, most)
        return None if inside is None else rf"\{{{inside}\}}"

    def _record(self, schema: JsonObject) -> str | None:
        """The named properties alone, in order."""
        named, required = schema.get("properties", {}), schema.get("required", [])
        unnamed = schema.get("additionalProperties", True)
        properties = named | {name: unnamed for name in required if name not in named}
        least, most = _counts(schema, "Properties")
        if least > len(set(required)) or (most is not None and most < len(properties)):
            raise ValueError("minProperties and maxProperties cannot choose among properties")
        if "propertyNames" in schema:
            raise ValueError("propertyNames cannot stand beside properties or required")
        members = []
        for name, each in properties.items():
            if (value := self.value(each, "properties", name)) is not None:
                members.append((f"{literal(_dumps(name))}: {value}", name in required))
            elif name in required:
                return None
        return rf"\{{{in_order(members)}\}}"


def _counts(schema: JsonObject, noun: str) -> tuple[int, int | None]:
    least, most = int(schema.get(f"min{noun}", 0)), schema.get(f"max{noun}")
    if max(least, most or 0) > MAX_STATES:
        raise too_large(f"{MAX_STATES} states")
    return least, None if most is None else int(most)


def _any_of(options: Sequence[str | None]) -> str | None:
    possible = [each for each in options if each is not None]
    return either(possible) if possible else None


def _dumps(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
