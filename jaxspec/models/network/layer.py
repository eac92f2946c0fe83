"""One layer: a mixer of tokens, then an MLP or experts, each added to the residual stream."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.gradients import look_up
from jaxspec.core.model import Block, DeltaChain, PaddedBlock
from jaxspec.core.packing import Packing
from jaxspec.core.types import PyTree
from jaxspec.models.caches.delta_state import DeltaState
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.delta_net import DeltaNet
from jaxspec.models.network.experts import Experts, NormedExperts
from jaxspec.models.network.layer_config import AttentionConfig, ExpertsConfig
from jaxspec.models.network.lora import refuse_flax_lora
from jaxspec.models.network.modules import MLP, Linear, Norm, random_matrix, rounded
from jaxspec.models.network.self_attention import Attention, SharedKeys
from jaxspec.models.network.sharding import gathered
from jaxspec.ops.layers.packed_attention import attend_packed
from jaxspec.ops.layers.parts import Normalisation, Rotation


class Layer(nnx.Module):
    """It has `attention` or a `delta_net`, and an `mlp` or `experts`; the others are None."""

    def __init__(
        self, config: TransformerConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        def norm(place: str) -> Norm | None:
            is_there = config.norm_place in (place, "both")
            return Norm(config.width, config, dtype) if is_there else None

        mixer, mlp, rest = config.mixer(index), config.mlp(index), (config, dtype, rngs)
        if isinstance(mixer, AttentionConfig):
            self.attention, self.delta_net = Attention(mixer, *rest), None
        else:
            self.attention, self.delta_net = None, DeltaNet(mixer, *rest)
        if isinstance(mlp, ExpertsConfig):
            kind = NormedExperts if mlp.normed_branches else Experts
            self.mlp, self.experts = None, kind(mlp, *rest)
        else:
            self.mlp, self.experts = MLP(mlp, *rest), None
        self.attention_norm, self.attention_output_norm = norm("before"), norm("after")
        self.mlp_norm, self.mlp_output_norm = norm("before"), norm("after")
        self.input_gate = InputGate(*rest) if config.layer_input_width else None
        self.output_scale = nnx.Param(jnp.ones(1, dtype)) if config.layer_scale else None

    @jax.jit  # Layers of one shape are then traced once, however many there are.
    def run(
        self,
        hidden: Array,
        cache: PyTree,
        block: Block | Packing,
        pending: PyTree,
        rotations: tuple[Rotation | None, Rotation | None],
        borrowed: SharedKeys | None,
        layer_input: Array | None,
    ) -> tuple[Array, PyTree, SharedKeys | None]:
        """The new hidden states, what `commit` would store, and the keys for layers to borrow."""
        refuse_flax_lora(self)
        if isinstance(block, Packing):
            hidden, keys = self._run_packed(hidden, cache, block, rotations, borrowed, layer_input)
            return hidden, None, keys
        if isinstance(block, DeltaChain):  # A pass over whole sequences, as in training.
            self = gathered(self)
        inputs = self._mixer_inputs(hidden)
        if self.attention is not None:
            mixed, entry, keys = self.attention(*inputs, cache, block, pending, rotations, borrowed)
        else:
            assert self.delta_net is not None
            (mixed, entry), keys = self.delta_net(*inputs, cache, block, pending), None
        in_use = block.in_use if isinstance(block, PaddedBlock) else None
        return self._after_mixer(hidden, mixed, layer_input, in_use), entry, keys

    @jax.checkpoint  # The backward pass keeps only each layer's input.
    def _run_packed(
        self,
        hidden: Array,
        cache: PyTree,
        packing: Packing,
        rotations: tuple[Rotation | None, Rotation | None],
        borrowed: SharedKeys | None,
        layer_input: Array | None,
    ) -> tuple[Array, SharedKeys | None]:
        """Only the mixer sees whole rows. The rest runs on a chunk of slots at a time."""
        # The loops' `late_zeros` depend on `packing`, and must wait for this layer's turn.
        hidden, packing = jax.lax.optimization_barrier((hidden, packing))
        self = gathered(self)
        if (attention := self.attention) is None:
            return self._run_packed_delta_net(hidden, cache, packing, layer_input), None

        def before(hidden: Array) -> Array:
            return attention.project(*self._mixer_inputs(hidden)[:2])

        def after(hidden: Array, attended: Array, layer_input: Array | None) -> Array:
            mixed = attention.finish(attended, *self._mixer_inputs(hidden))
            return self._after_mixer(hidden, mixed, layer_input)

        groups, settings, keys = attention.heads(packing.map(before, hidden), borrowed)
        settings = replace(settings, int8=cache.int8)
        attended = attend_packed((groups, *rotations), settings, packing, cache.window)
        return packing.map(after, hidden, attended, layer_input), keys

    def _run_packed_delta_net(
        self, hidden: Array, state: DeltaState, packing: Packing, layer_input: Array | None
    ) -> Array:
        mixer = self.delta_net
        assert mixer is not None

        def before(hidden: Array) -> Array:
            return mixer.inputs(hidden, norm=self._mixer_inputs(hidden)[1])

        def after(hidden: Array, outputs: Array, layer_input: Array | None) -> Array:
            mixed = mixer.output(outputs, residual=self._mixer_inputs(hidden)[2])
            return self._after_mixer(hidden, mixed, layer_input)

        rows = packing.unpack(packing.map(before, hidden))
        outputs, _ = mixer.mix(rows, replace(state, counts=packing.lengths.ravel()), None, None)
        return packing.map(after, hidden, packing.pack(outputs), layer_input)

    def _mixer_inputs(self, hidden: Array) -> tuple[Array, Normalisation | None, Array | None]:
        return _sublayer_inputs(hidden, self.attention_norm, self.attention_output_norm)

    def _after_mixer(
        self, hidden: Array, mixed: Array, layer_input: Array | None, in_use: Array | None = None
    ) -> Array:
        hidden = _sublayer_output(hidden, mixed, self.attention_output_norm)

        inputs = _sublayer_inputs(hidden, self.mlp_norm, self.mlp_output_norm)
        if self.experts is not None:
            output = self.experts(*inputs, in_use)
        else:
            assert self.mlp is not None
            output = self.mlp(*inputs)
        hidden = _sublayer_output(hidden, output, self.mlp_output_norm)

        if self.input_gate is not None and layer_input is not None:
            hidden = self.input_gate(hidden, layer_input)
        if self.output_scale is not None:
            hidden = rounded(hidden * self.output_scale[...])
        return hidden


def _sublayer_inputs(
    hidden: Array, before: Norm | None, after: Norm | None
) -> tuple[Array, Normalisation | None, Array | None]:
    """A sublayer's input, norm and residual. With a norm `after` it, the residual comes later."""
    return hidden, None if before is None else before.fused(), hidden if after is None else None


