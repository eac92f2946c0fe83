"""One Flax NNX transformer for the Llama family and GPT-2."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.core.model import Block, ModelOutput, causal_block
from jaxspec.core.modes import standard_promotion
from jaxspec.core.prompts import as_token_rows
from jaxspec.core.types import IntArrayLike, IntLike
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.kv_cache import KVCache, PendingKV
from jaxspec.models.network.layers import Layer, Norm, random_matrix
from jaxspec.models.network.rotary import rotation
from jaxspec.models.network.sharding import partitioned_by_xla
from jaxspec.models.network.window import WindowSizes, as_windows
from jaxspec.ops.linear import linear


class Transformer(nnx.Module):
    """A decoder that follows the `Model` protocol. Pass it to plain `jax.jit`, as any pytree.

    It computes in the dtype of its weights; norms, attention scores and logits are float32.

    Args:
        config: The architecture.
        rngs: For the random weights, as in `nnx.Rngs(0)`.
        dtype: The weights' dtype.
    """

    def __init__(
        self, config: TransformerConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32
    ) -> None:
        def table(rows: int, needed: bool) -> nnx.Param | None:
            return random_matrix(rows, config.width, dtype, rngs) if needed else None

        self.config = config
        self.embedding = random_matrix(config.vocab_size, config.width, dtype, rngs)
        self.position_embedding = table(config.context_length, config.rope_theta is None)
        # Not stacked and scanned: XLA would copy each layer's weights out of the stack every step.
        self.layers = nnx.List([Layer(config, dtype, rngs) for _ in range(config.num_layers)])
        self.norm = Norm(config.width, config, dtype)
        self.unembedding = table(config.vocab_size, not config.tied_head)

    @property
    def vocab_size(self) -> int:
        """The number of ids."""
        return self.config.vocab_size

    @property
    def context_length(self) -> int | None:
        """The config's, or None if it can grow and every layer's window fits in it."""
        config = self.config
        windows = as_windows(config.window, config.sinks, config.num_layers)
        bounded = all(window and window.size <= config.context_length for window in windows)
        return None if bounded and config.context_can_grow else config.context_length

    @property
    def eos(self) -> tuple[int, ...]:
        """The ids that end a sequence."""
        return self.config.eos

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the weights, the hidden states and the cache."""
        return self.embedding.dtype

    def inexact_parts(self) -> tuple[str, ...]:
        """Its sums that pass by the library's products, norms and attention, in words."""
        return ()

    def with_window(self, window: WindowSizes, *, sinks: IntLike = 0) -> "Transformer":
        """A model that shares these weights, and attends within a window.

        This changes the output once a sequence is longer than the window.

        Args:
            window: How many tokens a query sees, itself and the sinks included: one number, or
                one for each layer. None means all.
            sinks: How many tokens from the start of the sequence stay in every window.
        """
        model = jax.tree.map(lambda weight: weight, self)
        model.config = dataclasses.replace(self.config, window=window, sinks=sinks)
        return model

    @standard_promotion
    def __call__(self, tokens: IntArrayLike) -> Float[Array, "B T V"]:
        """The logits after every token of `[B, T]`, without a cache. Differentiable."""
        tokens = as_token_rows(tokens, self.vocab_size, self.context_length)
        output = self.forward(self.init_cache(len(tokens), 0), causal_block(tokens))
        return self.head(output.hidden)

    def init_cache(self, batch_size: int, capacity: int) -> KVCache:
        """An empty cache for `capacity` tokens a row. A layer keeps no more than its window."""
        config = self.config
        return KVCache.empty(
            batch_size,
            capacity,
            num_layers=config.num_layers,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            dtype=self.dtype,
            window=config.window,
            sinks=config.sinks,
        )

    @standard_promotion
    @partitioned_by_xla
    def forward(
        self,
        cache: KVCache,
        block: Block,
        pending: Sequence[PendingKV] | None = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        """Runs `block`; see `Model.forward`. Negative `layers` count from the last."""
        config = self.config
        for index in layers:
            static_int("layers", index, -config.num_layers, config.num_layers - 1)
        hidden, rotations = self.embed(block.tokens), {}
        if self.position_embedding is not None:
            hidden += self.position_embedding[...].at[block.positions].get(mode="clip")
        else:
            rotations[None] = rotation(config, block.positions)
            # To the sinks, a query stands at its rank within the window, not at its position.
            for window in filter(None, set(cache.windows) if config.sinks else ()):
                rotations[window] = rotation(config, jnp.minimum(block.positions, window.size - 1))
        states, entries = [], []
        for index, (layer, window) in enumerate(zip(self.layers, cache.windows, strict=True)):
            hidden, own = layer.run(
                hidden,
                cache.layer(index),
                block,
                None if pending is None else pending[index],
                (rotations.get(None), rotations.get(window) if window else None),
            )
            states.append(hidden)
            entries.append(own)
        return ModelOutput(self.norm(hidden), tuple(entries), tuple(states[i] for i in layers))

    @standard_promotion
    @partitioned_by_xla
    def commit(
        self,
        cache: KVCache,
        pending: Sequence[PendingKV],
        nodes: Int[Array, "B M"],
        count: Int[Array, " B"],
    ) -> KVCache:
        """Appends the pending nodes `nodes[b, :count[b]]` to each row `b`, in that order."""
        return cache.commit(pending, nodes, count)

    @standard_promotion
    @partitioned_by_xla
    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... E"]:
        """The tokens' embeddings, without positions."""
        return self.embedding[...].at[tokens].get(mode="clip")

    @standard_promotion
    @partitioned_by_xla
    def head(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        """Float32 logits from hidden states."""
        weight = self.embedding if self.unembedding is None else self.unembedding
        return linear(hidden, weight[...], dtype=jnp.float32)
