"""The gated delta rule on a tree of nodes, in float32.

A token fades the state `S` of a head, and then corrects what `S` recalls for its key `k`:

    S *= exp(log_decay);  u = strength * (value - k @ S);  S += outer(k, u);  output = query @ S

Its correction `u` depends on its ancestors alone. So a node's state is the committed one plus its
ancestors' `outer(k, u)`, each faded by the decays since, and never has to be built: a node attends
to those writes through the tree's mask. Within a block, the corrections solve one triangular
system. Committing a path adds its writes to the state in one product.

`H` counts key heads, and `G` the value heads of each.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.xla.linear import contract

T = TypeVar("T")

_CHUNK = 64
# Up to this many nodes, substitution fuses into a few loops, and beats a call to a solver.
_FEW_NODES = 8


class DeltaInputs(NamedTuple):
    """The inputs of the rule, for each node."""

    queries: Float[Array, "B N H K"]
    keys: Float[Array, "B N H K"]
    values: Float[Array, "B N H G V"]
    log_decays: Float[Array, "B N H G"]
    strengths: Float[Array, "B N H G"]


@pytree
@dataclass(frozen=True)
class Writes:
    """Each node's update of the state: a decay, then the outer product of key and correction."""

    keys: Float[Array, "B N H K"]
    corrections: Float[Array, "B N H G V"]
    log_decays: Float[Array, "B N H G"]


def run_tree(
    state: Float[Array, "B H G K V"],
    tokens: DeltaInputs,
    mask: Bool[Array, "B N PN"],
    pending: Writes | None,
) -> tuple[Float[Array, "B N H G V"], Writes]:
    """The nodes' outputs and writes. In `mask`, ancestors must come before their descendants."""
    tokens, faulty = _without_faults(tokens)
    keys, log_decays, first = tokens.keys, tokens.log_decays, mask.shape[2] - mask.shape[1]
    if pending is not None:
        pending, faulty_before = _without_faults(pending)
        faulty = jnp.concatenate([faulty_before, faulty], axis=1)
        keys = jnp.concatenate([pending.keys, keys], axis=1)
        log_decays = jnp.concatenate([pending.log_decays, log_decays], axis=1)
    state_fade, write_fades = _fades(log_decays, mask)

    probes = jnp.stack([tokens.keys, tokens.queries])  # Together, to read the state once.
    weights = contract("pbnhk,bchk->pbhnc", probes, keys)[:, :, :, None] * write_fades
    recalled = contract("pbnhk,bhgkv->pbhgnv", probes, state) * state_fade[..., None]
    if pending is not None:
        recalled += contract("pbhgnc,bchgv->pbhgnv", weights[..., :first], pending.corrections)
    weights = weights[..., first:]

    strengths = jnp.moveaxis(tokens.strengths, 1, 3)[..., None]
    errors = jnp.moveaxis(tokens.values, 1, 3) - recalled[0]
    corrections = _solve(strengths * weights[0], strengths * errors)
    outputs = recalled[1] + contract("bhgnc,bhgcv->bhgnv", weights[1], corrections)

    damaged = jnp.any(mask[..., None] & faulty[:, None], axis=2)[..., None, None]
    outputs, corrections = (
        jnp.where(damaged, jnp.nan, jnp.moveaxis(each, 3, 1)) for each in (outputs, corrections)
    )
    return outputs, Writes(tokens.keys, corrections, tokens.log_decays)


def run_chain(
    state: Float[Array, "B H G K V"], tokens: DeltaInputs
) -> tuple[Float[Array, "B N H G V"], Writes]:
    """`run_tree` for one sequence a row, a chunk at a time, in memory linear in its length."""
    rows, length = tokens.keys.shape[:2]
    size = min(length, _CHUNK)
    causal = jnp.broadcast_to(jnp.tri(size, dtype=bool), (rows, size, size))

    def cut(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, 0), (0, -length % size)] + [(0, 0)] * (leaf.ndim - 2))
        return padded.reshape(rows, -1, size, *leaf.shape[2:]).swapaxes(0, 1)

    def join(leaf: Array) -> Array:
        return leaf.swapaxes(0, 1).reshape(rows, -1, *leaf.shape[3:])[:, :length]

    def run(state: Array, chunk: DeltaInputs) -> tuple[Array, tuple[Array, Writes]]:
        outputs, writes = run_tree(state, chunk, causal, None)
        return absorb(state, writes, jnp.full(rows, size)), (outputs, writes)

    _, results = scan(run, vary(state, varying_axes(tokens)), jax.tree.map(cut, tokens))
    return jax.tree.map(join, results)


