"""The kernel that draws a token a row.

Most rows never need their cutoff. A token is proposed with min-p alone applied, and top-p keeps it
if the mass ranked above it is small enough. The summary usually bounds that mass well enough to
tell, and otherwise one pass weighs it. Only where proposals keep failing is the kept set found, and
drawn from. Each way of ending gives a kept token in proportion to its weight, so the mixture does.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, LOWEST, exponent, from_key, to_key
from pallas_kernels.kept import Kept, find_kept
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.noise import Key, Seeds, race, race_speeds, threefry
from pallas_kernels.row import Row, load_row
from pallas_kernels.simt import CHUNK
from pallas_kernels.sources import Source
from pallas_kernels.summary import summarise
from pallas_kernels.sweep import sum_chunks

_ATTEMPTS = 3
_LIKELY = 0.75  # Under this top-p, a second proposal is not worth a second pass.


class Draws(NamedTuple):
    """One entry a row; the last four are details."""

    tokens: Any
    ok: Any
    logprobs: Any = None
    tempered_logprobs: Any = None
    raw_logprobs: Any = None
    kept: Any = None


def draw(source: Source, seeds: Seeds, *, tag: int, vocab_size: int, details: bool) -> Draws:
    """A row's key is its request key's hash of `(tag, position)`."""
    rows = source.logits.shape[0]
    summary = summarise([source], vocab_size=vocab_size, details=details)

    def body(place: Place, inputs: Any, outputs: Draws) -> None:
        sources, summary, seeds = inputs
        request, position = seeds.address(place)
        row = load_row(place, sources, summary, vocab_size)
        key = threefry(request, np.uint32(tag), position)
        known = find_kept(place, row) if details else None
        token, stands = _propose(place, row, key, known)
        kept = known or find_kept(place, row, needed=~stands)
        token = simt.cond(~stands, lambda: _draw_from(kept, row, key), lambda: token)
        results = [token, row.ok]
        if details:
            results += _details(row, kept, token)
        place.write(outputs, results)

    dtypes = [jnp.int32, jnp.bool_] + ([jnp.float32] * 3 + [jnp.int32] if details else [])
    outputs = Draws(*(jax.ShapeDtypeStruct((rows,), dtype) for dtype in dtypes))
    inputs, blocks = ([source], summary, seeds), cluster_size(rows, vocab_size)
    return launch(body, inputs, outputs, name="draw", rows=rows, blocks=blocks)


def _propose(place: Place, row: Row, key: Key, kept: Kept | None) -> tuple[Array, Array]:
    """The last proposal, and whether it stands."""
    greedy = row.top_k == 1
    by_mass = (row.top_p < 1) & ~greedy

    def entrants(logits: Array, weights: Array) -> Array:
        return jnp.where(greedy, jnp.where(logits == row.peak, 1.0, 0.0), weights)

    def propose(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        attempt = state[0]
        speeds = [jnp.where(greedy, 1.0, s) for s in race_speeds(key, attempt, row.masses.size)]
        masses = simt.cond(
            (row.floor > LOWEST) & ~greedy,
            lambda: _min_p_masses(place, row, speeds[0]),
            lambda: row.masses,
        )
        chunk = race(entrants(row.maxima, masses), speeds[0])
        ids, logits = row.logits.chunk(chunk)
        weights = jnp.where(logits >= row.floor, row.weight(logits), 0.0)
        token = chunk * CHUNK + race(entrants(logits, weights), speeds[1])
        stands, unsure = simt.cond(
            by_mass,
            lambda: _judge(place, row, kept, token, ids, logits),
            lambda: (jnp.bool_(True), jnp.bool_(False)),
        )
        attempt = jnp.where(unsure & (row.top_p < _LIKELY), _ATTEMPTS, attempt + 1)
        return attempt, jnp.where(row.ok, token, 0), stands

    # Top-k would drop too many proposals for this to pay. Blocks after the first take part only
    # where they may have to help with a pass.
    skip = row.top_k > 1
    idle = (place.rank > 0) & ~by_mass & ~skip
    start = jnp.where(skip, _ATTEMPTS, 0), jnp.int32(0), idle
    return lax.while_loop(lambda s: (s[0] < _ATTEMPTS) & ~s[2], propose, start)[1:]


def _min_p_masses(place: Place, row: Row, speeds: Array) -> Array:
    """Masses that give the same winner as the ones that min-p leaves.

    What it leaves of a chunk lies between the weight of the chunk's best token and its whole mass,
    so only the few chunks that could win the race need reading.
    """
    likely = row.maxima >= row.floor
    assured = from_key(jnp.max(to_key(jnp.where(likely, row.weight(row.maxima) * speeds, 0.0))))
    could_win = likely & (row.masses * speeds >= assured)

    def terms(_: Array, tile: Array) -> list[Array]:
        return [row.weight(tile) * (1 - simt.greater(row.floor, tile))]

    return simt.cond(
        jnp.sum(jnp.where(could_win, 1, 0)) > 1,
        lambda: sum_chunks(place.alone(), [row.logits], could_win, terms)[0],
        lambda: jnp.where(could_win, 1.0, 0.0),
    )


def _judge(
    place: Place, row: Row, kept: Kept | None, token: Array, ids: Array, logits: Array
) -> tuple[Array, Array]:
    """Whether top-p keeps `token`, given its own chunk; and whether the summary left that open."""
    logit, chunk, chunks = row.logits.at(token), token >> 7, simt.iota(row.masses.size)
    ahead = (logits > logit) | ((logits == logit) & (ids < token))
    rivals = jnp.where(chunks < chunk, row.maxima >= logit, (row.maxima > logit) & (chunks > chunk))
    room = row.top_p * row.total - jnp.sum(jnp.where(ahead, row.weight(logits), 0.0))
    most = jnp.sum(jnp.where(rivals, row.masses, 0.0))
    least = jnp.sum(jnp.where(rivals, row.weight(row.maxima), 0.0))
    unsure = (least < room) & (most >= room)

    def weights_ahead(chunks: Array, tile: Array) -> list[Array]:
        ties = simt.equal(tile, logit) * simt.across(jnp.where(chunks < chunk, 1.0, 0.0))
        return [row.weight(tile) * (simt.greater(tile, logit) + ties)]

    def look_closer() -> Array:
        if kept is not None:
            return kept.holds(logit, token)
        return jnp.sum(sum_chunks(place, [row.logits], rivals, weights_ahead)[0]) < room

    return simt.cond(unsure, look_closer, lambda: most < room), unsure


def _draw_from(kept: Kept, row: Row, key: Key) -> Array:
    speeds = race_speeds(key, _ATTEMPTS, row.masses.size)
    chunk = race(kept.masses, speeds[0])
    ids, logits = row.logits.chunk(chunk)
    weights = jnp.where(kept.holds(logits, ids), row.weight(logits), 0.0)
    return chunk * CHUNK + race(weights, speeds[1])


def _details(row: Row, kept: Kept, token: Array) -> list[Array]:
    logit = row.logits.at(token)

    def logprob(scale: Any, mass: Array) -> Array:
        log_mass = jnp.where(mass > 1, lax.log(mass), 0.0)
        value = exponent(logit, row.peak, scale) * math.log(2) - log_mass
        return jnp.where(row.ok, value, jnp.nan)

    return [
        logprob(row.scale, jnp.sum(kept.masses)),
        logprob(row.scale, jnp.where(row.temperature == 0, 1.0, row.total)),
        logprob(LOG2_E, row.raw_total()),
        jnp.where(row.ok, jnp.sum(kept.counts), 0),
    ]
