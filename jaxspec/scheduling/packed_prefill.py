"""Prefills any number of sequences, of any lengths, in passes of two fixed sizes.

Each row of a pass is one page of some sequence. So at most a sequence's last page holds padding,
and two programs serve every request.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.model import Block, Model
from jaxspec.decoding.loop import compilable_ahead
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.page_tables import Segment

LARGE_PASS, SMALL_PASS = 128, 16
"""The rows of a pass. On Hopper, a token costs 6% more in one of 16, and 35% in one of 8."""


class PageOfTokens(NamedTuple):
    """The tokens of one page, its place in its sequence, and that sequence's pages by group."""

    tokens: np.ndarray
    place: int
    tables: Sequence[Sequence[int]]


def rows_of_pass(chunks_left: int) -> int:
    """The size of the next pass."""
    return LARGE_PASS if chunks_left > LARGE_PASS - SMALL_PASS else SMALL_PASS


def pages_of(segment: Segment, size: int) -> list[PageOfTokens]:
    """Those that a segment lacks. If it lacks any, it starts where a page does."""
    tokens = segment.job.cache_tokens()
    return [
        PageOfTokens(tokens[i : i + size], i // size, segment.tables) for i in segment.span[::size]
    ]


def run_pass(
    cache: PagedCache, model: Model, chunks: Sequence[PageOfTokens], rows: int, width: int
) -> PagedCache:
    """Writes the chunks' pages, and consumes the pool.

    The pages before a chunk's must be in the pool, or come just before it among the chunks.

    Args:
        width: Of the page table.
    """
    tokens = np.zeros((rows, cache.page_size), np.int32)
    tables = np.full((len(cache.groups), rows, width), -1, np.int32)
    lengths, counts = np.zeros((2, rows), np.int32)
    # Attention takes the rows in order, and ends soonest if the longest come first.
    row_of = np.argsort(np.argsort([-chunk.place for chunk in chunks], stable=True))
    sizes, writes = np.array([[cache.num_pages(window)] for window in cache.groups]), {}
    first = 0  # Where the chunks of the present sequence begin.
    for index, (row, (ids, place, own)) in enumerate(zip(row_of, chunks, strict=True)):
        first = first if own is chunks[first].tables else index
        tokens[row, : len(ids)], counts[row], lengths[row] = ids, len(ids), place * cache.page_size
        tables[:, row, : place + 1] = [pages[: place + 1] for pages in own]
        tables[:, row, place - index + first : place] = sizes + row_of[first:index]
        # A window's page may be written more than once in a pass. Only the last write counts.
        for group, page in enumerate(tables[:, row, place]):
            if (group, page) in writes:
                tables[group, *writes[group, page]] = -1
            writes[group, page] = row, place
    return _fill(cache.with_rows(tables, lengths), model, *jax.device_put((tokens, counts)))


@compilable_ahead
@functools.partial(jit, donate_argnames="cache")
def _fill(cache: PagedCache, model: Model, tokens: Array, counts: Array) -> PagedCache:
    nodes = jnp.broadcast_to(jnp.arange(tokens.shape[1], dtype=jnp.int32), tokens.shape)
    block = Block(tokens, cache.lengths[:, None] + nodes, nodes[:, :, None] >= nodes[:, None])
    pending = model.forward(replace(cache, packed=True), block).pending
    return model.commit(cache, pending, nodes, counts)
