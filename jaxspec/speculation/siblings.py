"""Rejection sampling on a tree whose siblings were drawn without replacement."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.keys import Role, draw_keys, uniform
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.rows import gather, select
from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict
from jaxspec.ops import Vocabulary
from jaxspec.speculation.distributions import draw_last, is_valid, node_probs, prob_of, residual
from jaxspec.speculation.match import verdict_at


class _Walk(NamedTuple):
    node: Int[Array, " B"]
    # Children come after their parent and siblings in order, so this only grows.
    last_tested: Int[Array, " B"]
    # What the rejected children of `node` have left of each distribution, not normalised.
    p: Float[Array, "B W"]
    q: Float[Array, "B W"]
    ok: Bool[Array, " B"]


@jit_on_mesh(["logits"], static_argnames=("vocab_axis", "backend"))
def reject_siblings(
    keys: Any,
    tree: DraftTree,
    logits: Float[Array, "B N V"],
    params: SamplingParams,
    position: Int[Array, " B"],
    vocab_axis: Any,
    backend: str,
) -> Verdict:
    """Tests a node's children in turn, each against what the ones before it left over."""
    vocab = Vocabulary(vocab_axis)
    vocab_size, nodes = vocab.width(logits), jnp.arange(logits.shape[1], dtype=jnp.int32)
    target, draft = node_probs(tree, logits, params, vocab, backend)
    bars = uniform(draw_keys(keys, position, Role.ACCEPT, nodes[None]))
    testable = tree.in_use & (tree.lineages[..., 0] == 0)

    def arrive(node: Array) -> _Walk:
        p, q = gather((target, draft), node)
        return _Walk(node, node, p, q, is_valid(p, vocab))

    def untested(walk: _Walk) -> Bool[Array, "B N"]:
        is_child = testable & (tree.parents == walk.node[:, None])
        return is_child & (nodes > walk.last_tested[:, None]) & walk.ok[:, None]

    def test_next(walk: _Walk) -> _Walk:
        waiting = untested(walk)
        child = jnp.argmax(waiting, axis=1).astype(jnp.int32)
        token = gather(tree.tokens, child)
        is_token = vocab.ids(target) == token[:, None]
        # A token that `q` has no mass left for, such as a repeat, counts as chosen outright.
        q = jnp.where(prob_of(walk.q, token, vocab)[:, None] > 0, walk.q, is_token)
        p, q = (weights / vocab.sum(weights)[:, None] for weights in (walk.p, q))
        ok = (token >= 0) & (token < vocab_size) & is_valid(walk.q, vocab)
        passes = ok & (gather(bars, child) * prob_of(q, token, vocab) < prob_of(p, token, vocab))
        rejected = _Walk(
            walk.node, child, residual(p, q, vocab), jnp.where(is_token, 0, walk.q), ok
        )
        return select(waiting.any(axis=1), select(passes, arrive(child), rejected), walk)

    start = arrive(jnp.zeros_like(position))
    walk = jax.lax.while_loop(lambda walk: untested(walk).any(), test_next, start)
    drawn = draw_last(keys, position, walk.node, vocab.fit(walk.p, vocab_size, 0), vocab, backend)
    return verdict_at(tree, walk.node, drawn.tokens, walk.ok & drawn.ok)
