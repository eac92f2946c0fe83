"""The target's or the draft's filtered distribution at each node of a chain or a tree."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.ops.logits.types import Cutoff, Rows
from jaxspec.ops.logits.vocabulary import Vocabulary
from jaxspec.ops.logits.weights import kept_weights
from jaxspec.ops.logits.xla.cutoff import find_cutoff

# Where nothing is left of `p - q`, this much of `p` is; it is too little to win otherwise.
_LEAST_RESIDUAL = 2.0**-60


@pytree
@dataclass(frozen=True)
class Distributions:
    """An invalid row gives every token the probability 0."""

    logits: Float[Array, "*R V"]
    cutoff: Cutoff
    temperature: Float[Array, "*R"]
    vocab: Vocabulary = field(metadata={"static": True})

    @staticmethod
    def of(rows: Rows, width: int, details: bool = False) -> "Distributions":
        """Over the first `width` ids, which may be more or fewer than the rows' own."""
        vocab = rows.vocab
        logits = vocab.fit(vocab.fit(rows.logits, rows.size, -jnp.inf), width, -jnp.inf)
        temperature = per_row("temperature", rows.params.temperature, rows.shape)
        return Distributions(logits, find_cutoff(rows, details=details), temperature, vocab)

    def probs(self, ids: Int[Array, "..."], logits: Float[Array, "*R n"]) -> Float[Array, "*R n"]:
        """Of the tokens `ids`, whose logits are given."""
        weights = kept_weights(logits, ids, self.cutoff, self.temperature)
        return weights / self.cutoff.mass[..., None]

    def whole(self) -> Float[Array, "..."]:
        return self.probs(self.vocab.ids(self.logits), self.logits)

    def of_tokens(self, tokens: Int[Array, "*R"]) -> Float[Array, "*R"]:
        """The probability of one token a row."""
        ids = tokens[..., None]
        return self.probs(ids, self.vocab.take(self.logits, ids, -jnp.inf))[..., 0]

    def at(self, node: Int[Array, "..."]) -> "Distributions":
        """One node of each request, or its last if it has fewer."""

        def take(values: Array) -> Array:
            index = jnp.expand_dims(node, range(node.ndim, values.ndim))
            return jnp.take_along_axis(values, index, node.ndim, mode="clip").squeeze(node.ndim)

        return jax.tree.map(take, self)


def left_over(p: Float[Array, "*R n"], q: Float[Array, "*R n"]) -> Float[Array, "*R n"]:
    """`max(p - q, 0)`. Only rounding or a constant threshold rejects a draft and leaves nothing."""
    return jnp.maximum(p - q, p * _LEAST_RESIDUAL)
