"""Gated DeltaNet: a short causal convolution, and then the gated delta rule."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Block, DeltaChain
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import DeltaNetConfig
from jaxspec.models.network.modules import Linear, Norm, random_matrix
from jaxspec.ops.layers.delta_net import absorb, delta_net
from jaxspec.ops.layers.parts import Normalisation
from jaxspec.ops.layers.xla.delta_net import DeltaNetInputs, DeltaNetWeights
from jaxspec.ops.layers.xla.delta_rule import Writes


@pytree
@dataclass(frozen=True)
class PendingDelta:
    """One layer's nodes that are not committed yet: the convolution's inputs, and their writes."""

    channels: Float[Array, "B N H C"]
    writes: Writes


@pytree
@dataclass(frozen=True)
class DeltaState:
    """All that a layer keeps: the convolution's latest inputs, and a float32 matrix a head."""

    channels: Float[Array, "B S H C"]
    matrices: Float[Array, "B H G K V"]

    @staticmethod
    def empty(sizes: DeltaNetConfig, rows: int, dtype: DTypeLike) -> "DeltaState":
        heads = sizes.num_key_heads
        return DeltaState(
            jnp.zeros((rows, sizes.conv_size - 1, heads, sizes.channels), dtype),
            jnp.zeros((rows, heads, sizes.group_size, sizes.key_dim, sizes.value_dim), jnp.float32),
        )

    def commit(
        self, pending: PendingDelta, nodes: Int[Array, "B M"], count: Int[Array, " B"]
    ) -> "DeltaState":
        """The state after `nodes[b, :count[b]]`, which are a path."""
        channels = jnp.concatenate([self.channels, gather(pending.channels, nodes)], axis=1)
        latest = gather(channels, count[:, None] + jnp.arange(self.channels.shape[1]))
        matrices = absorb(self.matrices, pending.writes, nodes, count, dtype=self.channels.dtype)
        return DeltaState(latest, matrices)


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
        nodes, earlier, before = hidden.shape[:2], state.channels, None
        projected = self.inputs(hidden, norm=norm).reshape(*nodes, self.sizes.num_key_heads, -1)
        if pending is not None:
            earlier, before = jnp.concatenate([earlier, pending.channels], axis=1), pending.writes
        mask = None if isinstance(block, DeltaChain) else block.mask
        arrays = self.convolution[...], self.log_rate[...], self.step_bias[...]
        outputs, writes = delta_net(
            DeltaNetInputs(projected, earlier, state.matrices, before, mask),
            DeltaNetWeights(*arrays, self.norm.fused(), self.activation),
        )
        mixed = self.output(outputs.reshape(*nodes, -1), residual=residual)
        return mixed, PendingDelta(projected[..., : self.sizes.channels], writes)
