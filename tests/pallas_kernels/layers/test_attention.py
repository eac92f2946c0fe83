"""Tree attention in 16 bits, on both backends, against NumPy in float64."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.model import PaddedBlock
from jaxspec.models.caches.window import Window
from jaxspec.ops.backend import backend_scope
from jaxspec.ops.layers.int8_heads import quantize_heads, widen_heads
from jaxspec.ops.layers.operands import AttentionInputs, HeadSettings, PackedPages, Pages
from jaxspec.ops.layers.parts import Normalisation
from jaxspec.ops.layers.xla.attention import attend as attend_in_xla
from jaxspec.ops.layers.xla.attention_tangent import attention_tangent
from pallas_kernels.support import H100, assuming, interpreting
from tests.gpus import kernels_in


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


@pytest.mark.parametrize(
    "case",
    [
        make_case([0, 65], 128, nodes=3, pending=2),
        make_case([64], 64, nodes=70, group=1, dtype=jnp.float16),
        make_case([66], 128, nodes=2, head_dim=512),
    ],
    ids=["ragged rows", "several tiles of nodes", "values in halves"],
)
def test_attention_matches_the_reference(backend, case):
    assert_close(attend(case, backend), reference(case))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "capacity", "nodes", "options"),
    [
        ([9000], 16_384, 1, {"heads": 8, "group": 4, "head_dim": 128}),
        ([1, 63, 64, 1024] * 10, 1024, 5, {"heads": 8, "group": 4, "head_dim": 128}),
        ([0, 700], 768, 256, {"heads": 5, "group": 3}),
        ([256], 576, 256, {"heads": 15, "group": 1}),  # The assembler once lost its queries.
        ([100] * 9, 128, 256, {"heads": 4, "head_dim": 256}),
        ([0, 600], 700, 9, {"heads": 2, "head_dim": 256}),
        ([0, 600], 700, 40, {"group": 4, "head_dim": 256}),  # Too much for a cluster's memory.
        ([0, 600], 700, 1, {"heads": 2, "group": 4, "head_dim": 512}),
        ([70, 600] * 40, 704, 1, {"heads": 2, "group": 8, "head_dim": 512}),
        ([0, 600], 700, 9, {"group": 16, "head_dim": 512}),
        ([100] * 3, 128, 256, {"heads": 4, "group": 8, "head_dim": 512}),
        ([5, 600], 601, 3, {"heads": 3, "group": 7, "head_dim": 80}),
        ([0, 130], 192, 700, {"heads": 2, "head_dim": 96}),
        ([300] * 300, 320, 1, {"pending": 100, "group": 1}),
    ],
)
def test_the_kernel_matches_at_full_sizes(lengths, capacity, nodes, options):
    case = make_case(lengths, capacity, nodes, **options)
    output = attend(case, "pallas")
    assert_close(output, reference(case))
    np.testing.assert_array_equal(attend(case, "pallas"), output)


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


@pytest.mark.parametrize(
    ("lengths", "capacity", "nodes", "size"),
    [
        ([7, 66], 70, 2, 5),
        pytest.param([1000], 1024, 1, 64, marks=pytest.mark.gpu),
        pytest.param([0, 63, 64, 1024] * 16, 1024, 5, 16, marks=pytest.mark.gpu),
        pytest.param([0, 700] * 40, 768, 256, 256, marks=pytest.mark.gpu),
    ],
)
def test_pages_change_no_bit(backend, lengths, capacity, nodes, size):
    case = make_case(lengths, capacity, nodes)
    output = attend(in_pages(case, size), backend)
    assert_close(output, reference(case))
    if backend == "pallas" or capacity <= 128:  # XLA sums longer rows in other chunks.
        np.testing.assert_array_equal(output, attend(case, backend))


def test_xla_reads_pages_in_chunks_and_never_gathers_the_table():
    case = make_case([0, 129, 300], 2**15, nodes=2)
    paged = in_pages(case, 64)
    call = jax.jit(functools.partial(js.tree_attention, backend="xla")).lower(**paged).compile()
    assert_close(call(**paged)[0], reference(case))
    assert call.memory_analysis().temp_size_in_bytes < paged["cache"].keys.nbytes / 2


@pytest.mark.parametrize(
    ("lengths", "nodes", "window", "size"),
    [
        ([3, 150], 2, 70, 5),
        ([200], 1, 100, 64),
        pytest.param([0, 63, 1024, 1500] * 16, 5, 128, 64, marks=pytest.mark.gpu),
        pytest.param([0, 700, 3000], 256, 1000, 16, marks=pytest.mark.gpu),
    ],
)
def test_a_window_on_pages_gives_a_rings_bits_and_reads_no_page_that_it_has_passed(
    backend, lengths, nodes, window, size
):
    case = make_case(lengths, max(lengths) + -max(lengths) % size, nodes)
    whole, window = case["cache"], Window(window)
    mask = jnp.tile(jnp.tri(nodes, dtype=bool), (len(lengths), 1, 1))
    case["block"] = js.Block(case["block"].tokens, whole.lengths[:, None] + jnp.arange(nodes), mask)
    kept = window.position(jnp.arange(window.size), whole.lengths[:, None])[:, None, :, None]
    ring = (jnp.take_along_axis(x, jnp.maximum(kept, 0), 2) for x in (whole.keys, whole.values))
    wanted = attend(case | {"cache": js.LayerCache(*ring, whole.lengths, window)}, backend)

    paged = in_pages(case, size)["cache"]
    table = paged.pages.table
    passed = jnp.arange(table.shape[1]) < window.passed_pages(whole.lengths[:, None], size)[1]
    assert passed.any()
    # The entries of passed pages lead to a new first page, which is all NaN.
    keys, values = (
        jnp.pad(pool, [(0, 0), (0, 0), (size, 0), (0, 0)], constant_values=jnp.nan)
        for pool in (paged.keys, paged.values)
    )
    pages = Pages(jnp.where(passed, 0, table + 1), size)
    cache = js.LayerCache(keys, values, whole.lengths, window, pages)
    output = attend(case | {"cache": cache}, backend)
    assert_close(output, np.asarray(wanted, float))
    if backend == "pallas":
        np.testing.assert_array_equal(output, wanted)


@pytest.mark.kernels
@pytest.mark.parametrize("size", [16, 64])
def test_a_window_on_pages_lowers(size):
    case = in_pages(make_case([100], 128, nodes=2), size)
    case["cache"] = dataclasses.replace(case["cache"], window=Window(40))
    with assuming(H100):
        assert "attend" in kernels_in(lambda case: js.tree_attention(**case), case)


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


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
@pytest.mark.parametrize(
    ("prefixes", "own_lengths", "size", "options"),
    [
        ([260, 0, 260], [0, 3, 70], 64, {}),
        pytest.param(MANY_PREFIXES, OWN_LENGTHS, 64, QWEN_HEADS, marks=pytest.mark.gpu),
        pytest.param(
            MANY_PREFIXES, OWN_LENGTHS, 16, {"heads": 5, "group": 7}, marks=pytest.mark.gpu
        ),
        pytest.param(MANY_PREFIXES[:8], OWN_LENGTHS[:8], 128, QWEN_HEADS, marks=pytest.mark.gpu),
    ],
)
def test_rows_that_read_a_prefix_together_keep_their_bits(
    backend, prefixes, own_lengths, size, options
):
    paged, case = in_groups(prefixes, own_lengths, size, **options)
    output = attend(paged, backend)
    assert_close(output, reference(case))
    for row in range(len(prefixes))[-8:]:
        alone = jax.tree.map(operator.itemgetter(slice(row, row + 1)), case)
        np.testing.assert_array_equal(output[row], attend(alone, backend)[0])


@pytest.mark.kernels
def test_a_bundle_holds_the_rows_in_use_that_share_most_and_the_longest_comes_first():
    from pallas_kernels.layers.attention.bundles import find_bundles
    from pallas_kernels.layers.attention.tiles import PageTable

    table = [[0, 1, 2, 3], [0, 8, 9, -1], [0, 1, 2, 4], [-1] * 4]
    pages = PageTable(jnp.array(table + [[0, 1, 2, page] for page in (5, 6, 7)]), 64)
    lengths = jnp.array([200, 130, 201, 0, 202, 203, 204])
    bundles = jax.jit(find_bundles, static_argnums=4)(
        lengths, lengths * 0 + 1, lengths < 204, pages, 4
    )
    none = 7
    assert bundles.rows[:4, :3].tolist() == [[0, 2, 4], *([row, none, none] for row in (5, 1, 3))]
    assert bundles.summary[:, 0].tolist() == [3, 1, 1, 1, 0, 0, -1]
    assert bundles.summary[0].tolist() == [3, 3, 201, 203]


@pytest.mark.kernels
@pytest.mark.parametrize("shares", [3, 25])
def test_the_parts_of_a_row_cover_each_of_its_lanes_once(shares):
    from pallas_kernels.layers.attention.bundles import find_bundles
    from pallas_kernels.layers.attention.parts import cut_into_parts

    @jax.jit
    def cut(lengths):
        return cut_into_parts(find_bundles(lengths, lengths * 0 + 1, lengths > 0, None, 1), shares)

    rng = np.random.default_rng(0)
    for _ in range(20):
        lengths = np.int32(4000 * rng.random(12) ** rng.integers(1, 9))
        parts, stored = jax.tree.map(np.array, cut(lengths))
        for row, (first, end) in enumerate(stored):
            ranges = parts.lanes[(parts.rows[:, 0] == row) & (parts.lanes[:, 1] > 0)]
            assert end == (lengths[row] and min(lengths[row] // 64 + 1, 8))
            assert [lane for each in ranges for lane in range(*each)] == list(range(end))
            assert not end or first + 1 == ranges[0, 1]


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
@pytest.mark.parametrize("way", ["parts", "bundles"])
def test_a_row_that_is_not_in_use_is_skipped(backend, way):
    copies = 1 if interpreting.value else {"parts": 32, "bundles": 400}[way]
    case = make_case([300 if way == "parts" else 5, 70] * copies, 320, nodes=1)
    in_use = jnp.array([[True], [False]] * copies)
    given = in_pages(case, 64) if way == "bundles" else case
    output = attend(given | {"block": PaddedBlock(**vars(case["block"]), in_use=in_use)}, backend)
    assert_close(output[::2], reference(case)[::2])
    assert not output[1::2].any()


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


@pytest.mark.parametrize("window", [None, Window(70)], ids=["all", "window"])
@pytest.mark.parametrize("chunks", [2, pytest.param(40, marks=pytest.mark.gpu)])
def test_packed_pages_see_the_rows_before_them_as_a_cache_would_hold_them(backend, chunks, window):
    packed, whole = in_packed_pages(chunks, window)
    output = attend(packed, backend)
    assert_close(
        output, as_rows(np.float64(attend(whole, backend)) if window else reference(whole))
    )
    if backend == "pallas":
        np.testing.assert_array_equal(output, as_rows(attend(whole, backend)))


def rounded(heads):
    """As an int8 cache would give them back. NumPy divides exactly, as a GPU's XLA does not."""
    scales = np.asarray(quantize_heads(heads).scales)
    return (np.rint(np.float32(heads) / scales) * scales).astype(heads.dtype)


