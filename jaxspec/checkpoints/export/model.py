"""Writes a `Transformer` as a checkpoint of transformers."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import CONFIG_FILE, GENERATION_FILE, CheckpointSource
from jaxspec.checkpoints.export.folder import (
    companion_files,
    new_folder,
    write_json,
    write_shards,
)
from jaxspec.checkpoints.export.template import Template, template_for
from jaxspec.checkpoints.hf_layout import Piece, pieces_of, stored_tensor
from jaxspec.checkpoints.loading import is_adapter
from jaxspec.checkpoints.lora import base_of
from jaxspec.checkpoints.weights import as_dtype, cast, named_weights
from jaxspec.core.checks import static_int
from jaxspec.core.types import IntLike, JsonObject, PathLike
from jaxspec.models.network.transformer import Transformer

_BYTE_TOKENIZER = Path(__file__).parent / "byte_tokenizer"
# These keys describe the source's files: how they were packed, and code that is not copied.
_DROPPED = ("quantization_config", "transformers_weights", "auto_map")


def export_model(
    model: Transformer,
    folder: PathLike,
    *,
    like: PathLike | None = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    shard_bytes: IntLike = 5 * 10**9,
) -> None:
    """Writes a Hugging Face folder, which transformers, vLLM and `load_model` read.

    Args:
        model: The model.
        folder: New or empty. It holds no checkpoint unless the whole export succeeds.
        like: The folder or hub name of the checkpoint that the model came from. Its config, tensor
            names, tokenizer, chat template and generation config are kept, as are tensors that
            loading passes over, such as a vision tower's. If None, the model is written as the
            plainest family that computes it, with a tokenizer only if its ids are the 256 bytes.
        revision: A branch, tag or commit of `like`.
        dtype: What to store the model's weights as. By default nothing is rounded: a tensor that
            has not changed since loading is copied from `like`, and the others keep their dtype.
        shard_bytes: The most that a file holds, unless one tensor is larger.
    """
    if not isinstance(model, Transformer):
        raise TypeError(f"model must be a Transformer; got {type(model).__name__}")
    dtype = None if dtype is None else as_dtype(dtype)
    shard_bytes = static_int("shard_bytes", shard_bytes, 1)
    if like is None and revision is not None:
        raise ValueError(f"revision must be None without like; got {revision!r}")
    source = None if like is None else CheckpointSource(like, revision, None)
    if source is not None and is_adapter(source):
        source = base_of(source, None)
    template = template_for(model.config, source)
    files = companion_files(source) if source else {}
    if template.tensors is None and model.vocab_size == 256 and not files:
        files = companion_files(CheckpointSource(_BYTE_TOKENIZER))

    with new_folder(Path(folder).expanduser().resolve()) as scratch:
        if template.tensors is None:
            write_json(scratch / GENERATION_FILE, {"eos_token_id": list(model.eos) or None})
        for name, content in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_bytes(content)
        written: set[np.dtype] = set()
        write_shards(scratch, _tensors(model, template, dtype, written), shard_bytes)
        write_json(scratch / CONFIG_FILE, _config(model, template, written))


def _tensors(
    model: Transformer, template: Template, dtype: np.dtype | None, written: set[np.dtype]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor to store. `written` collects the dtypes of those that are not copies."""
    weights, source = named_weights(model), template.tensors
    if model.config.tied_head and template.stores_head_apart:
        weights["unembedding"] = weights["embedding"]
    if model.position_embedding is not None:
        weights["position_embedding"] = template.with_all_positions(weights["position_embedding"])
    by_tensor: dict[str, list[Piece]] = {}
    for name, weight in weights.items():
        for piece in pieces_of(template.text_model, template, name, weight.shape):
            by_tensor.setdefault(template.stored(piece.tensor), []).append(piece)

    @functools.lru_cache(maxsize=2)
    def on_host(name: str) -> np.ndarray:
        return np.asarray(weights[name].copy())  # An array keeps its host copy while it lives.

    for key, pieces in by_tensor.items():
        tensor = stored_tensor(pieces, [on_host(piece.weight) for piece in pieces])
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


def _config(model: Transformer, template: Template, written: set[np.dtype]) -> JsonObject:
    """The template's config, with the dtype and the tying of what was written."""
    changes: JsonObject = {}
    if written:
        changes["dtype"] = functools.reduce(jnp.promote_types, written).name
    if not model.config.tied_head:
        changes["tie_word_embeddings"] = False

    def revised(stated: JsonObject) -> JsonObject:
        dropped = (*_DROPPED, "torch_dtype") if written else _DROPPED
        return {key: value for key, value in stated.items() if key not in dropped} | changes

    stated = revised(template.stated)
    if isinstance(text := stated.get("text_config"), dict):
        stated["text_config"] = revised(text)
    return stated
