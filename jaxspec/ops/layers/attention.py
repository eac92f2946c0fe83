"""The operations that read and write a cache."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.types import Backend, PyTree
from jaxspec.ops.backend import choose_backend
from jaxspec.ops.layers.int8_heads import Int8Heads, Stored
from jaxspec.ops.layers.operands import Attended, AttentionInputs, HeadSettings, WindowRule
from jaxspec.ops.layers.rowwise import Cuts, kernels, product_needs, run_rowwise
from jaxspec.ops.layers.xla.attention import attend as attend_in_xla
from jaxspec.ops.layers.xla.attention_tangent import attention_tangent
from jaxspec.ops.layers.xla.cache import append as append_in_xla
from pallas_kernels.support import target

_PARTS = "", ".integers", ".scales"  # The paths of a stored array, in 16 bits or in int8.
_BY_HEADS = Cuts(
    dict.fromkeys(("groups", "pending.keys", "pending.values"), "b.h")
    | {name + part: "bh" for name in ("keys", "values") for part in _PARTS}
    | {"sink_logits": "h"},
    results="b.h",
)


@functools.partial(jit, static_argnames=("window", "backend"), inline=True)
def attend(
    operands: AttentionInputs,
    settings: HeadSettings,
    *,
    window: WindowRule | None,
    backend: Backend,
) -> Attended:
    """Each query's attention to the cache, and to the nodes that its mask shows."""
    parts, head_dim = operands.groups.shape[3:]
    _, most = target().attention_sizes(head_dim)
    pairs = 0 if operands.rotation is None else operands.rotation.cos.shape[-1]
    needs = _cache_needs(operands.keys, settings.int8) | {
        "at least one node": operands.groups.size > 0,
        f"at most {most} queries to a key": parts - 2 <= most,
        "a rotary width that 16 divides": pairs % 8 == 0,
        "a positive scale": settings.scale > 0,
        "a window without sink tokens": window is None or not window.sinks,
    }

    def derivative(at: PyTree, along: PyTree) -> tuple[Attended, Attended]:
        result = attend(*at, window=window, backend=backend)
        return result, attention_tangent(at, along, result, window=window)

    return run_rowwise(
        backend,
        lambda rows, weights: kernels().attend(rows, weights, window=window),
        functools.partial(attend_in_xla, window=window),
        (operands, settings),
        needs=needs,
        cuts=_BY_HEADS,
        derivative=derivative,
    )


def kernel_reads(keys: Stored, backend: Backend) -> bool:
    """Whether `backend` means the kernel, for attention to a cache with these keys."""
    needs = _cache_needs(keys, isinstance(keys, Int8Heads))
    return choose_backend(backend).name == "pallas" and all(needs.values())


def _cache_needs(keys: Stored, int8: bool) -> dict[str, bool]:
    head_dim = keys.shape[-1]
    return product_needs(keys.dtype, head_dim) | {
        "a head_dim of at most 256, or of 512": head_dim <= 256 or head_dim == 512,
        "for int8, a head_dim that 16 divides": not int8 or head_dim % 16 == 0,
        "more shared memory for this head_dim": target().attention_sizes(head_dim)[1] > 0,
    }


@functools.partial(jit, static_argnames="backend", inline=True)
def append(
    stored: Sequence[Stored],
    fresh: Sequence[Array],
    nodes: Array,
    slots: Array,
    *,
    backend: Backend,
) -> Sequence[Stored]:
    """Writes `fresh[i][b, nodes[b, m]]` to `stored[i][b, :, slots[b, m]]`, if that slot exists.

    All of `stored` have one shape and dtype.
    """
    needs = {
        "at least one node and one slot": nodes.size > 0 and stored[0].size > 0,
        "a bfloat16 or float16 cache": stored[0].dtype in (jnp.bfloat16, jnp.float16),
    }
    by_heads = {f"stored{part}": "bh" for part in _PARTS} | {"fresh": "b.h"}
    return run_rowwise(
        backend,
        lambda rows, _: kernels().append(rows),
        lambda rows, _: append_in_xla(*rows),
        ((stored, fresh, nodes, slots), ()),
        needs=needs,
        cuts=Cuts(by_heads, "bh", ("stored", "fresh", "nodes", "slots")),
    )
