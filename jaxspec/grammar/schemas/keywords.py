"""The meaning of each keyword: the cases of the values that it allows, or of those that it bans.

`not`, `oneOf` and `if` need both. Each holds only values that are certain to belong to it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from jaxspec.core.types import JsonValue
from jaxspec.grammar.budget import spend
from jaxspec.grammar.regex import NO_LIMIT, Regex, TooLargeError
from jaxspec.grammar.schemas.cases import (
    ANY_VALUE,
    FREE,
    FREE_SCALARS,
    NO_VALUE,
    Array,
    Case,
    Cases,
    Object,
    Part,
    Rule,
    Schema,
    any_of,
    common,
)
from jaxspec.grammar.schemas.document import (
    BY_KIND,
    CONTENTS,
    KINDS,
    PATTERNS,
    TIME_BOUNDS,
    Document,
    Node,
    PlacedError,
)
from jaxspec.grammar.schemas.formats import FORMATS
from jaxspec.grammar.schemas.scalars import Scalar, Test, has_values, opposite

MAX_CASES = 512
"""The most cases of one kind in one place. Alternatives beside alternatives multiply."""

_MAX_PAIRS = 2**18  # Of cases, in a whole schema.
_FEW_CASES = 16
_STEPS_A_CASE = 16  # What it costs to see whether one is empty.
_KIND_OF = {name: kind for kind, names in BY_KIND.items() for name in names}
_KIND_OF_TYPE = dict(zip((type(None), bool, float, str), KINDS, strict=False)) | {int: "number"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# Keys are listed in the order of the keywords. A schema's own `required` comes before that of its
# branches, and conditions come last.
_RANKS = {"required": -1} | dict.fromkeys(("if", *_DEPENDENCIES), 1)


class _CycleError(PlacedError):
    """A schema's cases depend on themselves."""


