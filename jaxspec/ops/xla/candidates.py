"""The kept tokens in rank order."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxspec.core.params import SamplingParams
from jaxspec.ops.types import Candidates, Cutoff
from jaxspec.ops.weights import kept_weights
from jaxspec.ops.xla.cutoff import find_cutoff


def select_sorted(
    logits: Float[Array, "*R V"], params: SamplingParams, *, vocab_size: int, limit: int
) -> Candidates:
    cutoff = find_cutoff(logits, params, vocab_size=vocab_size, details=True)
    return best_kept(logits[..., :vocab_size], cutoff, params.temperature, limit)


def best_kept(
    logits: Float[Array, "*R V"], cutoff: Cutoff, temperature: object, limit: int
) -> Candidates:
    """The first `limit` tokens of the prefix that `cutoff` keeps."""
    assert cutoff.kept is not None
    # top_k puts the lower id first on a tie, but ranks -0.0 below 0.0.
    logits = jnp.where(logits == 0, 0, logits).astype(jnp.float32)
    values, ids = lax.top_k(logits, min(limit, logits.shape[-1]))
    probs = kept_weights(values, ids, cutoff, temperature) / cutoff.mass[..., None]
    padding = [(0, 0)] * (ids.ndim - 1) + [(0, limit - ids.shape[-1])]
    kept = jnp.arange(limit) < cutoff.kept[..., None]
    return Candidates(
        probs=jnp.where(kept, jnp.pad(probs, padding), 0),
        tokens=jnp.where(kept, jnp.pad(ids, padding), -1),
        kept=cutoff.kept,
        ok=cutoff.ok,
    )
