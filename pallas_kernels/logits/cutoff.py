"""The kernel that finds every row's cutoff: the last token that its filters keep."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.logits.kept import Prefix, find_kept
from pallas_kernels.logits.row import Row, load_row
from pallas_kernels.logits.sources import Source, count_rows
from pallas_kernels.logits.summary import Summary
from pallas_kernels.simt import Ref


class Cutoffs(NamedTuple):
    """One entry a row. Masses are relative to the peak, and are 0 in a row that is not `ok`.

    The last three fields are the details.
    """

    value: Ref
    index: Ref
    peak: Ref
    mass: Ref
    scale: Ref
    ok: Ref
    kept: Ref = None
    total: Ref = None
    raw_total: Ref = None

    @staticmethod
    def shapes(rows: int, details: bool) -> "Cutoffs":
        dtypes = [jnp.float32, jnp.int32, jnp.float32, jnp.float32, jnp.float32, jnp.bool_]
        dtypes += [jnp.int32, jnp.float32, jnp.float32] if details else []
        return Cutoffs(*(jax.ShapeDtypeStruct((rows,), dtype) for dtype in dtypes))

    @staticmethod
    def blank() -> list[Array]:
        """The entries, without details, of a row that keeps nothing."""
        zero = jnp.float32(0)
        return [jnp.float32(jnp.inf), jnp.int32(0), zero, zero, jnp.float32(1), jnp.bool_(False)]


def cutoff_values(row: Row, kept: Prefix, details: bool) -> Sequence[Array | None]:
    """One row's entries of `Cutoffs`."""
    values = [kept.value, kept.last_id, row.peak, kept.mass, row.scale, row.ok]
    return [*values, kept.size, row.total, row.raw_total] if details else values


def find_cutoffs(
    sources: Sequence[Source], summary: Summary, *, vocab_size: int, details: bool
) -> Cutoffs:
    """The cutoffs of the rows of all `sources`. For `details`, `summary` must have its own."""
    rows = count_rows(sources)

    def body(place: Place, inputs: tuple[Sequence[Source], Summary], outputs: Cutoffs) -> None:
        row = load_row(place, *inputs, vocab_size, details)
        place.write(outputs, cutoff_values(row, find_kept(place, row).whole, details))

    outputs, blocks = Cutoffs.shapes(rows, details), cluster_size(rows, vocab_size)
    return launch(body, (sources, summary), outputs, name="cutoff", rows=rows, blocks=blocks)
