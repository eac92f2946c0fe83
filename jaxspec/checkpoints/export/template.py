"""What an export is modelled on: the checkpoint that a model came from, or else its family."""

from collections.abc import Callable, Iterable

import numpy as np

from jaxspec.checkpoints.checkpoint import CheckpointSource
from jaxspec.checkpoints.export.config import differences, heads_by_layer, to_transformers
from jaxspec.checkpoints.hf_config import from_transformers
from jaxspec.checkpoints.hf_layout import pieces_of
from jaxspec.checkpoints.loading import describe_model
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import HEAD, BareNames, Tensors, find_tensors
from jaxspec.core.types import AnyArray
from jaxspec.models.network.config import TransformerConfig

_VALUES_ARE_KEYS = "attention_k_eq_v"


class Template:
    """The config and the tensor names to write. It contains the names that are stored.

    Args:
        config: The model's.
        source: A checkpoint of the same architecture. Loading it gave any warnings.
        with_tensors: Whether to fetch and open its weights, which an adapter does not need.

    Attributes:
        stated: The content of `config.json`.
        text_model: How that config maps onto the model.
        tensors: The checkpoint's tensors, if they were opened.
        stores_head_apart: Whether the head needs a tensor of its own, even if it is tied.
    """

    def __init__(
        self, config: TransformerConfig, source: CheckpointSource | None, *, with_tensors: bool
    ) -> None:
        self.tensors: Tensors | None = None
        found = source and describe_model(source, config.context_length, [])
        if source and found and found.text_model:
            self.stated, read = found.stated, found.text_model
            if misses := differences(config, read.config):
                raise ValueError(
                    f"like must have the model's architecture; in {source.name}, {misses[0]}"
                )
            if with_tensors:
                self.tensors = find_tensors(source, found.files, [], found.reader)
        elif source and not with_tensors:
            raise ValueError(
                "like must be a checkpoint of transformers for an adapter to go on it; save_model "
                f"wrote {source.name}. Export the base model first"
            )
        else:  # What `save_model` wrote has no names of transformers to keep.
            self.stated = to_transformers(config)
            read = from_transformers(ConfigReader(self.stated, []), {}, config.context_length)
        self.text_model, self._stated_config = read._replace(config=config), read.config
        self._names = names = None if self.tensors is None else BareNames(self.tensors)
        self.stores_head_apart = not read.config.tied_head
        embedding = str(read.architecture.tensors["embedding"])
        if names is not None and HEAD in names and config.tied_head:
            self.stores_head_apart = embedding in names
            if embedding not in names:
                names.share(embedding, HEAD)

    def __contains__(self, key: str) -> bool:
        # Without a checkpoint, Qwen's experts are stored one by one, as they are published.
        return ".mlp.experts." in key if self._names is None else key in self._names

    def stored(self, key: str) -> str:
        """The name in the files of the language model's tensor `key`."""
        if self._names is not None:
            return self._names.stored(key)
        return key if key == HEAD else self.text_model.architecture.root + key

    def with_all_positions(self, table: AnyArray) -> AnyArray:
        """Learned positions, with the checkpoint's rows past a shortened `context_length`."""
        if self._names is None:
            return table
        key = str(self.text_model.architecture.tensors["position_embedding"])
        stored = self._names.read(key, (self._stated_config.context_length, table.shape[1]))
        return np.concatenate([table, stored[len(table) :].astype(table.dtype)])

    def separate_values_that_differ(
        self, names: Iterable[str], read: Callable[[str], np.ndarray]
    ) -> None:
        """Gemma 4 may store one projection for keys and values. Training makes them two."""
        settings = self.text_model.settings
        if not settings.stated.get(_VALUES_ARE_KEYS):
            return
        pieces = (
            piece
            for name in names
            if ".attention.qkv." in name
            for piece in pieces_of(self.text_model, self, name, read(name).shape)
        )
        if not all(piece.copies_agree(read(piece.weight)) for piece in pieces):
            config = self._stated_config
            changes = {
                _VALUES_ARE_KEYS: False,
                "per_layer_config": heads_by_layer(config, config.attention),
            }
            self.stated.get("text_config", self.stated).update(changes)
            settings.override(**changes)
