"""Random inputs for tree attention, in several forms of cache, and a reference in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from jaxspec.ops.layers.operands import PackedPages, Pages


def make_case(lengths, capacity, nodes, *, pending=0, heads=1, group=2, head_dim=64, dtype=None):
    rng, batch, dtype = np.random.default_rng(0), len(lengths), dtype or jnp.bfloat16

    def normal(*shape):
        return rng.standard_normal((batch, *shape, head_dim), np.float32).astype(dtype)

    mask = rng.random((batch, nodes, pending + nodes)) < 0.5
    mask |= np.eye(nodes, pending + nodes, pending, dtype=bool)
    ids = jnp.zeros((batch, nodes), jnp.int32)
    stored = [jnp.asarray(normal(heads, capacity)) for _ in range(2)]
    earlier = [jnp.asarray(normal(pending, heads)) for _ in range(2)]
    return {
        "query": 2 * normal(nodes, heads * group),
        "key": normal(nodes, heads),
        "value": normal(nodes, heads),
        "cache": js.LayerCache(*stored, jnp.array(lengths)),
        "block": js.Block(ids, ids, jnp.asarray(mask)),
        "pending": js.PendingKV(*earlier) if pending else None,
    }


def attend(case, backend, **options):
    return jax.jit(functools.partial(js.tree_attention, backend=backend, **options))(**case)[0]


def reference(case, logit_cap=None):
    query, key, value, cache, block, pending = jax.tree.map(np.asarray, tuple(case.values()))
    if pending is not None:
        key, value = np.hstack([pending.keys, key]), np.hstack([pending.values, value])
    output, group = np.zeros(query.shape), query.shape[2] // key.shape[2]
    for row, head in np.ndindex(len(query), query.shape[2]):
        length = cache.lengths[row]
        keys, values = (
            np.vstack([stored[row, head // group, :length], own[row, :, head // group]])
            for stored, own in ((cache.keys, key), (cache.values, value))
        )
        scores = query[row, :, head].astype(float) @ keys.astype(float).T / query.shape[-1] ** 0.5
        scores = scores if logit_cap is None else logit_cap * np.tanh(scores / logit_cap)
        seen = np.pad(block.mask[row], ((0, 0), (length, 0)), constant_values=True)
        weights = np.exp(scores) * seen
        output[row, :, head] = weights @ values.astype(float) / weights.sum(axis=1, keepdims=True)
    return output


def assert_close(output, wanted):
    """Each head's output on its own, within a few roundings to bfloat16."""
    error = np.linalg.norm(np.asarray(output, float) - wanted, axis=-1)
    assert np.all(error < 2**-7 * np.linalg.norm(wanted, axis=-1))


def in_pages(case, size):
    """The same case with its cache in a shuffled pool, which holds NaN wherever no row reads."""
    cache = case["cache"]
    batch, heads, capacity, head_dim = cache.keys.shape
    table = np.random.default_rng(1).permutation(batch * capacity // size).reshape(batch, -1)
    rows, positions = np.nonzero(np.arange(capacity) < np.asarray(cache.lengths)[:, None])
    pools = np.full((2, 1, heads, batch * capacity, head_dim), np.nan, cache.keys.dtype)
    for pool, stored in zip(pools, map(np.asarray, (cache.keys, cache.values)), strict=True):
        slots = table[rows, positions // size] * size + positions % size
        pool[0, :, slots] = stored[rows, :, positions]
    table[np.arange(0, capacity, size) >= np.asarray(cache.lengths)[:, None]] = -1
    pages = Pages(jnp.asarray(table), size)
    return case | {"cache": js.LayerCache(*map(jnp.asarray, pools), cache.lengths, pages=pages)}


def in_ring(case, window):
    """The same case with only what `window` keeps, in a ring."""
    whole = case["cache"]
    kept = window.position(jnp.arange(window.size), whole.lengths[:, None])[:, None, :, None]
    ring = (jnp.take_along_axis(x, jnp.maximum(kept, 0), 2) for x in (whole.keys, whole.values))
    return case | {"cache": js.LayerCache(*ring, whole.lengths, window)}


def in_groups(prefixes, own_lengths, size, **options):
    """A case in which the rows with one prefix hold the same pages, and the same case without."""
    lengths = [prefix + own for prefix, own in zip(prefixes, own_lengths, strict=True)]
    case = make_case(lengths, max(lengths) + -max(lengths) % size + size, 1, **options)
    keys, values = np.array(case["cache"].keys), np.array(case["cache"].values)
    firsts = [prefixes.index(prefix) for prefix in prefixes]
    for row, (first, prefix) in enumerate(zip(firsts, prefixes, strict=True)):
        for stored in (keys, values):
            stored[row, :, :prefix] = stored[first, :, :prefix]
    case["cache"] = js.LayerCache(jnp.asarray(keys), jnp.asarray(values), case["cache"].lengths)
    paged = in_pages(case, size)
    table = np.array(paged["cache"].pages.table)
    for row, (first, prefix) in enumerate(zip(firsts, prefixes, strict=True)):
        table[row, : prefix // size] = table[first, : prefix // size]
    paged["cache"] = dataclasses.replace(paged["cache"], pages=Pages(jnp.asarray(table), size))
    return paged, case


MANY_PREFIXES = [0, 2000, 1000, 130, 2000, 1000, 2000, 64] * 16
OWN_LENGTHS = np.random.default_rng(0).integers(300, size=128).tolist()
QWEN_HEADS = {"heads": 8, "group": 4, "head_dim": 128}


def as_rows(nodes):
    """A page to each row, last first."""
    return nodes.reshape(-1, 64, *nodes.shape[2:])[::-1]


def in_packed_pages(chunks, window=None):
    """A sequence with one page in the pool, whose next pages are the rows; and the same whole."""
    whole = make_case([64], 64, nodes=64 * chunks, heads=1 if chunks == 2 else 8)
    ids = 64 + jnp.arange(64 * chunks)[None]
    whole["cache"] = dataclasses.replace(whole["cache"], window=window)
    whole["block"] = js.Block(ids, ids, jnp.tri(64 * chunks, dtype=bool)[None])
    packed = {name: as_rows(whole[name]) for name in ("query", "key", "value")}
    mask = jnp.tile(jnp.tri(64, dtype=bool), (chunks, 1, 1))
    table = jnp.tile(jnp.array([0, *range(chunks, 1, -1)]), (chunks, 1))
    rows = {"lengths": 64 * jnp.arange(chunks, 0, -1), "pages": PackedPages(table, 64)}
    packed["cache"] = dataclasses.replace(whole["cache"], **rows)
    packed["block"] = js.Block(as_rows(ids), as_rows(ids), mask)
    return packed, whole
