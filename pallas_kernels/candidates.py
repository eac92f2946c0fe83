"""The kernel that selects the best kept tokens of each row and sorts them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.kept import Kept, everything, find_kept
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.row import Row, load_row
from pallas_kernels.simt import Ref
from pallas_kernels.sources import Source
from pallas_kernels.summary import summarise
from pallas_kernels.sweep import sweep

MAX_LIMIT = 1024
_UNROLL = 8


class Candidates(NamedTuple):
    probs: Any
    tokens: Any
    kept: Any
    ok: Any


def select_sorted(source: Source, *, vocab_size: int, limit: int) -> Candidates:
    rows = source.logits.shape[0]
    summary = summarise([source], vocab_size=vocab_size, details=True)

    def body(place: Place, inputs: Any, outputs: Candidates) -> None:
        sources, summary = inputs
        row = load_row(place, sources, summary, vocab_size)
        best, count, mass = _best_kept(place, row, limit)
        place.write(outputs[2:], [count, row.ok])

        @pl.when(place.rank == 0)
        def _() -> None:
            listed = jnp.minimum(count, limit)
            logits, ids, ranks = _sort(place.alone(), row, best, listed, limit)
            slots = simt.iota(ids.size)
            ranks, real = jnp.where(slots < listed, ranks, slots), slots < listed
            probs = jnp.where(real, row.weight(logits) / mass, 0.0)
            simt.scatter(outputs.probs.at[place.row], ranks, probs, slots < limit)
            simt.scatter(
                outputs.tokens.at[place.row], ranks, jnp.where(real, ids, -1), slots < limit
            )

    outputs = Candidates(
        probs=jax.ShapeDtypeStruct((rows, limit), jnp.float32),
        tokens=jax.ShapeDtypeStruct((rows, limit), jnp.int32),
        kept=jax.ShapeDtypeStruct((rows,), jnp.int32),
        ok=jax.ShapeDtypeStruct((rows,), jnp.bool_),
    )
    inputs, blocks = ([source], summary), cluster_size(rows, vocab_size)
    return launch(body, inputs, outputs, name="candidates", rows=rows, blocks=blocks)


def _best_kept(place: Place, row: Row, limit: int) -> tuple[Kept, Array, Array]:
    """At most `limit` tokens; and the number and mass of all that the filters keep.

    A loop, of two turns at most, so that one copy of the selection's code serves both.
    """

    def turn(state: tuple[Array, Kept, Array, Array]) -> tuple[Array, Kept, Array, Array]:
        turns, _, count, mass = state
        again = turns > 0
        filtered = row._replace(
            top_k=jnp.where(again, limit, row.top_k),
            top_p=jnp.where(again, 1.0, row.top_p),
            floor=jnp.where(again, LOWEST, row.floor),
        )
        kept = find_kept(place, filtered)
        count = jnp.where(again, count, jnp.where(row.ok, jnp.sum(kept.counts), 0))
        mass = jnp.where(again, mass, jnp.sum(kept.masses))
        return jnp.where(count > limit, turns + 1, 2), kept, count, mass

    start = jnp.int32(0), everything(row), jnp.int32(0), jnp.float32(1)
    return lax.while_loop(lambda state: state[0] < 2, turn, start)[1:]


def _sort(place: Place, row: Row, best: Kept, count: Array, limit: int) -> tuple[Array, ...]:
    """Collects the tokens in any order, and ranks each by counting those that beat it."""
    size = simt.padded(limit)

    def run(values: Ref, tokens: Ref, counter: Ref) -> tuple[Array, ...]:
        slots = simt.iota(size)
        simt.scatter(values, slots, -jnp.inf)
        simt.scatter(tokens, slots, 0)
        counter[0] = 0

        def visit(chunks: Array, tile: Array) -> None:
            ids = simt.token_ids(chunks)
            wanted = best.holds(tile, ids)
            slots = simt.reserve(counter, wanted)
            simt.scatter(values, slots, tile, wanted)
            simt.scatter(tokens, slots, ids, wanted)

        sweep(place, [row.logits], (best.counts > 0) & row.ok, visit)
        logits, ids = simt.gather(values, slots), simt.gather(tokens, slots)

        def count_rivals(step: Array, ranks: Array) -> Array:
            for offset in range(_UNROLL):
                logit, token = values[step * _UNROLL + offset], tokens[step * _UNROLL + offset]
                ranks += jnp.where((logit > logits) | ((logit == logits) & (token < ids)), 1, 0)
            return ranks

        steps = lax.div(count + _UNROLL - 1, jnp.int32(_UNROLL))
        return logits, ids, lax.fori_loop(0, steps, count_rivals, simt.full((size,), 0, jnp.int32))

    buffers = plgpu.SMEM((size,), jnp.float32), plgpu.SMEM((size,), jnp.int32)
    return simt.with_shared(run, *buffers, plgpu.SMEM((4,), jnp.int32))
