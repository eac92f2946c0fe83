"""Writes a `Transformer` as a checkpoint of transformers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import CONFIG_FILE, GENERATION_FILE, CheckpointSource
from jaxspec.checkpoints.export.adapter import write_adapter
from jaxspec.checkpoints.export.folder import (
    COMPANIONS,
    copy_companions,
    new_folder,
    write_json,
    write_shards,
)
from jaxspec.checkpoints.export.template import Template
from jaxspec.checkpoints.hf_layout import Piece, pieces_of, stored_tensor
from jaxspec.checkpoints.loading import is_adapter
from jaxspec.checkpoints.lora import base_of
from jaxspec.checkpoints.weights import as_dtype, cast, named_weights, widened_on_host
from jaxspec.core.checks import flag, static_int
from jaxspec.core.types import IntLike, JsonObject, PathLike, PyTree
from jaxspec.models.network.lora import adapters_of
from jaxspec.models.network.quantized import QuantizedWeight, RoundedWeight, is_quantized
from jaxspec.models.network.transformer import Transformer

_BYTE_TOKENIZER = Path(__file__).parent / "byte_tokenizer"
_SHARD_BYTES = 5 * 10**9
# These keys describe the source's files: how they were packed, and code that is not copied.
_DROPPED = ("quantization_config", "transformers_weights", "auto_map")


def export_model(
    model: Transformer,
    folder: PathLike,
    *,
    like: PathLike | None = None,
    revision: str | None = None,
    adapter_only: bool = False,
    dtype: DTypeLike | None = None,
    shard_bytes: IntLike | None = None,
) -> None:
    """Writes a Hugging Face folder, for transformers, vLLM or `load_model` to read.

    Args:
        model: The model. Its adapters are merged into the weights, in float32. Quantised weights
            are widened to its dtype, and `quantize(trainable=True)` gives the unrounded ones.
        folder: New or empty. It holds no checkpoint unless the whole export succeeds.
        like: The folder or hub name of the checkpoint that the model came from. Its config, tensor
            names, tokenizer, chat template and generation config are kept, as are tensors that
            loading passes over, such as a vision tower's. If None, the model is written as the
            plainest family that computes it, with a tokenizer only if its ids are the 256 bytes.
        revision: A branch, tag or commit of `like`.
        adapter_only: Whether to write just the adapters, for PEFT to put on `like`.
        dtype: What to store the model's weights as. By default nothing is rounded: a tensor that
            has not changed since loading is copied from `like`, and the others keep their dtype.
        shard_bytes: The most that a file holds, unless one tensor is larger; by default, 5 GB.
    """
    if not isinstance(model, Transformer):
        raise TypeError(f"model must be a Transformer; got {type(model).__name__}")
    dtype = None if dtype is None else as_dtype(dtype)
    limit = _SHARD_BYTES if shard_bytes is None else static_int("shard_bytes", shard_bytes, 1)
    if flag("adapter_only", adapter_only) and not adapters_of(model):
        raise ValueError("adapter_only needs a model with adapters, as from add_lora; got none")
    if adapter_only and shard_bytes is not None:
        raise ValueError(f"shard_bytes must be None, as an adapter is one file; got {shard_bytes}")
    if like is None and revision is not None:
        raise ValueError(f"revision must be None without like; got {revision!r}")
    source = None if like is None else CheckpointSource(like, revision, None)
    if source is not None and is_adapter(source):
        source = base_of(source, None)
    config = dataclasses.replace(model.config, int8_cache=False)  # Each engine chooses its cache.
    template = Template(config, source, with_tensors=not adapter_only)
    if source is not None:
        source.fetch(COMPANIONS)

    with new_folder(Path(folder).expanduser().resolve()) as scratch:
        if adapter_only:
            write_adapter(scratch, model, template, source, dtype)
            return
        if template.tensors is None:
            write_json(scratch / GENERATION_FILE, {"eos_token_id": list(model.eos) or None})
        copied = source is not None and copy_companions(source.folder, scratch)
        if template.tensors is None and not copied and model.vocab_size == 256:
            copy_companions(_BYTE_TOKENIZER, scratch)
        written: set[np.dtype] = set()
        write_shards(scratch, _tensors(model, template, dtype, written), limit)
        write_json(scratch / CONFIG_FILE, _config(model, template, written))


def _tensors(
    model: Transformer, template: Template, dtype: np.dtype | None, written: set[np.dtype]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor to store. `written` collects the dtypes of those that are not copies."""
    weights, source = named_weights(model.without_lora(), is_quantized), template.tensors
    if model.config.tied_head and template.stores_head_apart:
        weights["unembedding"] = weights["embedding"]
    if model.position_embedding is not None:
        weights["position_embedding"] = template.with_all_positions(weights["position_embedding"])
    merged = _merger(model, weights)
    template.separate_values_that_differ(weights, merged)
    by_tensor: dict[str, list[Piece]] = {}
    for name, weight in weights.items():
        for piece in pieces_of(template.text_model, template, name, weight.shape):
            by_tensor.setdefault(template.stored(piece.tensor), []).append(piece)

    for key, pieces in by_tensor.items():
        tensor = stored_tensor(pieces, [merged(piece.weight) for piece in pieces])
        if source is not None and source.holds(key):
            original = source.read(key, tensor.shape)  # `read_rest` then skips it, and its scales.
            may_copy = dtype is None and source.is_plain(key)
            if may_copy and np.array_equal(original.astype(model.dtype, copy=False), tensor):
                yield key, original
                continue
        tensor = tensor if dtype is None else cast(key, tensor, dtype)
        written.add(tensor.dtype)
        yield key, tensor
    if source is not None:
        yield from source.read_rest(model.dtype if dtype is None else dtype)


def _merger(model: Transformer, weights: dict[str, PyTree]) -> Callable[[str], np.ndarray]:
    """Brings one of `weights` to the host, and adds the change that its adapters make."""
    adapters = {f"{path}.weight": lora for path, lora in adapters_of(model).items()}

    @functools.lru_cache(maxsize=2)  # Tensors that come from the same weights are neighbours.
    def merged(name: str) -> np.ndarray:
        weight = _on_host(weights[name])
        if name not in adapters:
            return weight
        a, b = map(np.asarray, adapters[name].matrices())
        return weight.astype(np.float32) + b @ a

    return merged


def _on_host(weight: PyTree) -> np.ndarray:
    if isinstance(weight, QuantizedWeight):
        return widened_on_host(weight[...])
    array = weight.source[...] if isinstance(weight, RoundedWeight) else weight
    return np.asarray(array.copy())  # An array keeps its host copy while it lives.


def _config(model: Transformer, template: Template, written: set[np.dtype]) -> JsonObject:
    """The template's config, with the dtype and the tying of what was written."""
    changes: JsonObject = {}
    if written:
        changes["dtype"] = "float32" if len(written) > 1 else written.pop().name
    if not model.config.tied_head:
        changes["tie_word_embeddings"] = False

    def revised(stated: JsonObject) -> JsonObject:
        dropped = (*_DROPPED, "torch_dtype") if "dtype" in changes else _DROPPED
        return {key: value for key, value in stated.items() if key not in dropped} | changes

    stated = revised(template.stated)
    if isinstance(text := stated.get("text_config"), dict):
        stated["text_config"] = revised(text)
    return stated
