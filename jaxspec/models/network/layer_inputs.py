"""Gemma 4's second embedding, of which each layer has a part of its own."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.gradients import look_up
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layers import Linear, Norm, random_matrix, rounded


class LayerInputs(nnx.Module):
    """Makes all layers' inputs, half from a table and half from the first embedding."""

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
    """Adds a layer's own input to the residual stream, gated by that stream."""

    def __init__(self, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.gate = Linear(config.width, config.layer_input_width, False, dtype, rngs)
        self.output = Linear(config.layer_input_width, config.width, False, dtype, rngs)
        self.norm = Norm(config.width, config, dtype)

    def __call__(self, hidden: Array, own_input: Array) -> Array:
        gated = rounded(self.gate(hidden, activation=self.activation) * own_input)
        return rounded(hidden + self.norm(self.output(gated)))
