"""The verifiers, each of which chooses a path through a `DraftTree` and one token after it.

Each is a public function that checks its arguments, and a rule that does the work. The decoding
loop calls the rules directly.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec import ops
from jaxspec.core.checks import as_logits, per_row, require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh, vary_alike
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.keys import check_key_in_shards, key_words, request_words
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.tree import DraftTree, check_tree
from jaxspec.core.types import Backend, FloatArrayLike, KeyLike, PerRow, PerRowInt, VocabAxis
from jaxspec.core.verifier import Verdict, Verifier
from jaxspec.ops import ChainDrafts, Cutoff, LogitRows, Seeds, Vocabulary
from jaxspec.sampling import probs, sample
from jaxspec.sampling.arguments import checked_rows
from jaxspec.speculation.accept import (
    accept_chain,
    draft_rows,
    match_drafts,
    one_hot_rows,
    only_active,
)

_EPSILON, _ALPHA = 0.09, 0.3  # The defaults of typical acceptance, which are Medusa's.


def verify_match(
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    position: PerRowInt = 0,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Verdict:
    """Draws from the target at each node, and follows the drafts that agree with the draws.

    Each draw has the key that plain sampling uses at its position, so the tokens are those of
    plain sampling whatever the tree holds.

    Args:
        key: One key, or `[B]` request keys.
        tree: The drafts.
        logits: The target's at each node, `[B, N, V]`.
        params: Scalars, `[B]` or `[B, N]`.
        position: The index in the output of the first token to emit; a scalar or `[B]`.
        vocab_axis: As in `sample`.
        backend: As in `sample`.
    """
    arguments = _verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    return _match_rule(*arguments, False)[0]


@jit_on_mesh(["target.logits"], static_argnames="details")
def _match_rule(
    seeds: Seeds, tree: DraftTree, target: LogitRows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    # A draw seldom needs its cutoff. In a tree, the caller finds those of the reached nodes alone.
    details &= target.shape[1] == 1
    nodes = tree.tokens, tree.parents, tree.depths
    drawn, agrees, cutoff = match_drafts(seeds, *nodes, target, details)
    last = jnp.argmax(jnp.where(_reached_nodes(tree, agrees), tree.depths, -1), axis=1)
    ok = drawn.ok & ~_has_unknown_child(tree, target.size)
    return _verdict_at(tree, last, *gather((drawn.tokens, ok), last)), cutoff


def verify_rejection(
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    position: PerRowInt = 0,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Verdict:
    """Rejection sampling: `accept_drafts` on a `DraftTree.chain`, and its extension to trees.

    In a tree, each node's children must have been drawn from its `tree.logits` and be listed in
    the order drawn. Draw them without replacement: a repeat is wasted. The arguments are those of
    `verify_match`.
    """
    arguments = _verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    return _rejection_rule(*arguments, False)[0]


@jit_on_mesh(["target.logits"], static_argnames="details")
def _rejection_rule(
    seeds: Seeds, tree: DraftTree, target: LogitRows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    if tree.is_chain:
        return _accept_chain_tree(seeds, tree, target, as_block=False, details=details)
    draft = _sampled_rows(tree, target, target.shape[1])
    if draft is None:
        raise ValueError(
            "verifier='rejection' is exact only for a chain of drafts, or a tree that was "
            "sampled; got a tree without logits. Use verifier='match'"
        )
    if not draft.shape[1]:  # With no distributions, every draft counts as not sampled.
        draft = one_hot_rows(jnp.zeros_like(tree.tokens[:, :1]), target)
    testable = tree.in_use & (tree.lineages[..., 0] == 0)
    drafts = tree.tokens, jnp.where(testable, tree.parents, -1)
    drafts = ops.TreeDrafts(*(each.astype(jnp.int32) for each in drafts))
    ending, cutoff = ops.verify_tree(target, draft, drafts, seeds, details=details)
    return _verdict_at(tree, ending.node, ending.token, ending.ok), cutoff


def verify_block(
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    position: PerRowInt = 0,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Verdict:
    """Block verification: exact, and accepts at least as many drafts on average as rejection.

    A draft that would fail alone can be saved by likely ones after it (Sun et al., arXiv
    2403.10444). `tree` is a `DraftTree.chain`; the arguments are those of `verify_match`.
    """
    arguments = _verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    return _block_rule(*arguments, False)[0]


@jit_on_mesh(["target.logits"], static_argnames="details")
def _block_rule(
    seeds: Seeds, tree: DraftTree, target: LogitRows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    if not tree.is_chain:
        raise ValueError(
            "verifier='block' is exact only for a chain of drafts, made by DraftTree.chain; "
            "got a tree. Use verifier='auto'"
        )
    return _accept_chain_tree(seeds, tree, target, as_block=True, details=details)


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
    arguments = _verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    epsilon, alpha = setting("epsilon", epsilon, float), setting("alpha", alpha, float)
    require("epsilon", epsilon, lambda e: (e >= 0) & (e <= 1), "from 0 to 1")
    require("alpha", alpha, lambda a: a >= 0, "at least 0")
    return _verify_typical(*arguments, epsilon, alpha)


def _typical_rule(
    seeds: Seeds, tree: DraftTree, target: LogitRows, _: bool
) -> tuple[Verdict, None]:
    return _verify_typical(seeds, tree, target, _EPSILON, _ALPHA), None


@jit_on_mesh(["target.logits"])
def _verify_typical(
    seeds: Seeds, tree: DraftTree, target: LogitRows, epsilon: PerRow, alpha: PerRow
) -> Verdict:
    vocab, options = target.vocab, {"vocab_axis": target.vocab_axis, "backend": target.backend}
    rows, vocab_size = tree.num_nodes.shape, target.size
    epsilon, alpha = per_row("epsilon", epsilon, rows), per_row("alpha", alpha, rows)
    p = probs(target.logits, target.params, **options)
    entropy = vocab.sum(jax.scipy.special.entr(p))
    thresholds = jnp.minimum(epsilon[:, None], alpha[:, None] * jnp.exp(-entropy))
    chances = _under_parents(p, tree, vocab)
    known = (tree.tokens >= 0) & (tree.tokens < vocab_size)
    reached = _reached_nodes(tree, known & (chances > gather(thresholds, tree.parents)))

    depths = jnp.where(reached, tree.depths, -1)
    drafts = tree.lineages[..., 1:]
    likelihoods = jnp.sum(jnp.where(drafts >= 0, jnp.log(gather(chances, drafts)), 0), axis=-1)
    deepest = depths == depths.max(axis=1, keepdims=True)
    last = jnp.argmax(jnp.where(deepest & reached, likelihoods, -jnp.inf), axis=1)

    at_last = gather((target.logits, target.params.broadcast(tree.tokens.shape)), last)
    position = seeds.position + gather(tree.depths, last)
    drawn = sample(seeds.words, *at_last, position=position, **options)
    ok = drawn.ok & ~gather(_has_unknown_child(tree, vocab_size), last)
    return _verdict_at(
        tree, last, drawn.tokens, ok & (epsilon >= 0) & (epsilon <= 1) & (alpha >= 0)
    )


def _under_parents(
    p: Float[Array, "B N V"], tree: DraftTree, vocab: Vocabulary
) -> Float[Array, "B N"]:
    """The probability of each node's token at its parent."""
    at_every_node = vocab.take(
        p, jnp.broadcast_to(tree.tokens[:, None], p.shape[:2] + p.shape[1:2]), 0
    )
    return jnp.take_along_axis(at_every_node, tree.parents[:, None], axis=1)[:, 0]


