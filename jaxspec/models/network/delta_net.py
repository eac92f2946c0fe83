"""Gated DeltaNet: a short causal convolution, and then the gated delta rule."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Block, DeltaChain
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.delta_rule import DeltaInputs, Writes, absorb, run_chain, run_tree
from jaxspec.models.network.layer_config import DeltaNetConfig
from jaxspec.models.network.modules import Linear, Norm, random_matrix
from jaxspec.ops.layers.parts import ACTIVATIONS, Normalisation

_UNIT_EPS = 1e-6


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
        path = gather(pending, nodes)
        channels = jnp.concatenate([self.channels, path.channels], axis=1)
        latest = gather(channels, count[:, None] + jnp.arange(self.channels.shape[1]))
        return DeltaState(latest, absorb(self.matrices, path.writes, count))


class DeltaNet(nnx.Module):
    """A layer that mixes tokens through a recurrent state of fixed size.

    One projection makes all its inputs, and its rows are grouped by key head. A head's rows begin
    with its query, its key and its values, which are convolved. After them come the gates of its
    outputs, the strengths of its corrections (beta), and the time steps of its decays.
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
        sizes, nodes = self.sizes, hidden.shape[:2]
        heads = self.inputs(hidden, norm=norm).reshape(*nodes, sizes.num_key_heads, -1)
        channels, rest = heads[..., : sizes.channels], heads[..., sizes.channels :]
        group = sizes.group_size
        gates, strengths, steps = jnp.split(
            rest.astype(jnp.float32), [group * sizes.value_dim, group * (sizes.value_dim + 1)], -1
        )
        earlier = [state.channels] if pending is None else [state.channels, pending.channels]
        convolved = self._convolve(jnp.concatenate([*earlier, channels], axis=1), block)
        tokens = self._rule_inputs(convolved, strengths, steps)
        if isinstance(block, DeltaChain):
            outputs, writes = run_chain(state.matrices, tokens)
        else:
            before = None if pending is None else pending.writes
            outputs, writes = run_tree(state.matrices, tokens, block.mask, before)
        gated = self.norm.fused().apply(outputs) * jax.nn.silu(gates.reshape(outputs.shape))
        mixed = self.output(gated.astype(hidden.dtype).reshape(*nodes, -1), residual=residual)
        return mixed, PendingDelta(channels, writes)

    def _convolve(
        self, channels: Float[Array, "B SPN H C"], block: Block
    ) -> Float[Array, "B N H C"]:
        """Each node's convolution over itself and the latest of the tokens that it sees."""
        size = self.sizes.conv_size
        if isinstance(block, DeltaChain):
            length = block.tokens.shape[1]
            inputs = jnp.stack([channels[:, tap : tap + length] for tap in range(size)], axis=2)
        else:
            visible = jnp.pad(block.mask, ((0, 0), (0, 0), (size - 1, 0)), constant_values=True)
            remaining = jax.lax.cumsum(visible.astype(jnp.int32), axis=2, reverse=True)
            # The column that is `n`th from the end of a path is the last with `n` still remaining.
            columns = (remaining[:, :, None] >= jnp.arange(size, 0, -1)[:, None]).sum(axis=-1) - 1
            inputs = gather(channels, columns)
        taps = self.convolution[...].T.reshape(size, *channels.shape[2:]).astype(jnp.float32)
        return ACTIVATIONS[self.activation]((inputs * taps).sum(axis=2))

    def _rule_inputs(self, convolved: Array, strengths: Array, steps: Array) -> DeltaInputs:
        size = self.sizes.key_dim
        query, key, values = jnp.split(convolved, [size, 2 * size], axis=-1)
        log_rate, bias = (
            weight[...].astype(jnp.float32).reshape(steps.shape[2:])
            for weight in (self.log_rate, self.step_bias)
        )
        return DeltaInputs(
            _unit(query) * size**-0.5,
            _unit(key),
            values.reshape(*steps.shape, -1),
            -jnp.exp(log_rate) * jax.nn.softplus(steps + bias),
            jax.nn.sigmoid(strengths),
        )


def _unit(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + _UNIT_EPS)
