"""A network that fills in a whole block of masked tokens in one pass."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import flag, positive, static_int
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.model import Block, Model
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.draft_network import DraftNetwork
from jaxspec.models.network.kv_cache import KVCache, PendingKV
from jaxspec.models.network.layers import Linear, Norm, random_matrix
from jaxspec.models.network.limits import MAX_WIDTH
from jaxspec.models.network.rotary import rotation
from jaxspec.models.network.target_profile import TargetProfile


class BlockNetwork(DraftNetwork):
    """DFlash (arXiv 2602.06036) or, with a Markov head, DSpark, for a `BlockDrafter`.

    Its cache holds keys and values made from the target's features. The root and a run of mask
    tokens attend to those, and to one another.

    Args:
        profile: Of the target.
        config: The shape of its layers. `embedding_scale` and `logit_cap` apply too.
        features: The target's layers whose outputs it reads, in order; -1 is the embedding.
        block_size: The root and the mask tokens.
        mask_token: Their id.
        from_anchor: Whether each slot drafts the token after it, the root's too, or its own.
        causal: Whether a slot sees only those before it. If None, in the layers with a window.
        markov_rank: The rank of a bias on each draft from the token before it, or 0 for none.
        draft_ids: The size of its head, if that is not the target's.
        logit_scale: Multiplies the logits, before any cap.
        rngs: For the random weights.
        dtype: The weights' dtype.
    """

    def __init__(
        self,
        profile: TargetProfile,
        config: TransformerConfig,
        features: Sequence[int],
        *,
        block_size: int,
        mask_token: int,
        from_anchor: bool = False,
        causal: bool | None = None,
        markov_rank: int = 0,
        draft_ids: int | None = None,
        logit_scale: float = 1.0,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(profile, config, features, dtype, rngs)
        self.from_anchor = flag("from_anchor", from_anchor)
        self.block_size = static_int("block_size", block_size, 2 - from_anchor, MAX_DEPTH)
        self.mask_token = static_int("mask_token", mask_token, 0, profile.vocab_size - 1)
        self.causal = None if causal is None else flag("causal", causal)
        self.logit_scale = positive("logit_scale", logit_scale)
        joined = profile.hidden_width * len(self.features)
        self.projection = Linear(joined, config.width, False, dtype, rngs)
        self.context_norm = Norm(config.width, config, dtype)
        # Every layer's rows for keys and values once more, so that one product makes them all.
        rows = 2 * config.num_layers * config.num_kv_heads * config.head_dim
        self.context = Linear(config.width, rows, config.qkv_bias, dtype, rngs)
        rank = static_int("markov_rank", markov_rank, 0, MAX_WIDTH)
        ids = static_int("draft_ids", draft_ids or profile.vocab_size, 1, profile.vocab_size)
        self.markov_embedding = (
            random_matrix(profile.vocab_size, rank, dtype, rngs) if rank else None
        )
        self.markov_head = Linear(rank, ids, False, dtype, rngs) if rank else None

    @property
    def num_drafts(self) -> int:
        """How many tokens a pass drafts."""
        return self.block_size - (not self.from_anchor)

    def read(self, features: Sequence[Array], positions: Int[Array, "B M"]) -> list[PendingKV]:
        """Each layer's entries for the cache, from the target's features at `positions`."""
        config, turn = self.config, rotation(self.config.attention, positions)
        states = self.projection(jnp.concatenate(features, axis=-1))
        shape = *positions.shape, config.num_layers, 2, config.num_kv_heads, config.head_dim
        pairs = self.context(states, norm=self.context_norm.fused()).reshape(shape)
        entries = []
        for index, layer in enumerate(self.layers):
            keys, norm = pairs[:, :, index, 0], layer.attention and layer.attention.key_norm
            entries.append(
                PendingKV(turn.apply(norm(keys) if norm else keys), pairs[:, :, index, 1])
            )
        return entries

    def __call__(
        self, target: Model, cache: KVCache, root: Int[Array, " B"], count: int
    ) -> Float[Array, "B K U"]:
        """The logits of the first `count` drafts, over its own ids and without the bias."""
        config, size = self.config, self.block_size
        slots = jnp.arange(size, dtype=jnp.int32)
        tokens = jnp.where(slots == 0, root[:, None], self.mask_token)

        def block(causal: bool) -> Block:
            mask = jnp.tri(size, dtype=bool) | (not causal)
            masks = jnp.broadcast_to(mask, (len(root), size, size))
            return Block(tokens, cache.lengths[:, None] + slots, masks)

        blocks = [block(bool(w) if self.causal is None else self.causal) for w in config.windows]
        embedded = self._embed(target, tokens) * config.embedding_scale
        hidden = self._run_layers(embedded, cache, blocks)[0][:, size - self.num_drafts :][
            :, :count
        ]
        logits = self.vocabulary.logits(target, self.norm(hidden)) * self.logit_scale
        return logits if (cap := config.logit_cap) is None else cap * jnp.tanh(logits / cap)

    def logits(
        self, unbiased: Float[Array, "B U"], before: Int[Array, " B"]
    ) -> Float[Array, "B V"]:
        """Those of one draft, over the target's ids, given the token `before` it."""
        if self.markov_embedding is None or self.markov_head is None:
            return self.vocabulary.widen(unbiased)
        embedded = self.markov_embedding[...].at[before].get(mode="clip")
        return self.vocabulary.widen(unbiased + self.markov_head(embedded, dtype=jnp.float32))
