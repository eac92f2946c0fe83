"""Which tiles of tokens see one another.

The tokens lie in depth-first order, so the queries that see a key are a run: from the key itself to
its `end`. Plain rows, rows that share a prefix and unused slots are all cases of that.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS

TILE = PRODUCT_ROWS


class Forest(NamedTuple):
    """Arrays with an entry for each tile, or inside the kernel their refs."""

    ends: Ref  # `[n, TILE]`: for each key, the slot after the last query that sees it.
    reach: Ref  # The tile after the last that sees any of this one's keys.
    further: Ref  # The nearest earlier tile with a greater `reach`, or -1.
    seen: Ref  # How many tiles this one sees.

    @classmethod
    def of(cls, ends: Array) -> "Forest":
        ends = ends.astype(jnp.int32).reshape(-1, TILE)
        reach, tiles = -(-ends.max(axis=1) // TILE), jnp.arange(len(ends), dtype=jnp.int32)
        earlier = tiles <= tiles[:, None]
        further = jnp.where(earlier & (reach > reach[:, None]), tiles, -1).max(axis=1)
        seen = (earlier & (reach > tiles[:, None])).sum(axis=1, dtype=jnp.int32)
        return cls(ends, reach, further, seen)

    def seen_before(self, tile: Array, by: Array) -> Array:
        """The last tile before `tile` that the tile `by` sees, or -1."""

        def is_hidden(tile: Array) -> Array:
            return (tile >= 0) & (self.reach[jnp.maximum(tile, 0)] <= by)

        return lax.while_loop(is_hidden, lambda tile: self.further[tile], tile - 1)
