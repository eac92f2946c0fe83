"""Turns a conversation into text, with a checkpoint's chat template.

A template is a program, and each family's has its own habits. To learn what one does with a text,
this module renders a conversation that has a placeholder there, and looks for the placeholder.
"""

import dataclasses
import functools
import itertools
import json
import operator
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from types import ModuleType
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonObject, JsonValue

Messages: TypeAlias = Sequence[Mapping[str, JsonValue]]
"""A conversation, such as `[{"role": "user", "content": "Hello"}]`."""
_Variables: TypeAlias = Mapping[str, JsonValue]

_PLACEHOLDER = "MARK{}KRAM"
ANSWER, _QUESTION, _SYSTEM, _UNKNOWN_TOOL = map(_PLACEHOLDER.format, ("ANSWER", "Q", "S", "T"))
_USER, _ASSISTANT = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": ANSWER}
_NO_NEXT_TURN = {"add_generation_prompt": False, "continue_final_message": False}
_READS_CLOCK = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


class NextTurn(NamedTuple):
    """What a template prints after the assistant's own words.

    Attributes:
        text: Closes the assistant's turn, gives the new messages, and opens its next turn.
        closing_token: The special token with which `text` closes the turn, if it has one.
    """

    text: str
    closing_token: str | None


@dataclass(frozen=True)
class ChatTemplate:
    """A checkpoint's Jinja templates, which transformers renders in its sandbox.

    Attributes:
        sources: By name: `default`, and `tool_use` for conversations with `tools`.
        named_tokens: Special tokens by role, such as `eos_token`, for the template to print.
        special_tokens: The text of every special token.
        date: What the template takes for the present moment. If None, it reads the clock.
    """

    sources: Mapping[str, str]
    named_tokens: Mapping[str, str]
    special_tokens: Collection[str]
    date: datetime | None = None

    def render(self, messages: Messages, variables: _Variables) -> str:
        """The text up to the assistant's next turn."""
        text, chat = self._render([], _as_chat(messages), variables)
        for name in ("tools", "documents"):
            if variables.get(name) and self._try(chat, {**variables, name: None}) == text:
                problem = f"the chat template does not print `{name}`, so the model never sees them"
                warnings.warn(problem, stacklevel=3)
        # Mistral's templates print the system message only beside a final user message.
        exempt = ("user", "assistant", *["system"] * (chat[-1].get("role") != "user"))
        self._check_printed(chat, 0, exempt, lambda other: self._try(other, variables) != text)
        return text

    def render_next_turn(
        self, messages: Messages, system: str | None, variables: _Variables, eos: Collection[str]
    ) -> NextTurn:
        """What follows the assistant's last turn, given the `messages` that come after it.

        The earlier turns are placeholders. The real ones would not do: templates rewrite them, as
        by dropping their reasoning, so the new text need not begin with what the model has seen.
        """
        new = _as_chat(messages)
        opening = [_USER]
        if system is not None and not self._moves_system_message(variables):
            opening.insert(0, {"role": "system", "content": system})
        # Some templates print a tool's result only beside its call, and close a call differently.
        calls = _calls_answered_by(new, variables.get("tools"))
        calling = {"role": "assistant", "content": "", "tool_calls": calls}
        call_text = self._try([*opening, calling], {**variables, **_NO_NEXT_TURN}) if calls else ""
        is_call = ANSWER in call_text
        earlier = [*opening, calling if is_call else _ASSISTANT]

        def after_answer(text: str) -> str:
            return text.split(ANSWER, call_text.count(ANSWER) or 1)[-1]

        whole, chat = self._render(earlier, new, variables)
        if ANSWER not in whole:
            raise ValueError("the chat template does not show what the assistant said")
        text = after_answer(whole)
        self._check_printed(
            chat,
            len(earlier),
            ("assistant",),
            lambda other: after_answer(self._try(other, variables)) != text,
        )

        # The token that closes a user's turn may close the assistant's too, without being an EOS.
        closers = {*eos, self._leading_token(whole.partition(_QUESTION)[2])}
        if is_call:
            last_call = after_answer(call_text)
            closers.update(self._special.findall(last_call)[-1:])
            text = self._without_rest_of_call(text, last_call, closers)
        if _UNKNOWN_TOOL in text:
            raise ValueError(
                'this chat template prints which tool gave a result, so each "tool" message needs '
                'the "name" of its tool'
            )
        token = self._leading_token(text)
        return NextTurn(text, token if token in closers else None)

    def closing_token(self) -> str | None:
        """The special token that ends a conversation's last answer, if there is one."""
        text = self._try([_USER, _ASSISTANT], _NO_NEXT_TURN)
        return self._leading_token(text.partition(ANSWER)[2])

    def render_call(self, call: JsonObject, tools: list[JsonObject]) -> str:
        """A conversation that ends with `call`, or only its start if the template refuses calls."""
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self._try([_USER, calling], {"tools": tools, **_NO_NEXT_TURN})
        return text or self._try([_USER], {"tools": tools})

    def _moves_system_message(self, variables: _Variables) -> bool:
        """Whether the system message is printed in the last user turn, which would repeat it."""
        text = self._try(
            [{"role": "system", "content": _SYSTEM}, _USER, _ASSISTANT, _USER], variables
        )
        return _SYSTEM in text.partition(ANSWER)[2]

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _leading_token(self, text: str) -> str | None:
        found = self._special.match(text.lstrip())
        return found[0] if found else None

    def _without_rest_of_call(self, text: str, last_call: str, closers: set[str | None]) -> str:
        """Drops the start of `text` that the model writes itself: its call's closing brackets.

        Args:
            text: What follows the call's argument, when there are results.
            last_call: What follows that argument when the conversation ends with the call.
            closers: The tokens that may close the assistant's turn.
        """
        shared = sum(itertools.takewhile(bool, map(operator.eq, text, last_call)))
        tokens = (found for found in self._special.finditer(text) if found.start() <= shared)
        end = next((found.start() for found in tokens if found[0] in closers), shared)
        return text[len(text[:end].rstrip()) :]

    def _render(
        self, earlier: list[JsonObject], new: list[JsonObject], variables: _Variables
    ) -> tuple[str, list[JsonObject]]:
        """The text, and all the messages in the form that the template was given."""
        chat = [*earlier, *new]
        if any(map(_parts, chat)) and not self._reads_parts(chat, variables):
            chat = [_with_plain_content(message) for message in chat]
        text = self._run(chat, variables)
        for index, message in enumerate(new):
            for key in ("role",) if "tool_calls" in message else ("role", "content"):
                if key not in message and key in self._source(variables):
                    warnings.warn(f'messages[{index}] has no "{key}"', stacklevel=4)
        return text, chat

    def _check_printed(
        self,
        chat: list[JsonObject],
        first: int,
        exempt_roles: tuple[str, ...],
        changes_text: Callable[[list[JsonObject]], bool],
    ) -> None:
        """Raises if the template drops a message from `chat[first:]`, as many do in silence."""
        tried = set()
        for index, message in enumerate(chat[first:], first):
            role, content = message.get("role"), message.get("content")
            # One message of each kind is enough, and keeps a long conversation's cost linear.
            kind = str(role), type(content), index and str(chat[index - 1].get("role"))
            if role in exempt_roles or kind in tried or (altered := _altered(content)) == content:
                continue
            tried.add(kind)
            if not changes_text(
                [*chat[:index], message | {"content": altered}, *chat[index + 1 :]]
            ):
                advice = "another role" if isinstance(content, str) else "its content as a string"
                raise ValueError(
                    f"the chat template leaves out messages[{index - first}], whose role is "
                    f"{role!r}, so the model would never see it; try {advice}"
                )

    def _source(self, variables: _Variables) -> str:
        has_tools = variables.get("tools") is not None
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ValueError("the only chat template is for conversations with `tools`; got none")
        if (date := self.date) is None:
            return self.sources[name]
        # transformers passes only plain data to a template, so each call becomes its result.
        return _READS_CLOCK.sub(lambda call: json.dumps(date.strftime(call[2])), self.sources[name])

    def _try(self, chat: list[JsonObject], variables: _Variables) -> str:
        """The text, or nothing if the template refuses these messages."""
        try:
            return self._run(chat, variables)
        except ValueError:
            return ""

    def _run(self, chat: list[JsonObject], variables: _Variables) -> str:
        opens_a_turn = not variables.get("continue_final_message")
        options = {"add_generation_prompt": opens_a_turn, **self.named_tokens, **variables}
        source, render = self._source(variables), empty_tokenizer().apply_chat_template
        try:
            return render(chat, chat_template=source, tokenize=False, **options)
        except ImportError:
            raise
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template failed on these messages: {error}") from error

    def _reads_parts(self, chat: list[JsonObject], variables: _Variables) -> bool:
        """Whether the template takes content as a list. Others raise, drop it or print its repr."""
        numbers = itertools.count()

        def marked(part: JsonObject) -> JsonObject:
            return part | {"text": _PLACEHOLDER.format(next(numbers))} if "text" in part else part

        probe = [
            message | {"content": [*map(marked, parts)]} if (parts := _parts(message)) else message
            for message in chat
        ]
        text = self._try(probe, variables)
        shown = set(re.findall(_PLACEHOLDER.format(r"\d+"), text))
        kinds = {str(part["type"]) for message in chat for part in _parts(message)}
        has_repr = any(f"{q}type{q}: {q}{kind}{q}" in text for kind in kinds for q in "'\"")
        return bool(text) and len(shown) == next(numbers) and not has_repr