INT8_CASES = {
    "ragged rows": lambda: make_case([0, 70], 128, nodes=2, pending=1),
    "a tree in a cluster": lambda: make_case([5, 700], 704, nodes=9, pending=3, **QWEN_HEADS),
    "parts": lambda: in_groups(MANY_PREFIXES[:8], OWN_LENGTHS[:8], 64, **QWEN_HEADS)[0],
    "bundles": lambda: in_groups([320, 0, 320] * 24, list(range(72)), 64, **QWEN_HEADS)[0],
    "packed pages": lambda: in_packed_pages(40)[0],
    "small pages in float16": lambda: in_pages(
        make_case([3, 600] * 20, 608, nodes=1, heads=3, head_dim=80, dtype=jnp.float16), 16
    ),
    "two warpgroups": lambda: make_case([0, 700] * 2, 768, nodes=256, **QWEN_HEADS),
    "values in halves": lambda: make_case([0, 600], 700, nodes=1, heads=2, head_dim=512),
}


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.gpu] * bool(i)) for i, name in enumerate(INT8_CASES)],
)
def test_an_int8_cache_gives_the_bits_of_the_numbers_that_it_stands_for(backend, name):
    case = INT8_CASES[name]()
    case["pending"] = jax.tree.map(rounded, case.get("pending"))
    stored = {part: quantize_heads(getattr(case["cache"], part)) for part in ("keys", "values")}
    wide = case | {part: rounded(case[part]) for part in ("key", "value")}
    wide["cache"] = dataclasses.replace(
        case["cache"], **{k: widen_heads(x) for k, x in stored.items()}
    )
    case["cache"] = dataclasses.replace(case["cache"], **stored)
    output, own = jax.jit(functools.partial(js.tree_attention, backend=backend))(**case)
    np.testing.assert_array_equal(own.keys, wide["key"])
    np.testing.assert_array_equal(own.values, wide["value"])
    np.testing.assert_array_equal(output, attend(wide, backend))
    assert np.isfinite(np.float32(output)).all()


