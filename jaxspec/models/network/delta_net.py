"""Gated DeltaNet: a short causal convolution, and then the gated delta rule."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.model import Block, DeltaChain
from jaxspec.models.caches.delta_state import DeltaState, PendingDelta
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import DeltaNetConfig
from jaxspec.models.network.modules import Linear, Norm, random_matrix
from jaxspec.ops.layers.delta_net import delta_net
from jaxspec.ops.layers.parts import Normalisation
from jaxspec.ops.layers.xla.delta_net import DeltaNetInputs, DeltaNetWeights


class DeltaNet(nnx.Module):
    """A layer that mixes tokens through a recurrent state of fixed size.

    One projection makes all its inputs. Its rows are grouped by key head, as in `DeltaNetInputs`.
    """

    def __init__(
        self, sizes: DeltaNetConfig, config: TransformerConfig, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.sizes, self.activation = sizes, config.activation
        channels, values = (
            sizes.num_key_heads * sizes.channels,
            sizes.num_value_heads * sizes.value_dim,
        )
        rows = channels + values + 2 * sizes.num_value_heads
        self.inputs = Linear(config.width, rows, False, dtype, rngs)
        self.convolution = random_matrix(channels, sizes.conv_size, dtype, rngs)
        self.log_rate = nnx.Param(jnp.zeros(sizes.num_value_heads, dtype))
        self.step_bias = nnx.Param(jnp.linspace(-7, -2, sizes.num_value_heads).astype(dtype))
        self.norm = Norm(sizes.value_dim, config, dtype, plain=True)
        self.output = Linear(values, config.width, False, dtype, rngs)

    def __call__(
        self,
        hidden: Array,
        norm: Normalisation | None,
        residual: Array | None,
        state: DeltaState,
        block: Block,
        pending: PendingDelta | None,
    ) -> tuple[Array, PendingDelta]:
        """`residual` plus the layer's output for `norm(hidden)`, and the entries for `commit`."""
        mask = None if isinstance(block, DeltaChain) else block.mask
        outputs, entry = self.mix(self.inputs(hidden, norm=norm), state, mask, pending)
        return self.output(outputs, residual=residual), entry

    def mix(
        self, projected: Array, state: DeltaState, mask: Array | None, pending: PendingDelta | None
    ) -> tuple[Array, PendingDelta]:
        """The part between the two products. Without a `mask`, each row is a chain."""
        nodes, earlier, before = projected.shape[:2], state.channels, None
        projected = projected.reshape(*nodes, self.sizes.num_key_heads, -1)
        if pending is not None:
            earlier, before = jnp.concatenate([earlier, pending.channels], axis=1), pending.writes
        arrays = self.convolution[...], self.log_rate[...], self.step_bias[...]
        outputs, writes, matrices = delta_net(
            DeltaNetInputs(
                projected, earlier, state.matrices, before, mask, state.backlog, state.counts
            ),
            DeltaNetWeights(*arrays, self.norm.fused(), self.activation),
        )
        channels = projected[..., : self.sizes.channels]
        return outputs.reshape(*nodes, -1), PendingDelta(channels, writes, matrices)


def empty_state(sizes: DeltaNetConfig, rows: int, dtype: DTypeLike) -> DeltaState:
    heads = sizes.num_key_heads
    return DeltaState(
        jnp.zeros((rows, sizes.conv_size - 1, heads, sizes.channels), dtype),
        jnp.zeros((rows, heads, sizes.group_size, sizes.key_dim, sizes.value_dim), jnp.float32),
    )
