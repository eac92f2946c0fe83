"""Turns the results of testing a chain's drafts into a `Verdict`, for any acceptance rule."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.verifier import Verdict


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
