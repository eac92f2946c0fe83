"""Runs a `TokenAutomaton` on the device. These functions are written for one stack of one row.

A stack is `[MAX_FRAMES, 2]`: each frame's place and count, from the top down, and then -1s.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.grammar.token_automaton import (
    DEPTH,
    FRAMES,
    LIMIT,
    LIST,
    LIST_SIZE,
    NUM_FRAMES,
    POP,
    ROW,
    STATE_SIZE,
)
from jaxspec.grammar.token_moves import MAX_LISTED

MAX_FRAMES = 128
MAX_NESTING = MAX_FRAMES - 2
"""How many arrays and objects a value may stand in. It has a frame, and so has the whole text."""
MAX_POPS = 5
"""The most values that one token may end. Text that ends more takes several tokens."""

START = np.pad(np.zeros((1, 2), np.int32), ((0, MAX_FRAMES - 1), (0, 0)), constant_values=-1)


class Tables(NamedTuple):
    """A `TokenAutomaton`'s `entries` and `columns`, backwards, so that -1s may pad their front."""

    entries: Array
    columns: Array

    def allowed(self, stack: Int[Array, "D 2"], num_classes: int) -> Bool[Array, " C"]:
        """Whether each of the first `num_classes` classes may come next."""
        columns = self.columns[::-1][:num_classes]
        row, classes, listed = self._state(stack)
        in_row = jnp.where(columns >= 0, self._read(row + columns), 0)
        is_allowed = self._resolved(stack, jnp.concatenate([in_row, listed]))[2]
        classes = jnp.where(classes >= 0, classes, len(columns))
        return is_allowed[: len(columns)].at[classes].set(is_allowed[len(columns) :], mode="drop")

    def after(self, stack: Int[Array, "D 2"], class_: Int[Array, ""]) -> tuple[Array, Array]:
        """The stack after a token of this class, and whether it is allowed, or else skipped."""
        row, classes, listed = self._state(stack)
        own = jnp.where(classes == class_, listed, -1).max()
        move = jnp.where(own >= 0, own, self._read(row + from_the_end(self.columns, class_)))
        move, pops, is_allowed = self._resolved(stack, jnp.where(class_ >= 0, move, 0))

        size, levels = self._read(move + NUM_FRAMES), jnp.arange(MAX_FRAMES)[:, None]
        new = self._read(move + FRAMES + 2 * levels + jnp.arange(2))
        old = _take(
            jnp.pad(stack, ((0, 1), (0, 0)), constant_values=-1), levels[:, 0] - size + 1 + pops
        )
        keeps_count = (levels == size - 1) & (jnp.arange(2) == 1)
        after = jnp.where(levels < size, new + jnp.where(keeps_count, old, 0), old)
        return jnp.where(is_allowed, after, stack), is_allowed

    def _state(self, stack: Array) -> tuple[Array, Array, Array]:
        """The top state's row, the classes that it lists, and their moves. -1s pad the classes."""
        state, index = STATE_SIZE * stack[0, 0], jnp.arange(MAX_LISTED)
        pairs = self._read(state + LIST) + 2 * index
        classes = jnp.where(index < self._read(state + LIST_SIZE), self._read(pairs), -1)
        return self._read(state + ROW), classes, self._read(pairs + 1)

    def _resolved(self, stack: Array, moves: Array) -> tuple[Array, Array, Array]:
        """The moves that follow any pops, the number of those, and whether each is allowed."""
        places, counts = stack[:, 0], stack[:, 1]
        fits = counts[0] <= self._read(moves + LIMIT)
        pop, pops = self._read(moves + POP), jnp.zeros_like(moves)
        moves = jnp.where((moves > 0) & (pop >= 0), ~pop, moves)
        for level in range(1, MAX_POPS + 1):
            pops = jnp.where(moves < 0, level, pops)
            moves = jnp.where(moves < 0, self._read(places[level] + ~moves), moves)
        fits &= _take(counts, pops) <= self._read(moves + LIMIT)
        more = self._read(moves + DEPTH) - pops
        has_room = (more <= 0) | (_take(places, MAX_FRAMES - more) < 0)
        return moves, pops, (moves > 0) & fits & has_room

    def _read(self, addresses: Array) -> Array:
        return from_the_end(self.entries, addresses)


def from_the_end(table: Array, index: Array) -> Array:
    """Reads a table that is stored backwards."""
    return _take(table, len(table) - 1 - index)


def _take(table: Array, index: Array) -> Array:
    return jnp.take(table, index, axis=0, mode="clip")
