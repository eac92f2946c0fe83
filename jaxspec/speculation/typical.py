"""Typical acceptance, which changes the output's distribution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import (
    Backend,
    FloatArrayLike,
    KeyLike,
    PerRow,
    PerRowInt,
    VocabAxis,
)
from jaxspec.core.verifier import Verdict
from jaxspec.ops import Rows, Seeds, Vocabulary
from jaxspec.sampling import probs, sample
from jaxspec.speculation.inputs import has_unknown_child, verifier_arguments
from jaxspec.speculation.match import reached_nodes, verdict_at

_EPSILON, _ALPHA = 0.09, 0.3


def verify_typical(
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    epsilon: PerRow = _EPSILON,
    alpha: PerRow = _ALPHA,
    position: PerRowInt = 0,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Verdict:
    """**Changes the output's distribution**: every plausible draft passes, as in Medusa.

    A draft `x` passes if `p(x) > min(epsilon, alpha * exp(-H))`, where `H` is the entropy of `p`.
    The longest path wins, then the likeliest. Greedy rows are still exact.

    Args:
        epsilon: From 0 to 1; a scalar or `[B]`.
        alpha: At least 0; a scalar or `[B]`. The other arguments are those of `verify_match`.
    """
    arguments = verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    epsilon, alpha = setting("epsilon", epsilon, float), setting("alpha", alpha, float)
    require("epsilon", epsilon, lambda e: (e >= 0) & (e <= 1), "from 0 to 1")
    require("alpha", alpha, lambda a: a >= 0, "at least 0")
    return _verify_typical(*arguments, epsilon, alpha)


def typical_rule(seeds: Seeds, tree: DraftTree, target: Rows, _: bool) -> tuple[Verdict, None]:
    return _verify_typical(seeds, tree, target, _EPSILON, _ALPHA), None


@jit_on_mesh(["target.logits"])
def _verify_typical(
    seeds: Seeds, tree: DraftTree, target: Rows, epsilon: PerRow, alpha: PerRow
) -> Verdict:
    vocab, options = target.vocab, {"vocab_axis": target.vocab_axis, "backend": target.backend}
    rows, vocab_size = tree.num_nodes.shape, target.size
    epsilon, alpha = per_row("epsilon", epsilon, rows), per_row("alpha", alpha, rows)
    p = probs(target.logits, target.params, **options)
    entropy = vocab.sum(jax.scipy.special.entr(p))
    bars = jnp.minimum(epsilon[:, None], alpha[:, None] * jnp.exp(-entropy))
    chances = _under_parents(p, tree, vocab)
    known = (tree.tokens >= 0) & (tree.tokens < vocab_size)
    reached = reached_nodes(tree, known & (chances > gather(bars, tree.parents)))

    depths = jnp.where(reached, tree.depths, -1)
    drafts = tree.lineages[..., 1:]
    likelihoods = jnp.sum(jnp.where(drafts >= 0, jnp.log(gather(chances, drafts)), 0), axis=-1)
    deepest = depths == depths.max(axis=1, keepdims=True)
    last = jnp.argmax(jnp.where(deepest & reached, likelihoods, -jnp.inf), axis=1)

    at_last = gather((target.logits, target.params.broadcast(tree.tokens.shape)), last)
    position = seeds.position + gather(tree.depths, last)
    drawn = sample(seeds.words, *at_last, position=position, **options)
    ok = drawn.ok & ~gather(has_unknown_child(tree, vocab_size), last)
    return verdict_at(tree, last, drawn.tokens, ok & (epsilon >= 0) & (epsilon <= 1) & (alpha >= 0))


def _under_parents(
    p: Float[Array, "B N V"], tree: DraftTree, vocab: Vocabulary
) -> Float[Array, "B N"]:
    """The probability of each node's token at its parent."""
    at_every_node = vocab.take(
        p, jnp.broadcast_to(tree.tokens[:, None], p.shape[:2] + p.shape[1:2]), 0
    )
    return jnp.take_along_axis(at_every_node, tree.parents[:, None], axis=1)[:, 0]
