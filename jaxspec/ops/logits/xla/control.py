"""Branches and loops that leave out the work that no row needs."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxspec.core.jax_utils.mesh import axis_names
from jaxspec.core.jax_utils.rows import select
from jaxspec.ops.logits.vocabulary import Vocabulary

S = TypeVar("S")
T = TypeVar("T")

_CPU_CACHE_TOKENS = 2**17  # A CPU keeps this many in its cache for all their passes.
_FEWEST_ROWS, _MOST_GROUPS = 32, 8  # An accelerator pays for each launch.


def where_needed(
    needed: Bool[Array, "*R"], compute: Callable[[], T], rest: T, vocab: Vocabulary
) -> T:
    """`compute()` in the `needed` rows and `rest` in the others. It runs only if there are any."""

    def mixed() -> T:
        return select(needed, compute(), rest)

    return mixed() if _needs_straight_code(vocab) else lax.cond(needed.any(), mixed, lambda: rest)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def in_groups(
    needed: Bool[Array, "*R"],
    compute: Callable[[S, Array], T],
    inputs: S,
    rest: T,
    vocab: Vocabulary,
    row_size: int,
) -> T:
    """Like `where_needed`, but `compute(inputs, needed)` takes those rows alone, a few at a time.

    On a mesh it takes all rows, since gathering some would move them between devices.
    """
    size = max(needed.size // _MOST_GROUPS, _FEWEST_ROWS)
    size = max(_CPU_CACHE_TOKENS // row_size, 1) if on_cpu() else size
    rows, count = needed.shape, needed.size
    if count <= size or vocab.axis is not None:
        return where_needed(needed, lambda: compute(inputs, needed), rest, vocab)
    inputs, rest = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(rows) :]), (inputs, rest))
    (queue,) = jnp.nonzero(needed.ravel(), size=count + -count % size, fill_value=count)

    def run_group(group: Array, results: T) -> T:
        picked = lax.dynamic_slice_in_dim(queue, group * size, size)
        own = jax.tree.map(lambda x: x.at[picked].get(mode="clip"), inputs)
        found = compute(own, picked < count)
        return jax.tree.map(lambda old, new: old.at[picked].set(new, mode="drop"), results, found)

    results = lax.fori_loop(0, -(-needed.sum() // size), run_group, rest)
    return jax.tree.map(lambda x: x.reshape(*rows, *x.shape[1:]), results)


def repeat(
    step: Callable[[T], T], state: T, goes_on: Callable[[T], Array], most: int, vocab: Vocabulary
) -> T:
    """Takes steps while any row `goes_on`, which is `most` at most. Further ones must be idle."""
    if _needs_straight_code(vocab):
        return lax.fori_loop(0, most, lambda _, state: step(state), state, unroll=True)

    def two_steps(state: T) -> T:  # On a GPU, each test of the condition waits for the host.
        return lax.fori_loop(0, 2, lambda _, state: step(state), state)

    return lax.while_loop(
        lambda state: goes_on(state).any(), step if on_cpu() else two_steps, state
    )


def in_turn(
    stage: Callable[[Array, T], T], state: T, both: Bool[Array, ""], vocab: Vocabulary
) -> T:
    """`stage(0, ...)`, then `stage(1, ...)`. The first may be left out unless `both` are needed."""
    if _needs_straight_code(vocab):
        return stage(jnp.int32(1), stage(jnp.int32(0), state))
    return lax.fori_loop(1 - both.astype(jnp.int32), jnp.int32(2), stage, state)


def _needs_straight_code(vocab: Vocabulary) -> bool:
    """Whether to keep collectives out of loops and branches.

    XLA's CPU runtime lets other collectives overtake those, and cannot tell `shard_map`'s apart,
    so devices would exchange the wrong buffers.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return on_cpu() and not axis_names(vocab.axis).isdisjoint(manual)
