"""Reads chosen chunks of a row again, dealing their tiles out to the blocks of the cluster."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.launch import Place
from pallas_kernels.logits.sources import Logits
from pallas_kernels.simt import CHUNK, TILE, Ref
from pallas_kernels.support import MAX_VOCAB_SIZE

_Fetched = tuple[Array, list[Array]]  # A tile's chunks, and what each row stores there.
_NO_CHUNK = MAX_VOCAB_SIZE // CHUNK + 1  # Past the end of every row, so it reads as -inf.


def sweep(place: Place, rows: Sequence[Logits], chosen: Array, visit: Callable[..., None]) -> Array:
    """Calls `visit(chunks, *tiles)`, with a tile of each row, on this block's share of `chosen`.

    Returns:
        For each chosen chunk, the rank of the block that visited it.
    """
    seen, count = simt.cumsum(chosen)
    stride, first = TILE * place.blocks, TILE * place.rank

    def run(queue: Ref) -> None:
        simt.scatter(queue, seen - 1, simt.iota(chosen.size), chosen)
        simt.sync()

        def fetch(start: Array) -> _Fetched:
            slots = start + simt.iota(TILE)
            chunks = simt.gather(queue, slots, slots < count, _NO_CHUNK)
            return chunks, [simt.load_tile(row.ref, chunks, row.size) for row in rows]

        def step(carry: tuple[Array, _Fetched]) -> tuple[Array, _Fetched]:
            start, (chunks, stored) = carry
            # Each half has a branch of its own, or the assembler would put the loads last.
            ahead = simt.cond(start < count, lambda: fetch(start), lambda: carry[1])

            @pl.when(start > first)
            def _() -> None:
                pairs = zip(stored, rows, strict=True)
                visit(chunks, *(simt.as_float32(x, row.ref, chunks, row.size) for x, row in pairs))

            return start + stride, ahead

        blank = [simt.full((TILE, CHUNK), 0, row.ref.dtype) for row in rows]
        end = jnp.where(first < count, count + stride, 0)
        lax.while_loop(
            lambda c: c[0] < end, step, (first, (simt.full((TILE,), 0, jnp.int32), blank))
        )

    simt.with_shared(run, plgpu.SMEM(chosen.shape, jnp.int32))
    return lax.div(seen - 1, jnp.int32(TILE)) & (place.blocks - 1)


def sum_chunks(
    place: Place,
    rows: Sequence[Logits],
    chosen: Array,
    terms: Callable[..., Sequence[Array]],
    count: int = 1,
) -> list[Array]:
    """Sums the `count` arrays of `terms(chunks, *tiles)` by chunk, in every block; 0 if not chosen.

    A chunk is always added up in the same order, whichever block and threads it falls to.
    """

    def run(*results: Ref) -> list[Array]:
        def visit(chunks: Array, *tiles: Array) -> None:
            for result, term in zip(results, terms(chunks, *tiles), strict=True):
                simt.scatter(result, chunks, jnp.sum(term, axis=1), chunks != _NO_CHUNK)

        owners = sweep(place, rows, chosen, visit)
        simt.sync(place.blocks)
        ids, block = simt.iota(chosen.size), owners if place.blocks > 1 else None
        sums = [simt.gather(result, ids, chosen, block=block) for result in results]
        simt.sync(place.blocks)  # No block may reuse its memory, or exit, while another reads it.
        return sums

    return simt.with_shared(run, *[plgpu.SMEM(chosen.shape, jnp.float32)] * count)
