"""Each row's recent acceptance, and the draft length that it recommends."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_HALF_LIFE = 64  # In tokens.
# Evidence fades towards a hopeful guess, so a length that could pay is tried again now and then.
_HOPE, _WEIGHT_OF_HOPE = 0.8, 2.0
_WEIGHT_OF_THE_BATCH = 16.0  # Until a row has had so many trials, the others' count for more.
_WEIGHT_OF_A_CONFIDENCE = 0.5


class Acceptance(NamedTuple):
    """Fading counts, by depth, of the drafts whose parent was accepted."""

    tried: Float[Array, "B K"]
    passed: Float[Array, "B K"]

    @staticmethod
    def empty(batch_size: int, max_depth: int) -> "Acceptance":
        return Acceptance(*jnp.zeros((2, batch_size, max_depth), jnp.float32))

    def after(
        self, emitted: Int[Array, " B"], length: int, confidences: Float[Array, "B L"] | None = None
    ) -> "Acceptance":
        """With a round of `length` drafts. Confidences stand in for those past the rejection."""
        depths, count = jnp.arange(1, self.tried.shape[1] + 1), emitted[:, None]
        drafted = (depths <= length) & (count > 0)
        tried, passed = (jnp.float32(drafted & each) for each in (depths <= count, depths < count))
        if confidences is not None:
            weights = jnp.float32(drafted & (depths > count)) * _WEIGHT_OF_A_CONFIDENCE
            chances = jnp.clip(jnp.nan_to_num(jnp.float32(confidences)), 0, 1)
            chances = jnp.pad(chances, ((0, 0), (0, len(depths) - length)))
            tried, passed = tried + weights, passed + weights * chances
        kept = jnp.exp2(jnp.float32(count) / -_HALF_LIFE)
        return Acceptance(self.tried * kept + tried, self.passed * kept + passed)

    def tokens_a_round(self, rows: Bool[Array, " B"]) -> Float[Array, "B K1"]:
        """What each length from 0 on should yield, by each row's counts and those of all `rows`."""
        tried, passed = (counts.sum(axis=0, where=rows[:, None]) for counts in self)
        first = (passed[:1] + _WEIGHT_OF_HOPE * _HOPE) / (tried[:1] + _WEIGHT_OF_HOPE)
        # A depth that is seldom reached is taken to be like the first.
        deeper = (passed[1:] + _WEIGHT_OF_HOPE * first) / (tried[1:] + _WEIGHT_OF_HOPE)
        usual = jnp.concatenate([first, deeper])
        own = (self.passed + _WEIGHT_OF_THE_BATCH * usual) / (self.tried + _WEIGHT_OF_THE_BATCH)
        return jnp.cumsum(jnp.cumprod(jnp.pad(own, ((0, 0), (1, 0)), constant_values=1), 1), 1)


def fastest(
    yields: Float[Array, "B L"],
    costs: Float[Array, " L"],
    remaining: Int[Array, " B"],
    refilled: Bool[Array, ""],
) -> Int[Array, ""]:
    """The index of the best length.

    A batch takes as long as its slowest row, so speculation pays more as the rows get fewer. Where
    a finished row is `refilled`, the tokens of all rows count instead.

    Args:
        yields: Each row's tokens a round at each length.
        remaining: The tokens that each row has yet to make; 0 for one that does not run.
    """
    remaining = jnp.float32(remaining)[:, None]
    of_slowest = jnp.where(remaining > 0, jnp.maximum(remaining / yields, 1), 0).max(axis=0)
    of_a_token = 1 / jnp.minimum(yields, remaining).sum(axis=0)
    return jnp.argmin(costs * jnp.where(refilled, of_a_token, of_slowest)).astype(jnp.int32)
