"""The one full read of the logits, which summarises every chunk of 128 tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, finite_exponent, scale_of, weight
from pallas_kernels.launch import Place, count_tiles, launch
from pallas_kernels.simt import TILE
from pallas_kernels.sources import Source, count_rows, locate


class Summary(NamedTuple):
    """`[rows, chunks]` arrays. Weights are relative to the chunk's own maximum."""

    maxima: Any
    sums: Any
    raw_sums: Any = None  # At temperature 1.
    counts: Any = None  # Of logits above -inf.
    moments: Any = None  # The sum of each weight times its base-2 log.


def summarise(
    sources: Sequence[Source], *, vocab_size: int, details: bool, moments: bool = False
) -> Summary:
    """Runs one block for each tile of each row. The moments come with the details only."""
    rows, tiles = count_rows(sources), count_tiles(vocab_size)

    def body(place: Place, sources: Sequence[Source], outputs: Summary) -> None:
        row = lax.div(place.row, jnp.int32(tiles))
        chunks = (place.row - row * tiles) * TILE + simt.iota(TILE)
        logits, filters = locate(sources, row, vocab_size)
        stored = simt.load_tile(logits.ref, chunks, vocab_size)
        tile = simt.as_float32(stored, logits.ref, chunks, vocab_size)
        scale = scale_of(filters.temperature)
        maxima = simt.max_or_nan(tile)

        def sums_at(scale: Any) -> Array:
            return jnp.sum(weight(tile, simt.across(maxima), scale), axis=1)

        results = [maxima, sums_at(scale)]
        if details:
            tempered = (filters.temperature != 1) & (filters.temperature != 0)
            results.append(simt.cond(tempered, lambda: sums_at(LOG2_E), lambda: results[1]))
            results.append(jnp.sum(simt.greater(tile, -jnp.inf), axis=1))
        if moments:
            depths = finite_exponent(tile, simt.across(maxima), scale)
            results.append(jnp.sum(lax.exp2(depths) * depths, axis=1))
        for output, values in zip(outputs, results, strict=False):
            simt.scatter(output.at[row], chunks, values)

    shape = jax.ShapeDtypeStruct((rows, tiles * TILE), jnp.float32)
    outputs = Summary(*[shape] * (4 + moments if details else 2))
    return launch(body, sources, outputs, name="summarise", rows=rows * tiles)
