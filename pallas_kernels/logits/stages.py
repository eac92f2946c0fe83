"""Reads a large batch of chains a few nodes at a time, and no further than each request can get.

After each stage, the chunks' summaries settle most acceptance tests. A request reads nothing past a
draft that surely fails, and needs no cutoffs before the first draft that may fail. The verdicts are
the same as if all rows had been read.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.floats import LOWEST
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.logits.cutoff import Cutoffs, cutoff_values
from pallas_kernels.logits.kept import find_kept
from pallas_kernels.logits.noise import SeedRefs
from pallas_kernels.logits.residual import Side
from pallas_kernels.logits.row import MARGIN, Row, read_row
from pallas_kernels.logits.sources import Filters, Logits, Source, locate
from pallas_kernels.logits.summary import Read, Summary, summarise_some, summary_of
from pallas_kernels.logits.verify import ChainRefs
from pallas_kernels.simt import Ref
from pallas_kernels.support import target as gpu

# With fewer bytes in a row, or for each multiprocessor, more launches cost more than they save.
_LEAST_ROW, _LEAST_SHARE = 2**15, 2**20
_ENDS = (1, 3, 7, 15)  # The nodes before which a stage ends.
_BLOCKS = 2  # For each cutoff. Most rows need none, and the launch waits for the slowest.


class _ChainRows(NamedTuple):
    """The target's and the draft's rows. Entries number them by node, then side, then request."""

    target: Source
    draft: Source

    @property
    def requests(self) -> int:
        return self.target.logits.shape[0] - self.draft.logits.shape[0]

    @property
    def length(self) -> int:
        return self.draft.logits.shape[0] // self.requests

    def entries_before(self, node: int) -> int:
        return min(2 * node, 2 * self.length + 1) * self.requests

    def split(self, entry: Array) -> tuple[Array, Array, Array]:
        turn = lax.div(entry, jnp.int32(self.requests))
        return turn >> 1, turn & 1, entry - turn * self.requests

    def locate(self, node: Array, side: Array, request: Array, size: int) -> tuple[Logits, Filters]:
        first = side * self.target.logits.shape[0] + request * (self.length + 1 - side)
        return locate(self, first + node, size)


class _Stops(NamedTuple):
    """The first and the last node at which each request may stop."""

    first: Ref
    last: Ref


def is_worthwhile(target: Array, draft: Array) -> bool:
    """Whether stages save time for these `[rows, nodes, width]` logits."""
    long_rows = target.shape[-1] * target.dtype.itemsize >= _LEAST_ROW
    return long_rows and target.nbytes + draft.nbytes >= _LEAST_SHARE * gpu().multiprocessors


def read_in_stages(
    sources: Sequence[Source],
    chain: ChainRefs,
    seeds: SeedRefs,
    *,
    tag: int,
    size: int,
    as_block: bool,
) -> tuple[Side, Side, ChainRefs]:
    """Prepares the arguments of `verify`. `tag` names the acceptance draws at node 0."""
    pair, parts, stops = _ChainRows(*sources), [], None
    requests, length = chain.tokens.shape
    ends = [0, *(end for end in _ENDS if end < length), length + 1]
    for nodes in itertools.starmap(range, itertools.pairwise(ends)):
        parts.append(_summarise(pair, stops, nodes, size))
        stops = _screen((pair, parts[-1], chain, seeds, stops), nodes, tag, size, as_block)
    assert stops is not None
    found, maxima = _find_cutoffs(pair, parts, stops, size), [part.maxima for part in parts]

    def side(index: int) -> Side:
        logits = pair[index].logits.reshape(requests, length + 1 - index, -1)
        return Side(logits, found, maxima, size, index * requests, (1, 2 * requests))

    return side(0), side(1), chain._replace(passed=stops.first)


def _summarise(pair: _ChainRows, stops: _Stops | None, nodes: range, size: int) -> Summary:
    """The summaries at `nodes`, for the requests that may reach them."""
    start, end = map(pair.entries_before, (nodes.start, nodes.stop))

    def visit(inputs: tuple[_ChainRows, _Stops | None], row: Array, read: Read) -> None:
        pair, stops = inputs
        node, side, request = pair.split(start + row)
        located = pair.locate(node, side, request, size)
        pl.when(stops is None or node <= stops.last[request])(lambda: read(*located))

    return summarise_some(visit, (pair, stops), end - start, size, fields=2)


_ScreenInputs = tuple[_ChainRows, Summary, ChainRefs, SeedRefs, _Stops | None]


def _screen(inputs: _ScreenInputs, nodes: range, tag: int, size: int, as_block: bool) -> _Stops:
    """Narrows where each request may stop, from the summaries of its drafts at `nodes`."""
    requests, length = inputs[2].tokens.shape

    def body(place: Place, inputs: _ScreenInputs, outputs: _Stops) -> None:
        pair, summary, chain, seeds, earlier = inputs
        address, count = seeds.address(place), place.read(chain.count)

        def test(state: tuple[Array, _Stops]) -> tuple[Array, _Stops]:
            node, (first, last) = state
            token, draw = chain.tokens[place.row, node], chain.uniforms(place, address, tag, node)
            valid = (token >= 0) & (token < size) & (draw >= 0) & (draw <= 1)
            sides = [pair.locate(node, jnp.int32(side), place.row, size) for side in (0, 1)]
            logits, bounds = [own.at(jnp.maximum(token, 0)) for own, _ in sides], []
            for side, (located, logit) in enumerate(zip(sides, logits, strict=True)):
                entry = (2 * (node - nodes.start) + side) * requests + place.row
                row = read_row(*located, summary_of([summary], entry))
                valid, bounds = valid & row.ok, [*bounds, _bound_probability(row, logit)]
            (least_p, most_p), (least_q, most_q) = bounds
            if as_block:  # Later drafts can save any but one that is impossible.
                return node + 1, _Stops(first, jnp.where(valid & (most_p > 0), last, node))
            passes, may_pass = valid & (draw * most_q < least_p), valid & (draw * least_q < most_p)
            first = jnp.where(passes & (first == node), node + 1, first)
            return node + 1, _Stops(first, jnp.where(may_pass, last, node))

        def goes_on(state: tuple[Array, _Stops]) -> Array:
            return state[0] < jnp.minimum(state[1].last, nodes.stop)

        if earlier is None:
            stops = _Stops(jnp.int32(0), jnp.where((count >= 0) & (count <= length), count, 0))
        else:
            stops = _Stops(*map(place.read, earlier))
        place.write(outputs, lax.while_loop(goes_on, test, (jnp.int32(nodes.start), stops))[1])

    outputs = _Stops(*[jax.ShapeDtypeStruct((requests,), jnp.int32)] * 2)
    return launch(body, inputs, outputs, name="screen", rows=requests)


def _find_cutoffs(pair: _ChainRows, parts: list[Summary], stops: _Stops, size: int) -> Cutoffs:
    """The cutoffs at the nodes where a request may stop. The other nodes keep nothing."""

    def body(
        place: Place, inputs: tuple[_ChainRows, list[Summary], _Stops], outputs: Cutoffs
    ) -> None:
        pair, parts, stops = inputs
        node, side, request = pair.split(place.row)

        def find() -> Sequence[Array | None]:
            row = read_row(*pair.locate(node, side, request, size), summary_of(parts, place.row))
            return cutoff_values(row, find_kept(place, row).whole, details=False)

        needed = (stops.first[request] <= node) & (node <= stops.last[request])
        place.write(outputs, simt.cond(needed, find, Cutoffs.blank))

    rows, blocks = pair.entries_before(pair.length + 1), min(cluster_size(1, size), _BLOCKS)
    outputs = Cutoffs.shapes(rows, details=False)
    return launch(body, (pair, parts, stops), outputs, name="cutoff", rows=rows, blocks=blocks)


def _bound_probability(row: Row, logit: Array) -> tuple[Array, Array]:
    """Bounds on the filtered probability of a token with this logit, from the summary alone."""
    weight, best, greedy = row.weight(logit), row.weight(row.maxima), row.top_k == 1
    least_ahead = jnp.sum(jnp.where(row.maxima > logit, best, 0.0)) * (1 - MARGIN)
    most_ahead = jnp.sum(jnp.where(row.maxima >= logit, row.masses, 0.0)) * (1 + MARGIN) - weight
    top_k, by_mass = row.top_k.astype(jnp.float32), (row.top_p < 1) & ~greedy

    def surely_left() -> Array:
        # Fewer than `top_k` tokens can have over one part in `top_k` of the mass.
        heavy = (best * top_k > row.total * (1 + MARGIN)) | (row.top_k == 0)
        return jnp.sum(jnp.where(heavy & (row.maxima >= row.floor), best, 0.0))

    # At least this much is left by top-k and min-p, and then by top-p.
    left = simt.cond((row.top_k > 1) | (row.floor > LOWEST), surely_left, lambda: row.total)
    nucleus, widest = row.top_p * left * (1 - MARGIN), row.top_p * row.total

    kept = (logit >= row.floor) & ((row.top_k == 0) | (most_ahead < top_k * weight))
    kept &= ~by_mass | (most_ahead < nucleus)
    dropped = (logit < row.floor) | (greedy & (logit < row.peak))
    dropped |= by_mass & (least_ahead >= widest)
    least_mass = jnp.where(greedy, 1.0, jnp.maximum(nucleus, least_ahead + weight))
    most_mass = jnp.where(greedy, 1.0, jnp.minimum(row.total, widest + weight))
    return (
        jnp.where(kept, weight * ((1 - MARGIN) / most_mass), 0.0),
        jnp.where(dropped, 0.0, weight * ((1 + MARGIN) / jnp.maximum(least_mass, 1.0))),
    )
