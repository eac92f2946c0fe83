"""What the operations on logits take and return, on either backend."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import Backend, PyTree, VocabAxis
from jaxspec.ops.logits.vocabulary import Vocabulary


@pytree
@dataclass(frozen=True)
class LogitRows:
    """Checked logits, with their sampling parameters and the backend to run on.

    Attributes:
        logits: Of any leading shape. The parameters line up with it from the left.
        size: The number of real ids.
        summary: The kernels' summary of each chunk, if several operations are to share one read.
    """

    logits: Float[Array, "*R V"]
    params: SamplingParams
    size: int = field(metadata={"static": True})
    backend: Backend = field(metadata={"static": True})
    vocab_axis: VocabAxis = field(default=None, metadata={"static": True})
    summary: PyTree = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape[:-1]

    @property
    def vocab(self) -> Vocabulary:
        return Vocabulary(self.vocab_axis)


def in_prefix(logits: Array, ids: Array, value: Array, index: Array) -> Bool[Array, "..."]:
    """Whether tokens rank no lower than the one with the logit `value` and the id `index`."""
    return (logits > value) | ((logits == value) & (ids <= index))


@pytree
@dataclass(frozen=True)
class Seeds:
    """The key and position of each row's draws. The backend derives the draws' own keys.

    Attributes:
        words: The data of request keys, or of one key to derive them from by row index.
        position: Lines up with the rows from the left, as the request keys do.
        by_index: Whether `words` is that one key.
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
        last = self.value[..., None], self.index[..., None]
        return in_prefix(logits.astype(jnp.float32), ids, *last)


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
class ChainDrafts:
    """A chain of drafts a row.

    Attributes:
        count: How many of a row's `K` slots hold drafts.
        threshold: If given, stands in for the uniform draw of the acceptance test.
    """

    tokens: Int[Array, "*R K"]
    count: Int[Array, "..."] | int
    threshold: Float[Array, "..."] | float | None = None


@pytree
@dataclass(frozen=True)
class TreeDrafts:
    """A tree of drafts a row. A node that is not to be tested has the parent -1."""

    tokens: Int[Array, "*R N"]
    parents: Int[Array, "*R N"]


@pytree
@dataclass(frozen=True)
class Ending:
    """The node at which a walk through a tree ended, and the token drawn there."""

    node: Int[Array, "*R"]
    token: Int[Array, "*R"]
    ok: Bool[Array, "*R"]
