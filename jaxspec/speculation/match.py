"""Sample-and-match: exact for any tree, however its drafts were chosen."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import per_row
from jaxspec.core.keys import request_keys
from jaxspec.core.rows import gather
from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict
from jaxspec.sampling import sample
from jaxspec.speculation.inputs import node_logits


def verify_match(
    key: Any,
    tree: Any,
    logits: Any,
    params: Any = None,
    *,
    position: Any = 0,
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
        backend: As in `sample`.
    """
    logits = node_logits(tree, logits)
    batch_size, _, vocab_size = logits.shape
    positions = per_row("position", position, (batch_size,), jnp.int32)[:, None] + tree.depths
    drawn = sample(
        request_keys(key, batch_size), logits, params, position=positions, backend=backend
    )
    agrees = (tree.tokens == gather(drawn.tokens, tree.parents)) & gather(drawn.ok, tree.parents)
    return follow(tree, agrees, drawn.tokens, drawn.ok & ~_has_unknown_child(tree, vocab_size))


def follow(
    tree: DraftTree, accepted: Bool[Array, "B N"], draws: Int[Array, "B N"], ok: Bool[Array, "B N"]
) -> Verdict:
    """The verdict of the longest path of `accepted` nodes, ended by its last node's draw."""
    lineages = tree.lineages
    passes = jnp.all(gather(accepted, lineages[..., 1:]) | (lineages[..., 1:] < 0), axis=-1)
    reached = passes & tree.in_use & (lineages[..., 0] == 0)
    last = jnp.argmax(jnp.where(reached, tree.depths, -1), axis=1)
    active = tree.num_nodes > 0
    path = jnp.where(active[:, None], gather(lineages, last), -1)
    drafts = gather(tree.tokens, jnp.roll(path, -1, axis=1))
    tokens = jnp.where(path == last[:, None], gather(draws, last)[:, None], drafts)
    return Verdict(
        tokens=jnp.where(path >= 0, tokens, -1),
        num_accepted=gather(tree.depths, last),
        ok=gather(ok, last) | ~active,
        path=path,
    )


def _has_unknown_child(tree: DraftTree, vocab_size: int) -> Bool[Array, "B N"]:
    unknown = tree.in_use & ((tree.tokens < 0) | (tree.tokens >= vocab_size))
    nodes = jnp.arange(tree.tokens.shape[1])
    return jnp.any((tree.parents[:, None] == nodes[:, None]) & unknown[:, None], axis=-1)
