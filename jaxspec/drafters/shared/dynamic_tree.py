"""Grows a tree where a drafter is most confident, as EAGLE-2 does (arXiv 2406.16858)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.drafter import DraftContext
from jaxspec.core.jax_utils.mesh import vary_alike
from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.jax_utils.rows import gather, map_nodes
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.shared.sampled import best_tokens

T = TypeVar("T")


class _Candidates(NamedTuple):
    """The nodes that the search has met, numbered level by level with the root as 0."""

    tokens: Int[Array, "..."]
    parents: Int[Array, "..."]
    scores: Float[Array, "..."]  # The log-probability of the whole path.


class _Frontier(NamedTuple):
    """The candidates of one level that get children."""

    numbers: Int[Array, "B W"]
    scores: Float[Array, "B W"]
    drafts: Int[Array, "B W K"]  # The path to each, and then -1.
    origins: Int[Array, "B W"]  # The place of each one's parent in the frontier before.


def dynamic_tree(
    context: DraftContext,
    logits: Float[Array, "B V"],
    follow: Callable[[T, Array, Array, Array], tuple[T, Array]],
    carry: T,
    *,
    length: int,
    paths: int,
    nodes: int,
) -> DraftTree:
    """The likeliest `nodes`, root included, that a beam search of `paths` meets.

    Args:
        logits: The drafter's logits after the root.
        follow: Maps a carry, a level's drafts `[B, paths]`, their parents' places in the level
            before, and their depth to a new carry and the logits after each draft.
    """

    def grow(
        frontier: _Frontier, logits: Array, depth: int | Array, offset: int | Array
    ) -> tuple[_Frontier, _Candidates]:
        children = _children(context, frontier, logits, paths)
        scores, best = jax.lax.top_k(children.scores, paths)
        origins = best // paths
        drafts = gather(frontier.drafts, origins).at[..., depth].set(gather(children.tokens, best))
        return _Frontier(offset + best, scores, drafts, origins), children

    def level(last: tuple[_Frontier, T], depth: Array) -> tuple[tuple[_Frontier, T], _Candidates]:
        frontier, carry = last
        carry, logits = follow(carry, frontier.drafts[..., depth - 1], frontier.origins, depth)
        offset = 1 + paths + (depth.astype(jnp.int32) - 1) * paths**2
        frontier, children = grow(frontier, logits, depth, offset)
        return (frontier, carry), children

    rows = len(logits)
    zeros, no_drafts = jnp.zeros((rows, 1), jnp.int32), jnp.full((rows, 1, length), -1, jnp.int32)
    root = _Frontier(zeros, zeros.astype(jnp.float32), no_drafts, zeros)
    frontier, first = grow(root, logits[:, None], 0, 1)
    _, rest = scan(level, vary_alike((frontier, carry)), jnp.arange(1, length))
    candidates = jax.tree.map(lambda a, b: jnp.concatenate([a, *b], axis=1), first, rest)
    return _likeliest(context.root, candidates, nodes, length)


def _children(context: DraftContext, frontier: _Frontier, logits: Array, count: int) -> _Candidates:
    """The `count` best children of each node, after the processors have seen that node's path."""
    processors, rows = context.processors, len(logits)

    def process(drafts: Array, logits: Array) -> Array:
        state = processors.advance_through(context.processor_state, drafts)
        return processors.apply(state, logits, context.params)[0]

    logits = map_nodes(process, frontier.drafts, logits)
    tokens = best_tokens(logits, count, context.backend)
    possible, tokens = tokens >= 0, jnp.maximum(tokens, 0).astype(jnp.int32)
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    logprobs = jnp.minimum(jnp.take_along_axis(logits, tokens, axis=-1) - normaliser, 0)
    scores = frontier.scores[..., None] + logprobs
    scores = jnp.where(possible & ~jnp.isnan(scores), scores, -jnp.inf)
    parents = jnp.repeat(frontier.numbers, count, axis=1)
    return _Candidates(tokens.reshape(rows, -1), parents, scores.reshape(rows, -1))


def _likeliest(root: Array, candidates: _Candidates, nodes: int, length: int) -> DraftTree:
    """The tree of the `nodes` likeliest candidates, root included."""
    # No child beats its parent, and a tie goes to the lower number, so parents come first.
    scores, kept = jax.lax.top_k(candidates.scores, min(nodes - 1, candidates.scores.shape[1]))
    tokens, parents, _ = gather(candidates, kept)
    numbers = jnp.pad(kept + 1, ((0, 0), (1, 0)))
    places = jnp.argmax(parents[..., None] == numbers[:, None], axis=-1).astype(jnp.int32)
    return DraftTree(
        jnp.column_stack([root, tokens]),
        jnp.pad(places, ((0, 0), (1, 0)), constant_values=-1),
        1 + jnp.sum(scores > -jnp.inf, axis=1, dtype=jnp.int32),
        length,
    )
