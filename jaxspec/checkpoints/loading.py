"""Loads a `Transformer`: finds the checkpoint, reads its config, and then reads its weights."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import (
    ADAPTER_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    HEAD_TYPES,
    INDEX_FILE,
    MODEL_TYPE,
    OWN_SECTION,
    WEIGHTS_FILE,
    CheckpointSource,
    read_json,
    read_optional_json,
    reading_config,
)
from jaxspec.checkpoints.hf_config import TextModel, from_transformers
from jaxspec.checkpoints.hf_weights import HfWeights
from jaxspec.checkpoints.lora import Adapter, adapter_files, base_of
from jaxspec.checkpoints.quantized import SavedTensors, tensor_reader
from jaxspec.checkpoints.saving import (
    QUANTIZED_SECTION,
    TRAINABLE_KEY,
    read_saved_adapters,
    read_saved_config,
    saved_weight_files,
)
from jaxspec.checkpoints.settings import ConfigReader, warnings_about
from jaxspec.checkpoints.tensors import (
    BareNames,
    OpenTensors,
    Tensors,
    find_tensors,
    weight_files,
)
from jaxspec.checkpoints.weights import as_dtype, cast, fill_weights
from jaxspec.core.checks import flag, static_int
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import IntLike, JsonObject, PathLike
from jaxspec.models.lora import with_adapters
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import MAX_CONTEXT
from jaxspec.models.network.lora import projections_of
from jaxspec.models.network.quantized import holding_quantized
from jaxspec.models.network.sharding import check_mesh, weight_sharding, with_inputs_cut
from jaxspec.models.network.transformer import Transformer
from jaxspec.models.quantize import quantize
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.quantized import Quantized, Weight

_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


class ModelDescription(NamedTuple):
    """What a model's `config.json` says. `text_model` is None if `save_model` wrote it."""

    stated: JsonObject
    config: TransformerConfig
    files: tuple[str, ...]
    reader: OpenTensors
    text_model: TextModel | None = None


def load_model(
    name: PathLike,
    dtype: DTypeLike | None = None,
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "model",
    data_axis: str | None = None,
    progress: bool | None = None,
    context_length: IntLike | None = None,
    adapter: PathLike | None = None,
    merge: bool = True,
    widen: bool = False,
) -> Transformer:
    """The language model of a checkpoint that transformers or `save_model` wrote.

    It reads JSON and safetensors alone: never a pickle, and never the checkpoint's code. It warns
    where the files disagree, and of any key of the config that it cannot account for.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `hf` extra. A LoRA
            adapter's gives its base model with that adapter.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`: what the model holds and computes in.
            By default, that of the stored weights on an accelerator, and float32 on a CPU.
        revision: A branch, tag or commit of a hub model.
        mesh: If given, each weight goes straight to this mesh's devices, tensor-parallel.
        mesh_axis: The axis that weights are cut along. They are replicated along the others.
        data_axis: For training, another axis, along which matrices are cut by their inputs too.
        progress: Whether to show a progress bar; if None, only on a terminal or in a notebook.
        context_length: The longest sequence to allow, in place of the config's. The rotary
            frequencies stay as they are, except with long-rope: that has its short factors and its
            original length by default, and its long factors if this is more. Learned positions and
            `dynamic` scaling allow only less.
        adapter: The folder or hub name of a PEFT LoRA adapter.
        merge: Whether PEFT's adapter is merged into the weights. If not, it is held as those of
            `add_lora` are, to train on. Adapters that `save_model` wrote are never merged.
        widen: Whether quantised weights are widened to `dtype`, as training them needs. If not,
            they stay in 8 or 4 bits, but for those that an adapter is merged into.
    """
    merge, widen = flag("merge", merge), flag("widen", widen)
    dtype = None if dtype is None else as_dtype(dtype)
    if mesh is not None or data_axis is not None:
        check_mesh(mesh, mesh_axis, data_axis)
    if context_length is not None:
        context_length = static_int("context_length", context_length, 1, MAX_CONTEXT)

    # The configs come first, so that an unsupported model is refused before its download.
    with warnings_about(name) as warnings:
        source, lora = _model_and_adapter(
            CheckpointSource(name, revision, progress), adapter, progress, warnings
        )
        description = describe_model(source, context_length, warnings)
        length = _context_length(description.config, context_length)
    with warnings_about(source.name) as warnings:
        stored, stored_dtype = _open_weights(source, description, lora, merge, warnings)
    if dtype is None:
        dtype = as_dtype("float32" if on_cpu() else stored_dtype)
    config = stored.config if isinstance(stored, HfWeights) else description.config
    final = dataclasses.replace(config, context_length=length)
    skeleton = jax.eval_shape(lambda: Transformer(final, rngs=nnx.Rngs(0), dtype=dtype))
    if isinstance(stored, HfWeights):
        adapters = stored.unmerged(lora, skeleton) if lora and not merge else {}
    else:
        with reading_config(source.name):
            adapters = read_saved_adapters(description.stated, stored, skeleton)
    if not (merge or adapters):
        raise ValueError(f"merge=False needs an adapter, and {name} has none; pass adapter=")
    size = sum(weight.size for weight in jax.tree.leaves(skeleton)) * dtype.itemsize

    products = {f"{path}.weight" for path in projections_of(skeleton)}
    products.add("embedding" if config.tied_head else "unembedding")

    def load(key: str, leaf: jax.ShapeDtypeStruct) -> Weight:
        sharding = None if mesh is None else weight_sharding(key, config, mesh, mesh_axis)
        may_keep = key in products and not widen
        if may_keep and (narrow := stored.read_quantized(key, leaf.shape, leaf.ndim - 1)):
            values, scales = (_place(part, sharding, data_axis) for part in narrow[:2])
            weight = Quantized(values, scales, dtype, narrow.group)
        else:
            is_cut = key == "position_embedding"
            host = stored.read(key, (config.context_length, config.width) if is_cut else leaf.shape)
            host = cast(key, host[: len(leaf)] if is_cut else host, dtype)
            weight = _place(host, sharding, data_axis)
        bar.update(leaf.size * dtype.itemsize)
        return weight

    title = f"Loading {Path(name).name}"
    with progress_bar(progress)(desc=title, total=size, unit="B", unit_scale=True) as bar:
        model = holding_quantized(fill_weights(skeleton, load))
    stored.check_all_read()
    if isinstance(stored, SavedTensors) and description.stated.get(TRAINABLE_KEY) and not widen:
        model = quantize(model, cache=config.int8_cache, trainable=True)
    return with_adapters(model, adapters)


