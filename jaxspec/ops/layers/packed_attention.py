"""Causal attention over packed rows, in memory that is linear in their tokens.

The forward pass is a chunked prefill: each tile attends to itself, and to a cache of its row's
earlier keys. So it runs on the kernel that decoding uses, and has the same bits.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.backward import pull_back, with_backward_pass
from jaxspec.core.jax_utils.chunks import late_zeros
from jaxspec.core.model import causal_block
from jaxspec.core.packing import Packing, Tiles
from jaxspec.core.types import Backend, PyTree
from jaxspec.ops.backend import choose_backend
from jaxspec.ops.layers.attention import attend
from jaxspec.ops.layers.operands import AttentionInputs, HeadSettings, WindowRule
from jaxspec.ops.layers.parts import Rotation
from jaxspec.ops.layers.rowwise import Cuts, kernels, product_needs, run_rowwise
from jaxspec.ops.layers.xla import attention as xla
from jaxspec.ops.layers.xla.attention_backward import Prepared, attention_backward
from pallas_kernels.support import target

# The first three fields of `AttentionInputs`: the groups and their two rotations.
_Heads = tuple[Array, Rotation | None, Rotation | None]
_Inputs = tuple[_Heads, HeadSettings]
_BY_HEADS = Cuts(
    dict.fromkeys(("heads.query", "heads.key", "heads.value", "output", "cotangent"), "b.h"),
    results="b.h",
    rows=("heads", "output", "cotangent", "packing"),
)


def attend_packed(
    heads: _Heads, settings: HeadSettings, packing: Packing, window: WindowRule | None
) -> Array:
    """Each slot's attention to its row so far: `[S, N, num_heads, head_dim]`."""
    inputs = heads, settings
    # The backward pass is traced later, outside the scope that says what "auto" means.
    backend = "xla" if choose_backend("auto").name == "xla" else "auto"
    return with_backward_pass(
        _forward(jax.lax.stop_gradient(inputs), packing, window),
        (inputs, packing),
        plain=functools.partial(_row_by_row, window=window),
        backward=functools.partial(_backward, window=window, backend=backend),
    )


def _forward(inputs: _Inputs, packing: Packing, window: WindowRule | None) -> Array:
    (heads, settings), width = inputs, packing.slots.shape[2]
    run = functools.partial(attend, settings=settings, window=window, backend="auto")
    # Only the keys and values of this call are used, so the compiler drops its attention.
    folded = jax.tree.map(lambda leaf: leaf.reshape(-1, packing.tile, *leaf.shape[2:]), heads)
    output, *entries = (
        each.reshape(*packing.tokens.shape, *each.shape[2:]) for each in run(_uncached(folded))
    )
    cache_slots = jnp.arange(min(window.size, width) if window else width)

    def step(tiles: Tiles, output: Array) -> Array:
        lengths = tiles.starts[:, None]
        cached = window.position(cache_slots, lengths) if window else cache_slots
        keys, values = tiles.read(entries, jnp.where(cache_slots < lengths, cached, -1))
        operands = _uncached(tiles.read(heads, tiles.positions))
        operands = operands._replace(
            keys=keys.swapaxes(1, 2),
            values=values.swapaxes(1, 2),
            lengths=tiles.starts,
            block=replace(operands.block, positions=tiles.positions),
        )
        return tiles.write(output, run(operands).output)

    return packing.loop_over_tiles(step, late_zeros(output, packing.lengths.max()))


def _backward(
    arguments: tuple[_Inputs, Packing],
    part: PyTree,
    output: Array,
    cotangent: Array,
    *,
    window: WindowRule | None,
    backend: Backend,
) -> PyTree:
    def prepare(inputs: _Inputs, _: Packing) -> Prepared:
        heads, settings = inputs
        return Prepared(*xla.prepare(_uncached(heads), settings), settings.sink_logits)

    (_, settings), packing = arguments
    prepared = prepare(*arguments)
    head_dim = prepared.key.shape[-1]
    is_plain = not (window or settings.logit_cap) and settings.sink_logits is None
    needs = product_needs(prepared.key.dtype, head_dim) | {
        "a Hopper GPU (H100, H200)": target().has_wgmma,
        "a head_dim of at most 128": head_dim <= 128,
        "a positive scale": settings.scale > 0,
        "no window, cap or sink logits": is_plain,
    }
    moved = run_rowwise(
        backend,
        lambda rows, _: kernels().attention_backward(*rows, scale=settings.scale),
        lambda rows, settings: attention_backward(*rows, settings=settings, window=window),
        ((prepared, output, cotangent, packing), settings),
        needs=needs,
        cuts=_BY_HEADS,
    )
    return pull_back(prepare, arguments, part, moved)


def _row_by_row(inputs: _Inputs, packing: Packing, *, window: WindowRule | None) -> Array:
    """The same attention with all scores at once, which JAX can differentiate in every way."""
    heads, settings = inputs
    rows = _uncached(jax.tree.map(packing.unpack, heads))
    return packing.pack(xla.attend(rows, settings, window=window).output)


def _uncached(heads: _Heads) -> AttentionInputs:
    """The operands for rows that begin their sequences."""
    groups = heads[0]
    batch, nodes, num_kv_heads, _, head_dim = groups.shape
    empty = jnp.zeros((batch, num_kv_heads, 0, head_dim), groups.dtype)
    block = causal_block(jnp.zeros((batch, nodes), jnp.int32))
    return AttentionInputs(*heads, None, empty, empty, jnp.zeros(batch, jnp.int32), block)
