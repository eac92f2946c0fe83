"""jaxspec's own checkpoints: safetensors beside a versioned JSON config."""

import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxspec.core.checks import static_int
from jaxspec.models.checkpoint import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, read_json
from jaxspec.models.config import TransformerConfig
from jaxspec.models.transformer import Transformer

MODEL_TYPE = "jaxspec"
FORMAT_VERSION = 1
_DTYPES = ("float32", "bfloat16", "float16")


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
    version = static_int("format_version", fields.pop("format_version", None), 1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"format_version is {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade jaxspec-decoding"
        )
    return TransformerConfig(**fields)


def named_weights(model: Any) -> dict[str, Any]:
    """The leaves of an NNX module, in order, by names such as `layers.0.mlp.up.weight`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): weight
        for path, weight in jax.tree.leaves_with_path(model)
    }


def as_dtype(dtype: Any) -> np.dtype:
    """One of the dtypes that weights may have."""
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = None
    if dtype is None or name not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}")
    return jnp.dtype(dtype)


def cast(name: str, weight: Any, dtype: np.dtype) -> np.ndarray:
    """A weight as a contiguous host array of `dtype`, unless it would overflow."""
    source = np.asarray(weight)
    with np.errstate(over="ignore"):
        result = source.astype(dtype, order="C", copy=False)
    if dtype == np.float16 and (np.isinf(result) & ~np.isinf(source)).any():
        raise ValueError(f"dtype float16 cannot hold the values of {name}; use bfloat16 or float32")
    return result
