"""The target's hidden states that drafters read: the latest, or all along the accepted path."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.drafter import TargetPass
from jaxspec.core.jax_utils.rows import gather, select
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.models.drafting.target_profile import hidden_state_shape

if TYPE_CHECKING:
    from jaxspec.models.drafting.draft_network import DraftNetwork


def blank_hidden(target: Model, sequences: Sequences) -> Float[Array, "B D"]:
    """Zeros in place of a hidden state, for the first round after a prompt of one token."""
    hidden = hidden_state_shape(target)
    return jnp.zeros((len(sequences.tokens), *hidden.shape), hidden.dtype)


def last_hidden(earlier: Float[Array, "B D"], seen: TargetPass) -> Float[Array, "B D"]:
    """The hidden state at each row's last committed node, or `earlier` where there is none."""
    latest = gather(seen.hidden, gather(seen.path, seen.count - 1))
    return select(seen.count > 0, latest.astype(earlier.dtype), earlier)


def committed_features(network: "DraftNetwork", target: Model, seen: TargetPass) -> list[Array]:
    """The target's hidden states along the committed path: `[B, M, D]` for each feature.

    A network that names no `features` gets the input of the target's head.
    """
    outputs = dict(zip(network.target_layers, seen.layers, strict=True))
    features = [outputs[i] if i in outputs else target.embed(seen.tokens) for i in network.features]
    # Nodes past the count may hold anything, even NaN.
    committed = (path_steps(seen) < seen.count[:, None])[..., None]
    along_path = gather(features or [seen.hidden], seen.path)
    return [jnp.where(committed, each, 0).astype(network.dtype) for each in along_path]


def path_steps(seen: TargetPass) -> Int[Array, "B M"]:
    """0, 1, 2 and so on, for each row's path."""
    return jnp.broadcast_to(jnp.arange(seen.path.shape[1]), seen.path.shape)
