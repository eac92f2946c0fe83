"""The kernel that draws one token from each row.

Most rows never need their cutoff. A token is proposed with only min-p applied, and top-p keeps it
if the mass ranked above it is small enough. The summary usually bounds that mass well enough to
tell; otherwise one pass sums it. Only if proposals keep failing is the kept set found and drawn
from. Both ways give each kept token in proportion to its weight, so the draw is exact.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E, LOWEST, exponent, from_key, to_key
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.logits.cutoff import Cutoffs, cutoff_values
from pallas_kernels.logits.kept import Kept, Prefix, find_kept
from pallas_kernels.logits.noise import Key, SeedRefs, race, race_speeds, threefry
from pallas_kernels.logits.row import Row, load_row
from pallas_kernels.logits.shortlist import CAPACITY
from pallas_kernels.logits.sources import Source
from pallas_kernels.logits.summary import Summary
from pallas_kernels.logits.sweep import sum_chunks
from pallas_kernels.simt import CHUNK, Ref

_ATTEMPTS = 3
_RETRY_TOP_P = 0.75  # Under this top-p, a second proposal is not worth a second pass.


class Draws(NamedTuple):
    """One entry a row. The log-probs are there only with `details`."""

    tokens: Ref
    ok: Ref
    logprobs: Ref = None
    tempered_logprobs: Ref = None
    raw_logprobs: Ref = None


def draw(
    source: Source, summary: Summary, seeds: SeedRefs, *, tag: int, vocab_size: int, details: bool
) -> tuple[Draws, Cutoffs | None]:
    """Draws with the key that hashes `(tag, position)` under each row's request key.

    With `details`, it also returns the cutoffs.
    """
    rows = source.logits.shape[0]

    def body(
        place: Place,
        inputs: tuple[list[Source], Summary, SeedRefs],
        outputs: tuple[Draws, Cutoffs | None],
    ) -> None:
        (sources, summary, seeds), (draws, cutoffs) = inputs, outputs
        request, position = seeds.address(place)
        row = load_row(place, sources, summary, vocab_size, details)
        key = threefry(request, np.uint32(tag), position)
        known = find_kept(place, row) if details else None
        token, is_kept = _propose(place, row, key, known and known.whole)
        token = simt.cond(
            ~is_kept, lambda: _draw_from(known or find_kept(place, row), row, key), lambda: token
        )
        place.write(draws, [token, row.ok])
        if known and cutoffs:
            values = cutoff_values(row, known.whole, details)
            place.write(cutoffs, values)
            place.write(draws[2:], _logprobs(row, Cutoffs(*values), token))

    dtypes = [jnp.int32, jnp.bool_] + [jnp.float32] * (3 if details else 0)
    draws = Draws(*(jax.ShapeDtypeStruct((rows,), dtype) for dtype in dtypes))
    outputs = draws, Cutoffs.shapes(rows, details) if details else None
    inputs, blocks = ([source], summary, seeds), cluster_size(rows, vocab_size)
    return launch(body, inputs, outputs, name="draw", rows=rows, blocks=blocks)


def _propose(place: Place, row: Row, key: Key, kept: Prefix | None) -> tuple[Array, Array]:
    """Proposes tokens until the filters keep one. Returns the last, and whether it is kept."""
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
        is_kept, unsure = simt.cond(
            by_mass,
            lambda: _in_nucleus(place, row, kept, token, ids, logits),
            lambda: (jnp.bool_(True), jnp.bool_(False)),
        )
        attempt = jnp.where(unsure & (row.top_p < _RETRY_TOP_P), _ATTEMPTS, attempt + 1)
        return attempt, jnp.where(row.ok, token, 0), is_kept

    # Top-k would drop too many proposals for this to pay. Blocks after the first take part only
    # where they may have to help with a pass.
    skip = row.top_k > 1
    idle = (place.rank > 0) & ~by_mass & ~skip
    start = jnp.where(skip, _ATTEMPTS, 0), jnp.int32(0), idle
    return lax.while_loop(lambda s: (s[0] < _ATTEMPTS) & ~s[2], propose, start)[1:]


def _min_p_masses(place: Place, row: Row, speeds: Array) -> Array:
    """Chunk masses under which the race has the same winner as with min-p applied.

    What min-p leaves of a chunk lies between the weight of its best token and its whole mass, so
    only the few chunks that could win need reading.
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


