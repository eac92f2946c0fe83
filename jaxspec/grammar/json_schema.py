"""The regex of the JSON texts that a schema allows, laid out as `json.dumps` would.

Every text that it matches is valid. A schema with a keyword that cannot be enforced is refused.
"""

import contextlib
import itertools
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.grammar.automaton import Automaton, as_graph, determinize, intersection
from jaxspec.grammar.json_keywords import (
    BY_TYPE,
    CONTENTS,
    PATTERNS,
    Coverage,
    check_valid,
    combined,
    keywords,
    types_of,
)
from jaxspec.grammar.json_numbers import number_regex
from jaxspec.grammar.json_strings import counts, string_other_than, string_regex
from jaxspec.grammar.patterns import search_regex
from jaxspec.grammar.regex import (
    EMPTY,
    MAX_STATES,
    NOTHING,
    Graph,
    Regex,
    TooLargeError,
    either,
    literal,
    separated,
    sequence,
)
from jaxspec.grammar.token_automaton import Spellings, TokenAutomaton, token_automaton

_MAX_PARTS = 2**12  # Of a schema, with each `$ref` written out.
# Each row holds a copy of the table, so the rarest values are not worth a larger one than this.
_FULL_STATES, _FULL_ENTRIES = 2**15, 2**23
_RECURSIONS = 3  # How often a `$ref` may stand within itself.
_FREE_DEPTH = 2  # How deeply arrays and objects nest where the schema allows anything.
_COMMA = literal(", ")


class _PlacedError(ValueError):
    """An error whose message needs no place in the schema added to it."""


def json_automaton(schema: object, spellings: Spellings) -> TokenAutomaton:
    """The automaton over tokens of the argument `schema`, with the most `Coverage` that fits."""
    for coverage in (Coverage.FULL, Coverage.HIGH, Coverage.MEDIUM):
        with contextlib.suppress(TooLargeError):
            automaton = token_automaton(schema_automaton(schema, coverage), spellings)
            if coverage is not Coverage.FULL or automaton.moves.size <= _FULL_ENTRIES:
                return automaton
    automaton = token_automaton(schema_automaton(schema, Coverage.LOW), spellings)
    warnings.warn(
        "the schema is so large that some valid values are banned: exponents in bounded numbers, "
        "unlisted properties, and non-ASCII text beside both a pattern and a maxLength. Lower its "
        "maxItems or maxLength to allow them",
        stacklevel=3,
    )
    return automaton


def schema_automaton(schema: object, coverage: Coverage = Coverage.FULL) -> Automaton:
    """Matches only JSON that is valid under the argument `schema`."""
    root = _as_schema(schema)
    automaton = determinize(_Place(root, coverage, {"#": root}, itertools.count()).value(root))
    if not automaton.may_end.any():
        raise ValueError("schema must allow some value of finite depth; got one that allows none")
    return automaton


def _as_schema(schema: object) -> JsonValue:
    """The argument `schema`, as JSON that is a valid schema."""
    export = getattr(schema, "model_json_schema", None) or getattr(schema, "json_schema", None)
    if export is not None:
        from jaxspec.grammar.pydantic_types import FieldTypeSchemas

        schema = export(schema_generator=FieldTypeSchemas)
    try:
        value = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except (TypeError, ValueError) as error:
        raise (ValueError if isinstance(schema, str) else TypeError)(
            f"schema must be a dict, JSON text or a Pydantic class; got {schema!r:.80} ({error})"
        ) from None
    check_valid(value)
    if isinstance(value, dict) and value and not keywords(value):
        raise ValueError(
            f'schema must have a keyword such as "type", or be {{}}; got only {[*value]!s:.200}'
        )
    return value


