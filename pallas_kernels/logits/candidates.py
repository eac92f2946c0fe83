"""The kernel that selects the best kept tokens of each row and sorts them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.logits.kept import Kept, Prefix, find_kept, nothing
from pallas_kernels.logits.row import Row, load_row
from pallas_kernels.logits.shortlist import CAPACITY, Shortlist, shortlist
from pallas_kernels.logits.sources import Source
from pallas_kernels.logits.summary import Summary
from pallas_kernels.simt import Ref

MAX_LIMIT = 1024


class CandidateRefs(NamedTuple):
    probs: Ref
    tokens: Ref
    kept: Ref
    ok: Ref


def select_sorted(
    source: Source, summary: Summary, *, vocab_size: int, limit: int
) -> CandidateRefs:
    """The first `limit` kept tokens of each row. `summary` must have its details."""
    rows = source.logits.shape[0]

    def body(place: Place, inputs: tuple[list[Source], Summary], outputs: CandidateRefs) -> None:
        row = load_row(place, *inputs, vocab_size, details=True)
        best, kept = _best_kept(place, row, limit)
        place.write(outputs[2:], [kept.size, row.ok])

        @pl.when(place.rank == 0)
        def _() -> None:
            logits, ids, count = _in_order(place, row, best, limit)
            slots = simt.iota(ids.size)
            probs = jnp.where(slots < count, row.weight(logits) / kept.mass, 0.0)
            for ref, values in zip(
                outputs, (probs, jnp.where(slots < count, ids, -1)), strict=False
            ):
                simt.scatter(ref.at[place.row], slots, values, slots < limit)

    outputs = CandidateRefs(
        probs=jax.ShapeDtypeStruct((rows, limit), jnp.float32),
        tokens=jax.ShapeDtypeStruct((rows, limit), jnp.int32),
        kept=jax.ShapeDtypeStruct((rows,), jnp.int32),
        ok=jax.ShapeDtypeStruct((rows,), jnp.bool_),
    )
    inputs, blocks = ([source], summary), cluster_size(rows, vocab_size)
    return launch(body, inputs, outputs, name="candidates", rows=rows, blocks=blocks)


def _best_kept(place: Place, row: Row, limit: int) -> tuple[Kept, Prefix]:
    """A set that holds the `limit` best kept tokens and is easy to sort; and the whole kept set.

    The first is all in its shortlist, or has at most `limit` tokens. The loop takes at most two
    turns, and is there so that both selections share one copy of the code.
    """

    def turn(state: tuple[Array, Kept, Prefix]) -> tuple[Array, Kept, Prefix]:
        turns, _, kept = state
        again = turns > 0
        filtered = row._replace(
            top_k=jnp.where(again, limit, row.top_k),
            top_p=jnp.where(again, 1.0, row.top_p),
            floor=jnp.where(again, LOWEST, row.floor),
        )
        best = find_kept(place, filtered)
        kept = jax.tree.map(lambda *either: jnp.where(again, *either), kept, best.whole)
        too_many = (best.whole.size > limit) & (best.tallied.size > 0)
        return jnp.where(too_many, turns + 1, 2), best, kept

    none = nothing(row)
    return lax.while_loop(lambda state: state[0] < 2, turn, (jnp.int32(0), none, none.whole))[1:]


def _in_order(place: Place, row: Row, best: Kept, limit: int) -> Shortlist:
    def collect() -> Shortlist:
        chosen, size = best.whole.chunks(row.maxima) & row.ok, max(simt.padded(limit), CAPACITY)
        return shortlist(place, row.logits, chosen, best.whole.share, size)

    if limit > CAPACITY:
        return collect()
    return simt.cond(best.tallied.size > 0, collect, lambda: best.listed)
