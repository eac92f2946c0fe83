"""Attention of a block of tree nodes to the cache, to pending nodes and to one another."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.model import Block
from jaxspec.models.kv_cache import LayerCache, PendingKV
from jaxspec.models.matmul import contract
from jaxspec.models.window import Window
from jaxspec.ops.attention import attend, takes_kernel, with_twin

# A longer cache is read in chunks, and only as far as it is filled. On an accelerator each turn of
# that loop waits for the host, so there a chunk must be large to be worth it.
_CPU_CHUNK = 256
_ACCELERATOR_CHUNK = 4096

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
    window: Window | None
    scale: float

    def attend(
        self, keys: Array, values: Array, visible: Array, positions: Any, sinks: int
    ) -> _Softmax:
        """Attention to keys `[B, H, K, D]` at `positions`. Only the first `sinks` may be sinks."""
        batch, heads, size, _ = keys.shape
        window = self.window
        scores = self._score(self.query, keys)
        if window:
            visible &= window.reaches(self.positions[..., None], positions[:, None])
        if window and window.sinks and self.sink_query is not None:
            is_sink = positions[:, None, None, :sinks] < window.sinks
            to_sinks = self._score(self.sink_query, keys[:, :, :sinks])
            scores = scores.at[..., :sinks].set(jnp.where(is_sink, to_sinks, scores[..., :sinks]))
        by_node = scores.reshape(batch, heads, -1, self.query.shape[1], size)
        scores = jnp.where(visible[:, None, None], by_node, -jnp.inf).reshape(scores.shape)
        peak = scores.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
        peak = jax.lax.stop_gradient(peak)
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        return _Softmax(peak, total, contract("bhrk,bhkd->bhrd", weights, values))

    def _score(self, query: Array, keys: Array) -> Array:
        return contract("bhrd,bhkd->bhrk", _group(query, keys.shape[1]), keys) * self.scale


class _Operands(NamedTuple):
    query: Array
    sink_query: Array | None
    own: PendingKV
    pending: PendingKV | None
    cache: LayerCache
    block: Block

    def nodes(self) -> PendingKV:
        """The pending nodes, then the block's own."""
        if self.pending is None:
            return self.own
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), self.pending, self.own)


def tree_attention(
    query: Array,
    key: Array,
    value: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None = None,
    *,
    scale: float | None = None,
    sink_query: Array | None = None,
    backend: Any = "auto",
) -> tuple[Array, PendingKV]:
    """One layer's attention. It reads the cache and writes nothing.

    Args:
        query: `[B, N, num_heads, head_dim]`, with any rotary encoding applied.
        key: `[B, N, num_kv_heads, head_dim]`, likewise. Each head serves a run of query heads.
        value: The same shape as `key`.
        cache: `KVCache.layer(index)`.
        block: The nodes' positions and mask.
        pending: This layer's pending nodes, if the mask has columns for any.
        scale: Multiplies the scores; `head_dim ** -0.5` by default.
        sink_query: Stands in for `query` against sink tokens. A rotary model passes the query
            rotated to `minimum(position, window - 1)`, which closes the gap after the sinks.
        backend: `"auto"`, `"xla"` or `"pallas"`. The kernel takes a 16-bit cache without a window,
            with a `head_dim` of 64 or 128, on one device.

    Returns:
        The output, shaped like `query`, and this layer's entry of `ModelOutput.pending`.
    """
    _check_shapes(query, key, value, cache, block, pending)
    window = cache.window
    own = PendingKV(
        key.astype(cache.keys.dtype),
        value.astype(cache.values.dtype),
        block.positions if window else None,
    )
    factor = float(query.shape[-1] ** -0.5 if scale is None else scale)
    run = functools.partial(_attend_in_xla, scale=factor)
    if takes_kernel(backend, query, cache.keys, window is not None):
        run = with_twin(functools.partial(_attend_by_kernel, scale=factor), run, backend)
    return run(_Operands(query, sink_query, own, pending, cache, block)), own


