"""jaxspec's own checkpoints: safetensors beside a versioned JSON config."""

import dataclasses
import hashlib
import json
from pathlib import Path

from jax.typing import DTypeLike

from jaxspec.core.types import PathLike
from jaxspec.models.checkpoints.checkpoint import (
    CONFIG_FILE,
    INDEX_FILE,
    MODEL_TYPE,
    WEIGHTS_FILE,
    JsonObject,
    check_format_version,
    read_json,
)
from jaxspec.models.checkpoints.weights import as_dtype, cast, named_weights
from jaxspec.models.checkpoints.writing import Layout, write_checkpoint
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.transformer import Transformer

FORMAT_VERSION = 1
_LAYOUT = Layout(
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
    config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION}
    config |= dataclasses.asdict(model.config)
    if not model.config.fixed_context:  # The first release refuses a key that it does not know.
        del config["fixed_context"]
    write_checkpoint(folder, _LAYOUT, tensors, lambda _: config)


def check_replaceable(folder: Path) -> None:
    """Raises if saving into `folder` would destroy something that `save_model` did not write."""
    if not any((folder / file).exists() for file in (CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE)):
        return
    config = folder / CONFIG_FILE
    if not config.is_file() or read_json(config).get("model_type") != MODEL_TYPE:
        raise FileExistsError(
            f"{folder} holds a checkpoint that save_model did not write; choose another folder"
        )


def from_saved(stated: JsonObject) -> TransformerConfig:
    """The config in a `config.json` that `save_model` wrote."""
    fields = {key: value for key, value in stated.items() if key != "model_type"}
    check_format_version(fields.pop("format_version", None), FORMAT_VERSION)
    return TransformerConfig(**fields)


def saved_weight_files(stated: JsonObject, folder: Path) -> tuple[str, ...]:
    """The files to look for. A save that was killed at its last step left the weights unmoved."""
    unmoved = _LAYOUT.own_name(stated)
    return (unmoved,) if (folder / unmoved).is_file() else (WEIGHTS_FILE, INDEX_FILE)
