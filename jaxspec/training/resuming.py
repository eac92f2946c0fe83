"""Stores a run as it goes, so that it can go on after an interruption."""

import hashlib
import json
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    check_format_version,
    read_json,
    reading_config,
)
from jaxspec.checkpoints.head_files import checksum, stated_checksum
from jaxspec.checkpoints.weights import named_weights
from jaxspec.checkpoints.writing import Layout, write_checkpoint
from jaxspec.core.types import JsonObject, PyTree

FORMAT_VERSION = 1
_KIND = "jaxspec-training"
_LAYOUT = Layout("training", stated_checksum)


def fingerprint(*parts: object) -> str:
    """Tells one run from another, by the text of its settings and the bytes of its arrays."""
    texts = [each.tobytes().hex() if isinstance(each, np.ndarray) else str(each) for each in parts]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


def store(folder: Path, run: str, step: int, state: PyTree) -> None:
    def describe(file: Path) -> JsonObject:
        header = {"model_type": _KIND, "format_version": FORMAT_VERSION}
        return header | {"sha256": checksum(file), "run": run, "step": step}

    tensors = {name: np.array(leaf, order="C") for name, leaf in named_weights(state).items()}
    write_checkpoint(folder, _LAYOUT, tensors, describe)


def restore(folder: Path, run: str, first: PyTree) -> tuple[int, PyTree]:
    """The steps done and the state after them; 0 and `first`, if `folder` holds nothing."""
    if not (folder / CONFIG_FILE).exists():
        return 0, first
    config = read_json(folder / CONFIG_FILE)
    if config.get("model_type") != _KIND:
        raise FileExistsError(f"{folder} holds a checkpoint of no run; choose another folder")
    with reading_config(folder):
        check_format_version(config["format_version"], FORMAT_VERSION)
        path, step = folder / _LAYOUT.own_name(config), int(config["step"])
    if config.get("run") != run:
        raise ValueError(
            f"{folder} holds a run with another target, text or settings; "
            "repeat those, or choose another folder"
        )
    if not path.is_file() or checksum(path) != config["sha256"]:
        raise ValueError(f"{path} is missing or damaged; remove {folder} to start again")
    tensors = load_file(path)
    leaves = [tensors[name] for name in named_weights(first)]
    return step, jax.tree.unflatten(jax.tree.structure(first), leaves)