def import_transformers(purpose: str) -> ModuleType:
    # transformers otherwise announces on import that PyTorch, which is not needed, is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return import_extra("transformers", purpose)


@runtime_checkable
class _TransformersTokenizer(Protocol):
    apply_chat_template: Callable[..., str]
    parse_response: Callable[..., JsonObject]


@functools.cache
def empty_tokenizer() -> _TransformersTokenizer:
    """transformers renders and parses through a tokenizer, for which an empty one will do."""
    transformers = import_transformers("a chat template")
    tokenizers = import_extra("tokenizers", "a chat template")
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=empty)


def _calls_answered_by(new: list[JsonObject], tools: JsonValue) -> list[JsonObject]:
    """A call for each of the tools' results that `new` begins with. `ANSWER` is its argument."""
    results = itertools.takewhile(lambda message: message.get("role") == "tool", new)
    match tools:
        case [{"function": {"name": only_tool}}] | [{"name": only_tool}]:
            pass
        case [function] if callable(function):
            only_tool = function.__name__
        case _:
            only_tool = _UNKNOWN_TOOL
    return [
        {
            "type": "function",
            # Gemma 4 names a result after the call with its id, if any, even if both ids are None.
            "id": result.get("tool_call_id", result.get("name")),
            "function": {"name": result.get("name", only_tool), "arguments": {"x": ANSWER}},
        }
        for result in results
    ]


