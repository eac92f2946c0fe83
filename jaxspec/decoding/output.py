"""What a generation returns."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.keys import key_words
from jaxspec.core.sequences import RowArray, Sequences
from jaxspec.core.types import KeyLike


@pytree
@dataclass(frozen=True)
class Stats:
    """How each row's speculation went. Drafts past a row's end are not counted.

    Attributes:
        rounds: The passes of the target; prefill is not a round.
        reached_by_depth: In how many rounds a draft at depth 1, 2, ... was put to the test.
        accepted_by_depth: In how many of those it was accepted.
    """

    rounds: Int[Array, " B"]
    reached_by_depth: Int[Array, "B K"]
    accepted_by_depth: Int[Array, "B K"]

    @property
    def acceptance_rate(self) -> Float[Array, ""]:
        """The share of the tested drafts that were accepted, over all rows; 0 if none was."""
        return _ratio(self.accepted_by_depth, self.reached_by_depth)


@pytree
@dataclass(frozen=True, kw_only=True)
class Generation(Sequences):
    """`Sequences`, with statistics and whatever else was asked for about each drawn token.

    In those optional fields, outside `mask`, ids are -1 and numbers are 0.

    Attributes:
        stats: Rounds and acceptance.
        top_tokens: With `top_logprobs=N`, the `N` best tokens by processed logit, best first;
            then -1, if fewer have a logit above `-inf`.
        top_logprobs: Theirs, as in `logprobs`: `-inf` for a token that a filter dropped.
        top_raw_logprobs: Theirs, as in `raw_logprobs`.
        entropy: With `entropy=True`, of the distribution that was drawn from, in nats.
        tempered_entropy: The same without the filters.
        kept_tokens: With `kept_tokens=L`, the tokens that the filters kept, best first, then -1.
        kept: How many they kept. If more than `L`, `kept_tokens` lists only the best.
    """

    stats: Stats
    top_tokens: Int[Array, "B C N"] | None = None
    top_logprobs: Float[Array, "B C N"] | None = None
    top_raw_logprobs: Float[Array, "B C N"] | None = None
    entropy: Float[Array, "B C"] | None = None
    tempered_entropy: Float[Array, "B C"] | None = None
    kept_tokens: Int[Array, "B C L"] | None = None
    kept: Int[Array, "B C"] | None = None

    @property
    def tokens_per_round(self) -> Float[Array, ""]:
        """Drawn tokens for each pass of the target, over all rows: 1 without speculation."""
        return _ratio(self.mask, self.stats.rounds)

    @property
    def kept_overflow(self) -> RowArray:
        """`[B, capacity]`: where the filters kept more tokens than `kept_tokens` has room for."""
        if self.kept_tokens is None or self.kept is None:
            raise ValueError("kept_overflow needs kept_tokens=")
        return self.kept > self.kept_tokens.shape[-1]


@pytree
@dataclass(frozen=True, kw_only=True)
class KeyedGeneration(Generation):
    """A `Generation` whose processors took the rows' keys, which `score` must give them again.

    Attributes:
        key_data: The request keys as plain integers, so that NumPy can copy and stack them.
    """

    key_data: UInt32[Array, "B 2"]

    @property
    def request_keys(self) -> Array:
        return jax.random.wrap_key_data(self.key_data, impl="threefry2x32")


def with_keys(output: Generation, keys: KeyLike) -> KeyedGeneration:
    """`output`, with its rows' request keys."""
    key_data = jnp.copy(key_words(keys))  # A state that held one buffer twice could not be donated.
    return KeyedGeneration(**vars(jax.tree.map(jnp.asarray, output)), key_data=key_data)


def _ratio(counts: RowArray, totals: RowArray) -> Float[Array, ""]:
    return (counts.sum() / jnp.maximum(totals.sum(), 1)).astype(jnp.float32)
