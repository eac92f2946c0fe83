"""What the networks that draft from a target's hidden states have in common."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.core.model import Block, Model
from jaxspec.models.caches.kv_cache import KVCache, PendingKV
from jaxspec.models.caches.layer_caches import empty_cache
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer import Layer
from jaxspec.models.network.modules import Norm
from jaxspec.models.network.rotary import Rotations
from jaxspec.models.whole_pass import real_logits
from jaxspec.ops.layers.linear import linear

EMBEDDING = -1
"""Among `features`, the target's embedding: what comes before its layer 0."""


def as_features(name: str, layers: object, first: int = EMBEDDING) -> tuple[int, ...]:
    """Checks the argument `name`, a list of layers, and renumbers it so `first` is `EMBEDDING`."""
    if not (isinstance(layers, list | tuple) and layers):
        raise ValueError(f"{name} must be a list of one or more layers; got {layers!r:.80}")
    return tuple(static_int(name, layer, first) - first + EMBEDDING for layer in layers)


class DraftVocabulary(nnx.Module):
    """A drafter's own embedding and head. Where it has none, it borrows the target's.

    Args:
        embedding: `[V, width]`.
        head: `[draft ids, width]`.
        columns: `[V]`: each target id's row of `head`, or a number past its end if it has none.
    """

    def __init__(
        self,
        embedding: Array | None = None,
        head: Array | None = None,
        columns: Array | None = None,
    ) -> None:
        self.embedding = None if embedding is None else nnx.Param(embedding)
        self.head = None if head is None else nnx.Param(head)
        self.columns = None if columns is None else nnx.Variable(columns)

    @staticmethod
    def of(
        ids: np.ndarray, size: int, embedding: Array | None, head: Array | None
    ) -> "DraftVocabulary":
        """A vocabulary whose head has a row for each of `ids`, out of the target's `size`."""
        columns = np.full(size, len(ids), np.int32)
        columns[ids] = np.arange(len(ids))
        is_whole = np.array_equal(columns, np.arange(size))
        return DraftVocabulary(embedding, head, None if is_whole else jnp.asarray(columns))

    @property
    def ids(self) -> Int[Array, " U"] | None:
        """The target's id for each row of `head`; None if they are the same."""
        if self.columns is None or self.head is None:
            return None
        return jnp.argsort(self.columns[...])[: len(self.head[...])]

    def embed(self, target: Model, tokens: Int[Array, "..."]) -> Float[Array, "... E"]:
        if self.embedding is None:
            return target.embed(tokens)
        return self.embedding[...].at[tokens].get(mode="clip")

    def logits(self, target: Model, hidden: Float[Array, "... D"]) -> Float[Array, "... U"]:
        """Float32 logits of the draft ids."""
        if self.head is None:
            return real_logits(target, hidden)
        return linear(hidden, self.head[...], dtype=jnp.float32)

    def widen(self, logits: Float[Array, "... U"]) -> Float[Array, "... V"]:
        """Spreads logits of the draft ids over the target's ids. The other ids get -inf."""
        if self.columns is None:
            return logits
        return logits.at[..., self.columns[...]].get(mode="fill", fill_value=-jnp.inf)


class DraftNetwork(nnx.Module):
    """Attention layers with a cache of their own, a last norm and a vocabulary.

    It reads the outputs of the target's layers `features` or, with None, its head's input.
    """

    def __init__(
        self,
        profile: TargetProfile,
        config: TransformerConfig,
        features: Sequence[int] | None,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(profile, TargetProfile):
            raise TypeError(f"profile must be a TargetProfile; got {type(profile).__name__}")
        if not isinstance(config, TransformerConfig):
            raise TypeError(f"config must be a TransformerConfig; got {type(config).__name__}")
        if config.mixers or config.rope_theta is None or config.norm_place != "before":
            raise ValueError("config must have no mixers, a rope_theta, and its norms before")
        self.profile, self.config = profile, config
        self.features = () if features is None else as_features("features", features)
        self.layers = nnx.List([Layer(config, i, dtype, rngs) for i in range(config.num_layers)])
        self.norm = Norm(config.width, config, dtype)
        self.vocabulary = DraftVocabulary()

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the weights and the cache."""
        return self.norm.weight.dtype

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The `features` that the target's pass has to keep."""
        return tuple(layer for layer in self.features if layer != EMBEDDING)

    def check(self, target: Model) -> None:
        """Raises unless `target`, which may be traced, has the sizes that this was made for."""
        profile, own, width = self.profile, self.vocabulary, self.config.width
        profile.check_sizes("network", target)
        ends = (own.embedding, profile.embedding_width), (own.head, profile.hidden_width)
        if any(weight is None and size != width for weight, size in ends):
            raise ValueError(
                f"network must be as wide as the target whose embedding and head it borrows, "
                f"{profile.hidden_width}; got {width}"
            )

    def init_cache(self, batch_size: int, capacity: int) -> KVCache:
        """An empty cache for `capacity` tokens a row."""
        cache = empty_cache(self.config, batch_size, capacity, self.dtype)
        assert isinstance(cache, KVCache)
        return cache

    def _embed(self, target: Model, tokens: Array) -> Array:
        return self.vocabulary.embed(target, tokens).astype(self.dtype)

    def _run_layers(
        self,
        hidden: Array,
        cache: KVCache,
        blocks: Sequence[Block],
        pending: Sequence[PendingKV] | None = None,
        start: int = 0,
    ) -> tuple[Array, tuple[PendingKV, ...]]:
        """The layers from `start` on. Each has its own of `blocks`, which differ only in mask."""
        config, rotations, entries = self.config, Rotations(blocks[0].positions), []
        for index in range(start, len(self.layers)):
            context = cache.layer(index), blocks[index], pending[index] if pending else None
            rotation = rotations.of(config.attention, config.windows[index])
            hidden, entry, _ = self.layers[index].run(hidden, *context, rotation, None, None)
            entries.append(entry)
        return hidden, tuple(entries)
