"""The verifier protocol, and its `Verdict`. A verifier decides how much of a draft to keep."""

from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree

LOGPROB_FIELDS = ("logprobs", "tempered_logprobs", "raw_logprobs")


@pytree
@dataclass(frozen=True)
class Verdict:
    """The tokens that one round emits, for drafts of depth `K` at most.

    Attributes:
        tokens: The accepted drafts, then one token drawn from the target, then -1.
            An inactive row holds only -1.
        num_accepted: How many drafts were accepted; 0 in an inactive row.
        ok: False where a node that the row reached was invalid. That node's token ends the row's
            `tokens`, and is in range but means nothing.
        path: The node at which each token was chosen, from the root (0), then -1.
        logprobs: Under the target's tempered and filtered distribution; 0 where `tokens` is -1.
            This and the next two are None unless asked for.
        tempered_logprobs: The same without the filters.
        raw_logprobs: The same without the temperature either.
    """

    tokens: Int[Array, "*B K1"]
    num_accepted: Int[Array, "*B"]
    ok: Bool[Array, "*B"]
    path: Int[Array, "*B K1"]
    logprobs: Float[Array, "*B K1"] | None = None
    tempered_logprobs: Float[Array, "*B K1"] | None = None
    raw_logprobs: Float[Array, "*B K1"] | None = None

    @property
    def num_emitted(self) -> Int[Array, "*B"]:
        """`num_accepted + 1`, or 0 in an inactive row."""
        return jnp.sum(self.tokens >= 0, axis=-1, dtype=jnp.int32)


class Verifier(Protocol):
    """A function, or a callable pytree if it has settings to trace."""

    def __call__(
        self,
        key: Array,
        tree: DraftTree,
        logits: Float[Array, "B N V"],
        params: SamplingParams,
        /,
        *,
        position: Int[Array, " B"],
    ) -> Verdict:
        """Chooses a path through `tree` and one token after it.

        Args:
            key: `[B]` request keys, the same in every round: address draws with `draw_keys`.
            tree: The drafts.
            logits: The target's at each node, processed and without padding.
            params: `[B, N]` parameters.
            position: The index in the output of the round's first token.

        Returns:
            A verdict of `tree.max_depth + 1` tokens a row. The loop adds the log-probs.
        """
        ...
