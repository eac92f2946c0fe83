"""The steps from a name to a checkpoint's weights: find it, read its config, open its files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    MODEL_TYPE,
    WEIGHTS_FILE,
    find_checkpoint,
    read_json,
    reading_config,
)
from jaxspec.checkpoints.hf_config import TextModel, from_transformers
from jaxspec.checkpoints.hf_files import find_tensors, weight_files
from jaxspec.checkpoints.hf_names import BareNames
from jaxspec.checkpoints.hf_weights import Weights
from jaxspec.checkpoints.lora import ADAPTER_FILE, Adapter, adapter_files, base_of
from jaxspec.checkpoints.quantised import OpenTensors, tensor_reader
from jaxspec.checkpoints.saving import from_saved, saved_weight_files
from jaxspec.checkpoints.settings import Settings
from jaxspec.checkpoints.tensors import Tensors
from jaxspec.core.types import JsonObject, PathLike
from jaxspec.models.network.config import TransformerConfig

_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


class Source:
    """A folder or a hub repository. `folder` holds its small files from the start."""

    def __init__(self, name: PathLike, revision: str | None, progress: bool | None) -> None:
        self.name, self._revision, self._progress = name, revision, progress
        self.folder = find_checkpoint(name, revision, (CONFIG_FILE, GENERATION_FILE, ADAPTER_FILE))

    def fetch(self, patterns: list[str]) -> Path:
        """A folder that has the files that match."""
        # With the config, as the hub's client complains when nothing matches.
        return find_checkpoint(self.name, self._revision, [CONFIG_FILE, *patterns], self._progress)

    def is_adapter(self) -> bool:
        """Whether it holds an adapter and no model."""
        if not (self.folder / ADAPTER_FILE).is_file():
            return False
        if not (self.folder / CONFIG_FILE).is_file():
            return True
        return not any((self.fetch([file]) / file).is_file() for file in (WEIGHTS_FILE, INDEX_FILE))


class Description(NamedTuple):
    """What `config.json` says. `text_model` is None if `save_model` wrote it."""

    stated: JsonObject
    config: TransformerConfig
    files: tuple[str, ...]
    reader: OpenTensors = Tensors
    text_model: TextModel | None = None


@dataclass(frozen=True)
class _SavedWeights:
    config: TransformerConfig
    tensors: Tensors

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return self.tensors.read(name, shape)

    def check_all_read(self) -> None:
        self.tensors.check_all_read()


def locate(
    name: PathLike,
    revision: str | None,
    adapter: PathLike | None,
    progress: bool | None,
    doubts: list[str],
) -> tuple[Source, Adapter | None]:
    """Where the model is, and the adapter to merge into it."""
    source = Source(name, revision, progress)
    if source.is_adapter():
        if adapter is not None:
            raise ValueError(f"name must be a model if adapter is given; {name} is an adapter too")
        lora = Adapter(name, revision, progress)
        return Source(*base_of(name, source.folder), progress), lora
    if adapter is not None:
        return source, Adapter(adapter, None, progress)
    if files := adapter_files(source.folder):
        doubts.append(
            f"its PEFT adapter ({files}) is not applied, as the weights beside it may include it; "
            f"if they do not, pass adapter={str(name)!r}"
        )
    return source, None


def describe(source: Source, context_length: int | None, doubts: list[str]) -> Description:
    """Reads the model's config. `context_length` is the one that the user asked for."""
    folder = source.folder
    stated = read_json(folder / CONFIG_FILE)
    kind = stated.get("model_type")
    if isinstance(kind, str) and kind.startswith(f"{MODEL_TYPE}-"):
        raise ValueError(
            f"{source.name} holds draft heads, not a model: use load_heads, or --heads"
        )
    generation = read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).is_file() else {}
    with reading_config(source.name):
        if kind == MODEL_TYPE:
            return Description(stated, from_saved(stated), saved_weight_files(stated, folder))
        settings = Settings(stated, doubts)
        files, reader = weight_files(settings), tensor_reader(settings)
        model = from_transformers(settings, generation, context_length)
        return Description(stated, model.config, files, reader, model)


def open_weights(
    source: Source, description: Description, adapter: Adapter | None, doubts: list[str]
) -> Weights | _SavedWeights:
    """Fetches the weights, which can then be read one at a time."""
    stated, config, files, reader, text_model = description
    if adapter and text_model is None:
        raise ValueError(
            f"adapter needs a checkpoint of transformers; save_model wrote {source.name}"
        )
    tensors = find_tensors(str(source.name), files, source.fetch, doubts, reader)
    if read_json(source.folder / CONFIG_FILE) != stated:
        raise OSError(f"{source.name} was replaced while it was being read; load it again")
    _check_depth(tensors, config)
    if text_model is None:
        return _SavedWeights(config, tensors)
    return Weights(text_model, BareNames(tensors), adapter, doubts)


def _check_depth(tensors: Tensors, config: TransformerConfig) -> None:
    """Refuses absent layers at once: building them only to find them missing takes long."""
    stored = {match[1] for match in map(_LAYER_NUMBER.search, tensors) if match}
    if config.num_layers > len(stored):
        raise ValueError(
            f"{tensors.name} lacks the tensors of some layers: its config calls for "
            f"{config.num_layers}, and it has {len(stored)}"
        )
