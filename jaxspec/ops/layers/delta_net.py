"""The operations that read and write a Gated DeltaNet layer's state."""

import functools

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.types import Backend
from jaxspec.ops.layers.rowwise import Cuts, kernels, product_needs, run_rowwise
from jaxspec.ops.layers.xla import delta_net as xla
from jaxspec.ops.layers.xla import delta_rule
from jaxspec.ops.layers.xla.delta_net import (
    DeltaBacklog,
    DeltaNetInputs,
    DeltaNetOutputs,
    DeltaNetWeights,
)

_WRITES = [
    f"{owner}.{name}"
    for owner in ("pending", "backlog.writes")
    for name in ("keys", "corrections", "log_decays")
]
_BY_HEADS = (
    dict.fromkeys(("projected", "earlier", *_WRITES), "b.h")
    | dict.fromkeys(("convolution", "log_rate", "step_bias"), "h")
    | {"matrices": "bh"}
)


@functools.partial(jit, static_argnames="backend", inline=True)
def delta_net(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, *, backend: Backend = "auto"
) -> DeltaNetOutputs:
    """The layer between its two products.

    The kernel goes token by token. XLA goes a chunk at a time, and so does every derivative.
    """
    needs = {
        "at least one node": inputs.projected.size > 0,
        "a convolution over two tokens or more": weights.convolution.shape[1] > 1,
    }
    return run_rowwise(
        backend,
        lambda inputs, weights: kernels().delta_net(inputs, weights),
        xla.delta_net,
        (inputs, weights),
        needs=_state_needs(inputs.matrices, inputs.projected.dtype) | needs,
        cuts=Cuts(_BY_HEADS, results="b.h"),
    )


@functools.partial(jit, static_argnames=("dtype", "backend"), inline=True)
def absorb(
    matrices: Float[Array, "B H G K V"],
    backlog: DeltaBacklog,
    *,
    dtype: DTypeLike,
    backend: Backend = "auto",
) -> Float[Array, "B H G K V"]:
    """The state after its `backlog`, in a layer of `dtype`."""
    has_nodes = {"at least one node": backlog.writes.keys.size > 0}
    return run_rowwise(
        backend,
        lambda rows, _: kernels().absorb(**rows),
        lambda rows, _: delta_rule.absorb(rows["matrices"], *rows["backlog"]),
        ({"matrices": matrices, "backlog": backlog}, ()),
        needs=_state_needs(matrices, dtype) | has_nodes,
        cuts=Cuts(_BY_HEADS, results="bh"),
    )


def _state_needs(matrices: Array, dtype: DTypeLike) -> dict[str, bool]:
    key_dim, value_dim = matrices.shape[3:]
    return product_needs(dtype, key_dim) | {
        "a value_dim that 8 divides": value_dim % 8 == 0,
        "a key_dim and a value_dim of at most 128": max(key_dim, value_dim) <= 128,
        "a float32 state": matrices.dtype == jnp.float32,
    }
