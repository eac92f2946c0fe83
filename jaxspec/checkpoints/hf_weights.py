"""Reads a `Transformer`'s weights from a checkpoint of transformers."""

import dataclasses

import numpy as np

from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.checkpoints.hf_layout import assemble, is_transposed
from jaxspec.checkpoints.lora import Adapter
from jaxspec.checkpoints.tensors import HEAD, BareNames
from jaxspec.models.network.layer_config import AttentionConfig

# Old versions of transformers stored the rotary frequencies, which the config decides.
_BUFFER = r".*rotary_emb\.inv_freq"


class HfWeights:
    """The weights of `model`, from its stored `tensors`, with any `adapter` merged in.

    Attributes:
        config: The model's config, but untied if the stored head differs from the embedding.
    """

    def __init__(
        self, model: TextModel, tensors: BareNames, adapter: Adapter | None, warnings: list[str]
    ) -> None:
        self.config, self._architecture, self._settings = model
        self._tensors, self._adapter = tensors, adapter
        if self.config.tied_head:
            self.config = dataclasses.replace(self.config, tied_head=self._is_head_tied(warnings))

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The weight that a `Transformer` calls `name`."""
        model = TextModel(self.config, self._architecture, self._settings)
        if self._adapter is None:
            return assemble(model, self._tensors, name, shape)
        merged = self._adapter.over(self._tensors, is_transposed(model, name))
        return assemble(model, merged, name, shape)

    def check_all_read(self) -> None:
        """Raises if a tensor is left over that is not known to leave the logits alone."""
        # Layers that share keys and values may still have stored projections of their own.
        spare = [
            rf"layers\.{layer}\.self_attn\.[kv]_(proj|norm)\..*"
            for layer, mixer in enumerate(self.config.mixers or ())
            if isinstance(mixer, AttentionConfig) and mixer.keys_from is not None
        ]
        unused = "|".join(filter(None, [_BUFFER, self._architecture.unused, *spare]))
        for tensors in (self._tensors, *([self._adapter.tensors] if self._adapter else [])):
            tensors.ignore(unused)
            tensors.check_all_read()

    def _is_head_tied(self, warnings: list[str]) -> bool:
        """Whether the head, which the config says is tied, does equal the embedding."""
        tensors, shape = self._tensors, (self.config.vocab_size, self.config.width)
        embedding, tied = str(self._architecture.tensors["embedding"]), True
        if HEAD in tensors and embedding in tensors:
            tied = np.array_equal(tensors.read(HEAD, shape), tensors.read(embedding, shape))
            if not tied:
                warnings.append(
                    "its config ties the head to the embedding (tie_word_embeddings), but "
                    f"{HEAD} differs from {tensors.stored(embedding)}; the stored head is used"
                )
        else:  # Some tools keep a shared tensor under the head's name alone.
            tensors.share(embedding, HEAD)
        if tied and self._adapter and any(map(self._adapter.changes, (embedding, HEAD))):
            return np.array_equal(self.read("embedding", shape), self.read("unembedding", shape))
        return tied
