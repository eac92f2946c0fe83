"""Loads a `Transformer` from safetensors, in a folder or on the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxspec.core.progress import progress_bar
from jaxspec.models import hf_weights
from jaxspec.models.checkpoint import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    MODEL_TYPE,
    WEIGHTS_FILE,
    find_checkpoint,
    read_json,
)
from jaxspec.models.config import TransformerConfig
from jaxspec.models.hf_config import from_transformers
from jaxspec.models.saving import from_saved
from jaxspec.models.sharding import check_mesh, weight_sharding
from jaxspec.models.tensors import Tensors, shard_index
from jaxspec.models.transformer import Transformer
from jaxspec.models.weights import as_dtype, cast, named_weights


def load_model(
    name: str | os.PathLike[str],
    dtype: Any = "float32",
    *,
    revision: str | None = None,
    mesh: Any = None,
    mesh_axis: str = "model",
    progress: bool | None = None,
) -> Transformer:
    """A Llama, SmolLM2, Mistral, Qwen2, Qwen3 or GPT-2 model, or one that `save_model` wrote.

    It reads JSON and safetensors alone: never a pickle, and never the checkpoint's code.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `hf` extra.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`: what the model holds and computes in.
        revision: A branch, tag or commit of a hub model.
        mesh: If given, each weight goes straight to this mesh's devices, tensor-parallel.
        mesh_axis: The axis that weights are cut along. They are replicated along the others.
        progress: Whether to show a progress bar; if None, only on a terminal or in a notebook.
    """
    dtype = as_dtype(dtype)
    if mesh is not None:
        check_mesh(mesh, mesh_axis)
    # The config comes first, so that an unsupported model is refused before its download.
    folder = find_checkpoint(name, revision, (CONFIG_FILE, GENERATION_FILE, INDEX_FILE))
    config, native = _read_config(folder, str(name))
    shards = set(shard_index(folder).values()) if (folder / INDEX_FILE).is_file() else set()
    folder = find_checkpoint(name, revision, sorted(shards or {WEIGHTS_FILE}), progress)
    tensors = Tensors(folder, str(name))

    skeleton = jax.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0), dtype=dtype))
    weights = named_weights(skeleton)

    def load(key: str) -> jax.Array:
        shape = weights[key].shape
        if native:
            host = cast(key, tensors.read(key, shape), dtype)
        else:
            host = cast(key, hf_weights.read_weight(tensors, config, key, shape), dtype)
        if mesh is None:
            return jax.device_put(host)
        sharding = weight_sharding(key, config, mesh, mesh_axis)
        return jax.make_array_from_callback(shape, sharding, lambda index: host[index])

    with progress_bar(progress)(
        desc=f"Loading {Path(name).name}",
        total=sum(weight.size for weight in weights.values()) * dtype.itemsize,
        unit="B",
        unit_scale=True,
    ) as bar:
        # Largest first, and one at a time: its temporary copies come while little else is held.
        for key in sorted(weights, key=lambda key: -weights[key].size):
            weights[key] = load(key).block_until_ready()
            bar.update(weights[key].nbytes)
    if unused := sorted(key for key in tensors.unread if not hf_weights.REDUNDANT.fullmatch(key)):
        raise ValueError(
            f"{name} has {len(unused)} tensor(s) that its config has no place for, "
            f"such as {unused[0]}"
        )
    return jax.tree.unflatten(jax.tree.structure(skeleton), weights.values())


def _read_config(folder: Path, name: str) -> tuple[TransformerConfig, bool]:
    """The config, and whether the checkpoint is in jaxspec's own format."""
    stated = read_json(folder / CONFIG_FILE)
    if str(stated.get("model_type")).startswith(f"{MODEL_TYPE}-"):
        raise ValueError(f"{name} holds draft heads, not a model: use load_heads, or --heads")
    native = stated.get("model_type") == MODEL_TYPE
    generation = read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).is_file() else {}
    try:
        return from_saved(stated) if native else from_transformers(stated, generation), native
    except (TypeError, ValueError) as error:
        raise ValueError(f"the config of {name} cannot be used: {error}") from error
