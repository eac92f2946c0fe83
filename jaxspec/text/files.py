"""Reads a tokenizer's files: its config, and then its vocabulary.

The vocabulary is in `tokenizer.json`, `tokenizer.model`, or `vocab.json` and its merges.
transformers rebuilds a `tokenizer.json` after the class that the config names, and converts a
`tokenizer.model`, both differently from one version to the next. So it reads neither here.
"""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from jaxspec.checkpoints.checkpoint import CONFIG_FILE, read_json, read_optional_json
from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.text.chat import import_transformers
from jaxspec.text.vocabulary import SentencePieceVocabulary, TokenVocabulary

_CONFIG, _NAMES, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_TEMPLATE_FILES = {
    _TEMPLATE: "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
CONFIG_FILES = (_CONFIG, _NAMES, _ADDED, *_TEMPLATE_FILES)
TOKENIZER_FILE = "tokenizer.json"
_SENTENCEPIECE, _VOCAB, _MERGES = "tokenizer.model", "vocab.json", "merges.txt"
VOCABULARY_FILES = (TOKENIZER_FILE, _VOCAB, _SENTENCEPIECE)
OLDER_FILES = (_SENTENCEPIECE, _VOCAB, _MERGES, CONFIG_FILE)
"""The files that matter only without a `tokenizer.json`."""

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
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
        response_template: How transformers parses a reply.
        legacy: Whether SentencePiece puts a space after each special token.
    """

    class_name: str | None
    named: dict[str, JsonObject | None]
    unnamed: list[JsonObject]
    added: dict[int, JsonObject]
    chat_templates: dict[str, str]
    response_template: JsonObject | None
    add_bos_token: bool | None
    add_eos_token: bool | None
    add_prefix_space: bool | None
    legacy: bool | None
    split_special_tokens: bool | None


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    config, names, ids = (read_optional_json(folder / file) for file in (_CONFIG, _NAMES, _ADDED))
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
        response_template=_field(config, "response_template", dict),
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


def read_vocabulary(folder: Path, config: TokenizerConfig) -> TokenVocabulary:
    """The vocabulary in the newest format that `folder` has, with the config's tokens."""
    stated = [(index, token["content"]) for index, token in config.added.items()]
    has_json = (folder / TOKENIZER_FILE).is_file()
    if not has_json and (folder / _SENTENCEPIECE).is_file():
        vocabulary = _from_sentencepiece(folder / _SENTENCEPIECE, config)
    else:
        spec = read_json(folder / TOKENIZER_FILE) if has_json else _from_merges(folder, config)
        stated += [(token["id"], token["content"]) for token in spec.get("added_tokens") or ()]
        split = bool(config.split_special_tokens)
        vocabulary = TokenVocabulary(_with_added_tokens(spec, config), split_special_tokens=split)
    if lost := [(text, index) for index, text in stated if vocabulary.ids.get(text) != index]:
        warnings.warn(
            f"the tokenizer in {folder} adds {lost[0][0]!r} with the id {lost[0][1]}, but its "
            "vocabulary says otherwise, and is followed",
            stacklevel=3,
        )
    return vocabulary


def _with_added_tokens(spec: JsonObject, config: TokenizerConfig) -> JsonObject:
    """`spec`, with the tokens that only the config adds or calls special."""
    if not isinstance(spec.get("model"), dict) or "vocab" not in spec["model"]:
        raise ValueError(f'{TOKENIZER_FILE} must have a "model" with a "vocab"')
    vocab = spec["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {text: i for i, (text, _) in enumerate(vocab)}
    added = {token["content"]: token for token in spec.get("added_tokens") or ()}
    taken = set(ids.values())
    # `tokenizers` numbers added tokens itself, closing any gap, unless the model has them too.
    for index, token in [*((each["id"], each) for each in added.values()), *config.added.items()]:
        text = token["content"]
        if text not in ids and index not in taken:
            ids[text] = index
            taken.add(index)
        if ids.get(text) == index:
            added[text] = added.get(text, {}) | token
    for token in [*filter(None, config.named.values()), *config.unnamed]:
        if (text := token["content"]) in ids:
            added[text] = token | added.get(text, {}) | {"special": True}

    tokens = [
        dict.fromkeys(_FLAGS, False)
        | {"normalized": not token.get("special"), "id": ids[text], "content": text}
        | {flag: token[flag] for flag in _FLAGS if flag in token}
        for text, token in added.items()
        if text in ids
    ]
    return spec | {"added_tokens": sorted(tokens, key=lambda token: token["id"])}


def _from_sentencepiece(path: Path, config: TokenizerConfig) -> TokenVocabulary:
    schema = import_extra("sentencepiece.sentencepiece_model_pb2", path.name)
    model = schema.ModelProto.FromString(path.read_bytes())
    if not model.pieces:
        raise ValueError(f"{path.name} must be a SentencePiece model; got one with no pieces")
    adds_space = model.normalizer_spec.add_dummy_prefix and config.add_prefix_space is not False
    model.normalizer_spec.add_dummy_prefix = False
    bare = model.SerializeToString()
    model.normalizer_spec.add_dummy_prefix = adds_space

    # Fine-tunes give spare pieces new names, in the config alone.
    names = {index: token["content"] for index, token in config.added.items()}
    texts = [names.get(index, piece.piece) for index, piece in enumerate(model.pieces)]
    special = (model.SentencePiece.CONTROL, model.SentencePiece.UNKNOWN)
    decoders = [
        {"type": "Replace", "pattern": {"String": "\N{LOWER ONE EIGHTH BLOCK}"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(adds_space), "stop": 0},
    ]
    spec = {
        "model": {
            "type": "WordLevel",
            "vocab": {text: index for index, text in enumerate(texts)},
            "unk_token": texts[model.trainer_spec.unk_id],
        },
        "added_tokens": [
            {"id": index, "content": texts[index], "special": True}
            for index, piece in enumerate(model.pieces)
            if piece.type in special
        ],
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    return SentencePieceVocabulary(
        _with_added_tokens(spec, config),
        model.SerializeToString(),
        bare,
        space_after_added=bool(config.legacy),
    )


def _from_merges(folder: Path, config: TokenizerConfig) -> JsonObject:
    """A `tokenizer.json` for `vocab.json` and its merges. transformers' class splits the words."""
    model = read_optional_json(folder / CONFIG_FILE)
    usual = "Qwen2Tokenizer" if "qwen" in str(model.get("model_type")) else "GPT2Tokenizer"
    transformers, name = import_transformers(_VOCAB), config.class_name or usual
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedTokenizerFast)):
        raise ValueError(
            f"with no {TOKENIZER_FILE}, tokenizer_class must be one of transformers' own, such as "
            f"{usual}; got {name}"
        )
    vocab = read_json(folder / _VOCAB)
    lines = (folder / _MERGES).read_text(encoding="utf-8-sig").split("\n")
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    built = kind(vocab=vocab, merges=merges, add_prefix_space=bool(config.add_prefix_space))
    spec = json.loads(built.backend_tokenizer.to_str())
    # The class brings special tokens of its own, which this checkpoint may lack.
    spec["added_tokens"] = [each for each in spec["added_tokens"] if each["content"] in vocab]
    return spec
