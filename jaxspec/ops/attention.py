"""When the attention kernel runs. Its twin, which takes every case, is in `models/attention.py`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.ops.backend import backend_info
from pallas_kernels.support import ATTENTION_TILE

T = TypeVar("T")

_DTYPES = (jnp.bfloat16, jnp.float16)
_HEAD_DIMS = (64, 128)


def cache_slots(capacity: int, head_dim: int, dtype: Any) -> int:
    """`capacity`, rounded up to whole tiles if the kernel could read such a cache."""
    suits = jnp.dtype(dtype) in _DTYPES and head_dim in _HEAD_DIMS
    return capacity + -capacity % ATTENTION_TILE if suits else capacity


def takes_kernel(backend: Any, query: Array, stored: Array, windowed: bool) -> bool:
    """Whether attention to the cached keys `stored`, `[B, H, slots, D]`, runs on the kernel."""
    if backend_info(backend).name == "xla":
        return False
    *_, slots, head_dim = stored.shape
    needs = {
        "a bfloat16 or float16 cache": stored.dtype in _DTYPES,
        "a head_dim of 64 or 128": head_dim in _HEAD_DIMS,
        f"a positive multiple of {ATTENTION_TILE} slots": slots and slots % ATTENTION_TILE == 0,
        "a layer without a window": not windowed,
        "at least one query": query.size,
        "arrays that are not on a mesh": all(_is_local(array) for array in (query, stored)),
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


def with_twin(
    kernel: Callable[[T], Array], twin: Callable[[T], Array], backend: str
) -> Callable[[T], Array]:
    """`kernel`, with `twin` for its derivatives and for arrays that lie on the CPU."""

    @jax.custom_jvp
    def run(operands: T) -> Array:
        if backend == "pallas":
            return kernel(operands)
        return lax.platform_dependent(operands, cuda=kernel, default=twin)

    run.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return run


def _is_local(array: Array) -> bool:
    mesh = jax.typeof(array).sharding.mesh
    return not mesh.manual_axes and all(size == 1 for size in mesh.shape.values())
