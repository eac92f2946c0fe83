"""The kernels that read and write a cache. Their twins, which take every case, are in `models`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.core.mesh import mesh_of
from jaxspec.ops.backend import backend_info
from pallas_kernels.support import ATTENTION_TILE

T = TypeVar("T")

_DTYPES = (jnp.bfloat16, jnp.float16)
_HEAD_DIMS = (64, 128)


def cache_slots(capacity: int, head_dim: int, dtype: Any) -> int:
    """`capacity`, rounded up to whole tiles if the kernels could read such a cache."""
    suits = jnp.dtype(dtype) in _DTYPES and head_dim in _HEAD_DIMS
    return capacity + -capacity % ATTENTION_TILE if suits else capacity


def takes_kernel(backend: Any, nodes: Array, stored: Array, windowed: bool) -> bool:
    """Whether the kernels serve some array of `nodes`, and cached keys `[B, H, slots, D]`."""
    if backend_info(backend).name == "xla":
        return False
    *_, slots, head_dim = stored.shape
    mesh = mesh_of((nodes, stored))
    needs = {
        "a bfloat16 or float16 cache": stored.dtype in _DTYPES,
        "a head_dim of 64 or 128": head_dim in _HEAD_DIMS,
        f"a positive multiple of {ATTENTION_TILE} slots": slots and slots % ATTENTION_TILE == 0,
        "a layer without a window": not windowed,
        "at least one node": nodes.size,
        "arrays that are not on a mesh": mesh.size <= 1 and not mesh.manual_axes,
    }
    lacks = [need for need, met in needs.items() if not met]
    if lacks and backend == "pallas":
        raise ValueError(f"backend='pallas' cannot run: attention needs {' and '.join(lacks)}")
    return not lacks


def attend(
    query: Array,
    nodes: tuple[Array, Array],
    visible: Array,
    cache: tuple[Array, Array],
    lengths: Array,
    scale: float,
) -> Array:
    """Queries `[B, H, R, D]` against the keys and values of nodes, and of the cache."""
    from pallas_kernels import attention  # Mosaic GPU is slow to import.

    nodes, cache = attention.KeysAndValues(*nodes), attention.KeysAndValues(*cache)
    return attention.attend(query, nodes, visible, cache, lengths, scale=scale)


def append(
    stored: Sequence[Array], fresh: Sequence[Array], nodes: Array, slots: Array
) -> list[Array]:
    """Writes `fresh[i][b, nodes[b, m]]` to `stored[i][b, :, slots[b, m]]`, if that slot exists."""
    from pallas_kernels import append

    nodes = jnp.clip(nodes, 0, fresh[0].shape[1] - 1).astype(jnp.int32)
    fresh = [array.astype(stored[0].dtype) for array in fresh]
    return append.append(stored, fresh, nodes, slots.astype(jnp.int32))


def with_twin(kernel: Callable[..., T], twin: Callable[..., T], backend: str) -> Callable[..., T]:
    """`kernel`, with `twin` for derivatives, for `vmap` and for arrays that lie on the CPU."""

    @jax.custom_batching.custom_vmap
    def run(*operands: Any) -> T:
        if backend == "pallas":
            return kernel(*operands)
        return lax.platform_dependent(*operands, cuda=kernel, default=twin)

    @run.def_vmap
    def _(_: int, mapped: Any, *operands: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        results = jax.vmap(twin, axes)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *operands: run(*operands))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return differentiable
