"""The gated delta rule, one token after another, with the state in registers.

That order is the same for a prompt, a draft and a training pass, so a position has the same bits
however it was reached. A value column of the state depends on no other. So a block takes a few of
one key head's columns, and even a single prompt fills the GPU.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E
from pallas_kernels.launch import Place, divide, launch, launch_in_layer
from pallas_kernels.layers.attention.paths import visible_columns
from pallas_kernels.layers.delta_net.tokens import DeltaShape, Tokens
from pallas_kernels.layers.matrix.panels import Buffer
from pallas_kernels.layers.matrix.rounding import along, exp2, fma
from pallas_kernels.layers.matrix.rows import (
    Columns,
    load_rows,
    load_strided,
    store_rows,
    store_strided,
)
from pallas_kernels.simt import TILE, Ref
from pallas_kernels.support import interpreting, target

State = list[list[Array]]
"""The state, transposed: a `[TILE, TILE]` for each tile of value columns and part of the key."""


class Updates(NamedTuple):
    """What each node did to the state. Arrays, or inside a kernel their refs."""

    keys: Ref
    corrections: Ref
    log_decays: Ref


class Branches(NamedTuple):
    """Where a tree's nodes leave the path before them. Arrays, or inside the kernel their refs."""

    ancestors: Ref  # `[B, N, P + N]`: their columns in the mask, in order, and then -1.
    restarts: Ref  # `[B, N]`: their number, or -1 for the child of the node before.

    @classmethod
    def of(cls, mask: Array) -> "Branches":
        _, nodes, columns = mask.shape
        above = mask & np.tri(nodes, columns, columns - nodes - 1, dtype=bool)
        paths = above | np.eye(nodes, columns, columns - nodes, dtype=bool)
        goes_on = (above == jnp.pad(paths, ((0, 0), (1, 0), (0, 0)))[:, :-1]).all(axis=2)
        restarts = jnp.where(goes_on, -1, above.sum(axis=2)).astype(jnp.int32)
        return cls(visible_columns(above), restarts)


def run(
    matrices: Array, tokens: Tokens, mask: Array | None, pending: Updates | None, dtype: jnp.dtype
) -> tuple[Array, Array]:
    """The nodes' outputs in `dtype`, and their corrections. The state is only read.

    A node that is not the child of the one before starts from `matrices` again, and replays its
    ancestors' updates.

    Args:
        mask: `[B, N, P + N]`, or None for one chain a row.
    """
    shape = DeltaShape(*matrices.shape)
    tiles, nodes = _tiles(shape), len(tokens.keys) // (shape.batch * shape.heads)
    branches = None if mask is None or mask.shape[2] == 1 else Branches.of(mask)

    def body(
        place: Place,
        refs: tuple[Ref, Tokens, Branches | None, Updates | None],
        results: tuple[Ref, Ref],
    ) -> None:
        (matrices, tokens, branches, pending), (outputs, corrections) = refs, results
        slab = _Slab.of(place, matrices, shape, tiles)
        own = Updates(tokens.keys, corrections, tokens.log_decays)

        def work(staged: Tokens, replayed: Updates | None = None) -> None:
            def stage(places: Array) -> None:
                slab.stage(staged, [(tokens, slab.rows(tokens, places))])

            def restart(node: Array, state: State) -> State:
                if branches is None or replayed is None:
                    return state
                count = branches.restarts[slab.row, node]
                sources = [own] if pending is None else [pending, own]
                path = branches.ancestors.at[slab.row, node]
                replay = functools.partial(slab.replay, replayed, sources, path, count)
                return simt.cond(count >= 0, replay, lambda: state)

            def step(index: Array, node: Array, state: State) -> State:
                state, *new = slab.advance(restart(node, state), staged, index)
                row = (slab.row * nodes + node) * shape.heads + slab.head
                for ref, values in zip((outputs, corrections), new, strict=True):
                    for columns, tile in zip(slab.columns, values, strict=True):
                        simt.scatter(ref.at[row], columns, tile, columns < shape.values)
                return state

            _walk(jnp.int32(nodes), stage, step, slab.load())

        for_trees = [] if branches is None else [slab.buffers(own, branches.ancestors.shape[2])]
        place.with_shared(work, slab.buffers(tokens, nodes), *for_trees)

    operands = _by_head(matrices), tokens, branches, pending
    shapes = tuple(jax.ShapeDtypeStruct(tokens.values.shape, each) for each in (dtype, jnp.float32))
    return launch_in_layer(body, operands, shapes, name="recur", rows=_blocks(shape, tiles))