def test_a_logit_cap_bounds_the_scores(backend):
    case = make_case([5], 64, nodes=2)
    assert_close(attend(case, backend, logit_cap=1.5), reference(case, logit_cap=1.5))
    with pytest.raises(ValueError, match="logit_cap must be"):
        attend(case, backend, logit_cap=0)


def test_a_hidden_nan_does_no_harm_and_a_node_that_sees_nothing_gives_zero(backend):
    case = make_case([0], 64, nodes=3, group=1)
    mask = jnp.array([[[1, 0, 0], [1, 1, 0], [0, 0, 0]]], bool)
    case["block"] = js.Block(case["block"].tokens, case["block"].positions, mask)
    case["value"][0, 1] = np.nan
    output = np.asarray(attend(case, backend), float)[0, :, 0]
    np.testing.assert_array_equal(output[0], case["value"][0, 0, 0].astype(float))
    assert np.isnan(output[1]).all()
    assert not output[2].any()


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
def test_the_kernel_has_its_twins_gradient(backend):
    case = make_case([5], 64, nodes=2)

    def gradient(backend):
        total = lambda query: attend(case | {"query": query}, backend).astype(float).sum()  # noqa: E731
        return jax.grad(total)(case["query"])

    wanted = gradient("xla")
    assert np.any(wanted)
    np.testing.assert_array_equal(gradient(backend), wanted)


