"""What beam search returns: the best finished hypotheses of each prompt."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.sequences import FinishReason


@pytree
@dataclass(frozen=True)
class Beams:
    """`R` hypotheses a row, best first. If fewer exist, the last ranks are empty.

    Attributes:
        tokens: The new tokens, a final EOS included, then -1.
        lengths: The number of new tokens, not counting an EOS.
        scores: `cumulative_logprobs / n ** length_penalty`, where `n` counts an EOS too. It is
            `-inf` at an empty rank.
        cumulative_logprobs: The sum of the processed log-probs, EOS included.
        finish_reason: Values of `FinishReason`; `INVALID` at an empty rank.
        ok: False where a row's search broke off, on invalid logits or settings, or found nothing.
            Hypotheses that had finished by then stand.
    """

    tokens: Int[Array, "B R C"]
    lengths: Int[Array, "B R"]
    scores: Float[Array, "B R"]
    cumulative_logprobs: Float[Array, "B R"]
    finish_reason: Int[Array, "B R"]
    ok: Bool[Array, " B"]

    def to_lists(self, *, include_eos: bool = False) -> list[list[list[int]]]:
        """The new tokens, by row and then rank. Empty ranks are left out."""
        tokens, scores = np.asarray(self.tokens), np.asarray(self.scores)
        lengths = np.sum(tokens >= 0, axis=-1) if include_eos else np.asarray(self.lengths)
        return [
            [tokens[row, rank, : lengths[row, rank]].tolist() for rank in np.flatnonzero(found)]
            for row, found in enumerate(scores > -np.inf)
        ]


def no_beams(ok: Bool[Array, " B"], ranks: int, capacity: int) -> Beams:
    """Beams whose ranks are all empty."""
    shape = (len(ok), ranks)
    return Beams(
        tokens=jnp.full((*shape, capacity), -1, jnp.int32),
        lengths=jnp.zeros(shape, jnp.int32),
        scores=jnp.full(shape, -jnp.inf, jnp.float32),
        cumulative_logprobs=jnp.full(shape, -jnp.inf, jnp.float32),
        finish_reason=jnp.full(shape, int(FinishReason.INVALID), jnp.int32),
        ok=ok,
    )


def best_of(held: Beams, new: Beams) -> Beams:
    """The best of both, as many as `held` has ranks. `held` wins ties, empty ranks included."""
    _, best = jax.lax.top_k(jnp.hstack([held.scores, new.scores]), held.scores.shape[1])

    def merge(old: Array, fresh: Array) -> Array:
        is_ok = old.ndim == 1  # The one field without ranks.
        return old & fresh if is_ok else gather(jnp.hstack([old, fresh]), best)

    return jax.tree.map(merge, held, new)
