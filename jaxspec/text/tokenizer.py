"""Text to ids and back."""

import copy
import functools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Protocol, SupportsInt, runtime_checkable

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    MODEL_TYPE,
    CheckpointSource,
    read_optional_json,
)
from jaxspec.core.checks import flag
from jaxspec.core.types import AnyArray, IntLike, JsonObject, JsonValue, PathLike
from jaxspec.text.chat import ANSWER, ChatTemplate, Messages
from jaxspec.text.files import (
    CONFIG_FILES,
    OLDER_FILES,
    TOKENIZER_FILE,
    VOCABULARY_FILES,
    TokenizerConfig,
    read_tokenizer_config,
    read_vocabulary,
)
from jaxspec.text.replies import Tools, call_format_of, parse_reply
from jaxspec.text.vocabulary import TokenVocabulary

_ENDING_ROLES = ("eos_token", "eot_token", "eom_token")
# Most of transformers' tokenizer classes give these tokens a role that the config need not state.
_USUAL_TOKENS = {
    "bos_token": ("<s>", "<|endoftext|>"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "unk_token": ("<unk>", "<|endoftext|>"),
}
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")


@runtime_checkable
class TextDecoder(Protocol):
    """What streams need of a tokenizer.

    If it also has `special_tokens`, as a `PretrainedTokenizer` does, stop strings may name those.
    """

    def decode(self, ids: list[int], /) -> str | list[str]:
        """The text of `ids`: always one string, although transformers declares a list too."""
        ...


class HasSpecialTokens(Protocol):
    """A `TextDecoder` that tells what its special tokens spell."""

    @property
    def special_tokens(self) -> Mapping[int, str]:
        """The text of each special token, by id."""
        ...


@runtime_checkable
class Tokenizer(Protocol):
    """What jaxspec needs of a tokenizer."""

    @property
    def has_chat_template(self) -> bool:
        """Whether `encode_chat` works."""
        ...

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with whatever special tokens the model expects around it."""
        ...

    def decode(self, ids: AnyArray | Iterable[SupportsInt]) -> str:
        """The text of `ids`, less special tokens. Part of a character comes out as U+FFFD."""
        ...

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids of `{"role": ..., "content": ...}` messages, ready for the assistant's turn."""
        ...


@dataclass(frozen=True)
class ByteTokenizer:
    """UTF-8 bytes as ids 0 to 255: the toy pair's tokenizer."""

    vocab_size = 256
    eos = ()
    call_format = None
    token_bytes = tuple(bytes([byte]) for byte in range(256))

    @property
    def has_chat_template(self) -> bool:
        """False: bytes have no special tokens to mark turns with."""
        return False

    def encode(self, text: str) -> list[int]:
        """The UTF-8 bytes of `text`."""
        return list(_as_text(text).encode(errors="surrogateescape"))

    def decode(
        self, ids: AnyArray | Iterable[SupportsInt], *, skip_special_tokens: bool = True
    ) -> str:
        """The text that the bytes spell. None of them is special."""
        return bytes(_as_ids(ids, 256)).decode(errors="replace")

    def parse_reply(
        self,
        ids: AnyArray | Iterable[SupportsInt],
        *,
        prompt: AnyArray | Iterable[SupportsInt] = (),
        tools: Tools | None = None,
        call_format: str | None = None,
    ) -> JsonObject:
        """See `PretrainedTokenizer.parse_reply`. It finds calls only with a `call_format`."""
        return parse_reply(self.decode(ids), self.decode(prompt), tools, call_format)

    def encode_chat(self, messages: Messages, **variables: JsonValue) -> list[int]:
        """Raises, as there is no chat template."""
        raise ValueError("a ByteTokenizer has no chat template; use encode(text)")

    def encode_turn(
        self,
        messages: Messages,
        *,
        after_eos: bool = True,
        system: str | None = None,
        **variables: JsonValue,
    ) -> list[int]:
        """Raises, as there is no chat template."""
        return self.encode_chat(messages)

    def with_date(self, date: datetime) -> "ByteTokenizer":
        """This tokenizer, as it has no template to print a date."""
        return self

    def unknown_ids(self, vocab_size: IntLike) -> list[int]:
        """The ids below a model's `vocab_size` that are not bytes."""
        return list(range(256, vocab_size))


class PretrainedTokenizer:
    """A checkpoint's tokenizer, from `load_tokenizer`.

    Attributes:
        name: The checkpoint's folder or hub name.
        vocab_size: One more than the largest id. A model's head may be wider.
        special_tokens: The text of each special token, by id.
    """

    def __init__(self, name: str, config: TokenizerConfig, vocabulary: TokenVocabulary) -> None:
        self.name, self._vocabulary = name, vocabulary
        self.vocab_size: int = max(vocabulary.ids.values()) + 1
        self.special_tokens: Mapping[int, str] = vocabulary.special
        self._named = _named_tokens(config, vocabulary)
        template = ChatTemplate(config.chat_templates, self._named, [*vocabulary.special.values()])
        self._template = template if config.chat_templates else None
        self._response_template = config.response_template
        before, after = vocabulary.ids_around_text()
        self._before = self._end_ids("bos_token", config.add_bos_token, before)
        self._after = self._end_ids("eos_token", config.add_eos_token, after)

    def __repr__(self) -> str:
        return f"PretrainedTokenizer({self.name!r})"

    @property
    def has_chat_template(self) -> bool:
        """Whether `encode_chat` works."""
        return self._template is not None

    @functools.cached_property
    def eos(self) -> tuple[int, ...]:
        """The ids that end a text, or the assistant's turn. A model's config may omit some."""
        return tuple(self._vocabulary.ids[text] for text in self._eos_texts)

    @functools.cached_property
    def _eos_texts(self) -> list[str]:
        texts = [self._named.get(role) for role in _ENDING_ROLES]
        if self._template is not None:
            texts.append(self._template.closing_token())
        return [text for text in dict.fromkeys(texts) if text and text in self._vocabulary.ids]

    @functools.cached_property
    def call_format(self) -> str | None:
        """The name of the chat template's format for tool calls, or None if it is not known."""
        return self._template and call_format_of(self._template)

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        """What each id adds in the middle of a text, in UTF-8; nothing if special or unknown."""
        return tuple(self._vocabulary.token_bytes())

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with the special tokens that go around it, unless it spells them."""
        ids = self._split(_as_text(text))
        before = [] if ids[: len(self._before)] == self._before else self._before
        after = [] if ids[len(ids) - len(self._after) :] == self._after else self._after
        return before + ids + after

    def decode(
        self, ids: AnyArray | Iterable[SupportsInt], *, skip_special_tokens: bool = True
    ) -> str:
        """The text of `ids`, less unknown ones. Part of a character is U+FFFD."""
        keep_special = not flag("skip_special_tokens", skip_special_tokens)
        return self._vocabulary.join(_as_ids(ids, 2**31), keep_special)

    def parse_reply(
        self,
        ids: AnyArray | Iterable[SupportsInt],
        *,
        prompt: AnyArray | Iterable[SupportsInt] = (),
        tools: Tools | None = None,
        call_format: str | None = None,
    ) -> JsonObject:
        """The assistant's message: its `content`, and any `reasoning_content` and `tool_calls`.

        If a call is cut short or malformed, the text of all calls stays in `content`.

        Args:
            ids: The tokens of one turn, with or without its EOS.
            prompt: The ids before them. They tell a thought that was cut short from an answer, if
                the chat template opens the thought itself.
            tools: Those that `encode_chat` was given. In a format that is not JSON, they give the
                arguments their types. With them, a format that is not known is an error.
            call_format: In place of the tokenizer's response template, or its `call_format`.
        """
        tokens = _as_ids(ids, 2**31)
        text, before = (self.decode(x, skip_special_tokens=False) for x in (tokens, prompt))
        own = None if call_format else self._response_template
        last = self.special_tokens.get(tokens[-1], "") if tokens and not own else ""
        return parse_reply(text, before, tools, call_format or self.call_format, own, last)

    def encode_chat(self, messages: Messages, **variables: JsonValue) -> list[int]:
        """The ids of a conversation, ready for the assistant's turn.

        Args:
            messages: Each has a `role`, and a `content` that is text or a list of parts.
            **variables: For the template, such as `tools` or `enable_thinking`. With
                `continue_final_message=True`, the last message is left open, to be continued.
        """
        return self._split(self._chat_template().render(messages, variables))

    def encode_turn(
        self,
        messages: Messages,
        *,
        after_eos: bool = True,
        system: str | None = None,
        **variables: JsonValue,
    ) -> list[int]:
        """The ids to append to the assistant's answer, as by `extend`, for new `messages`.

        They end ready for its next turn. The answer's own ids stay as they were drawn.

        Args:
            messages: Only the new ones. A tool's result has the role `tool`. If the template prints
                which tool it came from, it needs that tool's `name`, unless `tools` has only one.
            after_eos: Whether the answer ended with an EOS, which then stands for the token that
                closes its turn. If not, the ids begin by closing the turn.
            system: The system message that began the conversation. It is not encoded again, but
                may change later turns, as SmolLM3's `/no_think` does.
            **variables: Those that `encode_chat` was given.
        """
        turn = self._chat_template().render_next_turn(messages, system, variables, self._eos_texts)
        # Split after other text, since SentencePiece would put a space at the very start.
        lead, ids = self._split(ANSWER), self._split(ANSWER + turn.text)
        ids = ids[len(lead) :] if ids[: len(lead)] == lead else self._split(turn.text)
        closing = self._vocabulary.ids.get(turn.closing_token or "")
        return ids[ids.index(closing) + 1 :] if after_eos and closing in ids else ids

    def with_date(self, date: datetime) -> "PretrainedTokenizer":
        """A copy whose chat template takes `date` for today, so that its ids never change.

        The templates of Llama 3.2, SmolLM3 and gpt-oss print the date in the system message.
        """
        if not isinstance(date, datetime):
            raise TypeError(f"date must be a datetime; got {type(date).__name__}")
        dated = copy.copy(self)
        dated._template = self._template and replace(self._template, date=date)
        return dated

    def unknown_ids(self, vocab_size: IntLike) -> list[int]:
        """The ids below a model's `vocab_size` that stand for no token, such as its padding."""
        return sorted(set(range(vocab_size)).difference(self._vocabulary.ids.values()))

    def _chat_template(self) -> ChatTemplate:
        if self._template is None:
            raise ValueError(f"{self.name} has no chat template; use encode(text)")
        return self._template

    def _split(self, text: str) -> list[int]:
        text.encode()  # Names a lone surrogate, for which the libraries have no clear error.
        return self._vocabulary.split(text)

    def _end_ids(self, role: str, wanted: bool | None, ids: list[int]) -> list[int]:
        """The `ids` that the vocabulary puts on one side of a text, after the config has its say.

        `wanted` is the config's `add_bos_token` or `add_eos_token`, for the token of this `role`.
        """
        text = self._named.get(role)
        token = self._vocabulary.ids.get(text or "")
        if token is None:
            if text or (wanted and not ids):
                problem = f"needs the {role} {text!r}, which its vocabulary lacks"
                warnings.warn(f"the tokenizer of {self.name} {problem}", stacklevel=4)
        elif wanted and token not in ids:
            return [token, *ids]
        elif wanted is False and token in ids:
            return [each for each in ids if each != token]
        return ids


def load_tokenizer(
    name: PathLike, *, revision: str | None = None
) -> PretrainedTokenizer | ByteTokenizer:
    """The tokenizer that a checkpoint's files define. Never runs the checkpoint's code.

    Args:
        name: A folder, or a name on the Hugging Face Hub. All but byte-level checkpoints that
            `save_model` wrote need the `hf` extra.
        revision: A branch, tag or commit of a hub model.
    """
    source = CheckpointSource(name, revision)
    folder, files = source.folder, fetch_tokenizer_files(source)
    if not any(file.name in VOCABULARY_FILES for file in files):
        model = read_optional_json(folder / CONFIG_FILE)
        if model.get("model_type") == MODEL_TYPE and model.get("vocab_size") == 256:
            return ByteTokenizer()
        raise source.lacks("a tokenizer", f": expected one of {', '.join(VOCABULARY_FILES)}")
    try:
        config = read_tokenizer_config(folder)
        return PretrainedTokenizer(str(name), config, read_vocabulary(folder, config))
    except (ImportError, Warning):
        raise
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        reason = f"a file lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the tokenizer of {name}: {reason!s:.500}") from error


