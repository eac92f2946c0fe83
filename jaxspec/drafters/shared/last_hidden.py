"""The state that draft heads need: the target's hidden state that produced the root."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.core.drafter import TargetPass
from jaxspec.core.jax_utils.rows import gather, select
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.models.drafting.target_profile import hidden_state_shape


def blank_hidden(target: Model, sequences: Sequences) -> Float[Array, "B D"]:
    """Zeros, from which a prompt of one token drafts its first round."""
    hidden = hidden_state_shape(target)
    return jnp.zeros((len(sequences.tokens), *hidden.shape), hidden.dtype)


def last_hidden(earlier: Float[Array, "B D"], seen: TargetPass) -> Float[Array, "B D"]:
    """The hidden state at each row's last committed node, or `earlier` where there is none."""
    latest = gather(seen.hidden, gather(seen.path, seen.count - 1))
    return select(seen.count > 0, latest.astype(earlier.dtype), earlier)
