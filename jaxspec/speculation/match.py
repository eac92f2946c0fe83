"""Sample-and-match: exact for any tree, however its drafts were chosen."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec import ops
from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.keys import request_words
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import (
    Backend,
    FloatArrayLike,
    KeyLike,
    PerRowInt,
    VocabAxis,
)
from jaxspec.core.verifier import Verdict
from jaxspec.ops import Cutoff, Rows, Sample, Seeds
from jaxspec.speculation.inputs import has_unknown_child, verifier_arguments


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
        backend: Likewise.
    """
    arguments = verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    return match_rule(*arguments, False)[0]


@jit_on_mesh(["target.logits"], static_argnames="details")
def match_rule(
    seeds: Seeds, tree: DraftTree, target: Rows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    # A draw seldom needs its cutoff, and records need only those of the nodes that are reached.
    details &= target.shape[1] == 1
    nodes = tree.tokens, tree.parents, tree.depths
    drawn, agrees, cutoff = match_drafts(seeds, *nodes, target, details)
    last = jnp.argmax(jnp.where(reached_nodes(tree, agrees), tree.depths, -1), axis=1)
    ok = drawn.ok & ~has_unknown_child(tree, target.size)
    return verdict_at(tree, last, *gather((drawn.tokens, ok), last)), cutoff


def match_drafts(
    seeds: Seeds,
    tokens: Int[Array, "*R N"],
    parents: Int[Array, "*R N"],
    depths: Int[Array, "*R N"],
    target: Rows,
    details: bool,
) -> tuple[Sample, Bool[Array, "*R N"], Cutoff | None]:
    """Each node's draw, as plain sampling would make it; and whether its token is its parent's."""
    rows = tokens.shape[:-1]
    positions = per_row("position", seeds.position, rows)[..., None] + depths
    seeds = Seeds(request_words(seeds.words, rows), positions, by_index=False)
    drawn, cutoff = ops.draw(target, seeds, details=details)
    wanted, sound = (
        jnp.take_along_axis(each, jnp.maximum(parents, 0), axis=-1, mode="clip")
        for each in (drawn.tokens, drawn.ok)
    )
    return drawn, (tokens == wanted) & sound, cutoff


def reached_nodes(tree: DraftTree, accepted: Bool[Array, "B N"]) -> Bool[Array, "B N"]:
    """The root, and the nodes whose whole path from it is `accepted`."""
    lineages = tree.lineages
    passes = jnp.all(gather(accepted, lineages[..., 1:]) | (lineages[..., 1:] < 0), axis=-1)
    return passes & tree.in_use & (lineages[..., 0] == 0)


def verdict_at(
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
