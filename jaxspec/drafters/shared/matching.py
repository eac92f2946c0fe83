"""Where a text holds the same tokens that a row ends with."""

import jax.numpy as jnp
from jaxtyping import Array, Int

LONGEST_NGRAM = 64


def match_lengths(text: Int[Array, "B T"], suffix: Int[Array, "B M"]) -> Int[Array, "B T"]:
    """How many of the last tokens of `suffix` are also the last up to each position."""
    lengths = jnp.zeros_like(text)
    for token in suffix.T:
        lengths = extend_matches(lengths, text, token)
    return lengths


def extend_matches(
    lengths: Int[Array, "B T"], text: Int[Array, "B T"], token: Int[Array, " B"]
) -> Int[Array, "B T"]:
    """`match_lengths`, once the suffix has one more token. A -1 matches nothing."""
    before = jnp.pad(lengths[:, :-1], ((0, 0), (1, 0)))
    return jnp.where((text == token[:, None]) & (text >= 0), before + 1, 0)
