"""A network that fills in a whole block of masked tokens in one pass."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import flag, positive, static_int
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.model import Block, Model
from jaxspec.models.caches.kv_cache import KVCache, PendingKV
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import MAX_WIDTH
from jaxspec.models.network.modules import Linear, Norm, random_matrix
from jaxspec.models.network.rotary import rotation
from jaxspec.ops.layers.quantized import widened


class BlockNetwork(DraftNetwork):
    """DFlash (arXiv 2602.06036) or, with a Markov head, DSpark, for a `BlockDrafter`.

    Its cache holds keys and values made from the target's features. The root and a run of mask
    tokens attend to those, and to one another.

    Args:
        profile: The target's `TargetProfile`.
        config: The shape of its layers. `embedding_scale` and `logit_cap` apply too.
        features: The target's layers whose outputs it reads, in order; -1 is the embedding.
        block_size: The number of slots in a block: the root, and then mask tokens.
        mask_token: The id of the mask tokens.
        from_anchor: Whether each slot drafts the token after it, the root's too, or its own.
        causal: Whether a slot sees only those before it. If None, in the layers with a window.
        markov_rank: The rank of a bias on each draft from the token before it, or 0 for none.
        confidence_inputs: The input size of a confidence head, which is the width with or without
            `markov_rank` added; or 0 for no such head.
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
        confidence_inputs: int = 0,
        draft_ids: int | None = None,
        logit_scale: float = 1.0,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(profile, config, features, dtype, rngs)
        self.from_anchor = flag("from_anchor", from_anchor)
        self.block_size = static_int("block_size", block_size, 2 - from_anchor, MAX_DEPTH)
        self.mask_token = static_int("mask_token", mask_token, 0, profile.vocab_size - 1)
        has_window = {window is not None for window in config.windows}
        if causal is None and len(has_window) == 1:  # One spelling, so that equal networks compare.
            causal = has_window.pop()
        self.causal = None if causal is None else flag("causal", causal)
        self.logit_scale = positive("logit_scale", logit_scale)
        joined = profile.hidden_width * len(self.features)
        self.projection = Linear(joined, config.width, False, dtype, rngs)
        self.context_norm = Norm(config.width, config, dtype)
        # A copy of every layer's key and value projections, so that one product makes them all.
        rows = 2 * config.num_layers * config.num_kv_heads * config.head_dim
        self.context = Linear(config.width, rows, config.qkv_bias, dtype, rngs)
        self.markov_rank = rank = static_int("markov_rank", markov_rank, 0, MAX_WIDTH)
        ids = static_int("draft_ids", draft_ids or profile.vocab_size, 1, profile.vocab_size)
        self.markov_embedding = (
            random_matrix(profile.vocab_size, rank, dtype, rngs) if rank else None
        )
        self.markov_head = Linear(rank, ids, False, dtype, rngs) if rank else None
        self.confidence_inputs = inputs = static_int("confidence_inputs", confidence_inputs, 0)
        if inputs not in (allowed := {0, config.width, config.width + rank}):
            raise ValueError(f"confidence_inputs must be one of {sorted(allowed)}; got {inputs}")
        self.confidence_head = Linear(inputs, 1, True, dtype, rngs) if inputs else None

    @property
    def num_drafts(self) -> int:
        """How many tokens a pass drafts."""
        return self.block_size - (not self.from_anchor)

    def read(self, features: Sequence[Array], positions: Int[Array, "B M"]) -> list[PendingKV]:
        """Each layer's entries for the cache, from the target's features at `positions`."""
        config, rotary = self.config, rotation(self.config.attention, positions)
        states = self.projection(jnp.concatenate(features, axis=-1))
        shape = *positions.shape, config.num_layers, 2, config.num_kv_heads, config.head_dim
        pairs = self.context(states, norm=self.context_norm.fused()).reshape(shape)
        entries = []
        for index, layer in enumerate(self.layers):
            keys, norm = pairs[:, :, index, 0], layer.attention and layer.attention.key_norm
            keys, values = rotary.apply(norm(keys) if norm else keys), pairs[:, :, index, 1]
            entries.append(PendingKV(keys, values, positions if config.windows[index] else None))
        return entries

    def copy_context(self) -> None:
        """Sets `context` to the layers' rows for keys and values, after those have changed."""

        def rows(parts: Sequence[Array]) -> Array:
            heads, size = self.config.num_kv_heads, self.config.head_dim
            pairs = [each.reshape(heads, -1, size, *each.shape[1:])[:, -2:] for each in parts]
            return jnp.stack(pairs).swapaxes(1, 2).reshape(-1, *parts[0].shape[1:])

        projections = [layer.attention.qkv for layer in self.layers if layer.attention]
        self.context.weight = nnx.Param(rows([widened(each.weight[...]) for each in projections]))
        if self.context.bias is not None:
            biases = [each.bias[...] for each in projections if each.bias is not None]
            self.context.bias[...] = rows(biases)

    def blocks(
        self,
        target: Model,
        cache: KVCache,
        roots: Int[Array, "B A"],
        starts: Int[Array, "B A"],
        context: Sequence[PendingKV] | None = None,
    ) -> Float[Array, "B A K D"]:
        """The states of each draft, in a block for each of the `roots`, at the positions `starts`.

        Args:
            context: Entries from position 0 on, in place of the cache's. A block sees those before
                its start.
        """
        config, size, (rows, count) = self.config, self.block_size, roots.shape
        owners, slots = jnp.divmod(jnp.arange(count * size, dtype=jnp.int32), size)
        tokens = jnp.where(slots == 0, roots[:, owners], self.mask_token)
        earlier = jnp.arange(context[0].keys.shape[1] if context else 0) < starts[:, owners, None]

        def block(causal: bool) -> Block:
            own = (owners[:, None] == owners) & ((slots[:, None] >= slots) | (not causal))
            masks = [earlier, jnp.broadcast_to(own, (rows, *own.shape))]
            return Block(tokens, starts[:, owners] + slots, jnp.concatenate(masks, axis=2))

        blocks = [block(bool(w) if self.causal is None else self.causal) for w in config.windows]
        embedded = self._embed(target, tokens) * config.embedding_scale
        hidden = self._run_layers(embedded, cache, blocks, context)[0]
        return self.norm(hidden.reshape(rows, count, size, -1)[:, :, size - self.num_drafts :])

    def unbiased(self, target: Model, states: Float[Array, "*R D"]) -> Float[Array, "*R U"]:
        """The logits of some drafts, over the draft vocabulary and without the Markov bias."""
        logits = self.vocabulary.logits(target, states) * self.logit_scale
        return logits if (cap := self.config.logit_cap) is None else cap * jnp.tanh(logits / cap)

    def biased(
        self, unbiased: Float[Array, "*R U"], before: Int[Array, "*R"]
    ) -> Float[Array, "*R U"]:
        """Adds the Markov head's bias from the token `before` each draft."""
        if self.markov_head is None:
            return unbiased
        return unbiased + self.markov_head(self._markov_rows(before), dtype=jnp.float32)

    def confidence(
        self, states: Float[Array, "*R D"], before: Int[Array, "*R"]
    ) -> Float[Array, "*R"] | None:
        """The logit of each draft's chance to be accepted, if those before it are."""
        if self.confidence_head is None:
            return None
        if self.confidence_inputs > self.config.width:
            states = jnp.concatenate([states, self._markov_rows(before)], axis=-1)
        return self.confidence_head(states, dtype=jnp.float32)[..., 0]

    def _markov_rows(self, tokens: Array) -> Array:
        assert self.markov_embedding is not None
        return self.markov_embedding[...].at[tokens].get(mode="clip")
