"""Reads a file of prompts: plain text, one a line, or JSON Lines."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = ("auto", "text", "jsonl")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_AN_OBJECT = re.compile(r'[\s\[]*\{\s*"')
_NOT_SPACE = re.compile(r"\S")
# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


class Entry(NamedTuple):
    """A prompt's line in its file, and its fields: `prompt` or `messages`, and any others."""

    line: int
    fields: dict[str, Any]


def read_prompts(path: str, file_format: str = "auto") -> list[Entry]:
    """The entries of the file at `path`, or of standard input for `-`. Blank lines are skipped."""
    name = "standard input" if path == "-" else path
    text = _decoded(name, sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    looks_like_json = path.lower().endswith(_JSON_SUFFIXES) or _OPENS_AN_OBJECT.match(text)
    if file_format == "jsonl" or (file_format == "auto" and looks_like_json):
        entries = [_entry(name, line, value) for line, value in _json_values(name, text)]
    else:
        lines = enumerate(text.split("\n"), 1)
        entries = [Entry(number, {"prompt": line}) for number, line in lines if line.strip()]
    if not entries:
        raise ValueError(f"{name} holds no prompts")
    return entries


def _decoded(name: str, data: bytes) -> str:
    encoding = next((kind for marks, kind in _MARKS.items() if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not valid {encoding}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(
            f"{name} is not text, or is UTF-16 with no byte order mark; save it as UTF-8"
        )
    # Files that were joined have a byte order mark each.
    return re.sub("(?m)^\ufeff", "", re.sub("\r+\n|\r", "\n", text))


def _json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line. One may span lines, and an array stands for its items."""
    decoder, line, start, end = json.JSONDecoder(parse_float=_number), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{name}, line {line}: not valid JSON ({error}). For plain text, pass --format text"
            ) from None
        for item in value if isinstance(value, list) else [value]:
            yield line, item


def _number(text: str) -> float | int:
    """Data frames write a column of integers as 12.0 if it has gaps."""
    return int(text[:-2]) if text.endswith(".0") else float(text)


def _entry(name: str, line: int, value: Any) -> Entry:
    fields = {"prompt": value} if isinstance(value, str) else value
    if isinstance(fields, dict):
        prompt, messages = fields.get("prompt"), fields.get("messages")
        if (type(prompt), type(messages)) in ((str, type(None)), (type(None), list)):
            _check_roles(name, line, messages or [])
            return Entry(line, fields)
    raise ValueError(
        f'{name}, line {line}: must be an object with either "prompt", a string, or "messages", '
        f"a list; got {json.dumps(value):.80}"
    )


def _check_roles(name: str, line: int, messages: Any) -> None:
    """Most chat templates would take "User" for a new speaker, and say nothing."""
    for role in (each["role"] for each in messages if isinstance(each, dict) and "role" in each):
        if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
            raise ValueError(
                f'{name}, line {line}: a role must be a lower-case word, like "user"; got {role!r}'
            )
