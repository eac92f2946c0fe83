"""Reads a `Transformer`'s weights from a checkpoint of transformers."""

import dataclasses
import re

import numpy as np

from jaxspec.checkpoints.architectures.architecture import Wanted
from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.checkpoints.lora import Adapter
from jaxspec.checkpoints.tensors import HEAD, BareNames
from jaxspec.models.network.layer_config import AttentionConfig

_WEIGHT_NAME = re.compile(r"^(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?$")
# Old versions of transformers stored it, and it is now computed from the config.
_BUFFER = r".*rotary_emb\.inv_freq"


class Weights:
    """The weights of `model`, from its stored `tensors`, with any `adapter` merged in.

    Attributes:
        config: The model's, untied if it says tied but its head is not its embedding.
    """

    def __init__(
        self, model: TextModel, tensors: BareNames, adapter: Adapter | None, doubts: list[str]
    ) -> None:
        self.config, self._architecture, self._settings = model
        self._tensors, self._adapter = tensors, adapter
        if self.config.tied_head:
            self.config = dataclasses.replace(self.config, tied_head=self._settle_head(doubts))

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """The weight that a `Transformer` calls `name`."""
        layer, module, kind = _WEIGHT_NAME.findall(name)[0]
        architecture = self._architecture
        transposed = architecture.transposed and bool(layer)
        wanted = Wanted(
            shape,
            kind,
            int(layer or 0),
            self.config,
            self._settings,
            self._adapter.over(self._tensors, transposed) if self._adapter else self._tensors,
            f"{architecture.tensors['layers']}.{layer}." if layer else "",
            transposed,
            architecture.partial_rotary,
        )
        source = architecture.tensors[module]
        return wanted.rows(source, shape[0]) if isinstance(source, str) else source(wanted)

    def check_all_read(self) -> None:
        """Raises if a tensor is left over that is not known to leave the logits alone."""
        # Layers that share keys and values may still have stored what would make their own.
        spare = [
            rf"layers\.{layer}\.self_attn\.[kv]_(proj|norm)\..*"
            for layer, mixer in enumerate(self.config.mixers or ())
            if isinstance(mixer, AttentionConfig) and mixer.keys_from is not None
        ]
        unused = re.compile("|".join(filter(None, [_BUFFER, self._architecture.unused, *spare])))
        self._tensors.check_all_read(unused)
        if self._adapter:
            self._adapter.tensors.check_all_read(unused)

    def _settle_head(self, doubts: list[str]) -> bool:
        """Whether a head that the config ties is the embedding."""
        tensors, shape = self._tensors, (self.config.vocab_size, self.config.width)
        embedding, tied = str(self._architecture.tensors["embedding"]), True
        if HEAD in tensors and embedding in tensors:
            tied = np.array_equal(tensors.read(HEAD, shape), tensors.read(embedding, shape))
            if not tied:
                doubts.append(
                    "its config ties the head to the embedding (tie_word_embeddings), but "
                    f"{HEAD} differs from {tensors.stored(embedding)}; the stored head is used"
                )
        else:  # Some tools keep a shared tensor under the head's name alone.
            tensors.share(embedding, HEAD)
        if tied and self._adapter and any(map(self._adapter.changes, (embedding, HEAD))):
            return np.array_equal(self.read("embedding", shape), self.read("unembedding", shape))
        return tied
