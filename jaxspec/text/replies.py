"""How each family writes its thoughts and tool calls, and the message that a reply stands for.

transformers does the parsing, by a response template. The ones here are for the tokenizers that
bring none.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.text.chat import ANSWER, ChatTemplate, empty_tokenizer, import_transformers

Tools: TypeAlias = Sequence[Mapping[str, JsonValue] | Callable[..., object]]
"""Tools as a chat template takes them: JSON descriptions, or functions with type hints."""


class CallFormat(NamedTuple):
    """One way to write tool calls.

    Attributes:
        sign: A pattern that a chat template's text matches, if it has this format.
        calls: The response template's field for the calls.
        thought: The markers around a thought.
        other_fields: Any that replace the usual fields for the thought and the content.
    """

    sign: str
    calls: JsonObject | None
    thought: tuple[str, str] = ("<think>", "</think>")
    other_fields: Mapping[str, JsonObject] = {}


def _outside_strings(pattern: str) -> str:
    """Matches `pattern` where it is not inside one of the call's JSON strings."""
    return rf'\G(?:"(?:\\.|[^"\\])*+"|[^"])*?\K{pattern}'


_TEXT = {"content_args": {"strip": False}, "repeats": True, "join": ""}
_JSON = {"content": "json", "repeats": True}
_NAMED = _JSON | {"transform": {"name": "{name}", "arguments": "{content}"}}
_MISTRAL_THOUGHT = ("[THINK]", "[/THINK]")
_MISTRAL_END = {"close_pattern": _outside_strings(r"(?=\[TOOL_CALLS\])")}
_RECIPIENT = r"to=(?:functions\.)?(?P<name>[^\s<]+)"

CALL_FORMATS = {
    "qwen3_xml": CallFormat(
        r"<tool_call>\s*<function=",
        _NAMED
        | {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            # transformers gives the arguments their types only in a call of this shape.
            "transform": {"function": _NAMED["transform"]},
        },
    ),
    "hermes": CallFormat(
        r'<tool_call>\s*\{"(name|arguments)": ',
        _JSON | {"open": "<tool_call>", "close_pattern": _outside_strings("</tool_call>")},
    ),
    "llama3": CallFormat(
        r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe", "parameters": ',
        _JSON
        | {
            "open_pattern": r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name"|type":\s*"function"))',
            "transform": {"name": "{content.name}", "arguments": "{content.parameters}"},
        },
    ),
    "mistral": CallFormat(
        r"\[TOOL_CALLS\] ?\[\{", _JSON | {"open": "[TOOL_CALLS]"} | _MISTRAL_END, _MISTRAL_THOUGHT
    ),
    "mistral_args": CallFormat(
        r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]",
        _JSON
        | _MISTRAL_END
        | {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]*)(\[CALL_ID\](?P<id>\w*)|(?P<id>))"
            r"(\[ARGS\])?",
            "transform": _NAMED["transform"] | {"id": "{id}"},
        },
        _MISTRAL_THOUGHT,
    ),
    "gemma4": CallFormat(
        r"<\|tool_call>call:",
        _NAMED
        | {
            "open_pattern": r"<\|tool_call>call:(?P<name>[^{]+)",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        ("<|channel>thought", "<channel|>"),
    ),
    "gpt_oss": CallFormat(
        r"to=functions\.probe",
        _NAMED
        | {
            "open_pattern": rf"(<\|channel\|>\w+)?\s*{_RECIPIENT}.*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
        },
        ("<|channel|>analysis<|message|>", "<|end|>"),
        {
            "content": _TEXT
            | {
                "close_pattern": r"<\|start\|>assistant|<\|end\|>"
                r"|<\|channel\|>(final|commentary)( ?<\|constrain\|>\w+)?<\|message\|>"
            }
        },
    ),
}
_NO_CALLS = CallFormat("", None)

_PROBE_TOOL = {
    "name": "probe",
    "description": "",
    "parameters": {
        "type": "object",
        "properties": {"x": {"type": "string", "description": ""}},
        "required": ["x"],
    },
}
_PROBE_CALL = {"id": "123456789", "function": {"name": "probe", "arguments": {"x": ANSWER}}}


