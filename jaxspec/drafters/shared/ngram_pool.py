"""Lookahead's pool of n-grams.

Keeping the `G` continuations of each token that were inserted last is the same as logging every
n-gram and reading the newest `G` that differ. A log needs no table, and no insertion waits on
another.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.jax_utils.rows import append, gather


class NgramPool(NamedTuple):
    """Each row's n-grams, oldest first, then -1. One that starts with -1 is never found."""

    ngrams: Int[Array, "B S N"]
    size: Int[Array, " B"]

    @staticmethod
    def empty(batch_size: int, capacity: int, width: int) -> "NgramPool":
        """A pool with room for `capacity` insertions of `width` tokens each."""
        ngrams = jnp.full((batch_size, capacity, width), -1, jnp.int32)
        return NgramPool(ngrams, jnp.zeros(batch_size, jnp.int32))

    def insert(self, ngrams: Int[Array, "B M N"], count: Int[Array, " B"]) -> "NgramPool":
        """The pool after each row's first `count` of `ngrams`, in order."""
        return NgramPool(append(self.ngrams, self.size, ngrams, count), self.size + count)

    def continuations(self, token: Int[Array, " B"], count: int) -> Int[Array, "B G N1"]:
        """The newest `count` continuations of `token`, oldest first; -1 in front if fewer."""
        batch_size, capacity, width = self.ngrams.shape
        found = jnp.full((batch_size, count, width - 1), -1, jnp.int32)
        candidates = self.ngrams[..., 0] == token[:, None]
        for slot in reversed(range(count)):
            newest = jnp.max(jnp.where(candidates, jnp.arange(capacity), -1), axis=1)
            ngram = jnp.where(newest[:, None] >= 0, gather(self.ngrams, newest), -1)
            found = found.at[:, slot].set(ngram[:, 1:])
            candidates &= jnp.any(self.ngrams != ngram[:, None], axis=-1)
        return found
