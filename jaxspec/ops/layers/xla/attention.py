"""Attention in plain JAX: any device, dtype and window, and differentiable."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxspec.core.jax_utils.rows import select
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.int8_heads import Int8Heads, round_to_int8, widen_heads
from jaxspec.ops.layers.operands import Attended, AttentionInputs, HeadSettings, Nodes, WindowRule
from jaxspec.ops.layers.parts import Rotation
from jaxspec.ops.layers.xla.attention_products import key_products, weighted_values
from jaxspec.ops.layers.xla.cache import read_pages

# A longer cache is read in chunks, and only as far as it is filled. On an accelerator each turn of
# that loop waits for the host, so there a chunk must be large to be worth it.
_CPU_CHUNK = 256
_ACCELERATOR_CHUNK = 4096
# An accelerator copies pages to read them, so with many rows their chunks are smaller.
_LEAST_PAGED_CHUNK, _SLOTS_PER_TURN = 128, 2**15
# The most chunks of one row in a turn. Joining them in a loop would cost a GPU 50 µs a turn.
_ROW_CHUNKS_PER_TURN = 4

_Cut = Callable[[Array, int], Array]


class _Softmax(NamedTuple):
    """Attention to some of the keys, in a form that more keys can join. `[B, H, R, ...]`."""

    peak: Array
    total: Array
    weighted: Array

    def join(self, other: "_Softmax") -> "_Softmax":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        total = a * self.total + b * other.total
        return _Softmax(peak, total, a * self.weighted + b * other.weighted)


class _Queries(NamedTuple):
    query: Array
    sink_query: Array | None
    positions: Array
    window: WindowRule | None
    settings: HeadSettings

    def of_rows(self, rows: Array | slice) -> "_Queries":
        query, sink_query, positions = jax.tree.map(lambda leaf: leaf[rows], self[:3])
        return self._replace(query=query, sink_query=sink_query, positions=positions)

    def attend(
        self,
        keys: Array,
        values: Array,
        visible: Array,
        positions: Array | None,
        sinks: int,
        *,
        fuse: bool,
    ) -> _Softmax:
        """Attention to keys `[B, H, K, D]` at `positions`. Only the first `sinks` may be sinks.

        Args:
            fuse: Whether the keys and values are still to be gathered, cut or widened.
        """
        window = self.window
        scores = self._score(self.query, keys, fuse)
        if window and positions is not None:
            visible &= window.reaches(self.positions[..., None], positions[:, None])
            if window.sinks and self.sink_query is not None:
                is_sink = positions[:, None, None, :sinks] < window.sinks
                to_sinks = self._score(self.sink_query, keys[:, :, :sinks], fuse)
                first = jnp.where(is_sink, to_sinks, scores[..., :sinks])
                scores = scores.at[..., :sinks].set(first)
        scores = masked(scores, visible, self.query.shape[1])
        peak = scores.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
        peak = jax.lax.stop_gradient(peak)
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        return _Softmax(peak, total, weighted_values(weights, values, fuse=fuse))

    def _score(self, query: Array, keys: Array, fuse: bool) -> Array:
        return scaled(key_products(group(query, keys.shape[1]), keys, fuse=fuse), self.settings)


def attend(
    operands: AttentionInputs, settings: HeadSettings, *, window: WindowRule | None
) -> Attended:
    *_, pending, keys, values, lengths, block, pages = operands
    query, sink_query, key, value = prepare(operands, settings)
    own = Nodes(key, value, block.positions if window else None)
    queries = _Queries(query, sink_query, block.positions, window, settings)
    chunk = _CPU_CHUNK if on_cpu() else _ACCELERATOR_CHUNK

    def to_cache(cut: _Cut, slots: Array, unseen: Array) -> _Softmax:
        filled = (unseen & (slots < lengths[:, None]))[:, None]
        positions = window.position(slots, lengths[:, None]) if window else None
        sinks = window.sinks if window else 0
        parts = jax.tree.map(lambda leaf: cut(leaf, 2), (keys, values))
        fuse = len(slots) < keys.shape[2] or isinstance(keys, Int8Heads)
        return queries.attend(
            widen_heads(parts[0]), widen_heads(parts[1]), filled, positions, sinks, fuse=fuse
        )

    def to_nodes(nodes: Nodes, visible: Array) -> _Softmax:
        count = nodes.keys.shape[1]
        return queries.attend(*by_head(nodes), visible, nodes.positions, count, fuse=False)

    def to_pending(cut: _Cut, _: Array, unseen: Array) -> _Softmax:
        nodes = jax.tree.map(lambda leaf: cut(leaf, 1), pending)
        return to_nodes(nodes, cut(block.mask, 2) & unseen)

    num_pending = 0 if pending is None else pending.keys.shape[1]
    if num_pending > chunk:  # As in beam search, where every new token is pending.
        seen = to_nodes(own, block.mask[..., num_pending:])
        in_use = jnp.max(block.mask[..., :num_pending] * jnp.arange(1, num_pending + 1))
        seen = _join_chunks(seen, to_pending, num_pending, in_use, chunk, differentiable=True)
    elif pending is None:
        seen = to_nodes(own, block.mask)
    else:
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), pending, own)
        seen = to_nodes(joined, block.mask)
    if pages is None:
        seen = _join_chunks(seen, to_cache, keys.shape[2], lengths.max(), chunk)
    else:
        if not on_cpu():
            chunk = min(max(_SLOTS_PER_TURN // len(lengths), _LEAST_PAGED_CHUNK), chunk)
        seen = _join_pages(seen, queries, operands, own, chunk)
    if settings.sink_logits is not None:
        logits = sink_scores(settings.sink_logits, key.shape[2], query.shape[1])
        peak = jax.lax.stop_gradient(jnp.maximum(logits, seen.peak))
        seen = seen.join(_Softmax(peak, jnp.exp(logits - peak), jnp.zeros((), jnp.float32)))
    output = seen.weighted / jnp.where(seen.total == 0, 1, seen.total)  # 0: a node sees nothing.
    return Attended(ungroup(output, query.shape[1]).astype(query.dtype), key, value)


def _whole_or_chunk(size: int, chunk: int) -> int:
    """How much to read at once. In a short row, slicing and looping cost more than they save."""
    return size if 2 * size <= 3 * chunk else chunk


def _join_chunks(
    seen: _Softmax,
    attend: Callable[..., _Softmax],
    size: int,
    in_use: Array,
    chunk: int,
    *,
    differentiable: bool = False,
) -> _Softmax:
    """Adds `attend(cut, slots, unseen)` for each chunk of `size` slots that has any in use."""
    chunk = _whole_or_chunk(size, chunk)

    def add(index: Array | int, seen: _Softmax) -> _Softmax:
        start = jnp.minimum(index * chunk, size - chunk)  # The last chunk may overlap.
        slots = start + jnp.arange(chunk)

        def cut(array: Array, axis: int) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, start, chunk, axis)

        return seen.join(attend(cut, slots, slots >= index * chunk))

    def add_if_in_use(index: Array, seen: _Softmax) -> _Softmax:
        return jax.lax.cond(index * chunk < in_use, add, lambda _, seen: seen, index, seen)

    if differentiable:  # `jax.grad` needs a fixed number of turns.
        return jax.lax.fori_loop(0, -(-size // chunk), add_if_in_use, seen)
    if size > chunk:
        return jax.lax.fori_loop(0, -(-jnp.minimum(in_use, size) // chunk), add, seen)
    return add(0, seen) if size else seen


def _join_pages(
    seen: _Softmax, queries: _Queries, operands: AttentionInputs, own: Nodes, chunk: int
) -> _Softmax:
    """Adds the pages that each row sees, about `chunk` slots at a time."""
    pages, window, lengths = operands.pages, queries.window, operands.lengths[:, None]
    assert pages is not None
    size, most, sinks = pages.size, pages.table.shape[1], window.sinks if window else 0
    sink_pages, skipped = -(-sinks // size), jnp.zeros_like(lengths)
    if window:  # Each row skips the pages between its sinks and its window.
        recent = window.size - sinks
        skipped = jnp.maximum((lengths - recent + 1) // size - sink_pages, 0)
        most = min(most, sink_pages + -(-recent // size) + 1)
    count = _whole_or_chunk(most, -(-chunk // size))
    lengths = jnp.minimum(lengths, pages.table.shape[1] * size)

    def to_chunks(rows: Array | slice, chunks: Array) -> _Softmax:
        places = chunks[:, None] * count + jnp.arange(count)
        places += jnp.where(places < sink_pages, 0, skipped[rows])
        positions = (places[..., None] * size + jnp.arange(size)).reshape(len(places), -1)
        filled = (positions < lengths[rows])[:, None]
        if on_cpu():  # XLA would otherwise compute the mask again inside the fused product.
            filled = jax.lax.optimization_barrier(filled)
        row_pages = replace(pages, table=pages.table[rows])
        keys = read_pages(operands.keys, row_pages, places, own.keys)
        values = read_pages(operands.values, row_pages, places, own.values)
        # What another request left past a row's end may be NaN, which no weight of 0 would hide.
        values = jnp.where(filled[..., None], values, 0)
        return queries.of_rows(rows).attend(keys, values, filled, positions, sinks, fuse=True)

    if count == most:
        return seen.join(to_chunks(slice(None), jnp.zeros(len(lengths), int)))
    starts = jnp.arange(0, most, count)[:, None] * size
    return _join_needed(seen, to_chunks, starts < (lengths - skipped * size).T)


def _join_needed(
    seen: _Softmax, attend: Callable[[Array, Array], _Softmax], needed: Bool[Array, "C B"]
) -> _Softmax:
    """Adds `attend(rows, chunks)` for the chunks that each row needs.

    The chunks form a queue: every row's first, then every row's second, and so on. Each turn takes
    up to `B` from it, so a long row uses the room that short ones leave. A row joins its own chunks
    in order, so the other rows change none of its sums.
    """
    # The padding lets a turn look past the last chunk.
    batch, needed = needed.shape[1], jnp.pad(needed, ((0, _ROW_CHUNKS_PER_TURN), (0, 0)))
    queue = jnp.stack(jnp.nonzero(needed, size=needed.size))
    queued_so_far = jnp.cumsum(needed).reshape(needed.shape)
    ranks = jnp.where(needed, queued_so_far - 1, -1)  # Where each chunk stands in the queue.

    def run_turn(carry: tuple[Array, _Softmax]) -> tuple[Array, _Softmax]:
        start, seen = carry
        chunks, rows = jax.lax.dynamic_slice_in_dim(queue, start, batch, axis=1)
        parts = attend(rows, chunks)
        for index in jax.lax.dynamic_slice_in_dim(ranks, chunks[0], _ROW_CHUNKS_PER_TURN) - start:
            part = _Softmax(*(leaf[index] for leaf in parts))
            seen = select((index >= 0) & (index < batch), seen.join(part), seen)
        # Any chunks past a row's limit were not joined, so the next turn begins with them.
        end = jnp.minimum(start + batch, queued_so_far[chunks[0] + _ROW_CHUNKS_PER_TURN - 1, -1])
        return end, seen

    first = jnp.zeros((), queued_so_far.dtype), seen
    return jax.lax.while_loop(lambda carry: carry[0] < queued_so_far[-1, -1], run_turn, first)[1]


def prepare(
    operands: AttentionInputs, settings: HeadSettings
) -> tuple[Array, Array | None, Array, Array]:
    """The query, the query against sink tokens, the key and the value, normalised and rotated."""
    groups, rotation, for_sinks = operands[:3]
    batch, count, heads, parts, head_dim = groups.shape
    query = groups[..., :-2, :].reshape(batch, count, heads * (parts - 2), head_dim)
    key, value = groups[..., -2, :], groups[..., -1, :]
    if settings.query_norm is not None:
        query = settings.query_norm.apply(query)
    if settings.key_norm is not None:
        key = settings.key_norm.apply(key)
    sink_query = for_sinks.apply(query) if isinstance(for_sinks, Rotation) else for_sinks
    if rotation is not None:
        query, key = rotation.apply(query), rotation.apply(key)
    key, value = key.astype(operands.keys.dtype), value.astype(operands.values.dtype)
    if settings.int8:
        key, value = round_to_int8(key), round_to_int8(value)
    return query, sink_query, key, value


def group(query: Array, num_kv_heads: int) -> Array:
    """`[B, N, heads, D]` as `[B, num_kv_heads, R, D]`, with `R` running over heads, then nodes."""
    return query.swapaxes(1, 2).reshape(len(query), num_kv_heads, -1, query.shape[-1])


def by_head(nodes: Nodes) -> tuple[Array, Array]:
    """Keys and values `[B, H, N, D]`."""
    keys, values = nodes.keys.swapaxes(1, 2), nodes.values.swapaxes(1, 2)
    # 0 * NaN is NaN, so a bad value's damage moves to its key, where the mask can stop it.
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def ungroup(rows: Array, num_nodes: int) -> Array:
    """Undoes `group`."""
    return rows.reshape(len(rows), -1, num_nodes, rows.shape[-1]).swapaxes(1, 2)


def scaled(products: Array, settings: HeadSettings) -> Array:
    """The scores for products of queries and keys."""
    scores, cap = products * settings.scale, settings.logit_cap
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def masked(scores: Array, visible: Array, num_nodes: int) -> Array:
    """`[B, H, R, K]`, with -inf where `visible`, `[B, #N, K]`, hides a key from a node."""
    by_node = scores.reshape(*scores.shape[:2], -1, num_nodes, scores.shape[-1])
    return jnp.where(visible[:, None, None], by_node, -jnp.inf).reshape(scores.shape)


def sink_scores(logits: Array, num_kv_heads: int, num_nodes: int) -> Array:
    """`[H, R, 1]`, from one for each head."""
    return jnp.repeat(logits.astype(jnp.float32), num_nodes).reshape(num_kv_heads, -1, 1)
