"""A `Transformer`'s cache: keys for the layers that make them, and states for recurrent ones."""

from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.checks import static_int
from jaxspec.models.caches.delta_state import DeltaState, PendingDelta
from jaxspec.models.caches.kv_cache import (
    HybridCache,
    KVCache,
    LayerCache,
    PendingKV,
    cache_parts,
    with_states,
)
from jaxspec.models.caches.window import Window
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.delta_net import empty_state
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig

Cache: TypeAlias = KVCache | HybridCache
Pending: TypeAlias = PendingKV | PendingDelta | None
"""One layer's entry of `ModelOutput.pending`; None if it shares another's keys."""


def key_owner(config: TransformerConfig, layer: int) -> int:
    """The layer whose part of the cache `layer` reads."""
    mixer = config.mixer(layer)
    owner = mixer.keys_from if isinstance(mixer, AttentionConfig) else None
    return layer if owner is None else owner


def empty_cache(
    config: TransformerConfig, batch_size: int, capacity: int, dtype: DTypeLike
) -> Cache:
    rows = static_int("batch_size", batch_size, 0)
    parts: list[KVCache] = []
    states: list[DeltaState] = []
    for layer, window in enumerate(_binding_windows(config)):
        mixer = config.mixer(layer)
        if isinstance(mixer, DeltaNetConfig):
            states.append(empty_state(mixer, rows, dtype))
        elif mixer.keys_from is None:
            part = KVCache.empty(
                rows,
                capacity,
                num_layers=1,
                num_kv_heads=mixer.num_kv_heads,
                head_dim=mixer.head_dim,
                dtype=dtype,
                window=window.size if window else None,
                sinks=window.sinks if window else 0,
                int8=config.int8_cache,
            )
            parts.append(part)
    attention = KVCache(
        tuple(part.keys[0] for part in parts),
        tuple(part.values[0] for part in parts),
        jnp.zeros(rows, jnp.int32),
        tuple(part.windows[0] for part in parts),
    )
    return with_states(attention, tuple(states))


def _binding_windows(config: TransformerConfig) -> tuple[Window | None, ...]:
    """Each layer's window, or None where no sequence can outgrow it."""
    windows, limit = config.windows, config.context_length
    attending = [w for i, w in enumerate(windows) if isinstance(config.mixer(i), AttentionConfig)]
    if config.context_can_grow and all(window and window.size <= limit for window in attending):
        return windows  # They lift the limit on a sequence's length.
    return tuple(window if window and window.size < limit else None for window in windows)


def layer_caches(config: TransformerConfig, cache: Cache) -> list[LayerCache | DeltaState]:
    """What each layer reads."""
    attention, states = cache_parts(cache)
    keys, recurrent = map(attention.layer, range(len(attention.keys))), iter(states or ())
    parts: list[LayerCache | DeltaState] = []
    for layer in range(config.num_layers):
        if (owner := key_owner(config, layer)) != layer:
            parts.append(parts[owner])
        else:
            parts.append(
                next(recurrent if isinstance(config.mixer(layer), DeltaNetConfig) else keys)
            )
    return parts


def commit(cache: Cache, pending: Sequence[Pending], nodes: Array, count: Array) -> Cache:
    """Appends the pending nodes `nodes[b, :count[b]]` to each row `b`, in that order."""
    keys = [entry for entry in pending if isinstance(entry, PendingKV)]
    if isinstance(cache, KVCache):
        return cache.commit(keys, nodes, count)
    writes = [entry for entry in pending if isinstance(entry, PendingDelta)]
    states = (old.commit(new, nodes, count) for old, new in zip(cache.states, writes, strict=True))
    return HybridCache(cache.attention.commit(keys, nodes, count), tuple(states))
