"""What a checkpoint says about its tokenizer, beside the vocabulary."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from jaxspec.checkpoints.checkpoint import read_json
from jaxspec.core.types import JsonObject, JsonValue

_CONFIG, _NAMES, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_TEMPLATE_FILES = {
    _TEMPLATE: "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
CONFIG_FILES = (_CONFIG, _NAMES, _ADDED, *_TEMPLATE_FILES)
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
        chat_templates: Those named `default` and `tool_use`, where present.
        legacy: Whether SentencePiece puts a space after each special token.
    """

    class_name: str | None
    named: dict[str, JsonObject | None]
    unnamed: list[JsonObject]
    added: dict[int, JsonObject]
    chat_templates: dict[str, str]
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
        chat_templates=_chat_templates(folder, config),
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


def _chat_templates(folder: Path, config: JsonObject) -> dict[str, str]:
    """As in transformers, `chat_template.jinja` replaces all the templates in the config."""
    stated = None if (folder / _TEMPLATE).is_file() else config.get("chat_template")
    if isinstance(stated, list):
        stated = {each["name"]: each["template"] for each in stated}
    by_name = dict(stated) if isinstance(stated, dict) else {"default": stated}
    for file, name in _TEMPLATE_FILES.items():
        if (folder / file).is_file():
            by_name[name] = (folder / file).read_text(encoding="utf-8-sig")
            if not by_name[name]:
                warnings.warn(f"{folder / file} is empty, so it is not used", stacklevel=4)
    return {
        name: source
        for name in _TEMPLATE_FILES.values()
        if (source := _field({"chat_template": by_name.get(name)}, "chat_template", str))
    }
