"""The layer for multi-token prediction that some models are trained with."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.model import Block, Model
from jaxspec.models.caches.kv_cache import KVCache, PendingKV
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.modules import Linear, Norm


class MtpNetwork(DraftNetwork):
    """A model's own multi-token prediction, for an `EagleDrafter`. It reads the head's input.

    Args:
        profile: The target's `TargetProfile`.
        config: The shape of its layers.
        rngs: For the random weights.
        dtype: The weights' dtype.
    """

    def __init__(
        self,
        profile: TargetProfile,
        config: TransformerConfig,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(profile, config, None, dtype, rngs)
        self.token_norm = Norm(config.width, config, dtype)
        self.state_norm = Norm(config.width, config, dtype)
        self.projection = Linear(2 * config.width, config.width, False, dtype, rngs)

    def read(self, features: Sequence[Array]) -> Array:
        """The states at some nodes, which are the target's hidden states there."""
        return features[0]

    def __call__(
        self,
        target: Model,
        states: Array,
        cache: KVCache,
        block: Block,
        pending: Sequence[PendingKV] | None = None,
    ) -> tuple[Array, tuple[PendingKV, ...]]:
        """The states at the block's tokens, from those before them, and the nodes' keys."""
        halves = [self.token_norm(self._embed(target, block.tokens)), self.state_norm(states)]
        hidden = self.projection(jnp.concatenate(halves, axis=-1))
        hidden, entries = self._run_layers(hidden, cache, [block] * len(self.layers), pending)
        return self.norm(hidden), entries

    def logits(self, target: Model, states: Array) -> Array:
        """The logits of the token after each state, over the target's ids."""
        return self.vocabulary.widen(self.vocabulary.logits(target, states))
