"""The kernel that finds each row's entropy, with its filters and without."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST, finite_exponent
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.logits.kept import Prefix
from pallas_kernels.logits.row import load_chunks, load_row
from pallas_kernels.logits.sources import Source
from pallas_kernels.logits.summary import Summary
from pallas_kernels.logits.sweep import sum_chunks
from pallas_kernels.simt import Ref


def entropies(source: Source, summary: Summary, kept: Prefix, *, vocab_size: int) -> list[Array]:
    """Both entropies in nats. `summary` must have its moments, and `kept` an entry a row."""
    rows = source.logits.shape[0]

    def body(
        place: Place, inputs: tuple[list[Source], Summary, Prefix], outputs: list[Ref]
    ) -> None:
        row = load_row(place, *inputs[:2], vocab_size)
        kept = Prefix(*map(place.read, inputs[2]))
        depths = finite_exponent(row.maxima, row.peak, row.scale)
        moments = load_chunks(row.summary.moments) * row.weight(row.maxima) + row.masses * depths
        moment = jnp.sum(moments)

        def terms(chunks: Array, tile: Array) -> list[Array]:
            depths = finite_exponent(tile, row.peak, row.scale)
            return [lax.exp2(depths) * depths * kept.share(tile, simt.token_ids(chunks))]

        def kept_moment() -> Array:
            return jnp.sum(sum_chunks(place, [row.logits], kept.chunks(row.maxima), terms)[0])

        several = row.ok & (kept.size > 1)
        filtered = simt.cond(several & (kept.value > LOWEST), kept_moment, lambda: moment)
        results = [
            jnp.where(several, _entropy(kept.mass, filtered), 0.0),
            jnp.where(row.temperature > 0, _entropy(row.total, moment), 0.0),
        ]
        place.write(outputs, [jnp.where(row.ok, result, jnp.nan) for result in results])

    outputs = [jax.ShapeDtypeStruct((rows,), jnp.float32)] * 2
    inputs, blocks = ([source], summary, kept), cluster_size(rows, vocab_size)
    return launch(body, inputs, outputs, name="entropy", rows=rows, blocks=blocks)


def _entropy(mass: Array, moment: Array) -> Array:
    return jnp.where(mass > 1, lax.log(mass), 0.0) - moment / mass * math.log(2)
