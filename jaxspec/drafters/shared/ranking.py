"""The best few tokens of each row, by whichever way is faster on this device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.ops import backend_info
from jaxspec.sampling import sorted_candidates


def best_tokens(logits: Float[Array, "*R V"], count: int, backend: str) -> Int[Array, "*R C"]:
    """The `count` best tokens, the lower id first on a tie; -1 where no more are possible."""
    vocab_size = logits.shape[-1]
    # The kernel is much faster than `top_k` on a GPU, but its twin is `top_k` and then some.
    if backend_info(backend, vocab_size=vocab_size).name == "pallas":
        return sorted_candidates(logits, limit=count, backend=backend).tokens
    values, tokens = jax.lax.top_k(logits.astype(jnp.float32), min(count, vocab_size))
    padding = [(0, 0)] * (tokens.ndim - 1) + [(0, count - tokens.shape[-1])]
    return jnp.pad(jnp.where(values > -jnp.inf, tokens, -1), padding, constant_values=-1)
