"""The layer in one launch: one token after another, with the state in registers.

That order is the same for a prompt, a draft and a training pass, so a position has the same bits
however it was reached. A block prepares a chunk of tokens in shared memory, runs the delta rule
over them, and then normalises and gates their outputs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.launch import Place, divide, launch_in_layer
from pallas_kernels.layers.attention.paths import visible_columns
from pallas_kernels.layers.delta_net.state import (
    ByColumn,
    load_key,
    load_scalar,
    load_state,
    load_values,
    recall,
    store_state,
    store_values,
    updated,
)
from pallas_kernels.layers.delta_net.tokens import (
    DeltaShape,
    Head,
    Stage,
    Tokens,
    Weights,
    exp,
    finish,
    only,
    prepare,
    stage_convolution,
)
from pallas_kernels.layers.matrix.rounding import fma
from pallas_kernels.layers.matrix.rows import Columns, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import WARPS

_CHUNK = 16


class Updates(NamedTuple):
    """What each node did to the state. Here and below: arrays, or inside a kernel their refs."""

    keys: Ref  # By key head.
    corrections: Ref  # By value head.
    log_decays: Ref


class Branches(NamedTuple):
    """Where a tree's nodes leave the path before them."""

    ancestors: Ref  # `[B, N, P + N]`: their columns in the mask, in order, and then -1.
    restarts: Ref  # `[B, N]`: their number, or -1 for the child of the node before.
    pending: Ref  # `[B, N]`: how many of them are among the first `P`.

    @classmethod
    def of(cls, mask: Array) -> "Branches":
        _, nodes, columns = mask.shape
        above = mask & np.tri(nodes, columns, columns - nodes - 1, dtype=bool)
        paths = above | np.eye(nodes, columns, columns - nodes, dtype=bool)
        goes_on = (above == jnp.pad(paths, ((0, 0), (1, 0), (0, 0)))[:, :-1]).all(axis=2)
        restarts = jnp.where(goes_on, -1, above.sum(axis=2, dtype=jnp.int32))
        pending = above[..., : columns - nodes].sum(axis=2, dtype=jnp.int32)
        return cls(visible_columns(above), restarts, pending)


class Operands(NamedTuple):
    """All but the state.

    Attributes:
        branches: None for one chain a row.
        pending: The updates of a tree's pending nodes.
        backlog: Updates, and how many of them each row's state takes and stores before its nodes.
        counts: How many nodes of each chain run. The state after them is stored, no updates are
            returned, and the other nodes' outputs are 0.
    """

    tokens: Tokens
    weights: Weights
    branches: Branches | None
    pending: Updates | None
    backlog: tuple[Updates, Ref] | None
    counts: Ref | None


Results = tuple[Ref, Updates | None]


def run(matrices: Array, operands: Operands) -> tuple[Results, Array | None]:
    """The nodes' outputs and updates; and the state, if the operands have it written, in place."""
    shape, projected = DeltaShape(*matrices.shape), operands.tokens.projected
    by_value_head = len(projected) * shape.group
    outputs = jax.ShapeDtypeStruct((by_value_head, shape.value_dim), projected.dtype)
    sizes = (len(projected), shape.key_dim), outputs.shape, (by_value_head, 1)
    updates = Updates(*(jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes))
    shapes = outputs, updates if operands.counts is None else None

    def body(place: Place, refs: tuple[Ref, Operands], results: Results) -> None:
        _run_head(place, Head.of(place, shape), refs[0].at[place.row], refs[1], results)

    launch = functools.partial(launch_in_layer, name="delta_net", rows=shape.value_heads)
    if operands.backlog is None and operands.counts is None:
        return launch(body, (_by_head(matrices), operands), shapes), None

    def in_place(refs: tuple[Ref, Results]) -> None:
        def with_state(place: Place, operands: Operands, results: Results) -> None:
            body(place, (refs[0], operands), results)

        results = launch(with_state, operands, shapes)
        for ref, result in zip(*map(jax.tree.leaves, (refs[1], results)), strict=True):
            ref[...] = result

    # `run_state` returns only its refs. The zeros are never made.
    blanks = jax.tree.map(jnp.zeros_like, shapes)
    matrices, results = pl.run_state(in_place)((_by_head(matrices), blanks))
    return results, matrices.reshape(shape)


def absorb(matrices: Array, updates: Updates, counts: Array) -> Array:
    """The state after each row's first `counts` updates, in place. Idle rows are not read."""
    shape = DeltaShape(*matrices.shape)

    def in_place(matrices: Ref) -> None:
        def body(place: Place, backlog: tuple[Updates, Ref], _: tuple[()]) -> None:
            head, matrix = Head.of(place, shape), matrices.at[place.row]

            @pl.when(backlog[1][head.row] > 0)
            def _catch_up() -> None:
                _caught_up(head, matrix, *backlog)

        launch_in_layer(body, (updates, counts), (), name="absorb", rows=shape.value_heads)

    return pl.run_state(in_place)(_by_head(matrices)).reshape(shape)