def absorb(matrices: Array, updates: Updates, nodes: Array, count: Array) -> Array:
    """The state after the updates of `nodes[b, :count[b]]`, in place. Idle rows are not read."""
    shape = DeltaShape(*matrices.shape)
    tiles = _tiles(shape)

    def update(matrices: Ref) -> None:
        def body(place: Place, refs: tuple[Updates, Ref, Ref], _: tuple[()]) -> None:
            (updates, nodes, counts), slab = refs, _Slab.of(place, matrices, shape, tiles)
            count = jnp.minimum(counts[slab.row], nodes.shape[1])

            def work(staged: Updates) -> None:
                slab.store(slab.replay(staged, [updates], nodes.at[slab.row], count))

            buffers = slab.buffers(updates, nodes.shape[1])
            pl.when(count > 0)(lambda: place.with_shared(work, buffers))

        launch(body, (updates, nodes, count), (), name="absorb", rows=_blocks(shape, tiles))

    return pl.run_state(update)(_by_head(matrices)).reshape(shape)


class _Slab(NamedTuple):
    """One block's columns of one key head's state."""

    matrices: Ref  # `[G * K * V]`
    shape: DeltaShape
    row: Array
    head: Array
    span: Columns
    columns: list[Array]  # Of each tile.

    @classmethod
    def of(cls, place: Place, matrices: Ref, shape: DeltaShape, tiles: int) -> "_Slab":
        owner, index = divide(place.row, place.rows // (shape.batch * shape.heads))
        span = Columns(index * tiles * TILE, tiles * TILE)
        columns = [span.start + tile * TILE + simt.iota(TILE) for tile in range(tiles)]
        return cls(matrices.at[owner], shape, *divide(owner, shape.heads), span, columns)

    def load(self) -> State:
        read, stride = functools.partial(load_strided, self.matrices), self.shape.value_dim
        return [[read(starts, stride, part) for part in self._parts] for starts in self._starts()]

    def store(self, state: State) -> None:
        for tile, starts in zip(state, self._starts(), strict=True):
            for values, part in zip(tile, self._parts, strict=True):
                store_strided(self.matrices, starts, self.shape.value_dim, part, values)

    def advance(
        self, state: State, staged: Tokens, index: Array
    ) -> tuple[State, list[Array], list[Array]]:
        """The state after one token; and for each tile, that token's outputs and corrections."""
        key, query = self._vector(staged.keys, index), self._vector(staged.queries, index)
        state = self._decayed(state, staged.log_decays, index)
        values, strengths = self._own(staged.values, index), self._of_heads(staged.strengths, index)
        corrections = [
            strength * (value - _dot(tile, key))
            for tile, value, strength in zip(state, values, strengths, strict=True)
        ]
        state = _corrected(state, key, corrections)
        return state, [_dot(tile, query) for tile in state], corrections

    def replay(self, staged: Updates, sources: Sequence[Updates], path: Ref, count: Array) -> State:
        """The stored state after the first `count` nodes of `path`, counted through `sources`."""

        def stage(places: Array) -> None:
            nodes, chosen = simt.gather(path, places, places < count, -1), []
            for source in sources:
                chosen.append((source, self.rows(source, nodes)))
                nodes -= self._nodes(source)
            self.stage(staged, chosen)

        def step(index: Array, _: Array, state: State) -> State:
            state = self._decayed(state, staged.log_decays, index)
            key = self._vector(staged.keys, index)
            return _corrected(state, key, self._own(staged.corrections, index))

        return _walk(count, stage, step, self.load())

    def rows(self, source: Tokens | Updates, nodes: Array) -> Array:
        """Where `source` has these nodes for this head, or -1 if it has no such node."""
        count, nowhere = self._nodes(source), simt.full(nodes.shape, -1, jnp.int32)
        rows = (self.row * count + nodes) * self.shape.heads + self.head
        return jnp.where((nodes >= 0) & (nodes < count), rows, nowhere)

    def buffers(self, like: Tokens | Updates, count: int) -> tuple[Buffer, ...]:
        """The shared memory in which to stage up to `count` nodes."""
        shapes = ((min(count, TILE), columns.size) for columns in self._staged_columns(like))
        return type(like)(*(plgpu.SMEM(shape, jnp.float32) for shape in shapes))

    def stage(self, into: Sequence[Ref], sources: Sequence[tuple[Tokens | Updates, Array]]) -> None:
        """Copies `TILE` nodes to shared memory. Each has a row in one of the `sources` at most."""
        loaded = [
            functools.reduce(
                jnp.add, (load_rows(each[field], rows, span) for each, rows in sources)
            )
            for field, span in enumerate(self._staged_columns(sources[0][0]))
        ]
        for ref, values in zip(into, loaded, strict=True):
            store_rows(ref, simt.iota(TILE), Columns(0, ref.shape[1]), values)

    def _staged_columns(self, source: Tokens | Updates) -> list[Columns]:
        return [
            self.span if name in ("values", "corrections") else Columns(0, ref.shape[1])
            for name, ref in source._asdict().items()
        ]

    def _nodes(self, source: Tokens | Updates) -> int:
        return source.keys.shape[0] // (self.shape.batch * self.shape.heads)

    @property
    def _parts(self) -> list[Columns]:
        size = self.shape.key_dim
        return [Columns(start, min(TILE, size - start)) for start in range(0, size, TILE)]

    def _starts(self) -> Iterator[Array]:
        """For each tile, where its value columns begin in `matrices`, or -1 past the last."""
        *_, keys, size = self.shape
        for columns in self.columns:
            (member, column), nowhere = divide(columns, size), simt.full((TILE,), -1, jnp.int32)
            yield jnp.where(columns < self.shape.values, member * keys * size + column, nowhere)

    def _vector(self, staged: Ref, index: Array) -> list[Array]:
        """The parts of a staged key or query, repeated for each value column."""
        rows = simt.full((TILE,), index, jnp.int32)
        return [load_rows(staged, rows, part) for part in self._parts]

    def _own(self, staged: Ref, index: Array) -> list[Array]:
        """Each value column's entry of a staged node."""
        first = index * self.span.size - self.span.start
        return [simt.gather(staged, first + columns) for columns in self.columns]

    def _of_heads(self, staged: Ref, index: Array) -> list[Array]:
        """For each value column, its value head's entry of a staged node."""
        members = (divide(columns, self.shape.value_dim)[0] for columns in self.columns)
        group = self.shape.group
        return [simt.gather(staged, index * group + member, member < group) for member in members]

    def _decayed(self, state: State, log_decays: Ref, index: Array) -> State:
        decays = (exp2(each * LOG2_E) for each in self._of_heads(log_decays, index))
        pairs = zip(state, decays, strict=True)
        return [[part * along(decay, part) for part in tile] for tile, decay in pairs]


def _walk(
    count: Array,
    stage: Callable[[Array], None],
    step: Callable[[Array, Array, State], State],
    state: State,
) -> State:
    """Runs `step(staged index, place, state)` for `count` places, after `stage` for each `TILE`."""

    def run_chunk(chunk: Array, state: State) -> State:
        first = chunk * TILE
        simt.sync()
        stage(first + simt.iota(TILE))
        simt.sync()
        stop = jnp.minimum(count - first, TILE)
        return lax.fori_loop(0, stop, lambda index, state: step(index, first + index, state), state)

    return lax.fori_loop(0, divide(count + TILE - 1, TILE)[0], run_chunk, state)


def _dot(tile: Sequence[Array], vector: Sequence[Array]) -> Array:
    total = fma(tile[0], vector[0], 0)
    for part, entries in zip(tile[1:], vector[1:], strict=True):
        total = fma(part, entries, total)
    return total.sum(axis=1)


def _corrected(state: State, key: Sequence[Array], corrections: Sequence[Array]) -> State:
    return [
        [fma(entries, along(each, part), part) for part, entries in zip(tile, key, strict=True)]
        for tile, each in zip(state, corrections, strict=True)
    ]


def _tiles(shape: DeltaShape) -> int:
    """A block's tiles of columns. Two share the reading of keys, but make half as many blocks."""
    enough = (
        shape.batch > 1 if interpreting.value else _blocks(shape, 2) >= target().multiprocessors
    )
    return 2 if enough else 1


def _blocks(shape: DeltaShape, tiles: int) -> int:
    return shape.batch * shape.heads * -(-shape.values // (tiles * TILE))


def _by_head(matrices: Array) -> Array:
    return matrices.reshape(matrices.shape[0] * matrices.shape[1], -1)
