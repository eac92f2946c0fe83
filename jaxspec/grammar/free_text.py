"""Constraints that leave some of the text free: a thought before the answer, or prose around calls.

Each is a regex over symbols, in which `value(i)` stands for a part that a schema decides.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxspec.core.types import JsonValue
from jaxspec.grammar.automaton import Automaton, as_graph, complement, determinize, intersection
from jaxspec.grammar.json_schema import json_value
from jaxspec.grammar.markers import MAX_SPACES, WHITE_SPACE
from jaxspec.grammar.pushdown import Subroutine
from jaxspec.grammar.regex import (
    ANY_BYTE,
    EMPTY,
    FIRST_SPECIAL,
    FIRST_VALUE,
    NOTHING,
    Graph,
    Regex,
    either,
    literal,
    repeated,
    sequence,
    value,
)
from jaxspec.grammar.schemas.document import ROOT, PlacedError
from jaxspec.text.replies import unknown_format

_ANY_TEXT = repeated(ANY_BYTE)
_SPACE = tuple((byte, byte) for byte in sorted(WHITE_SPACE))
_SPACES = repeated(_SPACE, 0, MAX_SPACES)
# White space that ends the prompt. No token spells this symbol, so no pattern takes it for its own.
_PROMPT_SPACE = FIRST_VALUE - 1
_CALL_ID = repeated(((0x30, 0x39), (0x41, 0x5A), (0x61, 0x7A)), 9, 9)  # Letters and digits.
_More: TypeAlias = Callable[[Regex], Regex]  # From one further call to all that a reply may have.


def thought(marker: bytes) -> Regex:
    """Any text up to the first `marker`, and then a little white space."""
    closed = sequence(_ANY_TEXT, marker)
    first = intersection(closed, complement(sequence(closed, ANY_BYTE, _ANY_TEXT)))
    space = (*_SPACE, (_PROMPT_SPACE, _PROMPT_SPACE))
    return sequence(as_graph(first), repeated(space, 0, MAX_SPACES))


def states_after_prompts(automaton: Automaton, marker: bytes) -> np.ndarray:
    """Where a row starts if its prompt has each of the marker's `endings`."""
    states = [0]
    for kind in automaton.kinds_of(np.array([*marker, *[_PROMPT_SPACE] * MAX_SPACES])):
        states.append(automaton.moves[states[-1], kind])
    return np.array(states, np.int32)


def with_special_tokens(regex: Regex, texts: dict[int, bytes]) -> Graph:
    """`regex`, in which each token of `texts`, which has no bytes, may stand for its text."""
    automaton = determinize(regex)
    kinds, size = automaton.kinds_of(np.arange(256)), len(automaton.moves)
    after_byte = np.pad(automaton.moves[:, kinds].T, ((0, 0), (0, 1)), constant_values=-1)
    targets = np.tile(np.arange(size), (len(texts), 1))
    for states, text in zip(targets, texts.values(), strict=True):
        for byte in text:
            states[:] = after_byte[byte, states]
    graph, symbols, edges = as_graph(automaton), [FIRST_SPECIAL + each for each in texts], []
    for state, row in enumerate(targets.T):
        # Neighbours with one target share a range. No token spells the symbols between them.
        bounds = np.flatnonzero(np.diff(row, prepend=-2, append=-2)).tolist()
        for first, stop in itertools.pairwise(bounds):
            if row[first] >= 0:
                edges.append((state, ((symbols[first], symbols[stop - 1]),), int(row[first])))
    return Graph([*graph.edges, *edges], graph.ends)


def with_pattern(graph: Graph, pattern: Regex) -> Graph:
    """`graph`, with `pattern` in place of `value(0)`."""
    edges = [(at, pattern if label == value(0) else label, to) for at, label, to in graph.edges]
    return Graph(edges, graph.ends)


class Replies(NamedTuple):
    """Regexes of the replies in one format.

    Attributes:
        any: Free text and calls.
        calls: Calls alone.
        untagged: A call with no marker before it, if the format has that.
    """

    any: Regex
    calls: Regex
    untagged: Regex = NOTHING


