"""The values that a schema allows, as a union of cases. A case has one type and no alternatives."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

from jaxspec.grammar.regex import NO_LIMIT
from jaxspec.grammar.schemas.document import Node
from jaxspec.grammar.schemas.scalars import Scalar, Test, allows, opposite

T = TypeVar("T")


class Part(NamedTuple):
    """The values that `node` allows if `holds`, and else those that it does not."""

    node: Node
    holds: bool = True


Schema: TypeAlias = tuple[Part, ...]
"""The values that all of the parts allow."""

NO_VALUE: Schema = (Part(Node({}), holds=False),)


def joined(*schemas: Schema) -> Schema:
    """The values that all of the `schemas` allow."""
    return tuple(dict.fromkeys(itertools.chain(*schemas)))


class Rule(NamedTuple):
    """Speaks of the members whose key passes the `tests` and is not `exempt`."""

    value: Schema
    tests: tuple[Test, ...] = ()
    exempt: frozenset[str] = frozenset()

    def may_cover(self, key: str) -> bool:
        """Whether any validator would say that it covers `key`. They differ on patterns."""
        fails = (allows(Scalar.passing("string", opposite(test)), key) for test in self.tests)
        return key not in self.exempt and not any(fails)

    def covers(self, key: str) -> bool:
        """Whether every validator would."""
        return key not in self.exempt and allows(Scalar.passing("string", *self.tests), key)


@dataclass(frozen=True, eq=False)
class Array:
    """A case of arrays.

    Attributes:
        prefix: The first items.
        rest: All other items.
        least: The fewest items.
        most: The most items.
        some: For each of these, some item from that index on must fit that schema.
        is_unique: Whether the items must all differ.
    """

    prefix: tuple[Schema, ...] = ()
    rest: Schema = ()
    least: int = 0
    most: int = NO_LIMIT
    some: tuple[tuple[int, Schema], ...] = ()
    is_unique: bool = False

    def item(self, index: int) -> Schema:
        """The schema of the item at `index`."""
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def __and__(self, other: "Array") -> "Array":
        size = max(len(self.prefix), len(other.prefix))
        return Array(
            tuple(joined(self.item(index), other.item(index)) for index in range(size)),
            joined(self.rest, other.rest),
            max(self.least, other.least),
            min(self.most, other.most),
            _merged(self.some, other.some),
            self.is_unique or other.is_unique,
        )


@dataclass(frozen=True, eq=False)
class Object:
    """A case of objects.

    Attributes:
        properties: The schemas of certain keys. A key may have several.
        listed: The keys that the schema names under `properties`, in order.
        patterns: Those of the other keys that it describes. The empty pattern matches them all.
        required: The keys that must be there.
        rules: All members that one of these covers must fit it.
        some: For each of these, some member that it covers must fit it.
        keys: The schema of every key.
        least: The fewest members.
        most: The most members.
    """

    properties: tuple[tuple[str, Schema], ...] = ()
    listed: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    some: tuple[Rule, ...] = ()
    keys: Schema = ()
    least: int = 0
    most: int = NO_LIMIT

    @functools.cached_property
    def by_name(self) -> dict[str, Schema]:
        """`properties`, with one schema for each key."""
        schemas: dict[str, Schema] = {}
        for name, schema in self.properties:
            schemas[name] = joined(schemas[name], schema) if name in schemas else schema
        return schemas

    @functools.cached_property
    def order(self) -> tuple[str, ...]:
        """The listed keys, and then the other required ones."""
        return tuple(dict.fromkeys(self.listed + self.required))

    @functools.cached_property
    def in_both_orders(self) -> tuple["Object", ...]:
        """This case and, if `required` has another order than `listed`, a copy in that order."""
        if not self.listed or self.required == tuple(x for x in self.order if x in self.required):
            return (self,)
        optional = tuple(x for x in self.listed if x not in self.required)
        return self, replace(self, listed=optional + self.required)

    def value(self, key: str) -> Schema:
        """The schema of the value of `key`."""
        ruled = (rule.value for rule in self.rules if rule.may_cover(key))
        return joined(self.by_name.get(key, ()), *ruled)

    def __and__(self, other: "Object") -> "Object":
        lists = ("properties", "listed", "patterns", "required", "rules", "some", "keys")
        return Object(
            *(_merged(getattr(self, name), getattr(other, name)) for name in lists),
            least=max(self.least, other.least),
            most=min(self.most, other.most),
        )


Case: TypeAlias = Scalar | Array | Object
Cases: TypeAlias = dict[str, tuple[Case, ...]]
"""The cases of each of `KINDS`. A kind that is missing has none."""

FREE_SCALARS = {
    "null": Scalar("null", frozenset([None])),
    "boolean": Scalar("boolean", frozenset([False, True])),
    "number": Scalar("number"),
    "string": Scalar("string"),
}
FREE: dict[str, Case] = {**FREE_SCALARS, "array": Array(), "object": Object()}
"""The case of all values of each kind."""
ANY_VALUE: Cases = {kind: (case,) for kind, case in FREE.items()}


def common(kind: str, one: Case, other: Case) -> Case:
    """The case of the values that are in both of two cases of this `kind`."""
    if one is FREE[kind] or one is other:
        return other
    return one if other is FREE[kind] else one & other  # pyright: ignore[reportOperatorIssue]


def any_of(*options: Cases) -> Cases:
    """The values that any of the `options` has."""
    union = {}
    for kind, free in FREE.items():
        cases = dict.fromkeys(case for each in options for case in each.get(kind, ()))
        lists = {x for x in cases if isinstance(x, Scalar) and x.values is not None and not x.tests}
        if len(lists) > 1:  # Many constants are one enum.
            enum = Scalar(kind, frozenset().union(*(each.values or () for each in lists)))
            cases = [enum, *(each for each in cases if each not in lists)]
        if cases:
            union[kind] = (free,) if free in cases else tuple(cases)
    return union


def _merged(one: tuple[T, ...], other: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(one + other)) if one and other else one or other