def _run_head(place: Place, head: Head, matrix: Ref, refs: Operands, results: Results) -> None:
    (tokens, weights, branches, _, backlog, counts), (outputs, updates) = refs, results
    size, values = head.count(tokens.projected), Columns(0, head.shape.value_dim)
    count = jnp.int32(size) if counts is None else jnp.clip(counts[head.row], 0, size)
    chunk = min(max(pl.next_power_of_2(size), WARPS), _CHUNK)

    def before(stage: Stage, nodes: Array, wanted: Array) -> None:
        keys, log_decays = prepare(head, tokens, weights, stage, nodes)
        if updates is not None:  # Every value head writes its key head's keys, and reads its own.
            rows = (
                only(wanted, head.key_row(nodes, size)),
                only(wanted, head.value_row(nodes, size)),
            )
            store_rows(updates.keys, rows[0], Columns(0, head.shape.key_dim), keys)
            store_rows(updates.log_decays, rows[1], Columns(0, 1), log_decays)

    def step(stage: Stage, node: Array, state: ByColumn) -> ByColumn:
        if branches is not None and updates is not None:
            restart = functools.partial(_state_before, head, matrix, refs, updates, node)
            state = simt.cond(branches.restarts[head.row, node] >= 0, restart, lambda: state)
        slot = stage.slot(node)
        key, decay = load_key(stage.keys, slot), exp(load_scalar(stage.log_decays, slot))
        strength, wanted = load_scalar(stage.strengths, slot), load_values(stage.values, slot)
        pairs = zip(recall(state, key), wanted, strict=True)
        corrections = [strength * fma(recalled, -decay, value) for recalled, value in pairs]
        state = updated(state, decay, key, corrections)
        store_values(stage.values, slot, recall(state, load_key(stage.queries, slot)))
        if updates is not None:
            store_values(updates.corrections, head.value_row(node, size), corrections)
        return state

    def after(stage: Stage, nodes: Array, wanted: Array) -> None:
        gated = finish(weights.norm, stage, nodes, outputs.dtype)
        store_rows(outputs, only(wanted, head.value_row(nodes, size)), values, gated)

    def blank(nodes: Array, wanted: Array) -> None:
        zeros = simt.full((WARPS, values.width(WARPS)), 0, jnp.float32)
        store_rows(outputs, only(wanted, head.value_row(nodes, size)), values, zeros)

    def work(stage: Stage) -> None:
        def run_chunk(index: Array, state: ByColumn) -> ByColumn:
            span = index * chunk, jnp.minimum((index + 1) * chunk, count)
            _a_warp_each(functools.partial(before, stage), *span)
            simt.sync()
            state = lax.fori_loop(*span, functools.partial(step, stage), state)
            simt.sync()
            _a_warp_each(functools.partial(after, stage), *span)
            return state

        state = load_state(matrix) if backlog is None else _caught_up(head, matrix, *backlog)
        stage_convolution(head, weights, stage)
        simt.sync()
        state = lax.fori_loop(0, divide(count + chunk - 1, chunk)[0], run_chunk, state)
        if counts is not None:
            store_state(matrix, state)

    buffers = Stage.buffers(head.shape, chunk, weights.convolution.shape[1])
    pl.when(count > 0)(lambda: place.with_shared(work, buffers))
    if counts is not None:
        _a_warp_each(blank, count, jnp.int32(size))


def _a_warp_each(work: Callable[[Array, Array], None], start: Array, stop: Array) -> None:
    """Calls `work` with a node for each warp, and with which of them come before `stop`."""

    @pl.loop(0, divide(stop - start + WARPS - 1, WARPS)[0])
    def _turn(turn: Array) -> None:
        nodes = start + turn * WARPS + simt.iota(WARPS)
        work(nodes, nodes < stop)


def _caught_up(head: Head, matrix: Ref, updates: Updates, counts: Ref) -> ByColumn:
    """The state after its row's first updates, which is also stored."""
    count = jnp.minimum(counts[head.row], head.count(updates.keys))
    state = lax.fori_loop(0, count, functools.partial(_replay, head, updates), load_state(matrix))
    pl.when(count > 0)(lambda: store_state(matrix, state))
    return state


def _state_before(head: Head, matrix: Ref, refs: Operands, own: Updates, node: Array) -> ByColumn:
    """Starts from the committed state again, and replays the updates of a node's ancestors."""
    assert refs.branches is not None
    path, count, pending = (ref.at[head.row, node] for ref in refs.branches)

    def replay(
        updates: Updates, first: int, start: Array, stop: Array, state: ByColumn
    ) -> ByColumn:
        def step(place: Array, state: ByColumn) -> ByColumn:
            return _replay(head, updates, path[place] - first, state)

        return lax.fori_loop(start, stop, step, state)

    state, first = load_state(matrix), 0
    if refs.pending is not None:
        state = replay(refs.pending, 0, jnp.int32(0), pending[...], state)
        first = head.count(refs.pending.keys)
    return replay(own, first, pending[...], count[...], state)


def _replay(head: Head, updates: Updates, node: Array, state: ByColumn) -> ByColumn:
    size = head.count(updates.keys)
    key, row = load_key(updates.keys, head.key_row(node, size)), head.value_row(node, size)
    decay = exp(load_scalar(updates.log_decays, row))
    return updated(state, decay, key, load_values(updates.corrections, row))


def _by_head(matrices: Array) -> Array:
    return matrices.reshape(-1, *matrices.shape[3:])
