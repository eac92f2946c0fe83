"""Runs a `TokenAutomaton` on the device.

A stack has `MAX_FRAMES` rows: the frames from the top down, and then -1s. A frame is its place, its
count, and a bit mask of the keys that it has read.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.jax_utils.mesh import vary_alike
from jaxspec.core.jax_utils.modes import scan
from jaxspec.grammar.token_automaton import KEY_WORDS
from jaxspec.grammar.token_moves import MAX_LISTED
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.logits.automaton import WalkResult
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

MAX_FRAMES = 128
MAX_NESTING = MAX_FRAMES - 2
"""How many arrays and objects a value may stand in. It has a frame, and so has the whole text."""

START = np.full((MAX_FRAMES, KEYS + KEY_WORDS), -1, np.int32)
START[0] = 0


def walk_in_xla(
    tables: tuple[Array, ...],
    stack: Int[Array, "B D F"],
    tokens: Int[Array, "B N K"],
    *,
    result: WalkResult,
    num_classes: int,
) -> Array:
    """The twin of the kernel `walk`. It reads each path of `tokens`, and skips banned ones."""

    def of_path(tables: tuple[Array, ...], stack: Array, tokens: Array) -> Array:
        automaton, (forced, classes) = Tables(*tables[:2]), tables[2:]

        def step(stack: Array, token: Array) -> tuple[Array, Array]:
            class_ = jnp.where(token >= 0, _take(classes, token).astype(jnp.int32), -1)
            return automaton.after(stack, class_)

        def read(stack: Array, token: Array) -> tuple[Array, Array]:
            if result != "amended":
                return step(stack, token)[0], token
            # Both are read side by side, so that neither waits for the other.
            both = jnp.stack([token, _from_the_end(forced, stack[0, PLACE])])
            stacks, is_allowed = jax.vmap(step, (None, 0))(stack, both)
            takes_forced = ~is_allowed[0] & (both[1] >= 0)
            return jnp.where(takes_forced, *stacks[::-1]), jnp.where(takes_forced, *both[::-1])

        if len(tokens):
            # Unrolling saves a GPU launches, and only costs a CPU time to compile.
            stack, tokens = scan(read, stack, tokens, 1 if on_cpu() else 8)
        if result == "allowed":
            return automaton.allowed(stack, num_classes)
        return stack if result == "stack" else tokens

    return jax.vmap(jax.vmap(of_path, (None, None, 0)))(*vary_alike((tables, stack, tokens)))


class Tables(NamedTuple):
    """One row's `entries` and `columns`, backwards, so that -1s may pad their front."""

    entries: Array
    columns: Array

    def allowed(self, stack: Int[Array, "D F"], num_classes: int) -> Bool[Array, " C"]:
        """Whether each of the first `num_classes` classes may come next."""
        columns = self.columns[::-1][:num_classes]
        row, classes, listed = self._state(stack)
        in_row = jnp.where(columns >= 0, self._read(row + columns), 0)
        is_allowed = self._resolved(stack, jnp.concatenate([in_row, listed]), GUARD + 1)[2]
        classes = jnp.where(classes >= 0, classes, len(columns))
        return is_allowed[: len(columns)].at[classes].set(is_allowed[len(columns) :], mode="drop")

    def after(self, stack: Int[Array, "D F"], class_: Int[Array, ""]) -> tuple[Array, Array]:
        """The stack after a token of this class, and whether it is allowed, or else skipped."""
        row, classes, listed = self._state(stack)
        own = jnp.where(classes == class_, listed, -1).max()
        move = jnp.where(own >= 0, own, self._read(row + _from_the_end(self.columns, class_)))
        move = jnp.where(class_ >= 0, move, 0)
        record, pops, is_allowed = self._resolved(stack, move, FRAMES + 2 * len(stack))

        size, levels = record[NUM_FRAMES], jnp.arange(len(stack))[:, None]
        sources = levels - size + 1 + pops
        old = jnp.where(sources < len(stack), _take(stack, sources[:, 0]), -1)
        places, counts = record[FRAMES:].reshape(-1, 2).T[..., None]
        keys = jnp.where(~counts >> 5 == jnp.arange(KEY_WORDS)[None], 1 << (~counts & 31), 0)
        new = jnp.hstack([places, jnp.maximum(counts, 0), keys])
        new += jnp.where((levels == size - 1) & (jnp.arange(KEYS + KEY_WORDS)[None] > 0), old, 0)
        return jnp.where(is_allowed, jnp.where(levels < size, new, old), stack), is_allowed

    def _state(self, stack: Array) -> tuple[Array, Array, Array]:
        """The top state's row, the classes that it lists, and their moves. -1s pad the classes."""
        state = self._record(STATE_SIZE * stack[0, PLACE], STATE_SIZE)
        classes, moves = self._record(state[LIST], 2 * MAX_LISTED).reshape(-1, 2).T
        return state[ROW], jnp.where(jnp.arange(MAX_LISTED) < state[LIST_SIZE], classes, -1), moves

    def _resolved(self, stack: Array, moves: Array, size: int) -> tuple[Array, Array, Array]:
        """After any pops: `size` fields of each move, the number of pops, and whether it fits."""
        first, count, pops = self._record(moves, POP + 1), stack[0, COUNT], jnp.zeros_like(moves)
        fits = count <= first[LIMIT]
        moves = jnp.where((moves > 0) & (first[POP] >= 0), ~first[POP], moves)
        for level in range(1, MAX_POPS + 1):
            pops, count = (
                jnp.where(moves < 0, level, pops),
                jnp.where(moves < 0, stack[level, COUNT], count),
            )
            moves = jnp.where(moves < 0, self._read(stack[level, PLACE] + ~moves), moves)
        last = self._record(moves, size)
        has_room = (stack[:, PLACE] >= 0).sum() - pops + last[DEPTH] <= len(stack)
        new_keys = self._record(last[GUARD], KEY_WORDS) & ~_take(stack[:, KEYS:], pops).T
        fits &= (last[GUARD] == 0) | new_keys.any(axis=0)
        return last, pops, (moves > 0) & fits & (count <= last[LIMIT]) & has_room

    def _record(self, addresses: Array, size: int) -> Array:
        """`[size, ...]`: the entries from each of the `addresses` on, read in one gather."""
        return self._read(jnp.arange(size).reshape(-1, *[1] * addresses.ndim) + addresses)

    def _read(self, addresses: Array) -> Array:
        return _from_the_end(self.entries, addresses)


def _from_the_end(table: Array, index: Array) -> Array:
    """Reads a table that is stored backwards."""
    return _take(table, len(table) - 1 - index)


def _take(table: Array, index: Array) -> Array:
    return jnp.take(table, index, axis=0, mode="clip")
