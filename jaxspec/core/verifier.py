"""The verifier protocol: what decides how much of a draft to keep."""

from typing import Protocol

from jaxtyping import Array, Float, Int

from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict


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