def tool_calls(call_format: str | None, names: Sequence[str], parallel: bool) -> Replies:
    """The replies that call no tools but `names`, each with `value(i)` as its arguments."""
    if call_format not in _FORMATS:
        raise unknown_format(call_format, _FORMATS)
    replies = _FORMATS[call_format](names, repeated if parallel else lambda _: EMPTY)
    # Without this, a newline after the last call would commit the model to another.
    return Replies(*(sequence(each, _SPACES) for each in replies))


def arguments_of(name: str, schema: JsonValue, strict_order: bool) -> Subroutine:
    """Reads the arguments of the tool `name`: an object with only the properties that it lists."""
    within = f"in the parameters of the tool {name!r}: "
    try:
        if isinstance(schema, Mapping):
            if schema.get("type", "object") not in ("object", ["object"]):
                raise ValueError(f"its type must be object; got {schema['type']!r:.80}")
            lists_none = schema.keys() <= {"type", "properties", "required"} and not (
                schema.get("properties", schema) or schema.get("required")
            )
            schema = {**schema, "type": "object", **({"maxProperties": 0} if lists_none else {})}
        return json_value(schema, closed=True, strict_order=strict_order, place=within + ROOT)
    except PlacedError:
        raise
    except ValueError as error:
        raise ValueError(f"{within}{error}") from error


def _hermes(names: Sequence[str], more: _More) -> Replies:
    inner = sequence(b"{", _named(names, b"arguments"), b"}")
    call = sequence(b"<tool_call>", _SPACES, inner, _SPACES, b"</tool_call>")
    prose = _without(sequence(_ANY_TEXT, b"<tool_call>"))
    calls = sequence(call, more(sequence(_SPACES, call)))
    return Replies(sequence(prose, _optional(call, more(sequence(prose, call)), prose)), calls)


def _llama3(names: Sequence[str], more: _More) -> Replies:
    """One call. Without its tag it begins the reply, and its first key tells it from prose."""
    tag, space = literal(b"<|python_tag|>"), repeated(_SPACE)
    call = sequence(b"{", _optional(b'"type": "function", '), _named(names, b"parameters"), b"}")
    keys = either([literal(b'"name"'), sequence(b'"type":', space, b'"function"')])
    prose = _without(either([sequence(_ANY_TEXT, tag), sequence(space, b"{", space, keys)]))
    replies = [prose, sequence(prose, tag, call), sequence(space, call)]
    return Replies(either(replies), sequence(tag, call), call)


def _mistral(names: Sequence[str], more: _More) -> Replies:
    call_id = _optional(b', "id": "', _CALL_ID, b'"')
    call = sequence(b"{", _named(names, b"arguments"), call_id, b"}")
    calls = sequence(call, more(sequence(b", ", call)))
    return _after_prose(sequence(b"[TOOL_CALLS]", _optional(b" "), b"[", calls, b"]"))


def _mistral_args(names: Sequence[str], more: _More) -> Replies:
    between = sequence(_optional(b"[CALL_ID]", _CALL_ID), b"[ARGS]")
    calls = (sequence(name.encode(), between, value(index)) for index, name in enumerate(names))
    call = sequence(b"[TOOL_CALLS]", either(calls))
    return _after_prose(sequence(call, more(call)))


_FORMATS: dict[str, Callable[[Sequence[str], _More], Replies]] = {
    "hermes": _hermes,
    "llama3": _llama3,
    "mistral": _mistral,
    "mistral_args": _mistral_args,
}


def _after_prose(calls: Regex) -> Replies:
    prose = _without(sequence(_ANY_TEXT, b"[TOOL_CALLS]"))
    return Replies(sequence(prose, _optional(calls)), calls)


def _named(names: Iterable[str], key: bytes) -> Regex:
    """The members of a call's JSON object: one of the `names`, and under `key` its arguments."""
    quoted = (json.dumps(name, ensure_ascii=False).encode() for name in names)
    return either(
        sequence(b'"name": %s, "%s": ' % (name, key), value(index))
        for index, name in enumerate(quoted)
    )


def _without(opening: Regex) -> Regex:
    """Any text that does not begin with a match of `opening`."""
    return as_graph(intersection(_ANY_TEXT, complement(sequence(opening, _ANY_TEXT))))


def _optional(*parts: Regex | bytes) -> Regex:
    return either([EMPTY, sequence(*parts)])
