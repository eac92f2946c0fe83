"""A model whose cache has one cursor for the whole batch, adapted to rows of their own lengths."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import append, gather
from jaxspec.core.model import Block, ModelOutput
from jaxspec.core.types import IntLike, PyTree, TokenIds
from jaxspec.models.adapters.black_box import BlackBox, run_as_paths


@pytree
@dataclass(frozen=True)
class _CursorCache:
    """A one-row cache for each row. Leaves are `[B, capacity, ...]`: time is moved to axis 1."""

    entries: PyTree
    lengths: Int[Array, " B"]


@pytree
@dataclass(frozen=True, init=False)
class CursorModel(BlackBox):
    """Wraps a decoder that writes its cache at a single cursor, leaving its attention as it is.

    Each row runs as a batch of one under `jax.vmap`, and so has a cursor of its own. `fn` writes
    to a copy of the cache, from which only accepted entries are kept. A chain of drafts costs one
    call, and a tree one call for each of its paths.

    Attributes:
        fn: `fn(tokens [1, N], cache, cursor) -> (logits [1, N, V], cache)`. It puts the tokens at
            positions `cursor` onward, attends causally, and takes a cache of any capacity. A
            sliding window must be a mask over that cache, not a ring buffer.
        vocab_size: The number of real ids.
        weights: If given, a pytree that is traced and passed as `fn`'s first argument.
        make_cache: `make_cache(capacity)`: an empty cache for a batch of one, without its cursor.
        time_axis: The axis along which every leaf of that cache has one entry a position.
        eos: The id or ids that end a sequence.
        context_length: The most tokens that a sequence may hold, or None for any number.
    """

    make_cache: Callable[[int], PyTree] = field(metadata={"static": True})
    time_axis: int = field(metadata={"static": True})

    def __init__(
        self,
        fn: Callable[..., object],
        vocab_size: IntLike,
        weights: PyTree = None,
        *,
        eos: IntLike | TokenIds | None = (),
        context_length: IntLike | None = None,
        make_cache: Callable[[int], PyTree],
        time_axis: IntLike = 1,
    ) -> None:
        super().__init__(fn, vocab_size, weights, eos=eos, context_length=context_length)
        self._check_function("make_cache", make_cache)
        vars(self).update(make_cache=make_cache, time_axis=static_int("time_axis", time_axis, -32))

    def init_cache(self, batch_size: int, capacity: int) -> _CursorCache:
        """An empty cache with room for `capacity` committed tokens a row."""

        def stack(leaf: Array) -> Array:
            shape = jnp.shape(leaf)
            if not -len(shape) <= self.time_axis < len(shape) or shape[self.time_axis] != capacity:
                raise ValueError(
                    f"every leaf of make_cache({capacity}) must have that size along "
                    f"time_axis={self.time_axis}; got shape {shape}. A sliding window must be a "
                    "mask over such a cache, not a ring buffer"
                )
            row = jnp.moveaxis(leaf, self.time_axis, 0)
            return jnp.broadcast_to(row, (batch_size, *row.shape))

        entries = jax.tree.map(stack, self.make_cache(capacity))
        return _CursorCache(entries, jnp.zeros(batch_size, jnp.int32))

    def forward(
        self,
        cache: _CursorCache,
        block: Block,
        pending: PyTree = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        """Runs `block`; see `Model.forward`."""
        self._refuse_layers(layers)

        def run_row(path: Array, entries: PyTree, cursor: Array) -> tuple[Array, PyTree]:
            def widen(leaf: Array) -> Array:
                # A write that overran the cache would be shifted back, over earlier entries.
                spare = jnp.zeros((len(path), *leaf.shape[1:]), leaf.dtype)
                return jnp.moveaxis(jnp.concatenate([leaf, spare]), 0, self.time_axis)

            def written(leaf: Array) -> Array:
                leaf = jax.lax.dynamic_slice_in_dim(leaf, cursor, len(path), self.time_axis)
                return jnp.moveaxis(leaf, self.time_axis, 0)

            logits, entries = self._step(path, jax.tree.map(widen, entries), cursor)
            return logits, jax.tree.map(written, entries)

        def run(path: Array) -> tuple[Array, PyTree]:
            return jax.vmap(run_row)(path, cache.entries, cache.lengths)

        earlier = None if pending is None else pending[0]
        (logits, entries), nodes = run_as_paths(run, cache.lengths, block, earlier)
        return ModelOutput(logits, (nodes, entries))

    def commit(
        self,
        cache: _CursorCache,
        pending: PyTree,
        nodes: Int[Array, "B M"],
        count: Int[Array, " B"],
    ) -> _CursorCache:
        """Appends the pending nodes `nodes[b, :count[b]]` to each row `b`, in that order."""
        entries = jax.tree.map(
            lambda stored, chosen: append(stored, cache.lengths, chosen, count),
            cache.entries,
            gather(pending[1], nodes),
        )
        return _CursorCache(entries, cache.lengths + count.astype(jnp.int32))

    def _full_pass(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
        empty = self.make_cache(tokens.shape[1])
        return jax.vmap(lambda row: self._step(row, empty, jnp.int32(0))[0])(tokens)

    def _step(self, tokens: Int[Array, " N"], cache: PyTree, cursor: Array) -> tuple[Array, PyTree]:
        result = self._call(tokens[None], cache, cursor)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"fn must return (logits, cache); got {type(result).__name__}")
        return self._checked_logits(result[0], tokens[None])[0], result[1]
