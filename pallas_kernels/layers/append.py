"""The kernel that writes chosen nodes into all layers of a cache. XLA needs a launch an array."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch
from pallas_kernels.layers.attention.int8 import quantise
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows

_MOST_TURNS = 2  # Tiles that a block copies, which share the cost of choosing its arrays.
_MOST_ARRAYS = 96  # A launch takes 4 KiB of pointers.


def append(
    stored: Sequence[Sequence[Array]], fresh: Sequence[Array], nodes: Array, slots: Array
) -> list[list[Array]]:
    """`stored[i][b, :, slots[b, m]] = fresh[i][b, nodes[b, m]]`, for the slots that exist.

    Args:
        stored: Each is an array `[B, H, slots, D]`, or one in int8 and its scales.
        fresh: `[B, N, H, D]`, all in one dtype.
    """
    shape, width = stored[0][0].shape, fresh[0].shape[1]
    matrices, fresh = jax.tree.map(lambda each: each.reshape(-1, each.shape[3]), (stored, fresh))

    def update(refs: list[list[simt.Ref]]) -> None:
        for first in range(0, len(refs), _MOST_ARRAYS):
            part = slice(first, first + _MOST_ARRAYS)
            _append_in_place(refs[part], fresh[part], nodes, slots, shape, width)

    # Not `jax.new_ref`, which fails inside a `custom_jvp`.
    return jax.tree.map(lambda each: each.reshape(*shape[:3], -1), pl.run_state(update)(matrices))


def _append_in_place(
    stored: Sequence[Sequence[simt.Ref]],
    fresh: Sequence[Array],
    nodes: Array,
    slots: Array,
    shape: tuple[int, ...],
    width: int,
) -> None:
    """On matrices with a row for each head, made from a cache of `shape` and `width` nodes."""
    (batch, entries), (_, heads, capacity, head_dim) = nodes.shape, shape
    count = batch * entries * heads
    turns = min(-(-count // simt.TILE), _MOST_TURNS)

    def body(
        place: Place, inputs: tuple[Sequence[simt.Ref], simt.Ref, simt.Ref], _: tuple[()]
    ) -> None:
        sources, nodes, slots = inputs
        part, array = divide(place.row, len(stored))
        source = simt.OneOf(array, sources)
        target, *scales = (simt.OneOf(array, refs) for refs in zip(*stored, strict=True))

        @pl.loop(0, turns)
        def _copy(turn: Array) -> None:
            """Copies a tile of rows, each one head of one node."""
            index = (part * turns + turn) * simt.TILE + simt.iota(simt.TILE)
            entry, head = divide(index, heads)
            row, _ = divide(entry, entries)
            node = simt.gather(nodes, entry, index < count)
            slot = simt.gather(slots, entry, index < count, capacity)
            origins = (row * width + node) * heads + head
            targets = (row * heads + head) * capacity + slot
            nowhere = simt.full(index.shape, -1, jnp.int32)
            origins, targets = (jnp.where(slot < capacity, x, nowhere) for x in (origins, targets))
            columns = Columns(0, head_dim)
            values = load_rows(source, origins, columns)
            if scales:
                (values,), scale = quantise([values.astype(jnp.float32)])
                values = values.astype(jnp.int32)
                simt.scatter(scales[0], targets, scale, targets >= 0)
            store_rows(target, targets, columns, values)

    blocks = len(stored) * -(-count // (turns * simt.TILE))
    launch(body, (fresh, nodes, slots), (), name="append", rows=blocks)
