"""The operations that read and write a Gated DeltaNet layer's state."""

import functools

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.types import Backend, PyTree
from jaxspec.ops.backend import untested_kernel_needs
from jaxspec.ops.layers.rowwise import Cuts, kernels, product_needs, run_rowwise
from jaxspec.ops.layers.xla import delta_net as xla
from jaxspec.ops.layers.xla import delta_rule
from jaxspec.ops.layers.xla.delta_net import DeltaNetInputs, DeltaNetWeights
from jaxspec.ops.layers.xla.delta_rule import Writes

_WRITES = "keys", "corrections", "log_decays"
_LAYER_BY_HEADS = Cuts(
    dict.fromkeys(("projected", "earlier", *(f"pending.{name}" for name in _WRITES)), "b.h")
    | dict.fromkeys(("convolution", "log_rate", "step_bias"), "h")
    | {"matrices": "bh"},
    results="b.h",
)
_STATE_BY_HEADS = Cuts({"0": "bh"} | {f"1.{name}": "b.h" for name in _WRITES}, results="bh")


@functools.partial(jit, static_argnames="backend", inline=True)
def delta_net(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, *, backend: Backend = "auto"
) -> tuple[Float[Array, "B N H G V"], Writes]:
    """The nodes' gated outputs, and their writes to the state.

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
        needs=_state_needs(backend, inputs.matrices, inputs.projected.dtype) | needs,
        cuts=_LAYER_BY_HEADS,
    )


@functools.partial(jit, static_argnames=("dtype", "backend"), inline=True)
def absorb(
    matrices: Float[Array, "B H G K V"],
    writes: Writes,
    nodes: Int[Array, "B M"],
    count: Int[Array, " B"],
    *,
    dtype: DTypeLike,
    backend: Backend = "auto",
) -> Float[Array, "B H G K V"]:
    """The state after the `writes` of the path `nodes[b, :count[b]]`, in a layer of `dtype`."""

    def in_xla(rows: PyTree, _: tuple[()]) -> Array:
        matrices, writes, nodes, count = rows
        return delta_rule.absorb(matrices, gather(writes, nodes), count)

    has_nodes = {"at least one node": nodes.size > 0 and writes.keys.size > 0}
    return run_rowwise(
        backend,
        lambda rows, _: kernels().absorb(*rows),
        in_xla,
        ((matrices, writes, nodes, count), ()),
        needs=_state_needs(backend, matrices, dtype) | has_nodes,
        cuts=_STATE_BY_HEADS,
    )


def _state_needs(backend: Backend, matrices: Array, dtype: DTypeLike) -> dict[str, bool]:
    key_dim, value_dim = matrices.shape[3:]
    needs = product_needs(dtype, key_dim) | {
        "a value_dim that 8 divides": value_dim % 8 == 0,
        "a key_dim of at most 128": key_dim <= 128,
        "a value_dim of at most 256": value_dim <= 256,
        "a float32 state": matrices.dtype == jnp.float32,
    }
    return needs | untested_kernel_needs(backend)
