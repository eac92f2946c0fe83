"""Changes the rows of a state: new requests replace rows, and several samples repeat them."""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import concrete, require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.types import AnyArray, KeyLike, PerRowInt, PyTree
from jaxspec.core.words import is_tables, pad_table
from jaxspec.decoding.state import DecodingState, jit_with_state


def replace_rows(state: DecodingState, rows: PerRowInt, fresh: DecodingState) -> DecodingState:
    """`state` with the requests of `fresh` in its `rows`. The other rows go on undisturbed.

    The new requests bring their own keys, parameters, limits, stop rules and processors' settings.
    Nothing recompiles, unless a list of EOS ids or words outgrows the room that the batch has.
    Under your own `jit`, donate `state` to update it in place.

    Args:
        state: A batch of any size.
        rows: A row of `state` for each row of `fresh`, none twice. A traced row that is out of
            range is skipped.
        fresh: From `init`, with the model, drafter, kinds of processor, records, `capacity` and
            `prompt_capacity` that `state` was made with.
    """
    for name, value in (("state", state), ("fresh", fresh)):
        if not isinstance(value, DecodingState):
            raise TypeError(f"{name} must be a DecodingState; got {type(value).__name__}")
    batch_size, count = len(state.keys), len(fresh.keys)
    places = setting("rows", rows, int)
    if np.size(places) != count or np.ndim(places) > 1:
        raise ValueError(f"rows must have shape ({count},), as fresh has; got {np.shape(places)}")
    require("rows", places, lambda r: (r >= 0) & (r < batch_size), f"from 0 to {batch_size - 1}")
    known = concrete(places)
    if known is not None and len(np.unique(known)) < count:
        raise ValueError(f"rows must all differ; got {known.tolist()}")
    return _put_in_copy(state, places, fresh)


def _put(state: DecodingState, rows: AnyArray | int, fresh: DecodingState) -> DecodingState:
    if jax.tree.structure(state) != jax.tree.structure(fresh):
        raise ValueError(
            "fresh must be made with the same model, drafter, kinds of processor and records as "
            f"state; got a difference in {_paths(state) ^ _paths(fresh) or 'their settings'}"
        )
    rows = jnp.atleast_1d(jnp.where(rows < 0, len(state.keys), rows))

    def put_leaf(path: jax.tree_util.KeyPath, old: jax.Array, new: jax.Array) -> jax.Array:
        if old.shape[1:] != new.shape[1:]:
            raise ValueError(
                "fresh must be made with the same capacity, prompt_capacity and other sizes as "
                f"state; got rows of shape {new.shape[1:]}, not {old.shape[1:]}, in "
                f"fresh{jax.tree_util.keystr(path)}"
            )
        return old.at[rows].set(new, mode="drop")

    return jax.tree.map_with_path(put_leaf, with_room(state, fresh), with_room(fresh, state))


def with_room(state: PyTree, other: PyTree) -> PyTree:
    """`state`, with each table of ids at least as large as `other`'s."""

    def grow(table: jax.Array, other: jax.Array) -> AnyArray:
        sizes = tuple(map(max, table.shape[1:], other.shape[1:]))
        return table if sizes == table.shape[1:] else pad_table(table, sizes)

    def visit(node: PyTree, other: PyTree) -> PyTree:
        return jax.tree.map(grow, node, other) if is_tables(node) else node

    return jax.tree.map(visit, state, other, is_leaf=is_tables)


def _paths(state: DecodingState) -> set[str]:
    return {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)}


_put_in_copy = jit_with_state(_put)
put_in_place = jit_with_state(_put, donate_argnames="state")
"""`replace_rows`, with its arguments already checked. It consumes the state."""


@functools.partial(jit_with_state, static_argnames="count")
def repeat_rows(state: DecodingState, count: int) -> DecodingState:
    """Each row `count` times over."""
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, count, axis=0), state)


@jit_on_mesh(["keys"], static_argnames="num_samples")
def sample_keys(keys: KeyLike, num_samples: int) -> Array:
    """The keys of several samples of each request, next to each other."""
    return draw_keys(keys, jnp.arange(num_samples)[None], Role.SAMPLE).reshape(-1)


@contextlib.contextmanager
def explaining_samples(function: str, num_rows: int, settings: PyTree) -> Iterator[None]:
    """Adds the likely cause to an error, if a setting has an entry per prompt and not per row."""
    try:
        yield
    except ValueError as error:
        counts = (len(leaf) for leaf in jax.tree.leaves(settings) if jnp.ndim(leaf))
        count = next((n for n in counts if 1 < n < num_rows and num_rows % n == 0), None)
        if count is None:
            raise
        samples = num_rows // count
        raise ValueError(
            f"{error}. Unlike generate, {function} needs an entry for each sample, and output has "
            f"{num_rows} rows: if they are {count} prompts with num_samples={samples}, repeat "
            f"each entry {samples} times, as np.repeat(values, {samples}, axis=0) does"
        ) from error
