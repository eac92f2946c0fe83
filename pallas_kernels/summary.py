"""The one full read of the logits, which summarises every chunk of 128 tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, scale_of, weight
from pallas_kernels.launch import Place, count_tiles, launch
from pallas_kernels.simt import TILE, Ref


class Summary(NamedTuple):
    """`[rows, chunks]` arrays. Weights are relative to the chunk's own maximum."""

    maxima: Any
    sums: Any
    raw_sums: Any = None  # At temperature 1.
    counts: Any = None  # Of logits above -inf.


def summarise(logits: Array, temperature: Array, *, vocab_size: int, details: bool) -> Summary:
    """Runs one block for each tile of `[rows, width]` logits."""
    rows, tiles = logits.shape[0], count_tiles(vocab_size)

    def body(place: Place, inputs: tuple[Ref, Ref], outputs: Summary) -> None:
        logits, temperature = inputs
        row = lax.div(place.row, jnp.int32(tiles))
        chunks = (place.row - row * tiles) * TILE + simt.iota(TILE)
        scale = scale_of(place.read(temperature))
        stored = simt.load_tile(logits.at[row], chunks, vocab_size)
        tile = simt.as_float32(stored, logits.at[row], chunks, vocab_size)
        maxima = jnp.max(tile, axis=1)
        results = [maxima, jnp.sum(weight(tile, simt.across(maxima), scale), axis=1)]
        if details:
            results.append(jnp.sum(weight(tile, simt.across(maxima), LOG2_E), axis=1))
            results.append(jnp.sum(jnp.where(tile > -jnp.inf, 1.0, 0.0), axis=1))
        for output, values in zip(outputs, results, strict=False):
            simt.scatter(output.at[row], chunks, values)

    shape = jax.ShapeDtypeStruct((rows, tiles * TILE), jnp.float32)
    outputs = Summary(*[shape] * (4 if details else 2))
    return launch(body, (logits, temperature), outputs, name="summarise", rows=rows * tiles)
