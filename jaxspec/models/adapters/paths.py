"""Runs a tree through a model that takes only sequences, one path of each row at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Block
from jaxspec.core.types import PyTree


@pytree
@dataclass(frozen=True)
class PathNodes:
    """Uncommitted nodes, each with its number of uncommitted ancestors."""

    tokens: Int[Array, "B N"]
    depths: Int[Array, "B N"]


def run_as_paths(
    run: Callable[[Array], PyTree],
    lengths: Int[Array, " B"],
    block: Block,
    pending: PathNodes | None,
) -> tuple[PyTree, PathNodes]:
    """The result of `run` at each node of `block`, and the nodes to keep as pending.

    Args:
        run: A causal function from the tokens `[B, P + N]` that follow each row's committed ones,
            to a pytree of `[B, P + N, ...]`. A chain costs one call.
        lengths: How many tokens each row has committed.
        block: The nodes to run.
        pending: The nodes of earlier blocks.
    """
    depths = (block.positions - lengths[:, None]).astype(jnp.int32)
    own = nodes = PathNodes(block.tokens.astype(jnp.int32), depths)
    if pending is not None:
        nodes = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), pending, own)
    rows, width = jnp.arange(len(lengths)), nodes.tokens.shape[1]

    def run_deepest(waiting: Bool[Array, "B N"]) -> tuple[PyTree, Array]:
        deepest = jnp.argmax(jnp.where(waiting, depths, jnp.iinfo(jnp.int32).min), axis=1)
        slots = jnp.where(block.mask[rows, deepest], nodes.depths, width)
        path = jnp.zeros_like(nodes.tokens).at[rows[:, None], slots].set(nodes.tokens, mode="drop")
        # One run serves the deepest node, and every node whose tokens are a prefix of its path.
        agrees = gather(path, nodes.depths) == nodes.tokens
        served = jnp.all(agrees[:, None] | ~block.mask, axis=-1).at[rows, deepest].set(True)
        return gather(run(path), depths), waiting & served

    def serve(state: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        results, waiting = state
        found, served = run_deepest(waiting)

        def keep(new: Array, old: Array) -> Array:
            return jnp.where(served.reshape(served.shape + (1,) * (new.ndim - 2)), new, old)

        return jax.tree.map(keep, found, results), waiting & ~served

    waiting = jnp.ones(depths.shape, bool)
    if depths.shape[1] == 1:
        return run_deepest(waiting)[0], own
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_deepest, waiting)[0])
    start = vary((blank, waiting), varying_axes((nodes, block)))
    return jax.lax.while_loop(lambda state: state[1].any(), serve, start)[0], own
