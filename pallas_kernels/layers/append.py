"""The kernel that writes chosen nodes into all layers of a cache. XLA needs a launch an array."""

from collections.abc import Sequence

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch

_MOST_ARRAYS = 128  # A launch takes 4 KiB of pointers.


def append(
    stored: Sequence[Array], fresh: Sequence[Array], nodes: Array, slots: Array
) -> list[Array]:
    """`stored[i][b, :, slots[b, m]] = fresh[i][b, nodes[b, m]]`, for the slots that exist.

    All of `stored` are `[B, H, slots, D]` and all of `fresh` `[B, N, H, D]`, in one dtype.
    """

    def update(refs: list[simt.Ref]) -> None:
        for first in range(0, len(refs), _MOST_ARRAYS):
            part = slice(first, first + _MOST_ARRAYS)
            _append_in_place(refs[part], fresh[part], nodes, slots)

    # Not `jax.new_ref`, which fails inside a `custom_jvp`.
    return pl.run_state(update)(list(stored))


def _append_in_place(
    stored: Sequence[simt.Ref], fresh: Sequence[Array], nodes: Array, slots: Array
) -> None:
    _, heads, capacity, head_dim = stored[0].shape
    size = heads * head_dim

    def body(
        place: Place, inputs: tuple[Sequence[simt.Ref], simt.Ref, simt.Ref], _: tuple[()]
    ) -> None:
        fresh, nodes, slots = inputs
        entry, array = divide(place.row, len(stored))
        row, entry = divide(entry, nodes.shape[1])
        node, slot = nodes[row, entry], slots[row, entry]

        @pl.when(slot < capacity)
        def _copy() -> None:
            source, target = (
                simt.OneOf(array, [ref.at[row] for ref in refs]) for refs in (fresh, stored)
            )
            ids = simt.iota(simt.padded(size))
            head, offset = divide(ids, head_dim)
            values = simt.gather(source, node * size + ids, ids < size)
            simt.scatter(target, (head * capacity + slot) * head_dim + offset, values, ids < size)

    launch(body, (fresh, nodes, slots), (), name="append", rows=nodes.size * len(stored))
