"""The target's distribution `p` and the draft's `q` at a node, and their residual."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.floats import weight
from pallas_kernels.launch import Place
from pallas_kernels.logits.cutoff import Cutoffs
from pallas_kernels.logits.kept import Prefix
from pallas_kernels.logits.noise import Key, race, race_speeds
from pallas_kernels.logits.row import load_chunks
from pallas_kernels.logits.sources import Logits, row_of
from pallas_kernels.logits.sweep import sum_chunks
from pallas_kernels.simt import CHUNK, Ref

# The share of `p` that a residual always holds. It is too small to matter unless `p - q` is empty.
_LEAST_RESIDUAL = 2.0**-60


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Side:
    """One side of a verification: the target's or the draft's `[rows, nodes, width]` logits.

    The first `size` ids are real. In `cutoffs` and `maxima`, this side starts at the entry `first`,
    and `strides` lead to the next row and the next node.
    """

    logits: Ref
    cutoffs: Cutoffs
    maxima: Sequence[Ref]
    size: int = dataclasses.field(metadata={"static": True})
    first: int = dataclasses.field(metadata={"static": True})
    strides: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def score(self, place: Place, nodes: Array, tokens: Array) -> tuple[Array, Array]:
        """The probability of each token at its node, and whether that node's row is valid."""
        _, length, width = self.logits.shape
        normaliser = self._normaliser(place, nodes)
        known = (nodes < length) & (tokens >= 0) & (tokens < self.size)
        logits = simt.gather(self.logits.at[place.row], nodes * width + tokens, known, -jnp.inf)
        return normaliser.of(logits.astype(jnp.float32), tokens), normaliser.kept.mass > 0

    def at(self, place: Place, node: Array, factor: Array | float = 1.0) -> "Distribution":
        """One node's probabilities, times `factor`."""
        normaliser = self._normaliser(place, node)
        node = jnp.minimum(node, self.logits.shape[1] - 1)
        return Distribution(
            Logits(self.logits.at[place.row, node], self.size),
            row_of(self.maxima, self._entries(place, node)),
            normaliser._replace(factor=normaliser.factor * factor),
        )

    def _entries(self, place: Place, nodes: Array) -> Array:
        nodes = jnp.minimum(nodes, self.logits.shape[1] - 1)
        return self.first + place.row * self.strides[0] + nodes * self.strides[1]

    def _normaliser(self, place: Place, nodes: Array) -> "_Normaliser":
        entries = self._entries(place, nodes)
        value, index, peak, mass, scale = (simt.gather(ref, entries) for ref in self.cutoffs[:5])
        kept = Prefix(value, index, mass, jnp.int32(0))
        return _Normaliser(kept, peak, scale, jnp.where(mass > 0, 1 / mass, 0.0))


class _Normaliser(NamedTuple):
    """What turns logits into probabilities at some nodes: scalars, or one node to a thread."""

    kept: Prefix
    peak: Array
    scale: Array
    factor: Array

    def of(self, logits: Array, ids: Array) -> Array:
        return weight(logits, self.peak, self.scale) * (self.factor * self.kept.share(logits, ids))


class Distribution(NamedTuple):
    """The filtered distribution at one node."""

    logits: Logits
    maxima: Ref
    normaliser: _Normaliser

    def chunks(self) -> Array:
        """Which chunks have any mass."""
        return self.normaliser.kept.chunks(load_chunks(self.maxima, -jnp.inf))


def left_over(p: Array, q: Array, spared: Array | float = 1.0) -> Array:
    """`max(p - q, 0)` where `spared` is 1, but never less than a tiny share of `p`."""
    return jnp.maximum((p - q) * spared, p * _LEAST_RESIDUAL)


class Residual(NamedTuple):
    """`max(p - q, 0)`, on the tokens for which `spared(ids)` gives 1 and not 0."""

    p: Distribution
    q: Distribution
    spared: Callable[[Array], Array | float] = lambda _: 1.0

    def masses(self, place: Place) -> Array:
        """The residual's mass in each chunk."""

        def terms(chunks: Array, *tiles: Array) -> list[Array]:
            return [self._weights(simt.token_ids(chunks), *tiles)]

        return sum_chunks(place, [self.p.logits, self.q.logits], self.p.chunks(), terms)[0]

    def draw(self, masses: Array, key: Key) -> Array:
        """Draws a token from the residual, given its `masses`."""
        speeds = race_speeds(key, 0, masses.size)
        chunk = race(masses, speeds[0])
        ids, logits = self.p.logits.chunk(chunk)
        return chunk * CHUNK + race(self._weights(ids, logits, self.q.logits.at(ids)), speeds[1])

    def _weights(self, ids: Array, target: Array, draft: Array) -> Array:
        return left_over(
            self.p.normaliser.of(target, ids), self.q.normaliser.of(draft, ids), self.spared(ids)
        )
