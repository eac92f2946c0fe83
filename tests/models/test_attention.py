"""The cache and tree attention, with equal scores: an output is the mean of the values seen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.ops.layers.xla import attention as xla
from tests.models.tiny import extend, reference_logits, tiny_model


def empty(capacity, rows=1, **window):
    return js.KVCache.empty(rows, capacity, num_layers=1, num_kv_heads=1, head_dim=1, **window)


@jax.jit
def attend(cache, values, positions, mask, pending=None):
    values = values[..., None, None].astype(jnp.float32)
    block = js.Block(jnp.zeros_like(positions), positions, mask)
    zeros = jnp.zeros_like(values)
    output, own = js.tree_attention(zeros, zeros, values, cache.layer(0), block, pending)
    return output[..., 0, 0], own


commit = jax.jit(js.KVCache.commit)


def run_chain(cache, values, count):
    """Returns the cache with the first `count` values committed, and every node's output."""
    rows = len(cache.lengths)
    nodes = np.tile(np.arange(len(values)), (rows, 1))
    positions = np.asarray(cache.lengths)[:, None] + nodes
    causal = nodes[:, :, None] >= nodes[:, None]
    means, own = attend(cache, np.tile(values, (rows, 1)), positions, causal)
    return commit(cache, [own], nodes, np.broadcast_to(count, rows)), np.asarray(means)


def test_a_window_of_three_is_the_query_and_two_before_it():
    cache, prefill = run_chain(empty(16, window=3), np.arange(6), 4)
    cache, verification = run_chain(cache, np.arange(4, 10), 1)
    _, decode = run_chain(cache, np.array([5]), 1)
    assert [prefill[0, 5], verification[0, 1], decode[0, 0]] == pytest.approx([4.0] * 3)


def test_rejected_drafts_leave_a_wrapped_ring_as_it_was():
    cache, _ = run_chain(empty(16, window=4), np.arange(6), 6)
    after, means = run_chain(cache, np.array([6, 70, 80, 90, 0, 0]), 0)
    np.testing.assert_array_equal(after.values[0], cache.values[0])
    _, again = run_chain(after, np.arange(6, 12), 0)
    assert means[0, 0] == again[0, 0] == np.mean([3, 4, 5, 6])


def test_sinks_stay_while_a_chunk_longer_than_the_ring_wraps_it():
    cache, means = run_chain(empty(32, window=6, sinks=2), np.arange(12), 10)
    assert means[0, 9] == pytest.approx(np.mean([0, 1, 6, 7, 8, 9]))
    assert np.ravel(cache.values[0]).tolist() == [0, 1, 6, 7, 8, 9]
    cache, means = run_chain(cache, np.arange(10, 22), 11)
    assert means[0, 0] == pytest.approx(np.mean([0, 1, 7, 8, 9, 10]))
    assert np.ravel(cache.values[0]).tolist() == [0, 1, 18, 19, 20, 17]


def test_a_query_meets_the_sinks_at_its_rank_in_the_window():
    model = tiny_model(num_layers=1)
    windowed, tokens = model.with_window(6, sinks=2), np.array([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3]])
    cache, _ = extend(windowed, windowed.init_cache(1, 16), tokens[:, :5], 5)
    _, logits = extend(windowed, cache, tokens[:, 5:], 5)
    fresh = reference_logits(model, tokens[0, [0, 1, 6, 7, 8, 9]])
    np.testing.assert_allclose(logits[0, -1], fresh[-1], atol=1e-5)


def test_a_tree_is_compacted_and_its_nodes_see_only_their_ancestors():
    mask = np.eye(5, dtype=bool)
    for node, parent in enumerate([0, 0, 1, 2], start=1):
        mask[node] |= mask[parent]
    values = np.array([[10, np.nan, 12, np.inf, 14]])
    means, own = attend(empty(4), values, np.array([[0, 1, 1, 2, 2]]), mask[None])
    np.testing.assert_allclose(means[0], [10, np.nan, 11, np.nan, 12])
    cache = commit(empty(4), [own], np.array([[0, 2, 4, -1]]), np.array([3]))
    assert np.ravel(cache.values[0]).tolist() == [10, 12, 14, 0]
    cache = commit(cache, [own], np.array([[2, 4, 0, -1]]), np.array([3]))
    assert np.ravel(cache.values[0]).tolist() == [10, 12, 14, 12]  # The overflow is dropped.


@pytest.mark.parametrize("window", [{}, {"window": 9, "sinks": 5}])
def test_a_long_cache_and_many_pending_nodes_are_read_in_chunks(window, monkeypatch):
    for name in ("_CPU_CHUNK", "_ACCELERATOR_CHUNK"):
        monkeypatch.setattr(xla, name, 4)
    rng = np.random.default_rng(0)
    query, sink_query, keys, values = rng.normal(size=(4, 2, 21, 1, 1)).astype(np.float32)
    lengths, shown = np.array([14, 3]), [1, 4, 5]
    positions = lengths[:, None] + np.array([0, 0, 1, 1, 1, 2, 3])
    mask = np.tile(np.isin(np.arange(7), [*shown, 6]), (2, 1, 1))

    @jax.jit
    def run(query, sink_query, keys, values, positions):
        history = js.PendingKV(keys[:, :14], values[:, :14])
        nodes = jnp.tile(jnp.arange(14), (2, 1))
        cache = empty(14, 2, **window).commit([history], nodes, jnp.asarray(lengths))
        pending = js.PendingKV(
            keys[:, 14:20], values[:, 14:20], positions[:, :6] if window else None
        )
        block = js.Block(positions[:, 6:], positions[:, 6:], jnp.asarray(mask))
        last = (part[:, 20:] for part in (query, keys, values))
        return js.tree_attention(
            *last, cache.layer(0), block, pending, sink_query=sink_query[:, 20:]
        )

    output, _ = run(query, sink_query, keys, values, positions)
    for row, length in enumerate(lengths):
        seen = [*range(length), *(14 + node for node in shown), 20]
        queries = np.full(len(seen), query[row, 20, 0, 0])
        if window:
            seen = seen if len(seen) <= 9 else seen[:5] + seen[-4:]
            queries = np.where(np.arange(len(seen)) < 5, sink_query[row, 20, 0, 0], queries[0])
        wanted = np.average(
            values[row, seen, 0, 0], weights=np.exp(queries * keys[row, seen, 0, 0])
        )
        assert output[row].item() == pytest.approx(wanted, abs=1e-5)


def test_wrong_shapes_are_named():
    cache, fits = empty(4).layer(0), jnp.zeros((1, 1, 1, 1))
    block = js.Block(jnp.zeros((1, 1), int), jnp.zeros((1, 1), int), jnp.ones((1, 1, 1), bool))
    with pytest.raises(ValueError, match=r"key must have shape .* \(1, 1, 1, 1\); got \(1, 1, 1\)"):
        js.tree_attention(fits, fits[0], fits, cache, block)
    with pytest.raises(ValueError, match="query must have shape"):
        js.tree_attention(fits[0], fits, fits, cache, block)
    with pytest.raises(ValueError, match=r"block\.mask must have a column for each pending node"):
        js.tree_attention(fits, fits, fits, cache, block, js.PendingKV(fits, fits))
    with pytest.raises(ValueError, match="pending must have one entry a layer, 1; got 0"):
        empty(4).commit([], block.tokens, block.tokens[0])
