"""jaxspec's own checkpoints: safetensors beside a versioned JSON config."""

import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from jaxspec.models.checkpoint import (
    CONFIG_FILE,
    INDEX_FILE,
    MODEL_TYPE,
    WEIGHTS_FILE,
    check_format_version,
    read_json,
)
from jaxspec.models.config import TransformerConfig
from jaxspec.models.transformer import Transformer
from jaxspec.models.weights import as_dtype, cast, named_weights

FORMAT_VERSION = 1


def save_model(model: Any, folder: str | os.PathLike[str], *, dtype: Any = None) -> None:
    """Writes a `Transformer` where `load_model` can read it.

    Nothing in `folder` changes until the new files are complete. An earlier checkpoint of
    `save_model` is replaced; any other checkpoint is refused.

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
    header = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION}
    config = json.dumps(header | dataclasses.asdict(model.config), indent=2, default=int)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        staged = Path(scratch)
        (staged / CONFIG_FILE).write_text(config + "\n")
        save_file(tensors, staged / WEIGHTS_FILE)
        shutil.copymode(staged / CONFIG_FILE, staged / WEIGHTS_FILE)  # Else only we can read it.
        for file in (CONFIG_FILE, WEIGHTS_FILE):
            os.replace(staged / file, folder / file)


def check_replaceable(folder: Path) -> None:
    """Raises if saving into `folder` would destroy something that `save_model` did not write."""
    if not any((folder / file).exists() for file in (CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE)):
        return
    config = folder / CONFIG_FILE
    if not config.is_file() or read_json(config).get("model_type") != MODEL_TYPE:
        raise FileExistsError(
            f"{folder} holds a checkpoint that save_model did not write; choose another folder"
        )


def from_saved(stated: dict[str, Any]) -> TransformerConfig:
    """The config in a `config.json` that `save_model` wrote."""
    fields = {key: value for key, value in stated.items() if key != "model_type"}
    check_format_version(fields.pop("format_version", None), FORMAT_VERSION)
    return TransformerConfig(**fields)