def fetch_tokenizer_files(source: CheckpointSource) -> list[Path]:
    """Fetches the files that define a checkpoint's tokenizer, and returns those that exist."""
    names = (TOKENIZER_FILE, *CONFIG_FILES)
    if not (source.fetch(names) / TOKENIZER_FILE).is_file():
        names += OLDER_FILES
        source.fetch(OLDER_FILES)
    return [source.folder / name for name in names if (source.folder / name).is_file()]


def _named_tokens(config: TokenizerConfig, vocabulary: TokenVocabulary) -> dict[str, str]:
    named = {role: token["content"] for role, token in config.named.items() if token}
    if config.class_name not in _GENERIC_CLASSES:
        for role, usual in _USUAL_TOKENS.items():
            present = [text for text in usual if text in vocabulary.special.values()]
            if present and role not in config.named:
                named[role] = present[0]
    return named


def _as_text(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string; got {type(text).__name__}")
    return text


def _as_ids(ids: AnyArray | Iterable[SupportsInt], limit: int) -> list[int]:
    tokens = [int(token) for token in (ids.tolist() if isinstance(ids, AnyArray) else ids)]
    for token in tokens:
        if not 0 <= token < limit:
            raise ValueError(f"ids must be from 0 to {limit - 1}; got {token}")
    return tokens
