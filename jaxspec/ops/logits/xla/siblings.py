"""Rejection sampling on a tree whose siblings were drawn without replacement."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.rows import select
from jaxspec.core.keys import Role, draw_tag, uniform
from jaxspec.ops.logits.types import Cutoff, Ending, Rows, Seeds, Tree
from jaxspec.ops.logits.xla.distributions import Distributions, left_over
from jaxspec.ops.logits.xla.race import draw_words, race


class _Walk(NamedTuple):
    node: Int[Array, "*R"]
    # Children come after their parent and siblings in order, so this only grows.
    last_tested: Int[Array, "*R"]
    # What the rejected children of `node` have left of each distribution, not normalised.
    p: Float[Array, "*R V"]
    q: Float[Array, "*R W"]
    ok: Bool[Array, "*R"]


def verify_tree(
    target: Rows, draft: Rows, tree: Tree, seeds: Seeds, *, details: bool
) -> tuple[Ending, Cutoff]:
    """Tests a node's children in turn, each against what the ones before it left over."""
    vocab, (*rows, size), drafted = target.vocab, target.shape, draft.shape[-1]
    width = max(target.size, draft.size)
    targets, drafts = Distributions.of(target, width, details), Distributions.of(draft, width)
    nodes = jnp.arange(size, dtype=jnp.int32).reshape((1,) * len(rows) + (size,))
    bars = uniform(draw_words(seeds, tuple(rows), draw_tag(Role.ACCEPT, nodes)))

    def at(values: Array, index: Array) -> Array:
        return jnp.take_along_axis(values, index[..., None], axis=-1, mode="clip")

    def arrive(node: Array) -> _Walk:
        p, q = targets.at(node), jnp.where((node < drafted)[..., None], drafts.at(node).whole(), 0)
        return _Walk(node, node, p.whole(), q, p.cutoff.ok)

    def untested(walk: _Walk) -> Array:
        is_child = tree.parents == walk.node[..., None]
        return is_child & (nodes > walk.last_tested[..., None]) & walk.ok[..., None]

    def test_next(walk: _Walk) -> _Walk:
        waiting = untested(walk)
        child = jnp.argmax(waiting, axis=-1).astype(jnp.int32)
        token = at(tree.tokens, child)
        is_token = vocab.ids(walk.p) == token
        # A token that `q` has no mass left for, such as a repeat, counts as chosen outright.
        q = jnp.where(vocab.take(walk.q, token, 0) > 0, walk.q, is_token)
        p, q = (weights / vocab.sum(weights)[..., None] for weights in (walk.p, q))
        ok = at(drafts.cutoff.ok, walk.node)[..., 0] | (walk.node >= drafted)
        ok &= ((token >= 0) & (token < target.size))[..., 0]
        passes = ok & (at(bars, child) * vocab.take(q, token, 0) < vocab.take(p, token, 0))[..., 0]
        rejected = _Walk(walk.node, child, left_over(p, q), jnp.where(is_token, 0, walk.q), ok)
        return select(waiting.any(axis=-1), select(passes, arrive(child), rejected), walk)

    start = arrive(jnp.zeros_like(tree.tokens[..., 0]))
    walk = jax.lax.while_loop(lambda walk: untested(walk).any(), test_next, start)
    words = draw_words(seeds, tuple(rows), draw_tag(Role.RESIDUAL, walk.node))
    token = race(words, lambda _, weights: weights, [walk.p], vocab)[..., 0]
    return Ending(walk.node, token, walk.ok), targets.cutoff