@pytest.mark.parametrize("window", [None, Window(4)], ids=["all", "window"])
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "cap, sinks and norm"])
def test_a_training_pass_has_the_derivatives_of_the_twin_in_float32(window, extras):
    rng, case = np.random.default_rng(1), make_case([0, 0], 0, nodes=9, heads=2, head_dim=8)
    mask = case["block"].mask.at[0, 3].set(False)  # A node that sees nothing.
    block = js.Block(case["block"].tokens, jnp.arange(18).reshape(2, 9), mask)
    shapes = (2, 9, 2, 4, 8), (8,), (4,)
    at, along = ([jnp.bfloat16(rng.standard_normal(shape)) for shape in shapes] for _ in range(2))

    def inputs(groups, norm, sinks):
        empty = case["cache"].keys.astype(groups.dtype)
        given = (Normalisation(norm), None, 3.0, sinks) if extras else ()
        rows = groups, None, None, None, empty, empty, case["cache"].lengths, block
        return AttentionInputs(*rows), HeadSettings(0.4, *given)

    twin = functools.partial(attend_in_xla, window=window)
    ours = jax.custom_jvp(lambda *x: twin(*x))
    ours.defjvp(lambda x, dx: (y := ours(*x), attention_tangent(x, dx, y, window=window)))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(attend, at, along):
        def loss(*leaves):
            return sum(jnp.sin(jnp.float32(x)).sum() for x in attend(*inputs(*leaves)))

        forward = jax.jvp(lambda *leaves: attend(*inputs(*leaves)), at, along)[1]
        return forward, jax.jvp(jax.grad(loss, (0, 1, 2)), at, along)

    both = derivatives(ours, at, along), derivatives(twin, *jax.tree.map(jnp.float32, (at, along)))
    for got, wanted in zip(*map(jax.tree.leaves, both), strict=True):
        assert np.linalg.norm(np.float32(got) - wanted) <= 0.03 * np.linalg.norm(wanted)


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
def test_the_kernel_names_what_it_lacks(backend):
    with pytest.raises(ValueError, match="or float16 and a head_dim of at most 256"):
        attend(make_case([5], 64, nodes=2, head_dim=264, dtype=np.float32), backend)


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
def test_vmap_gives_each_case_its_own_result(backend):
    case = make_case([5], 64, nodes=2)
    queries = np.stack([case["query"], -case["query"]])
    outputs = jax.vmap(lambda query: attend(case | {"query": query}, backend))(queries)
    for query, output in zip(queries, outputs, strict=True):
        assert_close(output, reference(case | {"query": query}))


