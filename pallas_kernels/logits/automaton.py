"""Walks a constraint's automaton along paths of tokens, with a block for each path.

XLA needs a dozen launches for each token. `jaxspec.grammar.token_automaton` describes the tables,
and `jaxspec.grammar.stack` is the twin.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch
from pallas_kernels.logits.automaton_fields import (
    COUNT,
    DEPTH,
    FRAMES,
    GUARD,
    KEYS,
    LIMIT,
    LIST,
    LIST_SIZE,
    MAX_POPS,
    NUM_FRAMES,
    PLACE,
    POP,
    ROW,
    STATE_SIZE,
)

_CLASSES_AT_ONCE = 1024


def walk(
    tables: tuple[Array, Array, Array, Array],
    stack: Array,
    tokens: Array,
    *,
    result: Literal["stack", "amended", "allowed"],
    num_classes: int,
) -> Array:
    """Reads the paths `tokens`, `[B, N, K]`, from each row's `stack`, and skips banned tokens.

    Args:
        tables: Each row's entries, columns, forced tokens and classes.
        result: What to give for each path: the stack after it; the path, with forced tokens in
            place of banned ones; or whether each of `num_classes` classes may follow it.
    """
    (batch, paths, length), (depth, width) = tokens.shape, stack.shape[1:]
    shape = {"stack": (depth, width), "amended": (length,), "allowed": (num_classes,)}[result]

    def body(place: Place, inputs: tuple[simt.Ref, ...], output: simt.Ref) -> None:
        row, _ = divide(place.row, paths)
        *own, stack, tokens = inputs
        entries, columns, forced, classes = (each.at[row] for each in own)
        window = simt.iota(depth * width)

        def class_of(token: Array) -> Array:
            own = simt.gather(classes, jnp.minimum(token, classes.shape[0] - 1), token >= 0, -1)
            return own.astype(jnp.int32)

        def run(frames: simt.Ref) -> None:
            def step(index: Array, top: Array) -> Array:
                machine = _Machine(entries, columns, frames, top, depth, width)
                at = place.row * length + index
                token = simt.gather(tokens, at)
                move, pops = machine.move(class_of(token))
                if result == "amended":
                    other = _from_the_end(forced, machine.field(0, PLACE), move == 0, -1)
                    second = machine.move(class_of(other))
                    move, pops = move + second[0], jnp.where(move > 0, pops, second[1])
                    simt.scatter(output, at, jnp.where(other >= 0, other, token))
                return machine.make(move, pops)

            # The top starts in the middle third, and may move by a whole stack either way.
            top, size = jnp.int32(depth), depth * width
            simt.scatter(frames, size + window, simt.gather(stack, row * size + window))
            simt.scatter(frames, 2 * size + window, -1)
            simt.sync()
            top = lax.fori_loop(0, length, step, top) if length else top
            if result == "stack":
                after = simt.gather(frames, top * width + window)
                simt.scatter(output, place.row * size + window, after)
            if result == "allowed":
                machine = _Machine(entries, columns, frames, top, depth, width)
                machine.write_allowed(output, place.row * num_classes, num_classes)

        simt.with_shared(run, plgpu.SMEM((3 * depth * width,), jnp.int32))

    output = jax.ShapeDtypeStruct((batch, paths, *shape), bool if result == "allowed" else "int32")
    tokens = tokens if length else jnp.zeros(1, jnp.int32)  # An operand cannot be empty.
    return launch(body, (*tables, stack, tokens), output, name="walk", rows=batch * paths)


class _Machine(NamedTuple):
    """A row's tables, and a stack of `depth` frames of `width` fields, from `frames[top]` down."""

    entries: simt.Ref
    columns: simt.Ref
    frames: simt.Ref
    top: Array
    depth: int
    width: int

    def read(self, address: Array, where: Array | bool = True, fill: Array | int = 0) -> Array:
        return _from_the_end(self.entries, address, where, fill)

    def field(self, level: Array | int, field: Array | int) -> Array:
        return simt.gather(self.frames, (self.top + level) * self.width + field)

    def state(self) -> tuple[Array, Array, Array]:
        """The top state's row, the classes that it lists, and their moves. -1s pad the classes."""
        record, index = STATE_SIZE * self.field(0, PLACE), simt.iota(simt.THREADS)
        row, first, size = (self.read(record + each) for each in (ROW, LIST, LIST_SIZE))
        pairs, is_listed = first + 2 * index, index < size
        return row, self.read(pairs, is_listed, -1), self.read(pairs + 1, is_listed)

    def move(self, class_: Array) -> tuple[Array, Array]:
        """`resolved`, for a token of this class, which may be -1."""
        column = _from_the_end(self.columns, class_, class_ >= 0)
        row, classes, moves = self.state()
        in_row = self.read(row + column, class_ >= 0)
        listed = jnp.sum((moves + 1) * (classes == class_).astype(jnp.int32)) - 1
        return self.resolved(jnp.where((listed >= 0) & (class_ >= 0), listed, in_row))

    def resolved(self, moves: Array) -> tuple[Array, Array]:
        """Each move after its pops, or 0 if it is banned; and the number of those pops."""
        limit, pop = self.read(moves + LIMIT, moves > 0), self.read(moves + POP, moves > 0, -1)
        fits, pops = self.field(0, COUNT) <= limit, moves * 0
        moves = jnp.where(pop >= 0, -1 - pop, moves)
        for level in range(1, MAX_POPS + 1):
            pops += (moves < 0).astype(jnp.int32)
            moves = self.read(self.field(level, PLACE) - 1 - moves, moves < 0, moves)
        limit, room, guard = (self.read(moves + x, moves > 0) for x in (LIMIT, DEPTH, GUARD))
        free = self.depth + pops - room  # This frame must be unused.
        fits &= (free >= self.depth) | (self.field(jnp.clip(free, 0, self.depth - 1), PLACE) < 0)
        fits &= (moves > 0) & (self.field(pops, COUNT) <= limit)
        new, masks = guard * 0, [self.read(guard + x, guard > 0) for x in range(self.width - KEYS)]
        for word, mask in enumerate(masks):
            new |= mask & (-1 - self.field(pops, KEYS + word))
        fits &= (guard == 0) | (new != 0)
        return moves * fits.astype(jnp.int32), pops

    def make(self, move: Array, pops: Array) -> Array:
        """Makes a resolved move, unless it is 0, and returns the new top."""
        size, index = self.read(move + NUM_FRAMES, move > 0), simt.iota(self.depth * self.width)
        levels, fields = divide(index, self.width)
        is_count = (fields > PLACE).astype(jnp.int32)
        entry = self.read(move + FRAMES + 2 * levels + is_count, levels < size)
        key, zero = -1 - entry, index * 0
        bit = jnp.where(key >> 5 == fields - KEYS, (zero + 1) << (key & 31), zero)
        new = jnp.where(fields < KEYS, jnp.maximum(entry, zero), bit)
        new += jnp.where(levels == size - 1, self.field(pops, fields) * is_count, zero)
        top = jnp.where(move > 0, self.top + pops + 1 - size, self.top)
        simt.sync()
        simt.scatter(self.frames, top * self.width + index, new, levels < size)
        simt.sync()
        return top

    def write_allowed(self, output: simt.Ref, start: Array, count: int) -> None:
        """Writes whether each of the first `count` classes may come next, from `start` on."""
        row, listed, moves = self.state()

        @pl.loop(0, count, step=_CLASSES_AT_ONCE)
        def _in_row(first: Array) -> None:
            classes = first + simt.iota(_CLASSES_AT_ONCE)
            columns = _from_the_end(self.columns, classes, classes < count, -1)
            allowed = self.resolved(self.read(row + columns, columns >= 0))[0] > 0
            simt.scatter(output, start + classes, allowed, classes < count)

        allowed = self.resolved(moves)[0] > 0
        simt.sync()
        simt.scatter(output, start + listed, allowed, (listed >= 0) & (listed < count))


def _from_the_end(
    table: simt.Ref, index: Array, where: Array | bool, fill: Array | int = 0
) -> Array:
    """Reads a table that is stored backwards."""
    return simt.gather(table, table.shape[0] - 1 - index, where, fill)