Rule = Callable[[Seeds, DraftTree, LogitRows, bool], tuple[Verdict, Cutoff | None]]
"""A verifier whose arguments are already checked, as the decoding loop calls it.

If its last argument, `details`, is true, it may also return the cutoffs of the target's nodes. The
loop then need not find them again for its log-probs.
"""


def _auto_rule(
    seeds: Seeds, tree: DraftTree, target: LogitRows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    """Rejection sampling for sampled drafts, and match for others."""
    return (_match_rule if tree.logits is None else _rejection_rule)(seeds, tree, target, details)


RULES: dict[str, Rule] = {
    "auto": _auto_rule,
    "match": _match_rule,
    "rejection": _rejection_rule,
    "block": _block_rule,
    "typical": _typical_rule,
}
"""The rule for each name that `verifier=` takes."""
VERIFIERS: dict[str, Verifier] = {
    "match": verify_match,
    "rejection": verify_rejection,
    "block": verify_block,
    "typical": verify_typical,
}
"""The public functions that stand for those names."""


def _verifier_arguments(
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None,
    position: PerRowInt,
    vocab_axis: VocabAxis,
    backend: Backend,
) -> tuple[Seeds, DraftTree, LogitRows]:
    """A verifier's arguments, checked, with a key and a position for each row."""
    check_tree(tree)
    logits = as_logits("logits", logits)
    if logits.shape[:-1] != tree.tokens.shape:
        batch_size, size = tree.tokens.shape
        raise ValueError(
            f"logits must have a row for each node, shape ({batch_size}, {size}, V); "
            f"got {logits.shape}"
        )
    target = checked_rows(logits, params, None, backend, vocab_axis)
    rows, words, start = target.shape[:1], key_words(key), setting("position", position, int)
    require("position", start, lambda p: p >= 0, "at least 0")
    check_key_in_shards(words, rows, vocab_axis)
    seeds = Seeds(request_words(words, rows), per_row("position", start, rows, jnp.int32), False)
    # The drafter's scratch may be any object, which `jit` could not take.
    return vary_alike((seeds, replace(tree, scratch=None), target), vocab_axis)


def _accept_chain_tree(
    seeds: Seeds, tree: DraftTree, target: LogitRows, *, as_block: bool, details: bool
) -> tuple[Verdict, Cutoff | None]:
    """`accept_chain` for a `DraftTree.chain`."""
    chain = ChainDrafts(tree.tokens[:, 1:].astype(jnp.int32), jnp.maximum(tree.num_nodes - 1, 0))
    length = chain.tokens.shape[1]
    draft = _sampled_rows(tree, target, length)
    if draft is not None and draft.shape[1] < length:
        # A draft that was left without its distribution flags the rows that reach it.
        missing = (0, 0), (0, length - draft.shape[1])
        logits = jnp.pad(draft.logits, (*missing, (0, 0)), constant_values=jnp.nan)
        params = jax.tree.map(lambda x: jnp.pad(x, missing), draft.params.broadcast(draft.shape))
        draft = replace(draft, logits=logits, params=params)
    verdict, cutoff = accept_chain(seeds, chain, target, draft, as_block=as_block, details=details)
    return only_active(tree.num_nodes > 0, verdict), cutoff


def _sampled_rows(tree: DraftTree, target: LogitRows, most: int) -> LogitRows | None:
    """The distributions that the first `most` nodes' children were sampled from, if any."""
    if tree.logits is None:
        return None
    logits, (batch_size, size) = as_logits("tree.logits", tree.logits), target.shape
    if logits.ndim != 3 or len(logits) != batch_size or logits.shape[1] > size:
        raise ValueError(
            f"tree.logits must have shape ({batch_size}, M, V) with M at most {size}; "
            f"got {logits.shape}"
        )
    params = None if tree.params is None else as_params("tree.params", tree.params)
    return draft_rows("tree.logits", logits[:, :most], params, target)


def _has_unknown_child(tree: DraftTree, vocab_size: int) -> Bool[Array, "B N"]:
    """Which nodes have a child whose token is outside the vocabulary."""
    unknown = tree.in_use & ((tree.tokens < 0) | (tree.tokens >= vocab_size))
    nodes = jnp.arange(tree.tokens.shape[1])
    return jnp.any((tree.parents[:, None] == nodes[:, None]) & unknown[:, None], axis=-1)


def _reached_nodes(tree: DraftTree, accepted: Bool[Array, "B N"]) -> Bool[Array, "B N"]:
    """The root, and the nodes whose whole path from it is `accepted`."""
    lineages = tree.lineages
    passes = jnp.all(gather(accepted, lineages[..., 1:]) | (lineages[..., 1:] < 0), axis=-1)
    return passes & tree.in_use & (lineages[..., 0] == 0)


def _verdict_at(
    tree: DraftTree, last: Int[Array, " B"], draw: Int[Array, " B"], ok: Bool[Array, " B"]
) -> Verdict:
    """Emits the drafts down to the node `last`, then `draw`."""
    active = tree.num_nodes > 0
    path = jnp.where(active[:, None], gather(tree.lineages, last), -1)
    drafts = gather(tree.tokens, jnp.roll(path, -1, axis=1))
    tokens = jnp.where(path == last[:, None], draw[:, None], drafts)
    return Verdict(
        tokens=jnp.where(path >= 0, tokens, -1),
        num_accepted=gather(tree.depths, last),
        ok=ok | ~active,
        path=path,
    )