def absorb(
    state: Float[Array, "B H G K V"], path: Writes, count: Int[Array, " B"]
) -> Float[Array, "B H G K V"]:
    """The state after the first `count` writes of a path."""
    kept = jnp.arange(path.keys.shape[1]) < count[:, None]
    path = jax.tree.map(lambda leaf: _where(kept, leaf), path)
    state_fade, write_fades = _fades(path.log_decays, kept[:, None])
    faded = jnp.moveaxis(path.corrections, 1, 3) * write_fades[..., 0, :, None]
    return state * state_fade[..., None] + contract("bnhk,bhgnv->bhgkv", path.keys, faded)


def _fades(
    log_decays: Float[Array, "B C H G"], mask: Bool[Array, "B N C"]
) -> tuple[Float[Array, "B H G N"], Float[Array, "B H G N C"]]:
    """How much each node still sees of the state, and of each column's write."""
    visible = mask[:, None, None]
    along_path = jnp.where(visible, jnp.moveaxis(log_decays, 1, 3)[..., None, :], 0)
    # Sum the decays from the node back. A difference of running totals would lose the recent ones.
    since = jax.lax.cumsum(along_path, axis=4, reverse=True)
    after = jnp.concatenate([since[..., 1:], jnp.zeros_like(since[..., :1])], axis=-1)
    return jnp.exp(since[..., 0]), jnp.where(visible, jnp.exp(after), 0)


def _solve(lower: Float[Array, "*A N N"], right: Float[Array, "*A N V"]) -> Float[Array, "*A N V"]:
    """`x` with `x + tril(lower, -1) @ x == right`."""
    count = lower.shape[-1]
    if count <= _FEW_NODES:
        strict = jnp.tril(lower, -1)
        for node in range(count - 1):
            right -= strict[..., node, None] * right[..., node, None, :]
        return right
    # On a CPU each call of the solver waits for XLA's other threads, so many calls can deadlock.
    if on_cpu():
        return _times(_inverse(lower), right)
    return jax.lax.linalg.triangular_solve(
        lower, right, left_side=True, lower=True, unit_diagonal=True
    )


def _inverse(lower: Float[Array, "*A N N"]) -> Float[Array, "*A N N"]:
    """The inverse of `I + tril(lower, -1)`. Each step joins the diagonal blocks in pairs."""
    count = lower.shape[-1]
    rows, columns = np.indices((count, count))

    def joining(level: int) -> Array:
        return jnp.where((rows > columns) & ((rows ^ columns) >> level == 1), lower, 0)

    inverse = jnp.eye(count, dtype=lower.dtype) - joining(0)
    for level in range(1, (count - 1).bit_length()):
        inverse -= _times(inverse, _times(joining(level), inverse))
    return inverse


def _times(left: Array, right: Array) -> Array:
    return contract("...nc,...cv->...nv", left, right)


def _without_faults(nodes: T) -> tuple[T, Bool[Array, "B N H"]]:
    """Zeros in place of each head that is not finite, and which those are.

    0 * NaN is NaN, so the mask alone would not keep a bad node from those that do not see it.
    """
    finite = [jnp.isfinite(x).all(range(3, x.ndim)) for x in jax.tree.leaves(nodes)]
    sound = jnp.stack(finite).all(axis=0)
    return jax.tree.map(lambda leaf: _where(sound, leaf), nodes), ~sound


def _where(kept: Array, leaf: Array) -> Array:
    return jnp.where(jnp.expand_dims(kept, range(kept.ndim, leaf.ndim)), leaf, 0)
