"""The schema of a Pydantic class, with what its fields' types require and its own schema omits.

Pydantic's schema for `FileUrl` is any URI, for `NaiveDatetime` one with an offset, and for
`dict[int, str]` any key. This module imports Pydantic, so only a Pydantic class loads it.
"""

import datetime
import re
import zoneinfo
from typing import cast

from pydantic import ByteSize, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import core_schema

from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.grammar.schemas.document import CONTENTS, PATTERNS, TIME_BOUNDS
from jaxspec.grammar.schemas.formats import BROWSER_URL, BYTES, FORMATS, offset_pattern

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_FLAGS = {"u": re.UNICODE, "a": re.ASCII, "i": re.IGNORECASE, "s": re.DOTALL, "x": re.VERBOSE}
# In a domain, two hyphens after two characters mean Punycode, which `EmailStr` would decode.
_NOT_PUNYCODE = r"([^.]{1,3}|[^.]{2}([^.-][^.]|-[^.-])[^.]*)"
_BYTE_SIZE = rf"(?ai)^[0-9]{{1,20}}(\.[0-9]+)?( ?({'|'.join(ByteSize.byte_sizes)}))?$"
_COMPLEX = r"^-?[0-9]+(\.[0-9]+)?(j|[+-][0-9]+(\.[0-9]+)?j)?$"
_COUNT = "[0-9]{1,6}"
# A duration has its units in order, and ends with one.
_DURATION = [
    rf"^-?P({_COUNT}Y)?({_COUNT}M)?({_COUNT}W)?({_COUNT}D)?"
    rf"(T({_COUNT}H)?({_COUNT}M)?({_COUNT}(\.{_COUNT})?S)?)?$",
    "[YMWDHS]$",
]
_PREFIXED = {
    "v4": rf"^{FORMATS['ipv4']}(/(3[0-2]|[12]?[0-9]))?$",
    "v6": rf"^{FORMATS['ipv6']}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?$",
}
_PREFIXED["vany"] = "|".join(_PREFIXED.values())
_BASE64 = "^({0}{{4}})*({0}{{2}}==|{0}{{3}}=)?$"
# What stands in for the formats that only Pydantic has.
_FORMATS: JsonObject = {
    "base64": {PATTERNS: [_BASE64.format("[A-Za-z0-9+/]")]},
    "base64url": {PATTERNS: [_BASE64.format("[A-Za-z0-9_-]")]},
    "binary": {"format": BYTES},
    "fraction": {PATTERNS: [r"^-?[0-9]+(\.[0-9]+|/[1-9][0-9]*)?$"]},
    **{
        f"ip{x}{y}": {PATTERNS: [_PREFIXED[x]]} for x in _PREFIXED for y in ("interface", "network")
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{f"uuid{n}": {"format": "uuid", PATTERNS: [f"^.{{14}}{n}.{{4}}[89abAB]"]} for n in range(9)},
}
_TIME_TYPES = {"date": datetime.date, "datetime": datetime.datetime, "time": datetime.time}


class FieldTypeSchemas(GenerateJsonSchema):
    """Pydantic's `schema_generator`, for the values that each field's type validates."""

    @property
    def mode(self) -> JsonSchemaMode:
        """The text will be validated, whichever mode the class's config asks for."""
        return "validation"

    def generate_inner(self, schema: JsonValue) -> JsonObject:
        # Limits that follow a validator are not in the schema inside it, but in its metadata.
        inner, late = schema, {}
        while inner["type"].startswith(("function-", "nullable")) and "schema" in inner:
            late |= inner.get("metadata", {}).get("pydantic_js_updates", {})
            inner = inner["schema"]
        if late.keys() & {*_BOUNDS, "max_digits", "decimal_places"}:
            return self._with_late_limits(inner, late)
        result = super().generate_inner(schema)
        if kind := _TIME_TYPES.get(schema["type"]):
            for each in result.get("anyOf", [result]):
                each[TIME_BOUNDS] = _time_bounds(kind, schema)
        if "anyOf" in result:  # The length of a union is that of its lists too.
            result |= {
                f"{x}Items": late[f"{x}Length"] for x in ("min", "max") if f"{x}Length" in late
            }
        if result.get("minItems", 0) < 2:  # A set takes a list with repeats.
            result.pop("uniqueItems", None)
        if "oneOf" in result and (tag := result.get("discriminator", {}).get("propertyName")):
            result |= {"anyOf": result.pop("oneOf"), "required": [tag]}
        if keys := schema.get("keys_schema"):
            result |= self._property_names(self.generate_inner(keys))
        for each in (result, *result.get("anyOf", ())):
            if each.get("format") in _FORMATS:
                each |= _FORMATS[each.pop("format")]
        if result.get("format") == "zoneinfo":
            result["enum"] = sorted(zoneinfo.available_timezones())
        if result.get("format") == "email":
            result.setdefault(PATTERNS, [rf"^[^@]*@({_NOT_PUNYCODE}\.)+{_NOT_PUNYCODE}$"])
        return result

    def _with_late_limits(self, schema: JsonValue, limits: JsonObject) -> JsonObject:
        """The JSON schema of Pydantic's `schema`, with the `limits` that follow its validators."""
        if schema["type"] == "union":
            choices = (x[0] if isinstance(x, tuple) else x for x in schema["choices"])
            return {"anyOf": [self._with_late_limits(each, limits) for each in choices]}
        bounds = {name: limits[name] for name in _BOUNDS if name in limits}
        if schema["type"] in ("datetime", "time"):
            # Python compares no naive time with an aware one.
            adapter = TypeAdapter(_TIME_TYPES[schema["type"]])
            is_aware = any(adapter.validate_python(each).tzinfo for each in bounds.values())
            schema = {"tz_constraint": "aware" if is_aware else "naive"} | schema
        if schema["type"] in ("decimal", "timedelta", *_TIME_TYPES):
            return self.generate_inner(schema | limits)
        # The type rules out a number in a string, such as a `ByteSize` of "1 MB".
        numbers = {_BOUNDS[x]: y if isinstance(y, int) else float(y) for x, y in bounds.items()}
        return {"type": "number", "allOf": [self.generate_inner(schema)]} | numbers

    def str_schema(self, schema: core_schema.StringSchema) -> JsonObject:
        result, patterns = super().str_schema(schema), []
        if "pattern" in result:
            is_python = schema.get("regex_engine", self._config.regex_engine) == "python-re"
            flags = getattr(schema.get("pattern"), "flags", re.UNICODE * is_python)
            letters = "".join(letter for letter, flag in _FLAGS.items() if flags & flag)
            pattern = f"(?{letters})" * bool(letters) + result.pop("pattern")
            patterns.append(_BYTE_SIZE if pattern == ByteSize.byte_string_pattern else pattern)
        strips = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if strips and (patterns or result.get("minLength")):  # Those apply after the stripping.
            patterns.append(r"(?s)^(\S(.*\S)?)?$")
        return result | {PATTERNS: patterns} if patterns else result

    def chain_schema(self, schema: core_schema.ChainSchema) -> JsonObject:
        """A pattern that follows a validator is a step of its own."""
        steps = [each.get("schema", each) for each in schema["steps"][1:]]
        patterns = [{PATTERNS: self.str_schema(x)[PATTERNS]} for x in steps if "pattern" in x]
        return {"allOf": [super().chain_schema(schema), *patterns]}

    def complex_schema(self, schema: core_schema.ComplexSchema) -> JsonObject:
        return {"type": "string", PATTERNS: [_COMPLEX]}

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonObject:
        if schema.keys() & _BOUNDS:
            raise ValueError("bounds on a timedelta cannot be enforced; use a number of seconds")
        return {"type": "string", PATTERNS: _DURATION}

    def multi_host_url_schema(self, schema: core_schema.MultiHostUrlSchema) -> JsonObject:
        return self.url_schema(cast(core_schema.UrlSchema, {**schema, "host_required": True}))

    def url_schema(self, schema: core_schema.UrlSchema) -> JsonObject:
        schemes = schema.get("allowed_schemes")
        start = f"^({'|'.join(map(re.escape, schemes))}):" if schemes else "^[^:]+:"
        if schemes == ["file"]:
            start += "//[^:@/?#]*/"
        elif schema.get("host_required") or schema.get("default_host"):
            start += "//[^/]"
        return super().url_schema(schema) | {"format": BROWSER_URL, PATTERNS: [start]}

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonObject:
        return _with_offsets("date-time", schema.get("tz_constraint"))

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonObject:
        return _with_offsets("time", schema.get("tz_constraint"))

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

    def _property_names(self, keys: JsonObject) -> JsonObject:
        return {} if keys in ({}, {"type": "string"}) else {"propertyNames": self._as_key(keys)}

    def _as_key(self, schema: JsonObject) -> JsonObject:
        """The schema of the strings that are read as a key of this `schema`."""
        if "$ref" in schema:
            return self._as_key(self.get_schema_from_definitions(schema["$ref"]) or {})
        if "anyOf" in schema:
            return {"anyOf": [*map(self._as_key, schema["anyOf"])]}
        is_quoted = schema.get("type") in ("integer", "number", "boolean")
        return {CONTENTS: schema} if is_quoted else schema


def _with_offsets(name: str, tz_constraint: object) -> JsonObject:
    """A time with an offset, without one, or either. A number asks for that offset, in seconds."""
    aware, naive = ({"type": "string", "format": x} for x in (name, f"{name}-local"))
    if isinstance(tz_constraint, int):
        return aware | {PATTERNS: [offset_pattern(datetime.timedelta(seconds=tz_constraint)) + "$"]}
    return {"aware": aware, "naive": naive}.get(str(tz_constraint), {"anyOf": [aware, naive]})


def _time_bounds(
    kind: type[datetime.date | datetime.time], schema: JsonValue
) -> list[tuple[str, str]]:
    """The bounds in Pydantic's `schema` for a date or a time. The past ends now."""
    adapter = TypeAdapter[datetime.date | datetime.time](kind)
    bounds = [(x, adapter.validate_python(schema[x])) for x in _BOUNDS if x in schema]
    if "now_op" in schema:
        now = datetime.datetime.now().astimezone()
        relation = "lt" if schema["now_op"] == "past" else "gt"
        bounds.append((relation, now.date() if kind is datetime.date else now))
    return [(relation, bound.isoformat()) for relation, bound in bounds]
