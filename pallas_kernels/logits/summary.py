"""The one full read of the logits, which summarises every chunk of 128 tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, finite_exponent, scale_of, weight
from pallas_kernels.launch import Place, count_tiles, launch
from pallas_kernels.logits.sources import Filters, Logits, Source, count_rows, locate, row_of
from pallas_kernels.simt import TILE, Ref

T = TypeVar("T")
Read = Callable[[Logits, Filters], None]


class Summary(NamedTuple):
    """`[rows, chunks]` arrays. Weights are relative to the chunk's own maximum."""

    maxima: Ref
    sums: Ref
    raw_sums: Ref | None = None  # At temperature 1.
    counts: Ref | None = None  # Of logits above -inf.
    moments: Ref | None = None  # The sum of each weight times its base-2 log.


def summarise(
    sources: Sequence[Source], *, vocab_size: int, details: bool, moments: bool = False
) -> Summary:
    """Summarises the rows of all `sources`. `moments` needs `details`."""

    def visit(sources: Sequence[Source], row: Array, read: Read) -> None:
        read(*locate(sources, row, vocab_size))

    fields = 4 + moments if details else 2
    return summarise_some(visit, sources, count_rows(sources), vocab_size, fields)


def summarise_some(
    visit: Callable[[T, Array, Read], None], inputs: T, rows: int, vocab_size: int, fields: int
) -> Summary:
    """The first `fields` of the summary, with one block for each tile of each row.

    `visit(inputs, row, read)` calls `read` on that row's logits, or leaves its summary unwritten.
    """
    tiles = count_tiles(vocab_size)

    def body(place: Place, inputs: T, outputs: Summary) -> None:
        row = lax.div(place.row, jnp.int32(tiles))
        chunks = (place.row - row * tiles) * TILE + simt.iota(TILE)
        visit(inputs, row, functools.partial(_read_tile, summary_of([outputs], row), chunks))

    outputs = Summary(*[jax.ShapeDtypeStruct((rows, tiles * TILE), jnp.float32)] * fields)
    return launch(body, inputs, outputs, name="summarise", rows=rows * tiles)


def summary_of(parts: Sequence[Summary], row: Array) -> Summary:
    """Inside a kernel: one row's summary, as if the `parts` were concatenated."""
    fields = zip(*parts, strict=True)
    return Summary(*(None if refs[0] is None else row_of(refs, row) for refs in fields))


def _read_tile(outputs: Summary, chunks: Array, logits: Logits, filters: Filters) -> None:
    stored = simt.load_tile(logits.ref, chunks, logits.size)
    tile = simt.as_float32(stored, logits.ref, chunks, logits.size)
    scale = scale_of(filters.temperature)
    maxima = simt.max_or_nan(tile)

    def sums_at(scale: Array | float) -> Array:
        return jnp.sum(weight(tile, simt.across(maxima), scale), axis=1)

    results = [maxima, sums_at(scale)]
    if outputs.raw_sums is not None:
        tempered = (filters.temperature != 1) & (filters.temperature != 0)
        results.append(simt.cond(tempered, lambda: sums_at(LOG2_E), lambda: results[1]))
        results.append(jnp.sum(simt.greater(tile, -jnp.inf), axis=1))
    if outputs.moments is not None:
        depths = finite_exponent(tile, simt.across(maxima), scale)
        results.append(jnp.sum(lax.exp2(depths) * depths, axis=1))
    for output, values in zip(outputs, results, strict=False):
        simt.scatter(output, chunks, values)
