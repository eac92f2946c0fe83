"""A Gated DeltaNet layer between its two products, in plain JAX, and what that takes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.ops.layers.parts import ACTIVATIONS, Normalisation
from jaxspec.ops.layers.xla.delta_rule import DeltaInputs, Writes, absorb, run_chain, run_tree

UNIT_EPS = 1e-6
"""Added to a query's or a key's squared length, before it is scaled to 1."""


class DeltaBacklog(NamedTuple):
    """The writes of a path, of which each row's first `counts` are committed."""

    writes: Writes
    counts: Array

    @property
    def width(self) -> int:
        return self.writes.keys.shape[1]


class DeltaNetInputs(NamedTuple):
    """The inputs that have the batch first.

    Attributes:
        projected: For each key head: its `C` channels (a query, a key and the values), the gates
            of its outputs, the strengths of its corrections (beta), and its decays' time steps.
        earlier: The channels of the latest committed tokens, and then of the pending nodes.
        matrices: The committed state.
        pending: The pending nodes' writes.
        mask: As in `Block`. None stands for one chain a row, with no pending nodes.
        backlog: What `matrices` must absorb before the nodes run.
        counts: If given, the rows are chains, and `matrices` absorbs so many of their nodes. The
            outputs of the others may be anything finite.
    """

    projected: Array  # `[B, N, H, C + G * (V + 2)]`
    earlier: Array  # `[B, E, H, C]`
    matrices: Array  # `[B, H, G, K, V]`
    pending: Writes | None
    mask: Array | None
    backlog: DeltaBacklog | None = None
    counts: Array | None = None

    def taps(self, size: int) -> Int[Array, "B N size"]:
        """The tokens that each node convolves, itself last. Those of `earlier` count first."""
        assert self.mask is not None
        visible = jnp.pad(self.mask, ((0, 0), (0, 0), (size - 1, 0)), constant_values=True)
        remaining = jax.lax.cumsum(visible.astype(jnp.int32), axis=2, reverse=True)
        # The column that is `n`th from the end of a path is the last with `n` still remaining.
        return (remaining[:, :, None] >= jnp.arange(size, 0, -1)[:, None]).sum(axis=-1) - 1


class DeltaNetOutputs(NamedTuple):
    """The nodes' gated outputs, and what changes the state.

    Attributes:
        writes: The nodes'; None with `counts`.
        matrices: The state after the `backlog` and the `counts`; None without either.
    """

    outputs: Array  # `[B, N, H, G, V]`
    writes: Writes | None
    matrices: Array | None  # `[B, 1, H, G, K, V]`, so that all have the heads as their third axis.


@pytree
@dataclass(frozen=True)
class DeltaNetWeights:
    """What all rows share. `activation` follows the convolution, and `norm` the recurrence."""

    convolution: Array  # `[H * C, size]`
    log_rate: Array  # `[H * G]`
    step_bias: Array
    norm: Normalisation
    activation: str = field(metadata={"static": True})


def delta_net(inputs: DeltaNetInputs, weights: DeltaNetWeights) -> DeltaNetOutputs:
    projected, earlier, matrices, pending, mask, backlog, counts = inputs
    if backlog is not None:
        matrices = absorb(matrices, *backlog)
    group, key_dim, value_dim = matrices.shape[2:]
    rest = projected[..., earlier.shape[3] :].astype(jnp.float32)
    gates, strengths, steps = jnp.split(rest, [group * value_dim, group * (value_dim + 1)], -1)
    query, key, values = jnp.split(_convolve(inputs, weights), [key_dim, 2 * key_dim], axis=-1)
    log_rate, bias = (
        weight.astype(jnp.float32).reshape(steps.shape[2:])
        for weight in (weights.log_rate, weights.step_bias)
    )
    tokens = DeltaInputs(
        _unit(query) * key_dim**-0.5,
        _unit(key),
        values.reshape(*steps.shape, -1),
        -jnp.exp(log_rate) * jax.nn.softplus(steps + bias),
        jax.nn.sigmoid(strengths),
    )
    if mask is None:
        outputs, writes = run_chain(matrices, tokens)
    else:
        outputs, writes = run_tree(matrices, tokens, mask, pending)
    gated = weights.norm.apply(outputs) * jax.nn.silu(gates.reshape(outputs.shape))
    gated = gated.astype(projected.dtype)
    if counts is not None:
        return DeltaNetOutputs(gated, None, absorb(matrices, writes, counts)[:, None])
    return DeltaNetOutputs(gated, writes, None if backlog is None else matrices[:, None])


def _convolve(inputs: DeltaNetInputs, weights: DeltaNetWeights) -> Float[Array, "B N H C"]:
    """Each node's convolution over itself and the latest of the tokens that it sees."""
    (_, nodes, *_), size = inputs.projected.shape, weights.convolution.shape[1]
    channels = jnp.concatenate(
        [inputs.earlier, inputs.projected[..., : inputs.earlier.shape[3]]], 1
    )
    if inputs.mask is None:
        seen = jnp.stack([channels[:, tap : tap + nodes] for tap in range(size)], axis=2)
    else:
        seen = gather(channels, inputs.taps(size))
    taps = weights.convolution.T.reshape(size, *channels.shape[2:]).astype(jnp.float32)
    return ACTIVATIONS[weights.activation]((seen * taps).sum(axis=2))


def _unit(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + UNIT_EPS)
