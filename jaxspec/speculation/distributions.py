"""The target's and the draft's probabilities at each node, for verifiers that need them whole."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.ops import Sample
from jaxspec.sampling import probs, sample


def node_probs(
    tree: DraftTree, logits: Float[Array, "B N V"], params: SamplingParams, backend: str
) -> tuple[Float[Array, "B N W"], Float[Array, "B N W"]]:
    """`p` and `q` at each node, padded to one width. `q` is 0 where the tree has no logits."""
    target = probs(logits, params, backend=backend)
    if tree.logits is None or tree.logits.shape[1] == 0:
        return target, jnp.zeros_like(target)
    size, count = logits.shape[1], tree.logits.shape[1]
    if tree.logits.ndim != 3 or len(tree.logits) != len(logits) or count > size:
        raise ValueError(
            f"tree.logits must have shape ({len(logits)}, M, V) with M at most {size}; "
            f"got {tree.logits.shape}"
        )
    inherited = jax.tree.map(lambda value: value[:, :count], params.broadcast(tree.tokens.shape))
    draft = probs(tree.logits, inherited if tree.params is None else tree.params, backend=backend)
    width = max(target.shape[-1], draft.shape[-1])

    def padded(values: Array) -> Array:
        return jnp.pad(values, ((0, 0), (0, size - values.shape[1]), (0, width - values.shape[2])))

    return padded(target), padded(draft)


def prob_of(distributions: Float[Array, "*R W"], tokens: Int[Array, "*R"]) -> Float[Array, "*R"]:
    """The probability of one token under each distribution."""
    return jnp.take_along_axis(distributions, tokens[..., None], axis=-1, mode="clip")[..., 0]


def residual(p: Float[Array, "B W"], q: Float[Array, "B W"]) -> Float[Array, "B W"]:
    """`max(p - q, 0)`, not normalised; `p` if nothing is left, as only rounding then rejects."""
    rest = jnp.maximum(p - q, 0)
    return jnp.where(jnp.any(rest > 0, axis=-1, keepdims=True), rest, p)


def draw_last(
    keys: Any, position: Any, node: Int[Array, " B"], weights: Float[Array, "B V"], backend: str
) -> Sample:
    """The token that ends a round at `node`, drawn in proportion to `weights`."""
    return sample(draw_keys(keys, position, Role.RESIDUAL, node), jnp.log(weights), backend=backend)