def _attend_by_kernel(operands: _Operands, scale: float) -> Array:
    query, cache, nodes = operands.query, operands.cache, operands.nodes()
    heads = cache.keys.shape[1]
    output = attend(
        _group(query, heads).astype(cache.keys.dtype),
        _by_head(nodes),
        jnp.tile(operands.block.mask, (1, query.shape[2] // heads, 1)),
        (cache.keys, cache.values),
        cache.lengths,
        scale,
    )
    return _ungroup(output, query.shape).astype(query.dtype)


def _attend_in_xla(operands: _Operands, scale: float) -> Array:
    query, sink_query, own, pending, cache, block = operands
    window = cache.window
    queries = _Queries(query, sink_query, block.positions, window, scale)
    chunk = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK

    def to_cache(cut: _Cut, slots: Array, unseen: Array) -> _Softmax:
        lengths = cache.lengths[:, None]
        filled = (unseen & (slots < lengths))[:, None]
        positions = window.position(slots, lengths) if window else None
        sinks = window.sinks if window else 0
        return queries.attend(cut(cache.keys, 2), cut(cache.values, 2), filled, positions, sinks)

    def to_nodes(nodes: PendingKV, visible: Array) -> _Softmax:
        keys, values = _by_head(nodes)
        return queries.attend(keys, values, visible, nodes.positions, keys.shape[2])

    def to_pending(cut: _Cut, _: Array, unseen: Array) -> _Softmax:
        nodes = jax.tree.map(lambda leaf: cut(leaf, 1), pending)
        return to_nodes(nodes, cut(block.mask, 2) & unseen)

    num_pending = 0 if pending is None else pending.keys.shape[1]
    if num_pending > chunk:  # As in beam search, where every new token is pending.
        seen = to_nodes(own, block.mask[..., num_pending:])
        in_use = jnp.max(block.mask[..., :num_pending] * jnp.arange(1, num_pending + 1))
        seen = _join_chunks(seen, to_pending, num_pending, in_use, chunk)
    else:
        seen = to_nodes(operands.nodes(), block.mask)
    seen = _join_chunks(seen, to_cache, cache.keys.shape[2], cache.lengths.max(), chunk)
    output = seen.weighted / jnp.where(seen.total == 0, 1, seen.total)  # 0: a node sees nothing.
    return _ungroup(output, query.shape).astype(query.dtype)


def _join_chunks(
    seen: _Softmax, attend: Callable[..., _Softmax], size: int, in_use: Array, chunk: int
) -> _Softmax:
    """Adds `attend(cut, slots, unseen)` for each chunk of `size` slots that has any in use."""
    chunk = min(chunk, size)

    def add(index: Any, seen: _Softmax) -> _Softmax:
        start = jnp.minimum(index * chunk, size - chunk)  # The last chunk may overlap.
        slots = start + jnp.arange(chunk)

        def cut(array: Array, axis: int) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, start, chunk, axis)

        return seen.join(attend(cut, slots, slots >= index * chunk))

    if size > chunk:
        return jax.lax.fori_loop(0, -(-jnp.minimum(in_use, size) // chunk), add, seen)
    return add(0, seen) if size else seen


def _group(query: Array, num_kv_heads: int) -> Array:
    """`[B, N, heads, D]` as `[B, num_kv_heads, R, D]`, with `R` running over heads, then nodes."""
    return query.swapaxes(1, 2).reshape(len(query), num_kv_heads, -1, query.shape[-1])


def _ungroup(output: Array, shape: tuple[int, ...]) -> Array:
    batch, count, heads, head_dim = shape
    return output.reshape(batch, heads, count, head_dim).swapaxes(1, 2)


def _by_head(nodes: PendingKV) -> tuple[Array, Array]:
    """Keys and values `[B, H, N, D]`."""
    keys, values = nodes.keys.swapaxes(1, 2), nodes.values.swapaxes(1, 2)
    # 0 * NaN is NaN, so a bad value's damage moves to its key, where the mask can stop it.
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def _check_shapes(
    query: Array,
    key: Array,
    value: Array,
    cache: LayerCache,
    block: Block,
    pending: PendingKV | None,
) -> None:
    batch, heads, _, head_dim = cache.keys.shape
    count = block.tokens.shape[1]
    wanted = (batch, count, heads, head_dim)
    for name, array in {"key": key, "value": value}.items():
        if array.shape != wanted:
            raise ValueError(
                f"{name} must have shape [B, N, num_kv_heads, head_dim] = {wanted}; "
                f"got {array.shape}"
            )
    if query.shape[:2] + query.shape[3:] != (batch, count, head_dim) or query.shape[2] % heads:
        raise ValueError(
            f"query must have shape ({batch}, {count}, a multiple of {heads}, {head_dim}); "
            f"got {query.shape}"
        )
    columns = count + (0 if pending is None else pending.keys.shape[1])
    if block.mask.shape[2] != columns:
        raise ValueError(
            f"block.mask must have a column for each pending node and each node, {columns}; "
            f"got {block.mask.shape[2]}"
        )
