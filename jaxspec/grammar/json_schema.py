"""From a schema, in any of the forms that users pass, to the subroutine that reads its values.

Every text that is allowed is valid. A schema with a keyword that cannot be enforced is refused.
"""

import json
import warnings
from collections.abc import Sequence

from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.grammar.pushdown import Subroutine, pushdown
from jaxspec.grammar.regex import Regex, value
from jaxspec.grammar.schemas.cases import Case, Object, Part, Schema
from jaxspec.grammar.schemas.document import BY_KIND, KEYWORDS, ROOT, Document
from jaxspec.grammar.schemas.keywords import Meanings
from jaxspec.grammar.schemas.members import Outline
from jaxspec.grammar.schemas.unrolling import unrolled
from jaxspec.grammar.schemas.values import Values
from jaxspec.grammar.stack import MAX_NESTING


def json_value(
    schema: object, closed: bool = False, strict_order: bool = False, place: str = ROOT
) -> Subroutine:
    """Reads only JSON that is valid under the argument `schema`.

    If `closed`, an object that lists properties has no others unless its schema describes them.
    With `strict_order`, keys come only in the order of `properties`. A Pydantic class has both.
    The `place` of its root begins each error that is about a part of it.
    """
    export = getattr(schema, "model_json_schema", None) or getattr(schema, "json_schema", None)
    if export is not None:
        from jaxspec.grammar.schemas.pydantic_types import FieldTypeSchemas

        schema, closed, strict_order = export(schema_generator=FieldTypeSchemas), True, True
    written = _unwrapped(_as_json(schema))
    document = Document(written, place)

    def subroutine(schema: Schema) -> Subroutine:
        return lambda builder: Values(builder, outline).start(schema)

    def contents(schema: Schema) -> Regex:
        return unrolled(pushdown(value(0), [subroutine(schema)]))

    outline = Outline(Meanings(document, contents), closed, strict_order)
    root = (Part(document.root), *_implied(document))
    if not (closed or strict_order) and isinstance(written, dict) and "$schema" in written:
        root = (*_schema_key_first(document, outline.cases(root)), *root)
    if outline.depth(root) > MAX_NESTING:
        raise ValueError(
            f"schema must allow a value of depth at most {MAX_NESTING}; got one that allows none"
        )
    return subroutine(root)


def _as_json(schema: object) -> JsonValue:
    try:
        return json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except (TypeError, ValueError) as error:
        raise (ValueError if isinstance(schema, str) else TypeError)(
            f"schema must be a dict, JSON text or a Pydantic class; got {schema!r:.80} ({error})"
        ) from None


def _unwrapped(schema: JsonValue) -> JsonValue:
    """The schema within an API's `response_format` or description of a function."""
    match schema:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema" | "function" as name, **others}:
            inner = others.get(name, others)
            if name == "function" and isinstance(inner, dict):
                return inner.get("parameters") or {"type": "object", "maxProperties": 0}
            if isinstance(inner, dict) and "schema" in inner:
                return inner["schema"]
        case dict() if schema and not schema.keys() & KEYWORDS:
            for name in ("schema", "parameters", "input_schema", "inputSchema"):
                if "name" in schema and isinstance(schema.get(name), dict):
                    return schema[name]
            if not schema.keys() & {"$schema", "title", "description"}:
                message = f"schema has no keyword, so it allows any JSON; got {[*schema]!s:.200}"
                warnings.warn(message, stacklevel=1)
    return schema


def _implied(document: Document) -> Schema:
    """A root without a `type` is a shorthand, for the types and properties that it speaks of."""
    keywords = document.root.keywords
    kinds = [kind for kind, own in BY_KIND.items() if keywords.keys() & own]
    if not kinds or keywords.keys() & {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}:
        return ()
    implied: JsonObject = {"type": kinds}
    if keywords.keys() == {"properties", "required"} and keywords["properties"]:
        names = dict.fromkeys([*keywords["properties"], *keywords["required"]], True)
        implied |= {"properties": names, "additionalProperties": False}
    return (Part(document.child(document.root, implied)),)


def _schema_key_first(document: Document, cases: Sequence[Case]) -> Schema:
    """Lets a file begin by naming its schema, as is usual, though the schema omits that key."""
    objects = [each for each in cases if isinstance(each, Object)]
    if any("$schema" in each.order for each in objects) or not any(x.required for x in objects):
        return ()
    return (Part(document.child(document.root, {"properties": {"$schema": True}})),)
