"""Loads a `Transformer` from safetensors, in a folder or on the Hugging Face Hub."""

import dataclasses
import re
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxspec.core.checks import static_int
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import IntLike, PathLike
from jaxspec.models.checkpoints import hf_weights
from jaxspec.models.checkpoints.checkpoint import (
    CONFIG_FILE,
    GENERATION_FILE,
    MODEL_TYPE,
    JsonObject,
    find_checkpoint,
    read_json,
    reading_config,
)
from jaxspec.models.checkpoints.hf_config import from_transformers
from jaxspec.models.checkpoints.hf_files import (
    ADAPTER_FILE,
    adapter_files,
    find_tensors,
    weight_files,
)
from jaxspec.models.checkpoints.saving import from_saved, saved_weight_files
from jaxspec.models.checkpoints.settings import Settings, warnings_about
from jaxspec.models.checkpoints.tensors import Tensors
from jaxspec.models.checkpoints.weights import as_dtype, cast, named_weights
from jaxspec.models.network.config import MAX_CONTEXT, TransformerConfig
from jaxspec.models.network.sharding import check_mesh, weight_sharding
from jaxspec.models.network.transformer import Transformer

_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
_MERGE = "merge it into its base model first, with PEFT's merge_and_unload"


def load_model(
    name: PathLike,
    dtype: DTypeLike = "float32",
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "model",
    progress: bool | None = None,
    context_length: IntLike | None = None,
) -> Transformer:
    """A Llama, SmolLM2, Mistral, Qwen2, Qwen3 or GPT-2 model, or one that `save_model` wrote.

    It reads JSON and safetensors alone: never a pickle, and never the checkpoint's code. It warns
    where the files disagree, and of any key of the config that it cannot account for.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `hf` extra.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`: what the model holds and computes in.
        revision: A branch, tag or commit of a hub model.
        mesh: If given, each weight goes straight to this mesh's devices, tensor-parallel.
        mesh_axis: The axis that weights are cut along. They are replicated along the others.
        progress: Whether to show a progress bar; if None, only on a terminal or in a notebook.
        context_length: The longest sequence to allow, in place of the config's. The rotary
            frequencies stay as they are. Learned positions and `dynamic` scaling allow only less.
    """
    dtype = as_dtype(dtype)
    if mesh is not None:
        check_mesh(mesh, mesh_axis)

    def fetch(patterns: list[str]) -> Path:
        # With the config, as the hub's client complains when nothing matches.
        return find_checkpoint(name, revision, [CONFIG_FILE, *patterns], progress)

    # The config comes first, so that an unsupported model is refused before its download.
    folder = find_checkpoint(name, revision, (CONFIG_FILE, GENERATION_FILE, ADAPTER_FILE))
    with warnings_about(name) as doubts:
        stated = _read_config(folder, name, doubts)
        native = stated.get("model_type") == MODEL_TYPE
        config, files = _interpret(stated, folder, name, doubts)
        length = _context_length(config, context_length)
    with warnings_about(name) as doubts:
        tensors = find_tensors(str(name), files, fetch, doubts)
        if read_json(folder / CONFIG_FILE) != stated:
            raise OSError(f"{name} was replaced while it was being read; load it again")
        _check_depth(tensors, config)
        if not native:
            config = hf_weights.settle_head(tensors, config, doubts)

    def read(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if native:
            return tensors.read(key, shape)
        return hf_weights.read_weight(tensors, config, key, shape)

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
    tensors.unread -= set(filter(hf_weights.BUFFERS.fullmatch, tensors))
    tensors.check_all_read()
    return jax.tree.unflatten(jax.tree.structure(skeleton), weights.values())


def _read_config(folder: Path, name: PathLike, doubts: list[str]) -> JsonObject:
    """What `config.json` holds, if the folder is a model's."""
    if adapter := adapter_files(folder):
        if not (folder / CONFIG_FILE).is_file():
            raise FileNotFoundError(
                f"{name} has no {CONFIG_FILE}, but a PEFT adapter ({adapter}); {_MERGE}"
            )
        doubts.append(f"its PEFT adapter ({adapter}) is not applied; to use it, {_MERGE}")
    stated = read_json(folder / CONFIG_FILE)
    kind = stated.get("model_type")
    if isinstance(kind, str) and kind.startswith(f"{MODEL_TYPE}-"):
        raise ValueError(f"{name} holds draft heads, not a model: use load_heads, or --heads")
    return stated


def _interpret(
    stated: JsonObject, folder: Path, name: PathLike, doubts: list[str]
) -> tuple[TransformerConfig, tuple[str, ...]]:
    """The config, and the files that may hold its weights."""
    generation = read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).is_file() else {}
    with reading_config(name):
        if stated.get("model_type") == MODEL_TYPE:
            return from_saved(stated), saved_weight_files(stated, folder)
        settings = Settings(stated, doubts)
        files = weight_files(settings)
        return from_transformers(settings, generation), files


def _context_length(config: TransformerConfig, wanted: IntLike | None) -> int:
    if wanted is None:
        return config.context_length
    length = static_int("context_length", wanted, 1, MAX_CONTEXT)
    if length > config.context_length and not config.context_can_grow:
        raise ValueError(
            f"context_length must be at most {config.context_length}, where this model's learned "
            f"positions end or its dynamic rotary scaling begins; got {length}"
        )
    return length


def _check_depth(tensors: Tensors, config: TransformerConfig) -> None:
    """Refuses absent layers at once: building them only to find them missing takes long."""
    stored = {match[1] for match in map(_LAYER_NUMBER.search, tensors) if match}
    if config.num_layers > len(stored):
        raise ValueError(
            f"{tensors.name} lacks the tensors of some layers: its config calls for "
            f"{config.num_layers}, and it has {len(stored)}"
        )
