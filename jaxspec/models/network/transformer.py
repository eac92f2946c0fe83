"""One Flax NNX transformer, whose layers each choose a mixer and an MLP."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.gradients import as_stored, look_up
from jaxspec.core.jax_utils.mesh import compiler_devices, whole_rows
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.model import Block, ModelOutput
from jaxspec.core.packing import Packing
from jaxspec.core.prompts import as_token_rows
from jaxspec.core.types import IntArrayLike, IntLike, PyTree
from jaxspec.models.caches.layer_caches import (
    Cache,
    Pending,
    commit,
    empty_cache,
    key_owner,
    layer_caches,
)
from jaxspec.models.caches.window import WindowSizes
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer import Layer, LayerInputs
from jaxspec.models.network.lora import projections_of
from jaxspec.models.network.modules import Norm, random_matrix, rounded
from jaxspec.models.network.quantized import ModelWeight
from jaxspec.models.network.rotary import Rotations
from jaxspec.models.network.sharding import gathered, partitioned_by_xla, with_head_gathered
from jaxspec.models.whole_pass import whole_pass
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.linear import linear
from jaxspec.ops.layers.quantized import Quantized, Weight

# XLA optimises this once for all layers of one shape. JAX 0.10 has no such option, and inlines it.
_run_apart = jax.jit(Layer.run, inline=hasattr(jax, "Inline") and jax.Inline.XLA_LATE)
_MANY_LAYERS = 8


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
        self.embedding: ModelWeight = random_matrix(config.vocab_size, config.width, dtype, rngs)
        self.position_embedding = table(config.context_length, config.rope_theta is None)
        # Not stacked and scanned: XLA would copy each layer's weights out of the stack every step.
        self.layers = nnx.List([Layer(config, i, dtype, rngs) for i in range(config.num_layers)])
        self.norm = Norm(config.width, config, dtype)
        self.unembedding: ModelWeight | None = table(config.vocab_size, not config.tied_head)
        self.layer_inputs = LayerInputs(config, dtype, rngs) if config.layer_input_width else None

    @property
    def vocab_size(self) -> int:
        """The number of ids."""
        return self.config.vocab_size

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence may hold, as the config states it.

        It is None, for no limit, if positions can go past that length and every attention layer has
        a window that fits in it.
        """
        config = self.config
        windows = [
            w for w, layer in zip(config.windows, self.layers, strict=True) if layer.attention
        ]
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

    @property
    def supports_pages(self) -> bool:
        """True: a `Scheduler` may keep its cache in pages."""
        return True

    def inexact_parts(self) -> tuple[str, ...]:
        """None: every part of this model has a kernel. `backend_info` tells whether they run."""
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

    def without_lora(self) -> "Transformer":
        """A model that shares these weights, and has no adapters: the reference policy in RL."""
        model = jax.tree.map(lambda weight: weight, self)
        for projection in projections_of(model).values():
            if projection.lora:
                del projection.lora
        return model

    @standard_promotion
    def __call__(self, tokens: IntArrayLike) -> Float[Array, "B T V"]:
        """The logits after every token of `[B, T]`, without a cache. Differentiable."""
        tokens = as_token_rows(tokens, self.vocab_size, self.context_length)
        model = as_stored(self)
        return with_head_gathered(model).head(whole_pass(model, tokens).hidden)

    def init_cache(self, batch_size: int, capacity: int) -> Cache:
        """An empty cache for `capacity` tokens a row. A layer keeps no more than its window."""
        return empty_cache(self.config, batch_size, capacity, self.dtype)

    @standard_promotion
    @partitioned_by_xla
    def forward(
        self,
        cache: Cache,
        block: Block,
        pending: Sequence[Pending] | None = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        """Runs `block`; see `Model.forward`. Negative `layers` count from the last."""
        return self._run_layers(cache, block, pending, layers)

    def _run_layers(
        self,
        cache: Cache,
        block: Block | Packing,
        pending: Sequence[Pending] | None,
        layers: tuple[int, ...],
    ) -> ModelOutput:
        """`forward`, which `whole_pass` also calls for whole sequences that it has packed."""
        config = self.config
        for index in layers:
            static_int("layers", index, -config.num_layers, config.num_layers - 1)
        hidden = self.embed(block.tokens)
        inputs = self.layer_inputs(block.tokens, hidden) if self.layer_inputs else None
        if self.position_embedding is not None:
            hidden += look_up(self.position_embedding[...], block.positions)
        rotations, windows = Rotations(block.positions), config.windows
        caches, states, entries, shared_keys = layer_caches(config, cache), [], [], {}
        run = _run_apart if self._compiles_layers_apart(block) else Layer.run
        for index, (layer, layer_cache) in enumerate(zip(self.layers, caches, strict=True)):
            owner = key_owner(config, index)
            hidden, entry, shared_keys[index] = run(
                layer,
                hidden,
                layer_cache,
                block,
                None if pending is None else pending[owner],
                rotations.of(config.mixer(index), windows[index]),
                shared_keys.get(owner),
                None if inputs is None else inputs[:, :, index],
            )
            states.append(hidden)
            entries.append(entry)
        return ModelOutput(self.norm(hidden), tuple(entries), tuple(states[i] for i in layers))

    def _compiles_layers_apart(self, block: Block | Packing) -> bool:
        """That saves compile time, but would slow a GPU's program, and quantised weights'."""
        if len(self.layers) < _MANY_LAYERS or isinstance(block, Packing) or not on_cpu():
            return False
        weights = jax.tree.leaves(self.layers)
        return compiler_devices(weights) == 1 and all(each.dtype.itemsize > 1 for each in weights)

    @standard_promotion
    @partitioned_by_xla
    def commit(
        self,
        cache: Cache,
        pending: Sequence[Pending],
        nodes: Int[Array, "B M"],
        count: Int[Array, " B"],
    ) -> Cache:
        """Appends the pending nodes `nodes[b, :count[b]]` to each row `b`, in that order."""
        return commit(cache, pending, nodes, count)

    @standard_promotion
    @partitioned_by_xla
    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... E"]:
        """The tokens' embeddings, without positions."""
        rows = jax.tree.map(lambda table: look_up(table, tokens), gathered(self.embedding[...]))
        rows = whole_rows(rounded(rows.widen()) if isinstance(rows, Quantized) else rows)
        scale = self.config.embedding_scale
        return rows if scale == 1 else rounded(rows * scale)

    @standard_promotion
    @partitioned_by_xla
    def head(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        """Float32 logits from hidden states."""
        weight = self.embedding if self.unembedding is None else self.unembedding
        logits, cap = _logits(hidden, weight[...]), self.config.logit_cap
        return logits if cap is None else rounded(cap * jnp.tanh(rounded(logits / cap)))


def _logits(hidden: Array, weight: Weight) -> Array:
    """The head's product, in float32. A bfloat16 head's derivatives are bfloat16 products.

    With a float32 cotangent they would run at half the speed, on a widened copy of the weights.
    """
    if weight.dtype != jnp.bfloat16:  # In float16, the cotangent would underflow.
        return linear(hidden, weight, dtype=jnp.float32)
    logits = linear(*jax.lax.stop_gradient((hidden, weight)), dtype=jnp.float32)
    return _with_narrow_derivative(logits, hidden, weight)


@jax.custom_jvp
def _with_narrow_derivative(logits: Array, hidden: Array, weight: Weight) -> Array:
    return logits


@_with_narrow_derivative.defjvp
@standard_promotion
def _(at: PyTree, along: PyTree) -> tuple[Array, Array]:
    _, moved = jax.jvp(functools.partial(linear, backend="xla"), at[1:], along[1:])
    return _with_narrow_derivative(*at), moved.astype(jnp.float32)
