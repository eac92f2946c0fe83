"""Loads a `Transformer` from safetensors, in a folder or on the Hugging Face Hub."""

import dataclasses
from pathlib import Path

import jax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxspec.checkpoints.opening import describe, locate, open_weights
from jaxspec.checkpoints.settings import warnings_about
from jaxspec.checkpoints.weights import as_dtype, cast, named_weights
from jaxspec.core.checks import static_int
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import IntLike, PathLike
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
