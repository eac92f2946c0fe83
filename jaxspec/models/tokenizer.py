"""Text to ids and back, and chat templates."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from jaxspec.models.checkpoint import (
    CONFIG_FILE,
    MODEL_TYPE,
    find_checkpoint,
    import_extra,
    read_json,
)

_TOKENIZER_FILES = ("*.json", "merges.txt", "tokenizer.model", "chat_template.jinja")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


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

    def decode(self, ids: Iterable[Any]) -> str:
        """The text of `ids`, less special tokens. Part of a character comes out as U+FFFD."""
        ...

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of `{"role": ..., "content": ...}` messages, ready for the assistant's turn."""
        ...


@dataclass(frozen=True)
class ByteTokenizer:
    """UTF-8 bytes as ids 0 to 255: the toy pair's tokenizer."""

    @property
    def has_chat_template(self) -> bool:
        """False: bytes have no special tokens to mark turns with."""
        return False

    def encode(self, text: Any) -> list[int]:
        """The UTF-8 bytes of `text`."""
        return list(_as_text(text).encode(errors="surrogateescape"))

    def decode(self, ids: Iterable[Any]) -> str:
        """The text that the bytes spell."""
        return bytes(_as_ids(ids, 256)).decode(errors="replace")

    def encode_chat(self, messages: Any) -> list[int]:
        """Raises, as there is no chat template."""
        raise ValueError("a ByteTokenizer has no chat template; use encode(text)")


@dataclass(frozen=True)
class _PretrainedTokenizer:
    name: str
    backend: Any

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    def encode(self, text: Any) -> list[int]:
        return self.backend.encode(_as_text(text), verbose=False)

    def decode(self, ids: Iterable[Any]) -> str:
        # No upper bound: a model may emit padding ids that the tokenizer lacks, and skips.
        return self.backend.decode(
            _as_ids(ids, 2**31), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def encode_chat(self, messages: Any) -> list[int]:
        if not self.has_chat_template:
            raise ValueError(f"{self.name} has no chat template; use encode(text)")
        if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
            raise ValueError(
                f'messages must be a list of {{"role": ..., "content": ...}}; got {messages!r:.80}'
            )
        text = self.backend.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False
        )
        return self.backend.encode(text, add_special_tokens=False, verbose=False)


def load_tokenizer(name: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a checkpoint. Never runs the checkpoint's code.

    Args:
        name: A folder, or a name on the Hugging Face Hub. All but byte-level checkpoints that
            `save_model` wrote need the `hf` extra.
        revision: A branch, tag or commit of a hub model.
    """
    folder = find_checkpoint(name, revision, _TOKENIZER_FILES)
    if not any((folder / file).is_file() for file in _VOCABULARY_FILES):
        config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
        if config.get("model_type") == MODEL_TYPE and config.get("vocab_size") == 256:
            return ByteTokenizer()
        raise FileNotFoundError(
            f"{name} has no tokenizer: expected one of {', '.join(_VOCABULARY_FILES)}"
        )
    # transformers otherwise announces on import that PyTorch, which is not needed, is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    transformers = import_extra("transformers", f"the tokenizer of {name}")
    try:
        backend = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise ValueError(f"cannot load the tokenizer of {name}: {error}") from error
    return _PretrainedTokenizer(str(name), backend)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message and "content" in message


def _as_text(text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string; got {type(text).__name__}")
    return text


def _as_ids(ids: Any, limit: int) -> list[int]:
    tokens = ids.tolist() if hasattr(ids, "tolist") else [int(token) for token in ids]
    for token in tokens:
        if not 0 <= token < limit:
            raise ValueError(f"ids must be from 0 to {limit - 1}; got {token}")
    return tokens
