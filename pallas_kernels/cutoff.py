"""The kernel that finds every row's cutoff."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.kept import find_kept
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.row import load_row
from pallas_kernels.sources import Source, count_rows
from pallas_kernels.summary import Summary


class Cutoffs(NamedTuple):
    """One entry a row. Masses are relative to the peak, and 0 if not `ok`. The last three are
    details."""

    value: Any
    index: Any
    peak: Any
    mass: Any
    scale: Any
    ok: Any
    kept: Any = None
    total: Any = None
    raw_total: Any = None


def find_cutoffs(sources: Sequence[Source], summary: Summary, *, vocab_size: int) -> Cutoffs:
    """Gives the details if `summary` has its own."""
    rows, details = count_rows(sources), summary.counts is not None

    def body(place: Place, inputs: Any, outputs: Cutoffs) -> None:
        sources, summary = inputs
        row = load_row(place, sources, summary, vocab_size)
        kept = find_kept(place, row, mass_only=not details)
        mass = jnp.where(row.ok, jnp.sum(kept.masses), 0.0)
        results = [kept.value, kept.last_id, row.peak, mass, row.scale, row.ok]
        if details:
            results += [jnp.where(row.ok, jnp.sum(kept.counts), 0), row.total, row.raw_total()]
        place.write(outputs, results)

    dtypes = [jnp.float32, jnp.int32, jnp.float32, jnp.float32, jnp.float32, jnp.bool_]
    dtypes += [jnp.int32, jnp.float32, jnp.float32] if details else []
    outputs = Cutoffs(*(jax.ShapeDtypeStruct((rows,), dtype) for dtype in dtypes))
    blocks = cluster_size(rows, vocab_size)
    return launch(body, (sources, summary), outputs, name="cutoff", rows=rows, blocks=blocks)