@dataclass(frozen=True)
class _Place:
    """A place in a schema, whose methods give the regex of the values that are allowed there.

    Attributes:
        root: The whole schema.
        coverage: How many of the valid values are allowed.
        targets: What each `$ref` points to, filled as they are met.
        visits: Counts the parts that have been translated.
        path: This place as a JSON pointer, for errors.
        refs: The `$ref`s that were followed to get here.
        free_depth: How many more arrays and objects may open where anything is allowed.
    """

    root: JsonValue
    coverage: Coverage
    targets: JsonObject
    visits: Iterator[int]
    path: str = "#"
    refs: tuple[str, ...] = ()
    free_depth: int = _FREE_DEPTH

    def value(self, schema: JsonValue, *steps: str | int) -> Regex:
        if next(self.visits) > _MAX_PARTS:
            raise _PlacedError(TooLargeError(f"{_MAX_PARTS} parts, with each $ref written out"))
        place = replace(self, path="/".join(map(str, (self.path, *steps))))
        try:
            return place._value(schema)
        except (_PlacedError, TooLargeError):
            raise
        except ValueError as error:
            raise _PlacedError(f"schema, at {place.path:.200}: {error}") from None

    def _value(self, schema: JsonValue) -> Regex:
        place, schema = self._flattened(schema)
        if schema is False:
            return NOTHING
        if "enum" in schema or "const" in schema:
            return either([literal(_dumps(value)) for value in place._listed(schema)])
        for name in ("anyOf", "oneOf"):
            if name in schema:
                return place._branches(name, schema)
        return either([place._typed(name, schema) for name in place._types(schema)])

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

    def _branches(self, name: str, schema: JsonObject) -> Regex:
        shared = {key: value for key, value in schema.items() if key != name}
        branches = [{"allOf": [shared, branch]} for branch in schema[name]]
        if name == "oneOf":
            tags = self._tags(branches)
            branches = [{"required": tags} | branch for branch in branches]
        return either([self.value(each, name, index) for index, each in enumerate(branches)])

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

    def _typed(self, name: str, schema: JsonObject) -> Regex:
        inner = self if schema else replace(self, free_depth=self.free_depth - 1)
        match name:
            case "string":
                contents = [self.value(schema[CONTENTS])] if CONTENTS in schema else []
                return string_regex(schema, self.coverage, *contents)
            case "integer" | "number":
                numbers = number_regex(schema, self.coverage, whole=name == "integer")
                limits = [*map(search_regex, schema.get(PATTERNS, []))]
                return as_graph(intersection(numbers, *limits)) if limits else numbers
            case "array":
                return sequence("[", inner._items(schema), "]")
            case "object":
                has_names = schema.get("properties") or schema.get("required")
                return sequence(
                    "{", inner._named(schema) if has_names else inner._mapping(schema), "}"
                )
        return either(map(literal, ["null"] if name == "null" else ["true", "false"]))

    def _items(self, schema: JsonObject) -> Regex:
        least, most = counts(schema, "Items")
        prefix = enumerate(schema.get("prefixItems", [])[:most])
        firsts = [self.value(each, "prefixItems", index) for index, each in prefix]
        # A tuple gets more items only if the schema describes or needs them.
        other = self.value(schema.get("items", not firsts or least > len(firsts)), "items")
        if (copies := (least if most is None else most) - len(firsts)) > 1:
            # The item is minimized once, and an array that cannot fit is refused at once.
            item = determinize(other)
            room = _FULL_STATES if self.coverage is Coverage.FULL else MAX_STATES
            if copies * len(item.moves) > room:
                raise TooLargeError(f"{room} states")
            other = as_graph(item)
        return separated(firsts, other, least, most, _COMMA)

    def _mapping(self, schema: JsonObject) -> Regex:
        """The members of an object that names no property."""
        least, most = counts(schema, "Properties")
        if least > 1:
            raise ValueError("minProperties above 1 needs as many required properties")
        names = {"allOf": [{"type": "string"}, schema.get("propertyNames", True)]}
        key = self.value(names, "propertyNames")
        value = self.value(schema.get("additionalProperties", True), "additionalProperties")
        return separated([], sequence(key, ": ", value), least, most, _COMMA)

    def _named(self, schema: JsonObject) -> Regex:
        """The named properties in order, and then others if the schema invites them."""
        named, required = schema.get("properties", {}), schema.get("required", [])
        unnamed = schema.get("additionalProperties", True)
        properties = named | {name: unnamed for name in required if name not in named}
        least, most = counts(schema, "Properties")
        if least > len(set(required)) or (most is not None and most < len(properties)):
            raise ValueError("minProperties and maxProperties cannot choose among properties")
        if "propertyNames" in schema:
            raise ValueError("propertyNames cannot stand beside properties or required")
        members = [
            (sequence(_dumps(name), ": ", self.value(each, "properties", name)), name in required)
            for name, each in properties.items()
        ]
        is_open = schema.get("additionalProperties", not named) is not False
        if is_open and self.coverage is not Coverage.LOW:
            value = self.value(unnamed, "additionalProperties")
            other = sequence(string_other_than([*properties]), ": ", value)
            room = None if most is None else most - len(properties)
            members.append((separated([], other, 1, room, _COMMA), False))
        return _in_order(members)


def _in_order(members: Sequence[tuple[Regex, bool]]) -> Regex:
    """The `members` in order, with commas. Each comes with whether it is required."""
    edges, ends = [], [0]  # Member i leads from node 2i to node 2i + 1.
    for index, (member, is_required) in enumerate(members):
        before, after, following = 2 * index, 2 * index + 1, 2 * index + 2
        edges += [(before, member, after), (after, _COMMA, following)]
        edges += [] if is_required else [(before, EMPTY, following)]
        ends = [after] if is_required else [*ends, after]
    return Graph(edges, ends)


def _dumps(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