def _altered(content: JsonValue) -> JsonValue:
    """Another content of the same shape, with its parts' types kept."""
    if isinstance(content, Mapping):
        return {key: value if key == "type" else _altered(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return type(content)(map(_altered, content))
    if isinstance(content, int | float):
        return int(not content)
    return content + _PLACEHOLDER.format("") if isinstance(content, str) else content


def _as_chat(messages: Messages) -> list[JsonObject]:
    if isinstance(messages, str) or not (isinstance(messages, Sequence) and messages):
        raise _not_messages(messages)
    return [*map(_as_dict, messages)]


def _as_dict(message: JsonValue) -> JsonObject:
    """A message as a dict without its nulls, which older versions of transformers would print."""
    if dataclasses.is_dataclass(message) and not isinstance(message, type):
        message = dataclasses.asdict(message)
    elif hasattr(message, "model_dump"):
        message = message.model_dump()  # pyright: ignore[reportAttributeAccessIssue]
    if not isinstance(message, Mapping):
        raise _not_messages([message])
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content")
    if isinstance(content, list | tuple) and fields.get("role") != "tool":
        parts = [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]
        fields["content"] = parts or ""
    return fields


def _parts(message: JsonObject) -> list[JsonObject]:
    """The parts of a message's content, if it has any. A tool's list may be data instead."""
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return []
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
    is_data = message.get("role") == "tool" and any(kind != "text" for kind in kinds)
    return [] if is_data or None in kinds else [*map(dict, content)]


def _with_plain_content(message: JsonObject) -> JsonObject:
    parts = _parts(message)
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise ValueError(f'this chat template takes only parts with "text"; got {part!r:.80}')
    return message | {"content": "".join(part["text"] for part in parts)} if parts else message


def _not_messages(got: object) -> ValueError:
    return ValueError(
        f'messages must be a list of {{"role": ..., "content": ...}}; got {got!r:.80}'
    )