@pytest.mark.kernels
def test_a_scope_of_xla_reaches_a_function_that_was_already_traced():
    @jax.jit
    def layer(case, cache):
        output, own = js.tree_attention(**case)
        return output, cache.commit([own], jnp.zeros((1, 1), jnp.int32), jnp.ones(1, jnp.int32))

    cache = js.KVCache.empty(1, 64, num_layers=1, num_kv_heads=1, head_dim=64, dtype=jnp.bfloat16)
    arguments = make_case([5], 64, nodes=2), cache
    with assuming(H100):
        assert kernels_in(layer, *arguments) == {"attend", "append"}
        with backend_scope("xla"):
            assert kernels_in(layer, *arguments) == set()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("batch", "nodes", "head_dim", "blocks_a_multiprocessor"),
    [(1, 9, 128, 2), (64, 24, 128, 2), (4, 256, 256, 1), (1, 32, 256, 1)],
)
def test_the_kernel_lowers_and_its_blocks_fit_side_by_side(
    batch, nodes, head_dim, blocks_a_multiprocessor
):
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    case = make_case([0] * batch, 128, nodes, heads=8, head_dim=head_dim)
    # The driver keeps 1 KiB for each block, beyond what one block alone may have.
    share = (H100.shared_memory + 1024) // blocks_a_multiprocessor - 1024
    with assuming(H100), artificial_shared_memory_limit(share):
        assert kernels_in(lambda case: js.tree_attention(**case), case) >= {"attend"}


@pytest.mark.parametrize(
    "mode",
    [
        jax.disable_jit,
        functools.partial(jax.enable_x64, True),
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ],
    ids=["no jit", "x64", "rank", "dtype"],
)
def test_attention_and_commit_run_under_the_modes_of_jax(backend, mode):
    case = make_case([5], 64, nodes=2)
    layer, path = case["cache"], jnp.array([[1]])
    cache = js.KVCache((layer.keys,), (layer.values,), layer.lengths, (None,))
    with mode():
        output, own = js.tree_attention(**jax.device_put(case), backend=backend)
        after = cache.commit([own], path, jnp.ones(1, jnp.int32), backend=backend)
    assert_close(output, reference(case))
    np.testing.assert_array_equal(after.keys[0][0, :, 5], case["key"][0, 1])
