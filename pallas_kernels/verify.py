"""The kernel that tests a chain of drafts and draws the token that ends it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import simt
from pallas_kernels.cutoff import Cutoffs
from pallas_kernels.floats import weight
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.noise import Key, Seeds, race, race_speeds, threefry
from pallas_kernels.row import load_chunks
from pallas_kernels.simt import CHUNK
from pallas_kernels.sources import Logits
from pallas_kernels.sweep import sum_chunks

# Where nothing is left of `p - q`, this much of `p` is; it is too little to win otherwise.
_LEAST_RESIDUAL = 2.0**-60


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Side:
    """The target's or the draft's `[rows, nodes, width]` logits, of which `size` are real. Their
    `rows * nodes` cutoffs start at the entry `first`."""

    logits: Any
    cutoffs: Cutoffs
    size: int = dataclasses.field(metadata={"static": True})
    first: int = dataclasses.field(metadata={"static": True})


class Chain(NamedTuple):
    """`[rows, K]` draft ids, how many are in use, and what stands in for the uniform draw."""

    tokens: Any
    count: Any
    threshold: Any = None


class Verdicts(NamedTuple):
    tokens: Any
    path: Any
    num_accepted: Any
    ok: Any


class _Nodes(NamedTuple):
    """The distributions at some nodes of one row: scalars, or one node to a thread."""

    value: Array
    last_id: Array
    peak: Array
    share: Array
    scale: Array
    ok: Array

    def probs(self, logits: Array, ids: Array) -> Array:
        early = simt.greater(self.last_id + 1, ids)
        kept = simt.greater(logits, self.value) + simt.equal(logits, self.value) * early
        return weight(logits, self.peak, self.scale) * (self.share * kept)


def verify(
    target: Side,
    target_maxima: Array,
    draft: Side,
    chain: Chain,
    seeds: Seeds,
    *,
    tags: tuple[int, int],
) -> Verdicts:
    """`tags` name the acceptance and the residual draws at node 0; later nodes count on."""
    rows, length = chain.tokens.shape

    def body(place: Place, inputs: Any, outputs: Verdicts) -> None:
        target, maxima, draft, chain, seeds = inputs
        slots, count = simt.iota(simt.padded(length + 1)), place.read(chain.count)
        tokens = simt.gather(chain.tokens.at[place.row], slots, slots < length, -1)
        request, position = seeds.address(place)
        if chain.threshold is None:
            bits, _ = threefry(request, slots.astype(jnp.uint32) + np.uint32(tags[0]), position)
            bars = (bits >> 8).astype(jnp.float32) * 2.0**-24
        else:
            bars = place.read(chain.threshold)

        p, target_ok = _score(place, target, slots, tokens)
        q, draft_ok = _score(place, draft, slots, tokens)
        draft_ok &= (tokens >= 0) & (tokens < target.size) & (bars >= 0) & (bars <= 1)
        sound = target_ok & (draft_ok | (slots >= count)) & (count >= 0) & (count <= length)
        goes_on = sound & (slots < count) & (bars * q < p)
        # One minimum finds both where the row stops and whether that node is sound.
        stop = jnp.min(jnp.where(goes_on, 2 * length + 1, 2 * slots + jnp.where(sound, 1, 0)))
        node, ok = stop >> 1, (stop & 1) == 1

        key = threefry(request, node.astype(jnp.uint32) + np.uint32(tags[1]), position)
        maxima = load_chunks(maxima.at[place.row * (length + 1) + node], -jnp.inf)
        last = _draw_residual(place, target, draft, node, node < count, maxima, key)

        emitted = jnp.where(slots < node, tokens, jnp.where(ok, last, 0))
        for ref, values in zip(outputs[:2], (emitted, slots), strict=True):
            values = jnp.where(slots <= node, values, -1)
            simt.scatter(ref.at[place.row], slots, values, (slots <= length) & (place.rank == 0))
        place.write(outputs[2:], [node, ok])

    slots = jax.ShapeDtypeStruct((rows, length + 1), jnp.int32)
    outputs = Verdicts(slots, slots, *(jax.ShapeDtypeStruct((rows,), d) for d in (jnp.int32, bool)))
    inputs = target, target_maxima, draft, chain, seeds
    blocks = cluster_size(rows, target.size)
    return launch(body, inputs, outputs, name="verify", rows=rows, blocks=blocks)


def _load_nodes(place: Place, side: Side, nodes: Array) -> _Nodes:
    length = side.logits.shape[1]
    entries = side.first + place.row * length + jnp.minimum(nodes, length - 1)
    value, index, peak, mass, scale = (simt.gather(ref, entries) for ref in side.cutoffs[:5])
    return _Nodes(value, index, peak, jnp.where(mass > 0, 1 / mass, 0.0), scale, mass > 0)


def _score(place: Place, side: Side, slots: Array, tokens: Array) -> tuple[Array, Array]:
    """The probability of each slot's token, and whether the slot's row is valid."""
    _, length, width = side.logits.shape
    nodes = _load_nodes(place, side, slots)
    known = (slots < length) & (tokens >= 0) & (tokens < side.size)
    logits = simt.gather(side.logits.at[place.row], slots * width + tokens, known, -jnp.inf)
    return nodes.probs(logits.astype(jnp.float32), tokens), nodes.ok


def _draw_residual(
    place: Place,
    target: Side,
    draft: Side,
    node: Array,
    rejected: Array,
    maxima: Array,
    key: Key,
) -> Array:
    """From `max(p - q, 0)` after a rejection, and otherwise from `p`."""
    p, q = _load_nodes(place, target, node), _load_nodes(place, draft, node)
    q = q._replace(share=jnp.where(rejected, q.share, 0.0))
    rows = [
        Logits(side.logits.at[place.row, jnp.minimum(node, side.logits.shape[1] - 1)], side.size)
        for side in (target, draft)
    ]

    def residual(ids: Array, target_logits: Array, draft_logits: Array) -> Array:
        probs = p.probs(target_logits, ids)
        return jnp.maximum(probs - q.probs(draft_logits, ids), probs * _LEAST_RESIDUAL)

    def terms(chunks: Array, *tiles: Array) -> list[Array]:
        return [residual(simt.token_ids(chunks), *tiles)]

    (masses,) = sum_chunks(place, rows, maxima >= p.value, terms)
    speeds = race_speeds(key, 0, maxima.size)
    chunk = race(masses, speeds[0])
    ids, logits = rows[0].chunk(chunk)
    return chunk * CHUNK + race(residual(ids, logits, rows[1].at(ids)), speeds[1])