class Meanings:
    """Finds the cases of a document's schemas.

    Args:
        document: The document.
        contents: Gives the regex of the JSON texts that a schema allows.
    """

    def __init__(self, document: Document, contents: Callable[[Schema], Regex]) -> None:
        self._document, self._contents = document, contents
        self._known: dict[Schema, Cases] = {}
        self._unfinished: set[Schema] = set()
        self._pairs = 0

    def cases(self, schema: Schema) -> Cases:
        """The cases of `schema`. Some may turn out to have no values."""
        if schema in self._known:
            return self._known[schema]
        node = schema[0].node if schema else self._document.root
        if schema in self._unfinished:
            raise _CycleError(f"{node.place:.300}: $ref leads back here at once")
        self._unfinished.add(schema)
        try:
            with node.placing_errors():
                parts = (self.cases((part,)) for part in schema)
                cases = self._of_part(*schema[0]) if len(schema) == 1 else self._all_of(parts)
        finally:
            self._unfinished.remove(schema)
        return self._known.setdefault(schema, cases)

    def is_empty(self, case: Case, depth: int = 2) -> bool:
        """Whether it is plain, from no more than `depth` levels, that `case` has no values."""
        spend(_STEPS_A_CASE)
        if isinstance(case, Scalar):
            return not has_values(case)
        if isinstance(case, Array):
            count, needed = 0, map(case.item, range(min(case.least, len(case.prefix) + 1)))
        else:
            count, needed = len(case.required), map(case.value, case.required)
        if max(case.least, count) > case.most:
            return True
        # A schema that holds itself is still being worked out, and says nothing yet.
        for schema in needed if depth else ():
            with contextlib.suppress(_CycleError):
                cases = itertools.chain(*self.cases(schema).values())
                if all(self.is_empty(each, depth - 1) for each in cases):
                    return True
        return False

    def _of_part(self, node: Node, holds: bool) -> Cases:
        names = sorted(node.keywords, key=lambda name: _RANKS.get(name, 0))
        each = (self._of_keyword(node, name, holds) for name in names)
        if holds:
            return self._with_unevaluated(node, self._all_of(each))
        return _unlisted(any_of(*each))

    def _of_keyword(self, node: Node, name: str, holds: bool) -> Cases:
        """The values that the keyword `name` allows if `holds`, and else those that it bans."""
        value = node.keywords[name]

        def of(schema: JsonValue, holds: bool, *steps: str | int) -> Cases:
            return self.cases(self._schema(node, schema, holds, *steps))

        def combined(is_all: bool, options: Iterable[Cases]) -> Cases:
            return self._all_of(options) if is_all else any_of(*options)

        if kind := _KIND_OF.get(name):
            allowed, banned = self._of_one_kind(node, name)
            return ANY_VALUE | {kind: (allowed,)} if holds else {kind: tuple(banned)}
        match name:
            case "type":
                return _of_types([value] if isinstance(value, str) else value, holds)
            case "enum" | "const":
                values = value if name == "enum" else [value]
                nested = (of(_only(x), holds, name) for x in values if isinstance(x, list | dict))
                return _unlisted(combined(not holds, [_of_constants(values, holds), *nested]))
            case "$ref":
                return self.cases((Part(self._document.target(node), holds),))
            case "allOf" | "anyOf":
                options = (of(each, holds, name, index) for index, each in enumerate(value))
                return combined(holds == (name == "allOf"), options)
            case "oneOf":
                schemas = [self._schema(node, x, True, name, i) for i, x in enumerate(value)]
                return self._one_of(node, schemas, holds)
            case "not":
                return of(value, not holds, name)
            case "if":
                branches = (
                    [of(value, x == "then", name), of(node.keywords.get(x, True), holds, x)]
                    for x in ("then", "else")
                )
                return any_of(*map(self._all_of, branches))
            case _ if name in _DEPENDENCIES:
                each = (of(_dependency(x, y), holds, name, x) for x, y in value.items())
                return combined(holds, each)
            case _ if name == PATTERNS:
                tests = [Test(PATTERNS, each) for each in value]
                passing = {kind: (Scalar.passing(kind, *tests),) for kind in ("string", "number")}
                return ANY_VALUE | passing if holds else {}
            case "$dynamicRef" | "$recursiveRef" | "maxContains" | "unevaluatedItems":
                raise ValueError(f"the keyword {name} is not supported")
            case "unevaluatedProperties" if not holds:
                return {"object": tuple(_refused(name))}
        return ANY_VALUE if holds else {}  # It takes effect through another keyword.

    def _of_one_kind(self, node: Node, name: str) -> tuple[Case, Iterable[Case]]:
        """The case that a keyword of one kind allows, and those that it bans."""
        keywords, kind = node.keywords, _KIND_OF[name]
        value = keywords[name]

        def pair(schema: JsonValue, *steps: str | int) -> tuple[Schema, Schema]:
            fits, fails = (self._schema(node, schema, x, name, *steps) for x in (True, False))
            return fits, fails

        if kind in ("string", "number"):
            return self._of_scalar(node, name)
        container = Array if kind == "array" else Object
        match name:
            case "minItems" | "minProperties":
                return container(least=int(value)), [container(most=int(value) - 1)]
            case "maxItems" | "maxProperties":
                return container(most=min(int(value), NO_LIMIT)), [container(least=int(value) + 1)]
            case "prefixItems":
                pairs = [pair(each, index) for index, each in enumerate(value)]
                banned = (Array(((),) * i + (x[1],), least=i + 1) for i, x in enumerate(pairs))
                return Array(tuple(fits for fits, _ in pairs)), banned
            case "items":
                (fits, fails), start = pair(value), len(keywords.get("prefixItems", []))
                return Array(((),) * start, fits), [Array(some=((start, fails),))] * bool(fits)
            case "contains" if (count := keywords.get("minContains", 1)) > 0:
                if count > 1:
                    raise ValueError("minContains above 1 is not supported")
                fits, fails = pair(value)
                return Array(some=((0, fits),)), [Array(rest=fails)]
            case "uniqueItems" if value:
                return Array(is_unique=True), _refused("uniqueItems")
            case "required":
                missing = (Object(((each, NO_VALUE),)) for each in value)
                return Object(required=tuple(dict.fromkeys(value))), missing
            case "properties":
                pairs = {key: pair(each, key) for key, each in value.items()}
                wrong = (Object(((x, y[1]),), required=(x,)) for x, y in pairs.items() if y[0])
                return Object(tuple((x, y[0]) for x, y in pairs.items()), tuple(value)), wrong
            case "patternProperties":
                pairs = {(Test("pattern", key),): pair(each, key) for key, each in value.items()}
                rules = tuple(Rule(fits, tests) for tests, (fits, _) in pairs.items())
                wrong = (Object(some=(Rule(y[1], x),)) for x, y in pairs.items() if y[0])
                return Object(patterns=tuple(value), rules=rules), wrong
            case "additionalProperties":
                fits, fails = pair(value)
                rule = _other_keys(
                    fits, keywords.get("properties", ()), keywords.get("patternProperties", ())
                )
                wrong = [Object(some=(rule._replace(value=fails),))] * bool(fits)
                return Object(patterns=("",), rules=(rule,) * bool(fits)), wrong
            case "propertyNames" if fits := pair(value)[0]:
                return Object(keys=fits), _refused("propertyNames")
        return FREE[kind], ()

    def _of_scalar(self, node: Node, name: str) -> tuple[Case, Iterable[Case]]:
        kind, value = _KIND_OF[name], node.keywords[name]
        if name == "format" and value not in FORMATS:
            return FREE[kind], ()
        if name == CONTENTS:
            contents = self._contents(self._schema(node, value, True, name))
            return Scalar.passing(kind, Test(name, contents)), ()
        if name == TIME_BOUNDS:
            tests = (Test(name, (node.keywords["format"], *each)) for each in value)
            return Scalar.passing(kind, *tests), ()
        test = Test(name, value)
        return Scalar.passing(kind, test), [Scalar.passing(kind, opposite(test))]

    def _with_unevaluated(self, node: Node, cases: Cases) -> Cases:
        """`cases`, with the node's schema for the members that no other keyword describes."""
        name = "unevaluatedProperties"
        if name not in node.keywords:
            return cases
        schema = self._schema(node, node.keywords[name], True, name)
        objects = (
            case & Object(patterns=("",), rules=(_other_keys(schema, case.listed, case.patterns),))
            for case in cases.get("object", ())
            if isinstance(case, Object)
        )
        return cases | {"object": tuple(objects)}

    def _one_of(self, node: Node, branches: list[Schema], holds: bool) -> Cases:
        fits = [*map(self.cases, branches)]
        # These may keep the branches apart, as when the node requires the tag that they all have.
        beside = [
            self._of_keyword(node, x, True) for x in ("type", "required") if x in node.keywords
        ]

        def fails(index: int) -> Cases:
            return self.cases(tuple(Part(x.node, False) for x in branches[index]) or NO_VALUE)

        def alone(index: int) -> Cases:
            cases = fits[index]
            for other in (other for other in range(len(fits)) if other != index):
                if shared := self._all_of([*beside, fits[index], fits[other]], prune=True):
                    apart = {x: _fewer(cases.get(x, ()), fails(other).get(x, ())) for x in shared}
                    cases = self._all_of([cases, ANY_VALUE | apart])
            return cases

        if holds:
            return any_of(*map(alone, range(len(branches))))
        twice = (self._all_of(pair, prune=True) for pair in itertools.combinations(fits, 2))
        return any_of(self._all_of(map(fails, range(len(branches)))), *twice)

    def _all_of(self, parts: Iterable[Cases], prune: bool = False) -> Cases:
        """The values that all of the `parts` have. With `prune`, even a single case is checked."""

        def both(one: Cases, other: Cases) -> Cases:
            result = {}
            for kind in (kind for kind in one if kind in other):
                self._pairs += (count := len(one[kind]) * len(other[kind]))
                if self._pairs > _MAX_PAIRS:
                    raise TooLargeError(f"{_MAX_PAIRS} pairs of alternatives")
                cases = (common(kind, *pair) for pair in itertools.product(one[kind], other[kind]))
                if prune or count > 1:
                    cases = itertools.filterfalse(self.is_empty, cases)
                if cases := tuple(dict.fromkeys(itertools.islice(cases, MAX_CASES + 1))):
                    result[kind] = cases
                if len(cases) > MAX_CASES:
                    raise TooLargeError(f"{MAX_CASES} combinations of alternatives")
            return result

        first, *others = [*parts] or [ANY_VALUE]
        return functools.reduce(both, others, first)

    def _schema(self, parent: Node, schema: JsonValue, holds: bool, *steps: str | int) -> Schema:
        node = self._document.child(parent, schema, *steps)
        return (Part(node, holds),) if node.keywords else () if holds else NO_VALUE