def _in_nucleus(
    place: Place, row: Row, kept: Prefix | None, token: Array, ids: Array, logits: Array
) -> tuple[Array, Array]:
    """Whether top-p keeps `token`, given its own chunk; and whether the summary left that open."""
    logit, chunk, chunks = row.logits.at(token), token >> 7, simt.iota(row.masses.size)

    def bound() -> tuple[Array, Array, Array]:
        ahead = (logits > logit) | ((logits == logit) & (ids < token))
        room = row.top_p * row.total - jnp.sum(jnp.where(ahead, row.weight(logits), 0.0))
        most = jnp.sum(jnp.where(rivals(), row.masses, 0.0))
        least = jnp.sum(jnp.where(rivals(), row.weight(row.maxima), 0.0))
        return room, most < room, (least < room) & (most >= room)

    def rivals() -> Array:
        later = (row.maxima > logit) & (chunks > chunk)
        return jnp.where(chunks < chunk, row.maxima >= logit, later)

    if kept is not None:  # The bounds then only end the attempts where they would have ended.
        unsure = simt.cond(row.top_p < _RETRY_TOP_P, lambda: bound()[2], lambda: jnp.bool_(False))
        return kept.holds(logit, token), unsure
    room, sure, unsure = bound()

    def weights_ahead(chunks: Array, tile: Array) -> list[Array]:
        ties = simt.equal(tile, logit) * simt.across(jnp.where(chunks < chunk, 1.0, 0.0))
        return [row.weight(tile) * (simt.greater(tile, logit) + ties)]

    def look_closer() -> Array:
        return jnp.sum(sum_chunks(place, [row.logits], rivals(), weights_ahead)[0]) < room

    return simt.cond(unsure, look_closer, lambda: sure), unsure


def _draw_from(kept: Kept, row: Row, key: Key) -> Array:
    """Draws from a kept set. A race between its listed and its tallied tokens picks the part."""
    listed, slots = kept.listed, simt.iota(CHUNK)

    def among_listed() -> tuple[Array, Array]:
        speeds = race_speeds(key, _ATTEMPTS + 1, CAPACITY)
        weights = jnp.where(simt.iota(CAPACITY) < listed.size, row.weight(listed.logits), 0.0)

        def beats_tallied() -> Array:
            rival = jnp.where(slots == 1, kept.tallied.mass, 0.0)
            return race(jnp.where(slots == 0, jnp.sum(weights), rival), speeds[1]) == 0

        wins = simt.cond(kept.tallied.mass > 0, beats_tallied, lambda: jnp.bool_(True))
        return simt.pick(listed.ids, race(weights, speeds[0])), wins

    def among_tallied() -> Array:
        speeds = race_speeds(key, _ATTEMPTS, row.masses.size)
        chunk = race(kept.masses, speeds[0])
        ids, logits = row.logits.chunk(chunk)
        weights = jnp.where(kept.tallied.holds(logits, ids), row.weight(logits), 0.0)
        return chunk * CHUNK + race(weights, speeds[1])

    token, wins = simt.cond(listed.size > 0, among_listed, lambda: (jnp.int32(0), jnp.bool_(False)))
    return simt.cond(~wins, among_tallied, lambda: token)


def _logprobs(row: Row, cutoff: Cutoffs, token: Array) -> list[Array]:
    logit = row.logits.at(token)

    def logprob(scale: Array | float, mass: Array) -> Array:
        log_mass = jnp.where(mass > 1, lax.log(mass), 0.0)
        value = exponent(logit, row.peak, scale) * math.log(2) - log_mass
        return jnp.where(row.ok, value, jnp.nan)

    return [
        logprob(row.scale, cutoff.mass),
        logprob(row.scale, jnp.where(row.temperature == 0, 1.0, cutoff.total)),
        logprob(LOG2_E, cutoff.raw_total),
    ]
