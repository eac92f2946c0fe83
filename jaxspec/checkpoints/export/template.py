"""What an export is modelled on: the checkpoint that a model came from, or else its family."""

import numpy as np

from jaxspec.checkpoints.checkpoint import CheckpointSource
from jaxspec.checkpoints.export.config import differences, to_transformers
from jaxspec.checkpoints.hf_config import TextModel, from_transformers
from jaxspec.checkpoints.loading import describe_model
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import HEAD, BareNames, Tensors, find_tensors
from jaxspec.core.types import AnyArray, JsonObject
from jaxspec.models.network.config import TransformerConfig


class Template:
    """The config and the tensor names to write. It contains the names that are stored.

    Attributes:
        stated: The content of `config.json`.
        text_model: How that config maps onto the model.
        tensors: The tensors of the checkpoint, if there is one.
        stores_head_apart: Whether the head needs a tensor of its own, even if it is tied.
    """

    def __init__(
        self,
        config: TransformerConfig,
        stated: JsonObject,
        read: TextModel,
        tensors: Tensors | None = None,
    ) -> None:
        self.stated, self.text_model, self.tensors = stated, read._replace(config=config), tensors
        self._names = names = None if tensors is None else BareNames(tensors)
        self._positions = read.config.context_length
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
        stored = self._names.read(key, (self._positions, table.shape[1]))
        return np.concatenate([table, stored[len(table) :].astype(table.dtype)])


def template_for(config: TransformerConfig, source: CheckpointSource | None) -> Template:
    """Raises unless `source` is of the architecture `config`. Loading gave any warnings."""
    if source is not None:
        stated, _, files, reader, read = describe_model(source, config.context_length, [])
        if read is not None:  # What `save_model` wrote has no names of transformers to keep.
            if misses := differences(config, read.config):
                raise ValueError(
                    f"like must have the model's architecture; in {source.name}, {misses[0]}"
                )
            return Template(config, stated, read, find_tensors(source, files, [], reader))
    stated = to_transformers(config)
    read = from_transformers(ConfigReader(stated, []), {}, config.context_length)
    return Template(config, stated, read)
