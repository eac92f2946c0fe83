"""Small Flax networks that guess a target's next hidden states, for its own head to read.

Both start from the hidden state that produced the root, and from the root's embedding.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.model import Model
from jaxspec.core.types import IntLike
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.layer_config import MAX_WIDTH
from jaxspec.models.network.modules import Linear

NUM_RANKS = 16
"""How many of each head's best guesses have their accuracy measured."""
_WIDEST_DEFAULT = 1024


class _Residual(nnx.Module):
    """Moves a hidden state by an MLP of itself and a token's embedding, in float32."""

    def __init__(self, profile: TargetProfile, mlp_width: int, rngs: nnx.Rngs) -> None:
        width, inputs = profile.hidden_width, profile.hidden_width + profile.embedding_width
        # A hidden state mostly predicts the token just drawn, so only a part of it is passed on.
        self.skip = nnx.Param(jnp.full(width, 0.25, jnp.float32))
        self.up = Linear(inputs, mlp_width, True, jnp.float32, rngs)
        self.down = Linear(mlp_width, width, True, jnp.float32, rngs)

    def __call__(self, hidden: Array, embedding: Array) -> Array:
        inputs = jnp.concatenate([_normalised(hidden), _normalised(embedding)], axis=-1)
        return self.skip[...] * hidden + self.down(jax.nn.silu(self.up(inputs)))


class MedusaHeads(nnx.Module):
    """Independent heads (Medusa, arXiv 2401.10774): head `h` guesses the draft at depth `h + 1`.

    Args:
        target: The model to draft for. Its weights are not copied.
        num_heads: The depth of the deepest tree.
        mlp_width: The inner size of each MLP; by default the hidden states' width, up to 1024.
        rngs: For the random weights, as in `nnx.Rngs(0)`.

    Attributes:
        accuracy: `[num_heads, 16]`: how often each head's best guess, its second best and so on
            was the target's likeliest token on held-out text. All 0 before training.
    """

    def __init__(
        self,
        target: Model | TargetProfile,
        num_heads: IntLike = 4,
        mlp_width: IntLike | None = None,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.profile, self.mlp_width = _profile_and_width(target, mlp_width)
        self.num_heads = static_int("num_heads", num_heads, 1, MAX_DEPTH)
        sizes = self.profile, self.mlp_width
        self.heads = nnx.List([_Residual(*sizes, rngs) for _ in range(self.num_heads)])
        self.accuracy = nnx.Variable(jnp.zeros((self.num_heads, NUM_RANKS), jnp.float32))

    @standard_promotion
    def __call__(
        self, hidden: Float[Array, "*B D"], embedding: Float[Array, "*B E"]
    ) -> Float[Array, "*B H D"]:
        """Each head's input for `target.head`."""
        guesses = [head(hidden, embedding) for head in self.heads]
        return jnp.stack(guesses, axis=-2).astype(hidden.dtype)


class RecurrentHead(nnx.Module):
    """One head for all depths (ReDrafter, arXiv 2403.09919), which reads each draft in turn.

    Args:
        target: The model to draft for. Its weights are not copied.
        num_layers: The number of MLPs that each draft passes through.
        mlp_width: The inner size of each MLP; by default the hidden states' width, up to 1024.
        rngs: For the random weights, as in `nnx.Rngs(0)`.
    """

    def __init__(
        self,
        target: Model | TargetProfile,
        num_layers: IntLike = 2,
        mlp_width: IntLike | None = None,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.profile, self.mlp_width = _profile_and_width(target, mlp_width)
        self.num_layers = static_int("num_layers", num_layers, 1, 64)
        sizes = self.profile, self.mlp_width
        self.layers = nnx.List([_Residual(*sizes, rngs) for _ in range(self.num_layers)])

    @standard_promotion
    def __call__(
        self, hidden: Float[Array, "*B D"], embedding: Float[Array, "*B E"]
    ) -> Float[Array, "*B D"]:
        """The state after one more token: the input of `target.head`, and of the next call."""
        state = hidden
        for layer in self.layers:
            state = layer(state, embedding)
        return state.astype(hidden.dtype)


def _profile_and_width(
    target: Model | TargetProfile, mlp_width: IntLike | None
) -> tuple[TargetProfile, int]:
    profile = target if isinstance(target, TargetProfile) else TargetProfile.of(target)
    if mlp_width is None:
        return profile, min(profile.hidden_width, _WIDEST_DEFAULT)
    return profile, static_int("mlp_width", mlp_width, 1, MAX_WIDTH)


def _normalised(vectors: Array) -> Array:
    vectors = vectors.astype(jnp.float32)
    return vectors * jax.lax.rsqrt(jnp.square(vectors).mean(axis=-1, keepdims=True) + 1e-8)
