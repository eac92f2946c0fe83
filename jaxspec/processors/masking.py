"""The edit of logits that several processors make."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def ban(
    logits: Float[Array, "B V"], tokens: Int[Array, "B M"], where: Bool[Array, "B _"]
) -> Float[Array, "B V"]:
    """Sets the logits of the chosen `tokens` to `-inf`. Ids out of range are ignored."""
    index = jnp.where(where & (tokens >= 0), tokens, logits.shape[1])
    return jax.vmap(lambda row, i: row.at[i].set(-jnp.inf, mode="drop"))(logits, index)
