"""Rejection sampling: along a chain of drafts, token by token or as a block, and on a tree.

Throughout, `p` is the target's filtered distribution and `q` is the draft's. `walk_chain` and
`chain_verdict` serve any acceptance rule.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import select
from jaxspec.core.keys import Role, draw_tag, uniform
from jaxspec.core.verifier import Verdict
from jaxspec.ops.logits.types import ChainDrafts, Cutoff, Ending, LogitRows, Seeds, TreeDrafts
from jaxspec.ops.logits.vocabulary import Vocabulary
from jaxspec.ops.logits.weights import kept_weights
from jaxspec.ops.logits.xla.cutoff import find_cutoff
from jaxspec.ops.logits.xla.race import draw_words, race

# The share of `p` that a residual always holds. It is too small to matter unless `p - q` is empty.
_LEAST_RESIDUAL = 2.0**-60


@pytree
@dataclass(frozen=True)
class Distributions:
    """The filtered distribution at each node. An invalid row gives every token probability 0."""

    logits: Float[Array, "*R V"]
    cutoff: Cutoff
    temperature: Float[Array, "*R"]
    vocab: Vocabulary = field(metadata={"static": True})

    @staticmethod
    def of(rows: LogitRows, width: int, details: bool = False) -> "Distributions":
        """Those of `rows` over `width` ids, which may be more or fewer than the rows have."""
        vocab = rows.vocab
        logits = vocab.fit(vocab.fit(rows.logits, rows.size, -jnp.inf), width, -jnp.inf)
        temperature = per_row("temperature", rows.params.temperature, rows.shape)
        return Distributions(logits, find_cutoff(rows, details=details), temperature, vocab)

    def probs(self, ids: Int[Array, "..."], logits: Float[Array, "*R n"]) -> Float[Array, "*R n"]:
        """The probabilities of the tokens `ids`, whose logits are given."""
        weights = kept_weights(logits, ids, self.cutoff, self.temperature)
        return weights / self.cutoff.mass[..., None]

    def whole(self) -> Float[Array, "..."]:
        """The probability of every token."""
        return self.probs(self.vocab.ids(self.logits), self.logits)

    def of_tokens(self, tokens: Int[Array, "*R"]) -> Float[Array, "*R"]:
        """The probability of one token a row."""
        ids = tokens[..., None]
        return self.probs(ids, self.vocab.take(self.logits, ids, -jnp.inf))[..., 0]

    def at(self, node: Int[Array, "..."]) -> "Distributions":
        """The distribution at one node of each request, or at its last node if it has fewer."""

        def take(values: Array) -> Array:
            index = jnp.expand_dims(node, range(node.ndim, values.ndim))
            return jnp.take_along_axis(values, index, node.ndim, mode="clip").squeeze(node.ndim)

        return jax.tree.map(take, self)


def left_over(p: Float[Array, "*R n"], q: Float[Array, "*R n"]) -> Float[Array, "*R n"]:
    """The residual `max(p - q, 0)`, or a tiny multiple of `p` where that is empty.

    Only rounding or a constant threshold can reject a draft and leave an empty residual.
    """
    return jnp.maximum(p - q, p * _LEAST_RESIDUAL)


def verify_chain(
    target: LogitRows,
    draft: LogitRows,
    chain: ChainDrafts,
    seeds: Seeds,
    *,
    as_block: bool,
    details: bool,
) -> tuple[Verdict, Cutoff | None]:
    """Accepts drafts up to the first that fails, and draws from the residual there.

    With `as_block`, this is block verification (Sun et al., arXiv 2403.10444).
    """
    rows, length, tokens = target.shape[:-1], chain.tokens.shape[-1], chain.tokens
    p, q = Distributions.of(target, target.size, details), Distributions.of(draft, target.size)
    if chain.threshold is None:
        nodes = jnp.arange(length + 1).reshape((1,) * len(rows) + (length + 1,))
        uniforms = uniform(draw_words(seeds, rows, draw_tag(Role.ACCEPT, nodes)))
    else:
        uniforms = per_row("threshold", chain.threshold, (*rows, length + 1))
    p_draft, q_draft = p.of_tokens(with_bonus_slot(tokens, 0))[..., :-1], q.of_tokens(tokens)

    count, draws = per_row("num_drafts", chain.count, rows), uniforms[..., :-1]
    valid = q.cutoff.ok & (tokens >= 0) & (tokens < target.size) & (draws >= 0) & (draws <= 1)
    end, ok = walk_chain(as_block | (draws * q_draft < p_draft), valid, p.cutoff.ok, count)
    node, weight, rejected = end, jnp.ones(rows, jnp.float32), end < count
    if as_block:
        node, weight = _last_to_pass(p, q, _block_weights(p_draft, q_draft), uniforms, end)
        rejected = node < end
        ok |= rejected

    here, drafted = p.at(node), q.at(node)

    def weigh(ids: Array, logits: Array, draft_logits: Array) -> Array:
        taken = jnp.where(rejected[..., None], drafted.probs(ids, draft_logits), 0)
        return left_over(weight[..., None] * here.probs(ids, logits), taken)

    words = draw_words(seeds, rows, draw_tag(Role.RESIDUAL, node))
    last = race(words, weigh, [here.logits, drafted.logits], target.vocab)[..., 0]
    return chain_verdict(tokens, node, last, ok), p.cutoff if details else None


def _block_weights(p: Float[Array, "*R K"], q: Float[Array, "*R K"]) -> Float[Array, "*R K1"]:
    """The chance that the drafts up to each node are kept: a running `p / q`, capped at 1."""

    def extend(weight: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        offered = weight * step[0]
        return jnp.where(offered > 0, jnp.minimum(offered / step[1], 1), 0), weight

    steps = jnp.moveaxis(p, -1, 0), jnp.moveaxis(q, -1, 0)
    last, earlier = scan(extend, jnp.ones_like(p[..., 0]), steps, unroll=8)
    return jnp.concatenate([jnp.moveaxis(earlier, 0, -1), last[..., None]], axis=-1)


def _last_to_pass(
    p: Distributions,
    q: Distributions,
    weights: Float[Array, "*R K1"],
    uniforms: Float[Array, "*R K1"],
    end: Int[Array, "*R"],
) -> tuple[Int[Array, "*R"], Float[Array, "*R"]]:
    """The last node up to `end` that passes block verification, and its weight."""
    nodes, end = jnp.arange(weights.shape[-1], dtype=jnp.int32), end[..., None]
    scaled = (weights[..., None] * p.whole())[..., :-1, :]
    surplus = with_bonus_slot(p.vocab.sum(jnp.maximum(scaled - q.whole(), 0)), 0)
    chances = jnp.where((nodes == end) | (weights == 1), weights, surplus / (surplus + 1 - weights))
    node = jnp.max(jnp.where((uniforms < chances) & (nodes <= end), nodes, 0), axis=-1)
    return node, jnp.take_along_axis(weights, node[..., None], axis=-1)[..., 0]


class _Walk(NamedTuple):
    """How far a walk down a tree has got."""

    node: Int[Array, "*R"]
    # Children come after their parent and siblings in order, so this only grows.
    last_tested: Int[Array, "*R"]
    # What the rejected children of `node` have left of each distribution, not normalised.
    p: Float[Array, "*R V"]
    q: Float[Array, "*R W"]
    ok: Bool[Array, "*R"]


def verify_tree(
    target: LogitRows, draft: LogitRows, tree: TreeDrafts, seeds: Seeds, *, details: bool
) -> tuple[Ending, Cutoff]:
    """Walks a tree whose siblings were drawn without replacement.

    It tests a node's children in turn, each against the residual that the ones before it left.
    """
    vocab, (*rows, size), drafted = target.vocab, target.shape, draft.shape[-1]
    width = max(target.size, draft.size)
    targets, drafts = Distributions.of(target, width, details), Distributions.of(draft, width)
    nodes = jnp.arange(size, dtype=jnp.int32).reshape((1,) * len(rows) + (size,))
    uniforms = uniform(draw_words(seeds, tuple(rows), draw_tag(Role.ACCEPT, nodes)))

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
        passes = (
            ok & (at(uniforms, child) * vocab.take(q, token, 0) < vocab.take(p, token, 0))[..., 0]
        )
        rejected = _Walk(walk.node, child, left_over(p, q), jnp.where(is_token, 0, walk.q), ok)
        return select(waiting.any(axis=-1), select(passes, arrive(child), rejected), walk)

    start = arrive(jnp.zeros_like(tree.tokens[..., 0]))
    walk = jax.lax.while_loop(lambda walk: untested(walk).any(), test_next, start)
    words = draw_words(seeds, tuple(rows), draw_tag(Role.RESIDUAL, walk.node))
    token = race(words, lambda _, weights: weights, [walk.p], vocab)[..., 0]
    return Ending(walk.node, token, walk.ok), targets.cutoff


def walk_chain(
    passes: Bool[Array, "*R K"],
    valid_drafts: Bool[Array, "*R K"],
    valid_targets: Bool[Array, "*R K1"],
    count: Int[Array, "*R"],
) -> tuple[Int[Array, "*R"], Bool[Array, "*R"]]:
    """The node at which each row stops, and whether that node is valid.

    A row stops at its first draft that is invalid or fails, or else after `count` drafts.
    """
    length = passes.shape[-1]
    drafted = jnp.arange(length + 1) < count[..., None]
    valid = valid_targets & (with_bonus_slot(valid_drafts, True) | ~drafted)
    valid &= ((count >= 0) & (count <= length))[..., None]
    goes_on = drafted & valid & with_bonus_slot(passes, False)
    node = jnp.argmin(goes_on, axis=-1).astype(jnp.int32)
    return node, jnp.take_along_axis(valid, node[..., None], axis=-1)[..., 0]


def chain_verdict(
    drafts: Int[Array, "*R K"],
    node: Int[Array, "*R"],
    last: Int[Array, "*R"],
    ok: Bool[Array, "*R"],
) -> Verdict:
    """Emits the drafts before `node`, then `last`."""
    slots, stop = jnp.arange(drafts.shape[-1] + 1, dtype=jnp.int32), node[..., None]
    tokens = jnp.where(slots < stop, with_bonus_slot(drafts, -1), last[..., None])
    return Verdict(
        tokens=jnp.where(slots <= stop, tokens, -1),
        num_accepted=node,
        ok=ok,
        path=jnp.where(slots <= stop, slots, -1),
    )


def with_bonus_slot(values: Array, fill: int) -> Array:
    """Pads values for `K` drafts with one for the token after them, the bonus token."""
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 1)], constant_values=fill)
