"""The schema of a Pydantic class, with what its fields' types require and its own schema omits.

Pydantic's schema for `FileUrl` is any URI, for `NaiveDatetime` one with an offset, and for
`dict[int, str]` any key. This module imports Pydantic, so only a Pydantic class loads it.
"""

import datetime
import re

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import core_schema

from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.grammar.json_keywords import CONTENTS, PATTERNS

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "s": re.DOTALL, "x": re.VERBOSE}
# In a domain, two hyphens after two characters mean Punycode, which `EmailStr` would decode.
_NOT_PUNYCODE = r"([^.]{1,3}|[^.]{2}([^.-][^.]|-[^.-])[^.]*)"


class FieldTypeSchemas(GenerateJsonSchema):
    """Pydantic's `schema_generator`, for the values that each field's type validates."""

    @property
    def mode(self) -> JsonSchemaMode:
        """The text will be validated, whichever mode the class's config asks for."""
        return "validation"

    def generate_inner(self, schema: JsonValue) -> JsonObject:
        result = super().generate_inner(schema)
        # After a validator, Pydantic leaves a number's bounds under its own names.
        for name, keyword in _BOUNDS.items():
            if isinstance(result.get(name), int | float):
                result[keyword] = result.pop(name)
        if result.get("format") == "email":
            result.setdefault(PATTERNS, [rf"^[^@]*@({_NOT_PUNYCODE}\.)+{_NOT_PUNYCODE}$"])
        return result

    def str_schema(self, schema: core_schema.StringSchema) -> JsonObject:
        result, patterns = super().str_schema(schema), []
        if "pattern" in result:
            flags = getattr(schema.get("pattern"), "flags", 0)
            letters = "".join(letter for letter, flag in _FLAGS.items() if flags & flag)
            patterns.append(f"(?{letters})" * bool(letters) + result.pop("pattern"))
        strips = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if strips and (patterns or result.get("minLength")):  # Those apply after the stripping.
            patterns.append(r"(?s)^(\S(.*\S)?)?$")
        return result | {PATTERNS: patterns} if patterns else result

    def url_schema(self, schema: core_schema.UrlSchema) -> JsonObject:
        schemes = schema.get("allowed_schemes")
        start = f"^({'|'.join(map(re.escape, schemes))}):" if schemes else "^[^:]+:"
        if schemes == ["file"]:
            start += "//[^:@/?#]*/"
        elif schema.get("host_required") or schema.get("default_host"):
            start += "//[^/]"
        return super().url_schema(schema) | {PATTERNS: [start]}

    def date_schema(self, schema: core_schema.DateSchema) -> JsonObject:
        return {"type": "string", "format": "date", PATTERNS: _date_patterns(schema, 0)}

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonObject:
        # Near a bound, the offsets decide whether a time is beyond it, and each can be a day.
        patterns = _date_patterns(schema, 2)
        return _with_offsets("date-time", schema.get("tz_constraint"), patterns)

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonObject:
        return _with_offsets("time", schema.get("tz_constraint"), [])

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonObject:
        digits, places, patterns = schema.get("max_digits"), schema.get("decimal_places"), []
        if digits is not None:
            patterns.append(rf"^-?(0\.)?([0-9]\.?){{1,{digits}}}$")
        if places is not None:
            patterns.append(rf"^-?[0-9]+(\.[0-9]{{0,{places}}}0*)?$")
        if digits is not None and places is not None:
            whole = digits - places
            patterns.append(rf"^-?[0-9]{{1,{whole}}}(\.|$)" if whole > 0 else r"^-?0\.")
        number = super().decimal_schema(schema)["anyOf"][0] | {PATTERNS: patterns}
        quoted = {"type": "string", CONTENTS: number}
        if digits is not None and digits == places:  # The float 0.0 is read as a whole digit.
            number = number | {PATTERNS: [*patterns, "[1-9]"]}
        return {"anyOf": [number, quoted]}

    def json_schema(self, schema: core_schema.JsonSchema) -> JsonObject:
        return {"type": "string", CONTENTS: super().json_schema(schema)["contentSchema"]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonObject:
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        is_free = keys in ({}, {"type": "string"})
        return super().dict_schema(schema) | (
            {} if is_free else {"propertyNames": self._as_key(keys)}
        )

    def _as_key(self, schema: JsonObject) -> JsonObject:
        """The schema of the strings that are read as a key of this `schema`."""
        if "$ref" in schema:
            return self._as_key(self.get_schema_from_definitions(schema["$ref"]) or {})
        if "anyOf" in schema:
            return {"anyOf": [*map(self._as_key, schema["anyOf"])]}
        is_quoted = schema.get("type") in ("integer", "number", "boolean")
        return {CONTENTS: schema} if is_quoted else schema


def _with_offsets(name: str, tz_constraint: object, patterns: list[str]) -> JsonObject:
    """A time with an offset, without one, or either. A number asks for that offset, in seconds."""
    aware, naive = (
        {"type": "string", "format": x, PATTERNS: patterns} for x in (name, f"{name}-local")
    )
    if isinstance(tz_constraint, int):
        hours, minutes = divmod(abs(tz_constraint) // 60, 60)
        offset = f"[{'-' if tz_constraint < 0 else '+'}]{hours:02}:{minutes:02}"
        return aware | {PATTERNS: [*patterns, f"({offset}{'|Z' * (tz_constraint == 0)})$"]}
    return {"aware": aware, "naive": naive}.get(str(tz_constraint), {"anyOf": [aware, naive]})


def _date_patterns(schema: JsonValue, slack: int) -> list[str]:
    """A pattern for each bound on a date, moved `slack` days outwards."""
    bounds = [
        (name, datetime.date.fromisoformat(str(schema[name])[:10]))
        for name in _BOUNDS
        if name in schema
    ]
    if "now_op" in schema:
        bounds.append(("lt" if schema["now_op"] == "past" else "gt", datetime.date.today()))
    patterns = []
    for name, bound in bounds:
        is_lower = name in ("gt", "ge")
        day = bound.toordinal() + (-slack if is_lower else slack)
        date = str(datetime.date.fromordinal(min(max(day, 1), datetime.date.max.toordinal())))
        # A date is beyond the bound if the first digit in which they differ is.
        options = [date] if slack or name in ("ge", "le") else []
        for index, own in enumerate(date):
            digits = (x for x in "0123456789" if (x > own if is_lower else x < own))
            options += [date[:index] + digit for digit in digits]
        patterns.append(f"^({'|'.join(options)})")
    return patterns
