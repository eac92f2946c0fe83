"""Branches and loops that skip the work that no row needs.

A CPU compiles a kernel for every array that enters a branch or a loop, and those kernels are most
of its compile time. So it takes long rows one at a time, which needs no gathers or selects, and
packs a row's results into one array. Several results must thus have one shape, and 32 bits each.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxspec.core.jax_utils.mesh import axis_names
from jaxspec.core.jax_utils.rows import flatten_rows, select, unflatten_rows
from jaxspec.core.types import PyTree
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.logits.vocabulary import Vocabulary

S = TypeVar("S")
T = TypeVar("T")

_LONG_ROW = 2**14  # From this many tokens on, a row's passes outweigh the cost of starting them.
_CPU_CACHE_TOKENS = 2**17  # A CPU keeps this many in its cache for all their passes.
_FEWEST_ROWS, _MOST_GROUPS = 32, 8  # An accelerator pays for each launch, so its groups are large.


def where_needed(
    needed: Bool[Array, "*R"], compute: Callable[[Array], T], rest: T, vocab: Vocabulary
) -> T:
    """`compute(needed)` in the `needed` rows and `rest` in the others. It may be skipped."""

    def mixed() -> T:
        return select(needed, compute(needed), rest)

    if _needs_straight_code(vocab):
        return mixed()
    if needed.ndim:
        return lax.cond(needed.any(), mixed, lambda: rest)
    unchanged = _packed(rest)
    words = lax.cond(needed, lambda: _packed(compute(needed)), lambda: unchanged)
    return _unpacked(words, rest)


def row_by_row(
    needed: Bool[Array, "*R"],
    compute: Callable[[S, Array], T],
    inputs: S,
    rest: T,
    vocab: Vocabulary,
    row_size: int,
) -> T:
    """`where_needed` for `compute(inputs, needed)`, to which a CPU gives long rows one by one."""
    if not _goes_by_row(needed, vocab, row_size):
        return where_needed(needed, functools.partial(compute, inputs), rest, vocab)
    inputs, flags, rest = flatten_rows((inputs, needed, rest), needed.shape)

    def visit(index: Array, results: Array) -> Array:
        def take(values: Array) -> Array:
            own = lax.dynamic_index_in_dim(values, index, 0, False, allow_negative_indices=False)
            # Without the barrier, XLA copies a long row again for each use.
            return lax.optimization_barrier(own) if own.size >= _LONG_ROW else own

        def run() -> Array:
            own = _packed(compute(jax.tree.map(take, inputs), jnp.bool(True)))
            return lax.dynamic_update_index_in_dim(
                results, own, index, 0, allow_negative_indices=False
            )

        return lax.cond(flags[index], run, lambda: results)

    results = lax.fori_loop(0, needed.size, visit, _packed(rest))
    return unflatten_rows(_unpacked(results, rest), needed.shape)


def in_groups(
    needed: Bool[Array, "*R"],
    compute: Callable[[S, Array], T],
    inputs: S,
    rest: T,
    vocab: Vocabulary,
    row_size: int,
) -> T:
    """Like `row_by_row`, but on any device `compute` takes only the needed rows, a few at a time.

    On a mesh it takes all rows, since gathering some would move them between devices.
    """
    size = max(needed.size // _MOST_GROUPS, _FEWEST_ROWS)
    size = max(_CPU_CACHE_TOKENS // row_size, 1) if on_cpu() else size
    count = needed.size
    if count <= size or vocab.axis is not None or _goes_by_row(needed, vocab, row_size):
        return row_by_row(needed, compute, inputs, rest, vocab, row_size)
    inputs, rest = flatten_rows((inputs, rest), needed.shape)
    (queue,) = jnp.nonzero(needed.ravel(), size=count + -count % size, fill_value=count)

    def run_group(group: Array, results: T) -> T:
        picked = lax.dynamic_slice_in_dim(queue, group * size, size)
        own = jax.tree.map(lambda x: x.at[picked].get(mode="clip"), inputs)
        found = compute(own, picked < count)
        return jax.tree.map(lambda old, new: old.at[picked].set(new, mode="drop"), results, found)

    return unflatten_rows(lax.fori_loop(0, -(-needed.sum() // size), run_group, rest), needed.shape)


def repeat(
    step: Callable[[T], T], state: T, goes_on: Callable[[T], Array], most: int, vocab: Vocabulary
) -> T:
    """Takes up to `most` steps, while any row `goes_on`. An extra step must change nothing."""
    if _needs_straight_code(vocab):
        return lax.fori_loop(0, most, lambda _, state: step(state), state, unroll=True)
    if not on_cpu():  # On a GPU each test of the condition waits for the host, so steps share it.
        two_steps = functools.partial(lax.fori_loop, 0, 2, lambda _, state: step(state))
        return lax.while_loop(lambda state: goes_on(state).any(), two_steps, state)

    words = lax.while_loop(
        lambda words: goes_on(_unpacked(words, state)).any(),
        lambda words: _packed(step(_unpacked(words, state))),
        _packed(state),
    )
    return _unpacked(words, state)


def in_two_stages(
    stage: Callable[[Array, S, T], T], inputs: S, state: T, both: Bool[Array, ""], vocab: Vocabulary
) -> T:
    """`stage(0, inputs, state)`, then stage 1. Stage 0 may be skipped unless `both` is true."""
    if _needs_straight_code(vocab):
        return stage(jnp.int32(1), inputs, stage(jnp.int32(0), inputs, state))

    first, end = 1 - both.astype(jnp.int32), jnp.int32(2)
    if not on_cpu():
        return lax.fori_loop(first, end, lambda index, state: stage(index, inputs, state), state)

    def run(index: Array, words: Array) -> Array:
        # Untied from `index`, each value made from `inputs` would leave the loop as its own kernel.
        tied = jax.tree.map(lambda leaf: lax.optimization_barrier((leaf, index))[0], inputs)
        return _packed(stage(index, tied, _unpacked(words, state)))

    return _unpacked(lax.fori_loop(first, end, run, _packed(state)), state)


def _packed(tree: PyTree) -> Array:
    leaves = jax.tree.leaves(tree)
    if len(leaves) == 1:
        return leaves[0]
    return jnp.stack([lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in leaves], axis=-1)


def _unpacked(words: Array, like: T) -> T:
    leaves, structure = jax.tree.flatten(like)
    if len(leaves) == 1:
        return structure.unflatten([words])
    dtypes = [leaf.dtype for leaf in leaves]
    return structure.unflatten(map(lax.bitcast_convert_type, jnp.unstack(words, axis=-1), dtypes))


def _goes_by_row(needed: Array, vocab: Vocabulary, row_size: int) -> bool:
    is_batch = needed.ndim > 0 and needed.size > 0
    return on_cpu() and is_batch and row_size >= _LONG_ROW and vocab.axis is None


def _needs_straight_code(vocab: Vocabulary) -> bool:
    """Whether to keep collectives out of loops and branches.

    XLA's CPU runtime lets other collectives overtake those, and cannot tell `shard_map`'s apart,
    so devices would exchange the wrong buffers.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return on_cpu() and not axis_names(vocab.axis).isdisjoint(manual)
