"""Stores draft heads: safetensors named by their checksum, beside a versioned JSON config."""

import dataclasses
import hashlib
import re
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    HEAD_TYPES,
    CheckpointSource,
    check_format_version,
    read_json,
    reading_config,
)
from jaxspec.checkpoints.saving import DRAFTER_SECTION, check_replaceable
from jaxspec.checkpoints.settings import ConfigReader, warnings_about
from jaxspec.checkpoints.tensors import Tensors
from jaxspec.checkpoints.weights import as_dtype, cast, fill_weights, named_weights
from jaxspec.checkpoints.writing import FileLayout, write_checkpoint
from jaxspec.core.model import Model
from jaxspec.core.protocols import check_protocol
from jaxspec.core.types import JsonObject, PathLike
from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
from jaxspec.models.drafting.target_profile import TargetProfile

FORMAT_VERSION = 1
# Each `model_type`, its class, and the arguments that give it its shape.
_KINDS: dict[str, tuple[type[MedusaHeads | RecurrentHead], tuple[str, ...]]] = {
    HEAD_TYPES[0]: (MedusaHeads, ("num_heads", "mlp_width")),
    HEAD_TYPES[1]: (RecurrentHead, ("num_layers", "mlp_width")),
}


def stated_checksum(config: JsonObject) -> str:
    """The checksum that a config states for its weights."""
    stated = config.get("sha256")
    if not (isinstance(stated, str) and re.fullmatch("[0-9a-f]{64}", stated)):
        raise ValueError(f"sha256 must be 64 hexadecimal digits; got {stated!r:.80}")
    return stated


_LAYOUT = FileLayout("heads", stated_checksum)


def save_heads(
    heads: MedusaHeads | RecurrentHead, folder: PathLike, *, dtype: DTypeLike = "float32"
) -> None:
    """Writes `MedusaHeads` or a `RecurrentHead` where `load_heads` can read them.

    Earlier heads in `folder` stay readable until the new ones are complete, and are then replaced.
    A folder that holds a model is refused.

    Args:
        heads: The heads.
        folder: Created if need be.
        dtype: What to store the weights as. They are float32 again once loaded.
    """
    write_heads(heads, folder, dtype, {})


def write_heads(
    heads: MedusaHeads | RecurrentHead, folder: PathLike, dtype: DTypeLike, extra: JsonObject
) -> None:
    """`save_heads`, with `extra` keys in the config."""
    kind = next((kind for kind, (cls, _) in _KINDS.items() if isinstance(heads, cls)), None)
    if kind is None:
        raise TypeError(f"heads must be MedusaHeads or a RecurrentHead; got {type(heads).__name__}")
    dtype, folder = as_dtype(dtype), Path(folder).expanduser()
    check_replaceable(folder, "save_heads")
    tensors = {name: cast(name, weight, dtype) for name, weight in named_weights(heads).items()}

    def describe(weights: Path) -> JsonObject:
        return {
            "model_type": kind,
            "format_version": FORMAT_VERSION,
            "sha256": checksum(weights),
            **{name: getattr(heads, name) for name in _KINDS[kind][1]},
            "target": dataclasses.asdict(heads.profile),
            **extra,
        }

    write_checkpoint(folder, _LAYOUT, tensors, describe)


def load_heads(
    name: PathLike, target: Model, *, revision: str | None = None
) -> MedusaHeads | RecurrentHead:
    """The `MedusaHeads` or `RecurrentHead` that `save_heads` wrote.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `hf` extra.
        target: The model that they were made for, in any dtype, or a fine-tuned copy of it.
        revision: A branch, tag or commit on the hub.
    """
    check_protocol("target", target, Model)
    source = CheckpointSource(name, revision)
    config = read_json(source.folder / CONFIG_FILE)
    with warnings_about(name) as warnings, reading_config(name):
        skeleton, file = _skeleton(ConfigReader(config, warnings)), _LAYOUT.own_name(config)
    skeleton.profile.check(f"the heads in {name}", target)
    path = source.fetch([file]) / file
    if not path.is_file():
        raise source.lacks(f"{file}, which its {CONFIG_FILE} names")
    if checksum(path) != config["sha256"]:
        raise ValueError(f"{path} is damaged or partial: its checksum is not that in {CONFIG_FILE}")
    tensors = Tensors(str(name), [path])
    try:
        heads = fill_weights(
            skeleton, lambda key, leaf: tensors.read(key, leaf.shape).astype(np.float32)
        )
        tensors.check_all_read()
    except ValueError as error:
        raise ValueError(
            f"the sizes in the config are not those of {path.name}: {error}"
        ) from error
    return jax.device_put(heads)


def _skeleton(settings: ConfigReader) -> MedusaHeads | RecurrentHead:
    """The heads that a config describes, with shapes in place of weights."""
    cls, sizes = _KINDS[settings.choice("model_type", _KINDS)]
    check_format_version(settings.get("format_version"), FORMAT_VERSION)
    profile = TargetProfile(**settings.stated["target"])
    arguments = {name: settings.size(name) for name in sizes}
    for key in ("target", "sha256", DRAFTER_SECTION):
        settings.get(key)
    settings.report_unread()
    return jax.eval_shape(lambda: cls(profile, **arguments, rngs=nnx.Rngs(0)))


def checksum(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
