"""Attention to a cache in pages has the bits of attention to a plain one."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.models.caches.window import Window
from jaxspec.ops.layers.operands import Pages
from pallas_kernels.support import H100, assuming
from tests.gpus import kernels_in
from tests.pallas_kernels.layers.attention_cases import (
    as_rows,
    assert_close,
    attend,
    in_packed_pages,
    in_pages,
    in_ring,
    make_case,
    reference,
)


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
    wanted = attend(in_ring(case, window), backend)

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
