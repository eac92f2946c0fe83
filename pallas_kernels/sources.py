"""The rows that a launch works on: those of one array, or of two, one after the other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.launch import read_run
from pallas_kernels.simt import CHUNK, Ref


class Filters(NamedTuple):
    """Vectors whose length divides the number of rows; each entry serves a run of rows."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


class Source(NamedTuple):
    """`[rows, width]` logits with their filters. Two sources must agree in width and dtype."""

    logits: Any
    filters: Filters


class Logits(NamedTuple):
    """A row in global memory, of which the first `size` entries are real."""

    ref: Ref
    size: int

    def at(self, ids: Array) -> Array:
        return simt.gather(self.ref, ids, ids < self.size, -jnp.inf).astype(jnp.float32)

    def chunk(self, index: Array) -> tuple[Array, Array]:
        """A chunk's ids and logits, one to a thread."""
        ids = index * CHUNK + simt.iota(CHUNK)
        return ids, self.at(ids)


def count_rows(sources: Sequence[Source]) -> int:
    return sum(source.logits.shape[0] for source in sources)


def locate(sources: Sequence[Source], row: Array, size: int) -> tuple[Logits, Filters]:
    """Inside a kernel: a row's logits, and the values of its filters."""
    if len(sources) == 1:
        logits, filters = sources[0]
        values = Filters(*(read_run(ref, row, logits.shape[0]) for ref in filters))
        return Logits(logits.at[row], size), values
    split = count_rows(sources[:1])
    first, its_filters = locate(sources[:1], jnp.minimum(row, split - 1), size)
    second, other_filters = locate(sources[1:], jnp.maximum(row - split, 0), size)
    values = Filters(
        *(jnp.where(row < split, *pair) for pair in zip(its_filters, other_filters, strict=True))
    )
    ref = simt.OneOf(jnp.where(row < split, 0, 1), [first.ref, second.ref])
    return Logits(ref, size), values
