"""The rows that a launch works on: those of one array, or of two, one after the other."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.launch import read_run
from pallas_kernels.simt import CHUNK, Ref


class Filters(NamedTuple):
    """The sampling parameters. Each vector's length divides the rows, a run to each entry."""

    temperature: Ref
    top_k: Ref
    top_p: Ref
    min_p: Ref


class Source(NamedTuple):
    """`[rows, width]` logits with their filters. Two sources must agree in width and dtype."""

    logits: Ref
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


def row_of(parts: Sequence[Ref], row: Array) -> Ref:
    """One row of several matrices of one width and dtype, as if they were concatenated."""
    if len(parts) == 1:
        return parts[0].at[row]
    refs, index = [], jnp.int32(-1)
    for part in parts:
        refs.append(part.at[jnp.clip(row, 0, part.shape[0] - 1)])
        index, row = index + jnp.where(row >= 0, 1, 0), row - part.shape[0]
    return simt.OneOf(index, refs)


def locate(sources: Sequence[Source], row: Array, size: int) -> tuple[Logits, Filters]:
    """Inside a kernel: a row's logits, and the values of its filters."""
    logits = Logits(row_of([source.logits for source in sources], row), size)

    def filters(source: Source, row: Array) -> Filters:
        return Filters(*(read_run(ref, row, source.logits.shape[0]) for ref in source.filters))

    if len(sources) == 1:
        return logits, filters(sources[0], row)
    split = count_rows(sources[:1])
    first = filters(sources[0], jnp.minimum(row, split - 1))
    second = filters(sources[1], jnp.maximum(row - split, 0))
    pairs = zip(first, second, strict=True)
    return logits, Filters(*(jnp.where(row < split, *pair) for pair in pairs))
