"""Reads a `Transformer`'s weights from a checkpoint of transformers."""

import dataclasses
import itertools

import numpy as np

from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.checkpoints.hf_layout import assemble, pieces_of
from jaxspec.checkpoints.lora import Adapter
from jaxspec.checkpoints.tensors import HEAD, BareNames, StoredWeight
from jaxspec.models.network.layer_config import AttentionConfig
from jaxspec.models.network.lora import Factors, LoRA, RowLayout, projections_of
from jaxspec.models.network.transformer import Transformer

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
        if self._adapter is None:
            return assemble(self._model, self._tensors, name, shape)
        weight = assemble(self._model, self._adapter.over(self._tensors), name, shape)
        if len(shape) > 1 and not name.endswith(".bias"):
            for a, b, scale in self._adapter.factors(self._model, name, shape)[0].values():
                weight = weight.astype(np.float32, copy=False) + (scale * b @ a).reshape(shape)
        return weight

    def read_quantized(self, name: str, shape: tuple[int, ...], axis: int) -> StoredWeight | None:
        """That matrix in 8 or 4 bits, if all its rows are stored alike and no adapter is merged."""
        whole = None
        for piece in pieces_of(self._model, self._tensors, name, shape):
            if piece.input_axis is None or (self._adapter and self._adapter.changes(piece.tensor)):
                return None
            own = self._tensors.read_quantized(piece.tensor, piece.shape, piece.input_axis)
            if own is None or (whole and own.group != whole.group):
                return None
            if whole is None:
                empty = (np.empty((*shape[:axis], x.shape[-1]), x.dtype) for x in own[:2])
                whole = StoredWeight(next(empty), next(empty), own.group)
            for target, source in zip(whole[:2], own[:2], strict=True):
                width = source.shape[-1]
                target.reshape(-1, width)[piece.rows] = source.reshape(-1, width)[piece.stored_rows]
        return whole

    def unmerged(self, adapter: Adapter, skeleton: Transformer) -> dict[str, LoRA]:
        """All of `adapter`, as adapters for the projections of a model of these shapes."""
        adapters = {}
        for path, projection in projections_of(skeleton).items():
            shape, parts = projection.weight.shape, {}
            found, owners = adapter.factors(self._model, f"{path}.weight", shape)
            for name, (a, b, scale) in found.items():
                b = b[:, owners == name]
                parts[name] = Factors(*((a, b) if len(shape) == 3 else (a[0], b[0])), scale)
            if parts:
                adapters[path] = LoRA(parts, _layout(owners))
        try:
            self._check_read(adapter.tensors)
        except ValueError as error:
            raise ValueError(
                f"merge=False takes only the low-rank factors of the layers' projections: {error}"
            ) from None
        return adapters

    def check_all_read(self) -> None:
        """Raises if a tensor is left over that is not known to leave the logits alone."""
        self._check_read(self._tensors)
        if self._adapter:
            self._check_read(self._adapter.tensors)

    @property
    def _model(self) -> TextModel:
        return TextModel(self.config, self._architecture, self._settings)

    def _check_read(self, tensors: BareNames) -> None:
        # Layers that share keys and values may still have stored projections of their own.
        spare = [
            rf"layers\.{layer}\.self_attn\.[kv]_(proj|norm)\..*"
            for layer, mixer in enumerate(self.config.mixers or ())
            if isinstance(mixer, AttentionConfig) and mixer.keys_from is not None
        ]
        tensors.ignore("|".join(filter(None, [_BUFFER, self._architecture.unused, *spare])))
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


def _layout(owners: np.ndarray) -> RowLayout:
    """The pattern that repeats along `owners`, which name the projection of each row."""
    runs = {name: len([*rows]) for name, rows in itertools.groupby(owners)}
    return tuple(runs.items()) if len(runs) > 1 else ((owners[0], 1),)
