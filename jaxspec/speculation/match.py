"""Sample-and-match: exact for any tree, however its drafts were chosen."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.rows import gather
from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict
from jaxspec.ops import Vocabulary
from jaxspec.sampling import sample
from jaxspec.speculation.inputs import has_unknown_child, verifier_arguments


def verify_match(
    key: Any,
    tree: Any,
    logits: Any,
    params: Any = None,
    *,
    position: Any = 0,
    vocab_axis: Any = None,
    backend: Any = "auto",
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
    arguments = verifier_arguments(key, tree, logits, params, position, vocab_axis)
    return _verify_match(*arguments, vocab_axis, backend)


@jit_on_mesh(["logits"], static_argnames=("vocab_axis", "backend"))
def _verify_match(
    keys: Any,
    tree: DraftTree,
    logits: Float[Array, "B N V"],
    params: SamplingParams,
    position: Int[Array, " B"],
    vocab_axis: Any,
    backend: str,
) -> Verdict:
    positions = position[:, None] + tree.depths
    drawn = sample(keys, logits, params, position=positions, vocab_axis=vocab_axis, backend=backend)
    agrees = (tree.tokens == gather(drawn.tokens, tree.parents)) & gather(drawn.ok, tree.parents)
    unknown = has_unknown_child(tree, Vocabulary(vocab_axis).width(logits))
    return follow(tree, agrees, drawn.tokens, drawn.ok & ~unknown)


def follow(
    tree: DraftTree, accepted: Bool[Array, "B N"], draws: Int[Array, "B N"], ok: Bool[Array, "B N"]
) -> Verdict:
    """The verdict of the longest path of `accepted` nodes, ended by its last node's draw."""
    last = jnp.argmax(jnp.where(reached_nodes(tree, accepted), tree.depths, -1), axis=1)
    return verdict_at(tree, last, gather(draws, last), gather(ok, last))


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