def call_format_of(template: ChatTemplate) -> str | None:
    """The name of the format in which `template` prints a call, or tells the model to."""
    function = {"type": "function"}
    text = template.render_call(function | _PROBE_CALL, [function | {"function": _PROBE_TOOL}])
    return next((name for name, each in CALL_FORMATS.items() if re.search(each.sign, text)), None)


def tool_schemas(tools: Tools) -> dict[str, JsonValue]:
    """The argument `tools`, checked: the schema of each tool's arguments, by its name."""
    if not (isinstance(tools, list | tuple) and tools):
        raise TypeError(f"tools must be a list of at least one tool; got {tools!r:.80}")
    schemas = {}
    for index, tool in enumerate(tools):
        if callable(tool):
            tool = import_transformers("a function as a tool").utils.get_json_schema(tool)
        described = tool.get("function", tool) if isinstance(tool, Mapping) else None
        name = described.get("name") if isinstance(described, Mapping) else None
        if not (described and name and isinstance(name, str)) or name in schemas:
            raise ValueError(f'tools[{index}] must have a "name" of its own; got {tool!r:.80}')
        keys = ("parameters", "input_schema", "inputSchema")
        schemas[name] = next((described[key] for key in keys if described.get(key)), {})
    return schemas


def parse_reply(
    text: str,
    prompt: str,
    tools: Tools | None,
    call_format: str | None,
    own_template: JsonObject | None = None,
    last_token: str = "",
) -> JsonObject:
    """The message that `text` stands for, by the tokenizer's `own_template` or by its format.

    `last_token` is a special token that ends `text`, such as an EOS, and is no part of the message.
    """
    if call_format not in CALL_FORMATS and (call_format or (tools and not own_template)):
        raise unknown_format(call_format, CALL_FORMATS)
    known = CALL_FORMATS.get(call_format or "", _NO_CALLS)
    opening, closing = known.thought
    # Some chat templates open the thought themselves.
    closes_first = closing in text and opening not in text.partition(closing)[0]
    is_open = closes_first and not (known.other_fields or prompt.rstrip().endswith(closing))
    is_open |= prompt.rstrip().endswith(opening)
    prefix = prompt if own_template and prompt else opening * is_open
    schemas = tool_schemas(tools) if tools else {}
    described = [{"name": name, "parameters": schema} for name, schema in schemas.items()]

    def parsed(template: JsonObject) -> JsonObject:
        parse = empty_tokenizer().parse_response
        message: JsonObject = {"role": "assistant", "content": ""}
        message |= parse(text.removesuffix(last_token), template, prefix=prefix, tools=described)
        if "tool_calls" in message:
            message["tool_calls"] = _as_calls(message["tool_calls"])
        return {key: x.strip() if isinstance(x, str) else x for key, x in message.items()}

    template = own_template or _response_template(known)
    try:
        return parsed(template)
    except ValueError:  # A call is cut short or malformed, so the calls are left as text.
        fields = {key: field for key, field in template["fields"].items() if key != "tool_calls"}
        return parsed(template | {"fields": fields})


def unknown_format(call_format: str | None, known: Iterable[str]) -> ValueError:
    got = repr(call_format) if call_format else "a tokenizer whose chat template shows none of them"
    return ValueError(f"call_format must be one of {', '.join(known)}; got {got}")


def _response_template(known: CallFormat) -> JsonObject:
    opening, closing = known.thought
    thought = {"open": opening, "close": closing, "repeats": True, "join": "\n"}
    fields = {"reasoning_content": thought, "content": _TEXT, **known.other_fields}
    calls = {"tool_calls": known.calls} if known.calls else {}
    return {"start_anchor_pattern": r"\A", "fields": fields | calls}


def _as_calls(found: JsonValue) -> list[JsonObject]:
    """The calls in what a template's field found, in the form that chat templates take."""
    match found:
        case list():
            return [call for each in found for call in _as_calls(each)]
        case {"function": {"name": str(name), "arguments": dict(arguments)}} | {
            "name": str(name),
            "arguments": dict(arguments),
        }:
            call = {"type": "function", "function": {"name": name, "arguments": arguments}}
            return [call | {"id": found["id"]} if found.get("id") else call]
    raise ValueError(f"not a tool call: {found!r:.80}")
