"""The operations that read and write a cache."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.mesh import mesh_of
from jaxspec.core.modes import jit
from jaxspec.core.types import Backend
from jaxspec.ops.choice import choose
from jaxspec.ops.operands import Attended, HeadSettings, Nodes, Operands, WindowRule
from jaxspec.ops.xla.append import append as append_in_xla
from jaxspec.ops.xla.attention import _by_head, _group, _prepare
from jaxspec.ops.xla.attention import attend as attend_in_xla
from pallas_kernels.support import ATTENTION_TILE, target

_DTYPES = (jnp.bfloat16, jnp.float16)
_HEAD_DIMS = (64, 128)


def cache_slots(capacity: int, head_dim: int, dtype: DTypeLike) -> int:
    """`capacity`, rounded up to whole tiles if the kernel could read such a cache."""
    suits = jnp.dtype(dtype) in _DTYPES and head_dim in _HEAD_DIMS
    return capacity + -capacity % ATTENTION_TILE if suits else capacity


@functools.partial(jit, static_argnames=("window", "backend"), inline=True)
def attend(
    operands: Operands, settings: HeadSettings, *, window: WindowRule | None, backend: Backend
) -> Attended:
    """Each query's attention to the cache, and to the nodes that its mask shows."""
    *_, slots, head_dim = operands.keys.shape
    needs = _cache_needs(operands.keys, operands.groups) | {
        "a head_dim of 64 or 128": head_dim in _HEAD_DIMS,
        f"a multiple of {ATTENTION_TILE} slots": slots % ATTENTION_TILE == 0,
        "a layer without a window": window is None,
        "plain scores": settings.logit_cap is None and settings.sink_logits is None,
        "a Hopper GPU (H100, H200)": target().has_wgmma,
    }
    run = choose(backend, _attend_by_kernel, attend_in_xla, needs=needs, transforms_by_twin=True)
    return run(operands, settings, window=window)


@functools.partial(jit, static_argnames="backend", inline=True)
def append(
    stored: Sequence[Array], fresh: Sequence[Array], nodes: Array, slots: Array, *, backend: Backend
) -> list[Array]:
    """Writes `fresh[i][b, nodes[b, m]]` to `stored[i][b, :, slots[b, m]]`, if that slot exists.

    All of `stored` have one shape and dtype.
    """
    needs = _cache_needs(stored[0], nodes)
    run = choose(backend, _append_by_kernel, append_in_xla, needs=needs, transforms_by_twin=True)
    return run(stored, fresh, nodes, slots)


def _cache_needs(stored: Array, nodes: Array) -> dict[str, bool]:
    mesh = mesh_of((nodes, stored))
    return {
        "arrays that are not on a mesh": mesh.size <= 1 and not mesh.manual_axes,
        "at least one node and one slot": nodes.size > 0 and stored.size > 0,
        "a bfloat16 or float16 cache": stored.dtype in _DTYPES,
    }


def _attend_by_kernel(
    operands: Operands, settings: HeadSettings, *, window: WindowRule | None
) -> Attended:
    from pallas_kernels import attention  # Mosaic GPU is slow to import, and absent from older JAX.

    query, _, key, value = _prepare(operands, settings)
    heads, nodes = operands.keys.shape[1], Nodes(key, value, None)
    if operands.pending is not None:
        nodes = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), operands.pending, nodes)
    output = attention.attend(
        _group(query, heads).astype(operands.keys.dtype),
        attention.KeysAndValues(*_by_head(nodes)),
        jnp.tile(operands.block.mask, (1, query.shape[2] // heads, 1)),
        attention.KeysAndValues(operands.keys, operands.values),
        operands.lengths,
        scale=settings.scale,
    )
    output = output.reshape(query.swapaxes(1, 2).shape).swapaxes(1, 2)
    return Attended(output.astype(query.dtype), key, value)


def _append_by_kernel(
    stored: Sequence[Array], fresh: Sequence[Array], nodes: Array, slots: Array
) -> list[Array]:
    from pallas_kernels import append

    nodes = jnp.clip(nodes, 0, fresh[0].shape[1] - 1).astype(jnp.int32)
    fresh = [array.astype(stored[0].dtype) for array in fresh]
    return append.append(stored, fresh, nodes, slots.astype(jnp.int32))
