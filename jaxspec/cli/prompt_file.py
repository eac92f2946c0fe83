"""Reads a file of prompts: plain text, one a line, or JSON."""

import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxspec.core.types import JsonObject, JsonValue

FORMATS = ("auto", "text", "jsonl")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_OPENS_AN_OBJECT = re.compile(r'[\s\[]*\{\s*"')
# An array is plain text if words follow it, as in the prompt: ["a", "b"] is a list.
_OPENS_AN_ARRAY = re.compile(r'\s*\[\s*"(?![^\]\n]*"\] *[^\s"\[\]][^\]\n]*(\n|$))')
_NOT_SPACE = re.compile(r"\S")
_MAX_NESTING = 100
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Entry(NamedTuple):
    """A prompt's place in its file, and its fields: `prompt` or `messages`, and any others."""

    place: str
    fields: JsonObject


def read_prompts(path: str, file_format: str = "auto") -> list[Entry]:
    """The entries of the file at `path`, or of standard input for `-`. Blank lines are skipped."""
    name = "standard input" if path == "-" else path
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    text = _decoded(name, data)
    if (_format_of(name, text) if file_format == "auto" else file_format) == "jsonl":
        entries = [_entry(name, place, value) for place, value in _json_values(name, text)]
    else:
        lines = enumerate(text.split("\n"), 1)
        entries = [Entry(f"line {n}", {"prompt": line}) for n, line in lines if line.strip()]
    if not entries:
        raise ValueError(f"{name} holds no prompts")
    return entries


def _decoded(name: str, data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}: not valid {error.encoding}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is not text; save it as UTF-8")
    return text.replace("\n\ufeff", "\n")  # Files that were joined have a byte order mark each.


def _format_of(name: str, text: str) -> str:
    if name.lower().endswith(_JSON_SUFFIXES):
        return "jsonl"
    if not name.lower().endswith(_TABLE_SUFFIXES):
        if _OPENS_AN_OBJECT.match(text) or _OPENS_AN_ARRAY.match(text):
            return "jsonl"
        header = re.split("[,;\t]", text.lstrip().partition("\n")[0].lower().replace('"', ""))
        if len(header) == 1 or "prompt" not in header:
            return "text"
    raise ValueError(
        f'{name} is a table (CSV or TSV), which is not read. Write JSON Lines, {{"prompt": ...}} '
        "on each, or pass --format text if every line is a prompt"
    )


def _json_values(name: str, text: str) -> Iterator[tuple[str, JsonValue]]:
    """Each value with its place. One may span lines, and an array stands for its items."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        is_first = end == 0
        try:
            value, end = decoder.raw_decode(text, start)
            _check_depth(value)
        except RecursionError:
            raise ValueError(f"{name}, line {line}: JSON nested over {_MAX_NESTING} deep") from None
        except ValueError as error:
            if text[start] == "[" and isinstance(error, json.JSONDecodeError):
                line = error.lineno
            raise ValueError(
                f"{name}, line {line}: not valid JSON ({error}). For plain text, pass --format text"
            ) from None
        if not isinstance(value, list):
            yield f"line {line}", value
            continue
        array = "" if is_first and not _NOT_SPACE.search(text, end) else f" on line {line}"
        for number, item in enumerate(value, 1):
            yield f"record {number} of the array{array}", item


def _check_depth(value: JsonValue) -> None:
    """Raises for nesting so deep that, although it was read, it might not be written again."""
    level = [value]
    for _ in range(_MAX_NESTING + 1):
        inner = (
            each.values() if isinstance(each, dict) else each for each in level if _nests(each)
        )
        if not (level := [item for items in inner for item in items]):
            return
    raise RecursionError


def _nests(value: JsonValue) -> bool:
    return isinstance(value, dict | list)


def _entry(name: str, place: str, value: JsonValue) -> Entry:
    fields: JsonValue = {"prompt": value} if isinstance(value, str) else value
    if isinstance(fields, dict):
        prompt, messages = fields.get("prompt"), fields.get("messages")
        if (type(prompt), type(messages)) in ((str, type(None)), (type(None), list)):
            _check_roles(f"{name}, {place}", messages or [])
            return Entry(place, fields)
    raise ValueError(
        f'{name}, {place}: must be an object with either "prompt", a string, or "messages", '
        f"a list; got {json.dumps(value):.80}"
    )


def _check_roles(where: str, messages: list[JsonValue]) -> None:
    """Refuses a misspelled role. Most chat templates would take "User" for a new speaker."""
    for role in (each["role"] for each in messages if isinstance(each, dict) and "role" in each):
        word = re.sub(r"\W", "", unicodedata.normalize("NFKC", str(role))).lower()
        if not isinstance(role, str) or (word in _ROLES and role != word):
            raise ValueError(
                f'{where}: a role must be a lower-case word, like "user"; got {role!r:.80}'
            )
