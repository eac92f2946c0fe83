"""What a checkpoint says about its tokenizer, beside the vocabulary."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from jaxspec.checkpoints.checkpoint import read_json
from jaxspec.core.types import JsonObject, JsonValue

_CONFIG, _NAMES, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
CONFIG_FILES = (_CONFIG, _NAMES, _ADDED, _TEMPLATE)
_ROLES = ("bos_token", "eos_token", "unk_token")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class TokenizerConfig:
    """`tokenizer_config.json` and the files beside it. None stands for what they leave unsaid.

    Attributes:
        class_name: The class that transformers would use, less a final "Fast".
        named: Special tokens by role, such as `eos_token`. A role that is None has no token.
        unnamed: Special tokens with no role.
        added: Tokens outside the vocabulary proper, by id, in the form of `tokenizer.json`.
        legacy: Whether SentencePiece puts a space after each special token.
    """

    class_name: str | None
    named: dict[str, JsonObject | None]
    unnamed: list[JsonObject]
    added: dict[int, JsonObject]
    chat_template: str | None
    tool_template: str | None
    add_bos_token: bool | None
    add_eos_token: bool | None
    add_prefix_space: bool | None
    legacy: bool | None
    split_special_tokens: bool | None


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    config, names, ids = (
        read_json(folder / file) if (folder / file).is_file() else {}
        for file in (_CONFIG, _NAMES, _ADDED)
    )
    # As in transformers, the older file has the last word only beside an older config.
    config = names | config if "added_tokens_decoder" in config else config | names
    listed = _field(config, "added_tokens_decoder", dict) or {}
    added = {int(index): _token(_ADDED, text) for text, index in ids.items()}
    added |= {int(index): _token("added_tokens_decoder", each) for index, each in listed.items()}

    named = {
        key: value
        for key, value in config.items()
        if key in _ROLES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    unnamed = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), dict):
            named |= config[key]
        else:
            unnamed += [_token(key, each) for each in _field(config, key, list) or ()]
    class_name = _field(config, "tokenizer_class", str)
    return TokenizerConfig(
        class_name=class_name and class_name.removesuffix("Fast"),
        named={role: _token(role, value) if value else None for role, value in named.items()},
        unnamed=unnamed,
        added=added,
        chat_template=_chat_template(folder, config),
        tool_template=_named_template(config, "tool_use"),
        add_bos_token=_field(config, "add_bos_token", bool),
        add_eos_token=_field(config, "add_eos_token", bool),
        add_prefix_space=_field(config, "add_prefix_space", bool),
        legacy=_field(config, "legacy", bool),
        split_special_tokens=_field(config, "split_special_tokens", bool),
    )


def _field(config: JsonObject, key: str, kind: type[_Value]) -> _Value | None:
    value = config.get(key)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{key} must be a {kind.__name__} or null; got {value!r:.80}")
    return value


def _token(key: str, value: JsonValue) -> JsonObject:
    token = {"content": value} if isinstance(value, str) else value
    if not (isinstance(token, dict) and isinstance(token.get("content"), str)):
        raise ValueError(f'{key} must give a token as text, or as its "content"; got {value!r:.80}')
    return token


def _chat_template(folder: Path, config: JsonObject) -> str | None:
    if (folder / _TEMPLATE).is_file():
        return (folder / _TEMPLATE).read_text(encoding="utf-8-sig")
    return _named_template(config, "default")


def _named_template(config: JsonObject, name: str) -> str | None:
    templates = config.get("chat_template")
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    if not isinstance(templates, dict):
        templates = {"default": templates}
    return _field({"chat_template": templates.get(name)}, "chat_template", str)