def _sublayer_output(hidden: Array, output: Array, after: Norm | None) -> Array:
    return output if after is None else rounded(hidden + after(output))


class LayerInputs(nnx.Module):
    """Gemma 4's second embedding, a part for each layer: half a table, half the first embedding."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.size = config.layer_input_width
        columns = config.num_layers * self.size
        self.embedding = random_matrix(config.vocab_size, columns, dtype, rngs)
        self.projection = Linear(config.width, columns, False, dtype, rngs)
        self.norm = Norm(self.size, config, dtype)

    def __call__(
        self, tokens: Int[Array, "B N"], embedded: Float[Array, "B N D"]
    ) -> Float[Array, "B N L P"]:
        shape = (*tokens.shape, -1, self.size)
        looked_up = rounded(look_up(self.embedding[...], tokens) * self.size**0.5)
        projected = rounded(self.projection(embedded) * embedded.shape[-1] ** -0.5)
        both = rounded(self.norm(projected.reshape(shape)) + looked_up.reshape(shape))
        return rounded(both * 0.5**0.5)


class InputGate(nnx.Module):
    """Adds a layer's part of `LayerInputs` to the residual stream, gated by that stream."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.gate = Linear(config.width, config.layer_input_width, False, dtype, rngs)
        self.output = Linear(config.layer_input_width, config.width, False, dtype, rngs)
        self.norm = Norm(config.width, config, dtype)

    def __call__(self, hidden: Array, layer_input: Array) -> Array:
        gated = rounded(self.gate(hidden, activation=self.activation) * layer_input)
        return rounded(hidden + self.norm(self.output(gated)))
