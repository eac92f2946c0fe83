"""What the operations take and return, on either backend."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxspec.core.pytree import pytree


@pytree
@dataclass(frozen=True)
class Seeds:
    """The address of each row's draws. Keys are derived from it late, so that a kernel can.

    Attributes:
        words: Request keys, or one key to derive them from by row index.
        position: Lines up with the rows from the left, as the request keys do.
        by_index: Which of the two `words` holds.
    """

    words: UInt32[Array, "... 2"]
    position: Int[Array, "..."]
    by_index: bool = field(metadata={"static": True})


@pytree
@dataclass(frozen=True)
class Cutoff:
    """A row's filtered distribution, as the last token kept and a normaliser.

    A token's weight is `exp((logit - peak) / temperature)`. In a row that is not `ok`, the other
    fields mean nothing.

    Attributes:
        value: The logit of the last token kept.
        index: Tokens that tie with `value` are kept up to this id.
        peak: The largest logit.
        mass: The weight of the kept tokens.
        ok: False for a NaN logit, no finite logit, or an invalid parameter.
        kept: How many tokens are kept. This and the next two are None unless asked for.
        total: The weight of all tokens.
        raw_total: The same at temperature 1.
    """

    value: Float[Array, "*R"]
    index: Int[Array, "*R"]
    peak: Float[Array, "*R"]
    mass: Float[Array, "*R"]
    ok: Bool[Array, "*R"]
    kept: Int[Array, "*R"] | None = None
    total: Float[Array, "*R"] | None = None
    raw_total: Float[Array, "*R"] | None = None

    def keeps(self, logits: Float[Array, "*R n"], ids: Int[Array, "..."]) -> Bool[Array, "*R n"]:
        """Whether the tokens `ids`, whose logits are given, are kept."""
        logits, value = logits.astype(jnp.float32), self.value[..., None]
        return (logits > value) | ((logits == value) & (ids <= self.index[..., None]))


@pytree
@dataclass(frozen=True)
class Sample:
    """One token a row.

    Attributes:
        tokens: The ids drawn; -1 in an inactive row.
        ok: False for a NaN logit, no finite logit, or an invalid traced parameter. The row's
            token is then in range but means nothing, and its log-probs are NaN.
        logprobs: Under the tempered and filtered distribution; 0 in a greedy or inactive row.
            This and the next three are None unless asked for, and carry no gradient.
        tempered_logprobs: The same without the filters.
        raw_logprobs: The same without the temperature either.
        kept: How many tokens the filters kept; 0 in an inactive or invalid row.
    """

    tokens: Int[Array, "*R"]
    ok: Bool[Array, "*R"]
    logprobs: Float[Array, "*R"] | None = None
    tempered_logprobs: Float[Array, "*R"] | None = None
    raw_logprobs: Float[Array, "*R"] | None = None
    kept: Int[Array, "*R"] | None = None


@pytree
@dataclass(frozen=True)
class Candidates:
    """The best of each row's kept tokens, in rank order.

    Attributes:
        probs: Under the filtered distribution, padded with 0. They sum to 1 if `kept <= limit`.
        tokens: Their ids, padded with -1.
        kept: How many tokens the filters kept, which may exceed `limit`; 0 in an invalid row.
        ok: As in `Sample`. An invalid row holds only padding.
    """

    probs: Float[Array, "*R limit"]
    tokens: Int[Array, "*R limit"]
    kept: Int[Array, "*R"]
    ok: Bool[Array, "*R"]


@pytree
@dataclass(frozen=True)
class Drafts:
    """A chain of drafts a row, and the distributions that they were sampled from.

    Attributes:
        count: How many of a row's `K` slots hold drafts.
        threshold: If given, stands in for the uniform draw of the acceptance test.
    """

    tokens: Int[Array, "*R K"]
    count: Int[Array, "..."]
    logits: Float[Array, "*R K V"]
    threshold: Float[Array, "..."] | None
