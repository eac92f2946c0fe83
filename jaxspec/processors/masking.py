"""Bans tokens, which several processors do."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.rows import put


def ban(
    logits: Float[Array, "B V"], tokens: Int[Array, "B M"], where: Bool[Array, "B _"]
) -> Float[Array, "B V"]:
    """Sets the logits of the chosen `tokens` to `-inf`. Ids out of range are ignored."""
    index = jnp.where(where & (tokens >= 0), tokens, logits.shape[1])
    return put(logits, index, -jnp.inf)
