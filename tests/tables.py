"""A model and a drafter that are tables: quick to compile, and but for pages, all public names."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from jaxspec.ops.layers.xla.cache import read_pages

VOCAB = 5
CHECKSUMS = 7


def static(default):
    return field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TableModel:
    """Its logits are `table[checksum, last token]`.

    The checksum covers every token and its position, so a wrong mask, position or commit shows.
    """

    table: Any
    vocab_size: int = static(VOCAB)
    context_length: int | None = static(None)
    eos: tuple[int, ...] = static(())

    def init_cache(self, batch_size, capacity):
        return jnp.zeros(batch_size, jnp.int32)

    def forward(self, cache, block, pending=None, *, layers=()):
        own = (block.positions + 1) * (block.tokens + 1)
        terms = own if pending is None else jnp.concatenate([pending, own], axis=1)
        checksum = cache[:, None] + jnp.sum(block.mask * terms[:, None], axis=-1)
        hidden = self.table[checksum % CHECKSUMS, block.tokens]
        return js.ModelOutput(hidden, own, tuple(hidden + layer for layer in layers))

    def commit(self, cache, pending, nodes, count):
        chosen = jnp.take_along_axis(pending, nodes, axis=1)
        return cache + jnp.sum(chosen * (jnp.arange(nodes.shape[1]) < count[:, None]), axis=1)

    def embed(self, tokens):
        return jax.nn.one_hot(tokens, self.vocab_size)

    def head(self, hidden):
        return hidden

    def logits_after(self, tokens):
        """The same function on the host, in float64."""
        checksum = sum((index + 1) * (token + 1) for index, token in enumerate(tokens))
        row = np.asarray(self.table)[checksum % CHECKSUMS, tokens[-1]]
        return row[: self.vocab_size].astype(np.float64)


def by_row(layer):
    """What `tree_attention` sees of a layer that may be in pages."""
    if layer.pages is None:
        return layer
    places = jax.lax.broadcasted_iota(jnp.int32, layer.pages.table.shape, 1)
    keys, values = (read_pages(pool, layer.pages, places) for pool in (layer.keys, layer.values))
    filled = (jnp.arange(keys.shape[2]) < layer.lengths[:, None])[:, None, :, None]
    return js.LayerCache(jnp.where(filled, keys, 0), jnp.where(filled, values, 0), layer.lengths)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyedModel(TableModel):
    """The same function, with the terms of the checksum in a `KVCache` of two heads."""

    supports_pages = True

    def init_cache(self, batch_size, capacity):
        return js.KVCache.empty(batch_size, capacity, num_layers=1, num_kv_heads=2, head_dim=1)

    def forward(self, cache, block, pending=None, *, layers=()):
        layer = by_row(cache.layer(0))
        filled = jnp.arange(layer.keys.shape[2]) < layer.lengths[:, None]
        # As in attention, the values past the end get a weight of 0.
        terms = filled * (layer.keys[:, 0, :, 0] + layer.values[:, 1, :, 0])
        output = super().forward(terms.sum(axis=1, dtype=jnp.int32), block, None, layers=layers)
        # The stamp makes a cache that other weights wrote useless, and NaN logits poison it.
        stamp = self.table[0, 0, 0]
        stale = (filled * jnp.abs(layer.keys[:, 1, :, 0] - stamp) + 0 * terms).sum(axis=1)
        own = output.pending + 0 * output.hidden[..., 0]
        keys = jnp.stack([3 * own, jnp.full_like(own, stamp)], axis=-1)[..., None]
        values = jnp.stack([own, -2 * own], axis=-1)[..., None]
        hidden = jnp.where(stale[:, None, None] == 0, output.hidden, jnp.nan)
        return js.ModelOutput(hidden, [js.PendingKV(keys, values)], output.layers)

    def commit(self, cache, pending, nodes, count):
        return cache.commit(pending, nodes, count)


def table_model(logits, **fields):
    """A model with constant logits `[V]`, or logits for each last token, `[V, V]`."""
    width = np.shape(logits)[-1]
    table = np.broadcast_to(np.asarray(logits, np.float32), (CHECKSUMS, width, width))
    return TableModel(jnp.asarray(table), **{"vocab_size": width} | fields)


def random_model(seed, width=VOCAB, **fields):
    return table_model(np.random.default_rng(seed).normal(size=(CHECKSUMS, width, width)), **fields)


def noisy_copy(model, scale, seed=99):
    """A draft that often agrees with `model`."""
    noise = np.random.default_rng(seed).normal(size=model.table.shape)
    return table_model(np.asarray(model.table) + scale * noise)


class StatelessDrafter:
    """The part of the protocol that a drafter with no memory leaves empty."""

    def init(self, target, sequences):
        return ()

    def prefill(self, state, target, seen):
        return state

    def update(self, state, target, tree, seen):
        return state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FixedDrafter(StatelessDrafter):
    """Proposes the same tree in every round."""

    tokens: Any
    parents: Any
    num_nodes: Any
    max_depth: int = static(5)

    @staticmethod
    def of(drafts, parents=None, size=12):
        """`parents` are those of the drafts, with the root as 0; by default, a chain."""
        parents = range(len(drafts)) if parents is None else parents
        padded = [np.pad([-1, *row], (0, size - 1 - len(row))) for row in (drafts, parents)]
        return FixedDrafter(*(row.astype(np.int32) for row in padded), np.int32(1 + len(drafts)))

    def propose(self, state, context):
        def rows(array):
            return jnp.broadcast_to(array, context.root.shape + array.shape)

        return js.DraftTree(*map(rows, (self.tokens, self.parents, self.num_nodes)), self.max_depth)


# Every token at depth 1, one of them twice, and a few deeper paths.
BUSHY = FixedDrafter.of([0, 1, 2, 3, 4, 1, 0, 2, 3, 1, 4], [0, 0, 0, 0, 0, 0, 2, 6, 3, 7, 10])