def _of_types(names: list[str], holds: bool) -> Cases:
    cases = {kind: own for kind, own in ANY_VALUE.items() if (kind in names) == holds}
    if "integer" in names and "number" not in names:
        cases["number"] = (Scalar.passing("number", Test("integer", None, holds)),)
    return cases


def _of_constants(values: list[JsonValue], holds: bool) -> Cases:
    """The `values` that are not arrays or objects if `holds`, and else all but those."""
    cases = {} if holds else dict(ANY_VALUE)
    for kind in FREE_SCALARS:
        if own := frozenset(x for x in values if _KIND_OF_TYPE.get(type(x)) == kind):
            others = FREE_SCALARS[kind] & Scalar.passing(kind, Test("enum", own, False))
            cases[kind] = (Scalar.listing(kind, own) if holds else others,)
    return cases


def _only(value: JsonValue) -> JsonValue:
    """The schema of one array or object."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        counts = {"minItems": len(items), "maxItems": len(items)}
        return {"type": "array", "prefixItems": items, **counts}
    members = {"properties": {name: {"const": each} for name, each in value.items()}}
    return {"type": "object", **members, "required": [*value], "additionalProperties": False}


def _dependency(name: str, needed: JsonValue) -> JsonValue:
    then = {"required": needed} if isinstance(needed, list) else needed
    return {"if": {"type": "object", "required": [name]}, "then": then}


def _other_keys(value: Schema, names: Iterable[str], patterns: Iterable[str]) -> Rule:
    return Rule(value, tuple(Test("pattern", each, False) for each in patterns), frozenset(names))


def _unlisted(cases: Cases) -> Cases:
    """`cases`, describing no keys: a constant describes none, and nor does a schema that fails."""
    objects = tuple(
        replace(x, listed=(), patterns=()) if isinstance(x, Object) and x.listed + x.patterns else x
        for x in cases.get("object", ())
    )
    return cases | {"object": objects} if objects else cases


def _fewer(cases: tuple[Case, ...], failures: tuple[Case, ...]) -> tuple[Case, ...]:
    """The `failures` of another branch of `oneOf`, or one of them if they would multiply too much.

    That one is to lack a key that the other branch requires, and of which `cases` do not speak.
    """
    if len(cases) * len(failures) > _FEW_CASES:
        known = {
            x for each in cases if isinstance(each, Object) for x in (*each.listed, *each.required)
        }
        for each in failures:
            if isinstance(each, Object) and len(each.properties) == 1 and not each.required:
                name, value = each.properties[0]
                if value == NO_VALUE and name not in known:
                    return (each,)
    return failures


def _refused(name: str) -> Iterator[Case]:
    """Raises once it is iterated."""
    raise ValueError(f"{name} is not supported under not, if or an overlapping oneOf")
    yield
