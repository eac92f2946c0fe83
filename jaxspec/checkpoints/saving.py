"""jaxspec's own checkpoints: safetensors beside a versioned JSON config."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    INDEX_FILE,
    MODEL_TYPE,
    WEIGHTS_FILE,
    check_format_version,
    read_json,
)
from jaxspec.checkpoints.settings import Settings
from jaxspec.checkpoints.weights import as_dtype, cast, named_weights
from jaxspec.checkpoints.writing import Layout, write_checkpoint
from jaxspec.core.types import JsonObject, JsonValue, PathLike
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig, ExpertsConfig
from jaxspec.models.network.transformer import Transformer

FORMAT_VERSION = 2
_FIELDS = {field.name: field.default for field in dataclasses.fields(TransformerConfig)}
_FIRST_RELEASE = list(_FIELDS)[: list(_FIELDS).index("fixed_context")]
_PARTS = {"attention": AttentionConfig, "delta_net": DeltaNetConfig, "experts": ExpertsConfig}
MODEL_LAYOUT = Layout(
    "model",
    lambda config: hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest(),
    final_name=WEIGHTS_FILE,
)


def save_model(model: Transformer, folder: PathLike, *, dtype: DTypeLike | None = None) -> None:
    """Writes a `Transformer` where `load_model` can read it.

    An earlier checkpoint of `save_model` is replaced whole, or stays whole if the save fails. Any
    other checkpoint is refused.

    Args:
        model: The model.
        folder: Created if need be.
        dtype: What to store the weights as; their own dtype if None.
    """
    if not isinstance(model, Transformer):
        raise TypeError(f"model must be a Transformer; got {type(model).__name__}")
    stored = as_dtype(model.dtype if dtype is None else dtype)
    folder = Path(folder).expanduser().resolve()
    check_replaceable(folder)
    tensors = {name: cast(name, weight, stored) for name, weight in named_weights(model).items()}
    write_checkpoint(folder, MODEL_LAYOUT, tensors, lambda _: _to_saved(model.config))


def check_replaceable(folder: Path) -> None:
    """Raises if saving into `folder` would destroy something that `save_model` did not write."""
    refuse_others(folder, "save_model", lambda stated: stated.get("model_type") == MODEL_TYPE)


def refuse_others(folder: Path, writer: str, is_own: Callable[[JsonObject], bool]) -> None:
    """Raises if `folder` holds a checkpoint, unless its config is the `writer`'s own."""
    if not any((folder / file).exists() for file in (CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE)):
        return
    config = folder / CONFIG_FILE
    if not config.is_file() or not is_own(read_json(config)):
        raise FileExistsError(
            f"{folder} holds a checkpoint that {writer} did not write; choose another folder"
        )


def from_saved(stated: JsonObject) -> TransformerConfig:
    """The config in a `config.json` that `save_model` wrote."""
    fields = {key: value for key, value in stated.items() if key != "model_type"}
    check_format_version(fields.pop("format_version", None), FORMAT_VERSION)
    for key in ("mixers", "mlps"):
        if fields.get(key) is not None:
            fields[key] = [_part_from_saved(part) for part in fields[key]]
    return TransformerConfig(**fields)


def saved_weight_files(stated: JsonObject, folder: Path) -> tuple[str, ...]:
    """The files to look for. A save that was killed at its last step left the weights unmoved."""
    unmoved = MODEL_LAYOUT.own_name(stated)
    return (unmoved,) if (folder / unmoved).is_file() else (WEIGHTS_FILE, INDEX_FILE)


def _to_saved(config: TransformerConfig) -> JsonObject:
    """A model that needs nothing of version 2 is written as version 1, for earlier releases."""
    fields = {name: getattr(config, name) for name in _FIELDS}
    later = {k: v for k, v in fields.items() if k not in _FIRST_RELEASE and v != _FIELDS[k]}
    for key in {"mixers", "mlps"} & set(later):
        later[key] = [_part_to_saved(part) for part in later[key]]
    is_new = set(later) - {"fixed_context"} or 0 in (config.rope_scaling or ())
    header = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION if is_new else 1}
    return header | {name: fields[name] for name in _FIRST_RELEASE} | later


def _part_to_saved(part: object) -> JsonValue:
    kinds = [kind for kind, cls in _PARTS.items() if isinstance(part, cls)]
    return {"kind": kinds[0]} | vars(part) if kinds else part


def _part_from_saved(part: JsonValue) -> object:
    if not isinstance(part, dict):
        return part
    kind = Settings(part, []).choice("kind", _PARTS)
    return _PARTS[kind](**{key: value for key, value in part.items() if key != "kind"})
