"""Turns a conversation into text, with a checkpoint's chat template."""

import dataclasses
import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonObject, JsonValue

Messages: TypeAlias = Sequence[Mapping[str, JsonValue]]
"""A conversation, such as `[{"role": "user", "content": "Hello"}]`."""

_MARK = "MARK{}KRAM"
"""Stands in for a text, to see what a template does with it."""
ANSWER = _MARK.format("ANSWER")
_EXCHANGE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ANSWER}]


@dataclass(frozen=True)
class ChatTemplate:
    """A template, which transformers renders in its sandbox, and the special tokens by role.

    Attributes:
        source_for_tools: Some checkpoints have a second template, for conversations with `tools`.
    """

    source: str
    special_tokens: Mapping[str, str]
    source_for_tools: str | None = None

    def render(self, messages: Messages, variables: Mapping[str, JsonValue]) -> str:
        """The text up to the assistant's next turn."""
        return self._render([], messages, variables)

    def render_after_answer(self, messages: Messages, variables: Mapping[str, JsonValue]) -> str:
        """`ANSWER`, in place of what the assistant has said, and all the text that follows it.

        The real conversation would not do: templates rewrite earlier turns, as by dropping their
        reasoning, so its text need not begin with what the model has seen.
        """
        _, answer, text = self._render(_EXCHANGE, messages, variables).partition(ANSWER)
        if not answer:
            raise ValueError("the chat template does not show what the assistant said")
        return answer + text

    def after_answer(self) -> str:
        """The text that follows what the assistant says; empty if the template will not tell."""
        try:
            return self._run(_EXCHANGE, {"add_generation_prompt": False}).partition(ANSWER)[2]
        except ValueError:
            return ""

    def _render(
        self, earlier: list[JsonObject], messages: Messages, variables: Mapping[str, JsonValue]
    ) -> str:
        if isinstance(messages, str) or not (isinstance(messages, Sequence) and messages):
            raise _not_messages(messages)
        chat = [*earlier, *map(_as_dict, messages)]
        if any(map(_parts, chat)) and not self._reads_parts(chat, variables):
            chat = [_with_plain_content(message) for message in chat]
        text = self._run(chat, variables)
        for place, message in enumerate(chat[len(earlier) :]):
            for key in ("role",) if "tool_calls" in message else ("role", "content"):
                if key not in message and key in self.source:
                    warnings.warn(f'messages[{place}] has no "{key}"', stacklevel=4)
        return text

    def _run(self, chat: list[JsonObject], variables: Mapping[str, JsonValue]) -> str:
        opens_a_turn = not variables.get("continue_final_message")
        options = {"add_generation_prompt": opens_a_turn, **self.special_tokens, **variables}
        source = (variables.get("tools") is not None and self.source_for_tools) or self.source
        render = _renderer()
        try:
            return render(chat, chat_template=source, tokenize=False, **options)
        except ImportError:
            raise
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template failed on these messages: {error}") from error

    def _reads_parts(self, chat: list[JsonObject], variables: Mapping[str, JsonValue]) -> bool:
        """Whether it takes content as a list. Others raise, drop the list, or print its repr."""
        numbers = itertools.count()

        def marked(part: JsonObject) -> JsonObject:
            return part | {"text": _MARK.format(next(numbers))} if "text" in part else part

        probe = [
            message | {"content": [*map(marked, parts)]} if (parts := _parts(message)) else message
            for message in chat
        ]
        try:
            text = self._run(probe, variables)
        except ValueError:
            return False
        shown = set(re.findall(_MARK.format(r"\d+"), text))
        kinds = {str(part["type"]) for message in chat for part in _parts(message)}
        has_repr = any(f"{q}type{q}: {q}{kind}{q}" in text for kind in kinds for q in "'\"")
        return len(shown) == next(numbers) and not has_repr


def import_transformers(purpose: str) -> ModuleType:
    # It otherwise announces on import that PyTorch, which is not needed, is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return import_extra("transformers", purpose)


@functools.cache
def _renderer() -> Callable[..., str]:
    """transformers renders through a tokenizer, for which an empty one will do."""
    transformers = import_transformers("a chat template")
    tokenizers = import_extra("tokenizers", "a chat template")
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=empty).apply_chat_template


def _as_dict(message: JsonValue) -> JsonObject:
    """One form for all versions of transformers, of which the older would print a null."""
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
    """The parts of its content, if that is a list of them. A tool's list may be data instead."""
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
