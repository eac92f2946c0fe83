"""EAGLE-3 and multi-token prediction: networks that guess a state from the last one and a token."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.checks import flag
from jaxspec.core.model import Block, Model
from jaxspec.models.caches.kv_cache import KVCache, PendingKV
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.modules import Linear, Norm
from jaxspec.models.network.rotary import Rotations


class EagleNetwork(DraftNetwork):
    """EAGLE-3 (arXiv 2503.01840), for an `EagleDrafter`.

    Its first layer attends from a token's embedding beside the state before that token.

    Args:
        profile: The target's `TargetProfile`.
        config: The shape of its layers.
        features: The target's layers whose outputs it reads, in order; -1 is the embedding.
        norm_before_fc: Whether the features are normalised together.
        fc_norm: Whether each feature is normalised on its own, as in EAGLE 3.1.
        norm_before_residual: Whether the first layer adds to the normalised state.
        norm_output: Whether the next step takes the normalised output, as in EAGLE 3.1.
        norm_before_head: Whether the head takes the normalised output.
        rngs: For the random weights.
        dtype: The weights' dtype.
    """

    def __init__(
        self,
        profile: TargetProfile,
        config: TransformerConfig,
        features: Sequence[int],
        *,
        norm_before_fc: bool = False,
        fc_norm: bool = False,
        norm_before_residual: bool = False,
        norm_output: bool = False,
        norm_before_head: bool = True,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(profile, config, features, dtype, rngs)
        if flag("norm_before_fc", norm_before_fc) & flag("fc_norm", fc_norm):
            raise ValueError("norm_before_fc and fc_norm must not both be true")
        self.norm_before_residual = flag("norm_before_residual", norm_before_residual)
        self.norm_output = flag("norm_output", norm_output)
        self.norm_before_head = flag("norm_before_head", norm_before_head)
        if norm_output and not norm_before_head:
            raise ValueError("norm_before_head must be true if norm_output is")
        each, joined = profile.hidden_width, profile.hidden_width * len(features)
        self.joint_norm = Norm(joined, config, dtype) if norm_before_fc else None
        self.feature_norms = nnx.List([Norm(each, config, dtype) for _ in features if fc_norm])
        self.projection = Linear(joined, config.width, False, dtype, rngs)
        self.state_norm = Norm(config.width, config, dtype)
        attention = self.layers[0].attention
        assert attention is not None
        rows = len(attention.qkv.weight[...])
        attention.qkv = Linear(2 * config.width, rows, config.qkv_bias, dtype, rngs)

    def read(self, features: Sequence[Array]) -> Array:
        """The states at some nodes, from the target's features there."""
        if self.feature_norms:
            features = [norm(each) for norm, each in zip(self.feature_norms, features, strict=True)]
        joint = self.joint_norm and self.joint_norm.fused()
        return self.projection(jnp.concatenate(features, axis=-1), norm=joint)

    def __call__(
        self,
        target: Model,
        states: Array,
        cache: KVCache,
        block: Block,
        pending: Sequence[PendingKV] | None = None,
    ) -> tuple[Array, tuple[PendingKV, ...]]:
        """The states at the block's tokens, from those before them, and the nodes' keys."""
        first, rotations = self.layers[0], Rotations(block.positions)
        assert first.attention and first.attention_norm and first.mlp and first.mlp_norm  # noqa: PT018
        normed = self.state_norm(states)
        hidden, entry, _ = first.attention(
            jnp.concatenate([first.attention_norm(self._embed(target, block.tokens)), normed], -1),
            None,
            normed if self.norm_before_residual else states,
            cache.layer(0),
            block,
            pending[0] if pending else None,
            rotations.of(self.config.attention, self.config.windows[0]),
            None,
        )
        assert entry is not None
        hidden = first.mlp(hidden, first.mlp_norm.fused(), hidden)
        hidden, rest = self._run_layers(hidden, cache, [block] * len(self.layers), pending, start=1)
        return self.norm(hidden) if self.norm_output else hidden, (entry, *rest)

    def logits(self, target: Model, states: Array) -> Array:
        """The logits of the token after each state, over the target's ids."""
        return self.vocabulary.widen(self.own_logits(target, states))

    def own_logits(self, target: Model, states: Array) -> Array:
        """The logits of the token after each state, over the draft vocabulary."""
        needs_norm = self.norm_before_head and not self.norm_output
        return self.vocabulary.logits(target, self.norm(states) if needs_norm else states)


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