def _place(host: np.ndarray, sharding: NamedSharding | None, data_axis: str | None) -> jax.Array:
    if sharding is None:
        array = jax.device_put(host)
    else:
        sharding = with_inputs_cut(sharding, host.shape, data_axis) if data_axis else sharding
        array = jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
    return array.block_until_ready()  # The host then holds one weight at a time.


def is_adapter(source: CheckpointSource) -> bool:
    """Whether a checkpoint holds a LoRA adapter and no model."""
    if not (source.folder / ADAPTER_FILE).is_file():
        return False
    if not (source.folder / CONFIG_FILE).is_file():
        return True
    return not any((source.fetch([file]) / file).is_file() for file in (WEIGHTS_FILE, INDEX_FILE))


def describe_model(
    source: CheckpointSource, context_length: int | None, warnings: list[str]
) -> ModelDescription:
    """Reads a model's config. `context_length` is the one that the user asked for."""
    folder = source.folder
    stated = read_json(folder / CONFIG_FILE)
    if stated.get("model_type") in HEAD_TYPES:
        raise ValueError(
            f"{source.name} holds draft heads, not a model: use load_heads, or --heads"
        )
    if OWN_SECTION in stated:
        raise ValueError(
            f"{source.name} holds a drafter, not a model: use load_drafter, or --draft"
        )
    generation = read_optional_json(folder / GENERATION_FILE)
    with reading_config(source.name):
        if stated.get("model_type") == MODEL_TYPE:
            files = saved_weight_files(stated, folder)
            formats = ConfigReader(stated, warnings).section(QUANTIZED_SECTION)
            reader = functools.partial(SavedTensors, formats=formats)
            return ModelDescription(stated, read_saved_config(stated), files, reader)
        settings = ConfigReader(stated, warnings)
        files, reader = weight_files(settings), tensor_reader(settings)
        model = from_transformers(settings, generation, context_length)
        return ModelDescription(stated, model.config, files, reader, model)


def check_unchanged(source: CheckpointSource, stated: JsonObject) -> None:
    """Raises if a save has replaced the config `stated`, as the opened weights may be newer."""
    if read_json(source.folder / CONFIG_FILE) != stated:
        raise OSError(f"{source.name} was replaced while it was being read; load it again")


def _model_and_adapter(
    source: CheckpointSource, adapter: PathLike | None, progress: bool | None, warnings: list[str]
) -> tuple[CheckpointSource, Adapter | None]:
    """Where the model is, and its adapter."""
    if is_adapter(source):
        if adapter is not None:
            raise ValueError(
                f"name must be a model if adapter is given; {source.name} is an adapter too"
            )
        lora = Adapter(source)
        return base_of(source, progress), lora
    if adapter is not None:
        return source, Adapter(CheckpointSource(adapter, None, progress))
    if files := adapter_files(source.folder):
        warnings.append(
            f"its PEFT adapter ({files}) is not applied, as the weights beside it may include it; "
            f"if they do not, pass adapter={str(source.name)!r}"
        )
    return source, None


def _context_length(config: TransformerConfig, wanted: int | None) -> int:
    if wanted is None:
        return config.context_length
    if wanted > config.context_length and not config.context_can_grow:
        raise ValueError(
            f"context_length must be at most {config.context_length}, where this model's learned "
            f"positions end or its rotary scaling would change; got {wanted}"
        )
    return wanted


def _open_weights(
    source: CheckpointSource,
    description: ModelDescription,
    adapter: Adapter | None,
    merge: bool,
    warnings: list[str],
) -> tuple[HfWeights | Tensors, str]:
    """Fetches the weights, which can then be read one at a time, and tells their dtype."""
    stated, config, files, reader, text_model = description
    if adapter and text_model is None:
        raise ValueError(
            f"adapter needs a checkpoint of transformers; save_model wrote {source.name}"
        )
    tensors = find_tensors(source, files, warnings, reader)
    check_unchanged(source, stated)
    # Absent layers are refused at once: building them only to find them missing takes long.
    layers = {match[1] for match in map(_LAYER_NUMBER.search, tensors) if match}
    if config.num_layers > len(layers):
        raise ValueError(
            f"{source.name} lacks the tensors of some layers: its config calls for "
            f"{config.num_layers}, and it has {len(layers)}"
        )
    if text_model is None:
        return tensors, tensors.main_dtype
    merged = adapter if merge else None
    return HfWeights(text_model, BareNames(tensors), merged, warnings), tensors.main_dtype
