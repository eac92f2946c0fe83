"""The target's and the draft's probabilities at each node, for verifiers that need them whole."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.ops import Sample, Vocabulary
from jaxspec.sampling import probs, sample
from jaxspec.speculation.inputs import draft_width


def node_probs(
    tree: DraftTree,
    logits: Float[Array, "B N V"],
    params: SamplingParams,
    vocab: Vocabulary,
    backend: str,
) -> tuple[Float[Array, "B N W"], Float[Array, "B N W"]]:
    """`p` and `q` at each node, padded to one width. `q` is 0 where the tree has no logits."""
    target = probs(logits, params, vocab_axis=vocab.axis, backend=backend)
    if tree.logits is None or tree.logits.shape[1] == 0:
        return target, jnp.zeros_like(target)
    size, count = logits.shape[1], tree.logits.shape[1]
    if tree.logits.ndim != 3 or len(tree.logits) != len(logits) or count > size:
        raise ValueError(
            f"tree.logits must have shape ({len(logits)}, M, V) with M at most {size}; "
            f"got {tree.logits.shape}"
        )
    inherited = jax.tree.map(lambda value: value[:, :count], params.broadcast(tree.tokens.shape))
    width = max(vocab.width(logits), draft_width("tree.logits", tree.logits, logits, vocab.axis))
    draft_params = inherited if tree.params is None else tree.params
    draft = probs(tree.logits, draft_params, vocab_axis=vocab.axis, backend=backend)

    def padded(values: Array) -> Array:
        return jnp.pad(vocab.fit(values, width, 0), ((0, 0), (0, size - values.shape[1]), (0, 0)))

    return padded(target), padded(draft)


def prob_of(
    distributions: Float[Array, "*R W"], tokens: Int[Array, "*R"], vocab: Vocabulary
) -> Float[Array, "*R"]:
    """The probability of one token under each distribution."""
    return vocab.take(distributions, tokens[..., None], 0)[..., 0]


def is_valid(distributions: Float[Array, "*R W"], vocab: Vocabulary) -> Bool[Array, "*R"]:
    """Which of `node_probs`' distributions are not NaN, as invalid ones are throughout."""
    first = jnp.zeros(distributions.shape[:-1], jnp.int32)
    return ~jnp.isnan(prob_of(distributions, first, vocab))


def residual(
    p: Float[Array, "B W"], q: Float[Array, "B W"], vocab: Vocabulary
) -> Float[Array, "B W"]:
    """`max(p - q, 0)`, not normalised; `p` if nothing is left, as only rounding then rejects."""
    rest = jnp.maximum(p - q, 0)
    return jnp.where(vocab.any(rest > 0)[:, None], rest, p)


def draw_last(
    keys: Any,
    position: Any,
    node: Int[Array, " B"],
    weights: Float[Array, "B V"],
    vocab: Vocabulary,
    backend: str,
) -> Sample:
    """The token that ends a round at `node`, drawn in proportion to `weights`."""
    keys = draw_keys(keys, position, Role.RESIDUAL, node)
    return sample(keys, jnp.log(weights), vocab_axis=vocab.axis, backend=backend)
