"""Loads a `Transformer` from safetensors, in a folder or on the Hugging Face Hub."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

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
from jaxspec.checkpoints.hf_weights import Weights
from jaxspec.checkpoints.lora import ADAPTER_FILE, Adapter, adapter_files, base_of
from jaxspec.checkpoints.saving import from_saved, saved_weight_files
from jaxspec.checkpoints.settings import Settings, warnings_about
from jaxspec.checkpoints.tensors import (
    BareNames,
    OpenTensors,
    Tensors,
    find_tensors,
    tensor_reader,
    weight_files,
)
from jaxspec.checkpoints.weights import as_dtype, cast, named_weights
from jaxspec.core.checks import static_int
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import IntLike, JsonObject, PathLike
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.limits import MAX_CONTEXT
from jaxspec.models.network.sharding import check_mesh, weight_sharding
from jaxspec.models.network.transformer import Transformer


def load_model(
    name: PathLike,
    dtype: DTypeLike = "float32",
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "model",
    progress: bool | None = None,
    context_length: IntLike | None = None,
    adapter: PathLike | None = None,
) -> Transformer:
    """The language model of a checkpoint that transformers or `save_model` wrote.

    It reads JSON and safetensors alone: never a pickle, and never the checkpoint's code. It warns
    where the files disagree, and of any key of the config that it cannot account for.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `hf` extra. A LoRA
            adapter's gives its base model with the adapter merged in.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`: what the model holds and computes in.
        revision: A branch, tag or commit of a hub model.
        mesh: If given, each weight goes straight to this mesh's devices, tensor-parallel.
        mesh_axis: The axis that weights are cut along. They are replicated along the others.
        progress: Whether to show a progress bar; if None, only on a terminal or in a notebook.
        context_length: The longest sequence to allow, in place of the config's. The rotary
            frequencies stay as they are, but it picks long-rope's short or long factors. Learned
            positions and `dynamic` scaling allow only less.
        adapter: The folder or hub name of a PEFT LoRA adapter to merge into the weights.
    """
    dtype = as_dtype(dtype)
    if mesh is not None:
        check_mesh(mesh, mesh_axis)
    if context_length is not None:
        context_length = static_int("context_length", context_length, 1, MAX_CONTEXT)

    # The configs come first, so that an unsupported model is refused before its download.
    with warnings_about(name) as doubts:
        source, lora = locate(name, revision, adapter, progress, doubts)
        description = describe(source, context_length, doubts)
        length = _context_length(description.config, context_length)
    with warnings_about(source.name) as doubts:
        stored = open_weights(source, description, lora, doubts)
    config, read = stored.config, stored.read

    def load(key: str, shape: tuple[int, ...]) -> jax.Array:
        if key == "position_embedding":
            host = cast(key, read(key, (config.context_length, config.width))[:length], dtype)
        else:
            host = cast(key, read(key, shape), dtype)
        if mesh is None:
            return jax.device_put(host)
        sharding = weight_sharding(key, config, mesh, mesh_axis)
        return jax.make_array_from_callback(shape, sharding, lambda index: host[index])

    final = dataclasses.replace(config, context_length=length)
    skeleton = jax.eval_shape(lambda: Transformer(final, rngs=nnx.Rngs(0), dtype=dtype))
    weights = named_weights(skeleton)
    with progress_bar(progress)(
        desc=f"Loading {Path(name).name}",
        total=sum(weight.size for weight in weights.values()) * dtype.itemsize,
        unit="B",
        unit_scale=True,
    ) as bar:
        # Largest first, and one at a time: its temporary copies come while little else is held.
        for key in sorted(weights, key=lambda key: -weights[key].size):
            weights[key] = load(key, weights[key].shape).block_until_ready()
            bar.update(weights[key].nbytes)
    stored.check_all_read()
    return jax.tree.unflatten(jax.tree.structure(skeleton), weights.values())


def _context_length(config: TransformerConfig, wanted: int | None) -> int:
    if wanted is None:
        return config.context_length
    if wanted > config.context_length and not config.context_can_grow:
        raise ValueError(
            f"context_length must be at most {config.context_length}, where this model's learned "
            f"positions end or its rotary scaling would change; got {wanted}"
        )
    return wanted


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
