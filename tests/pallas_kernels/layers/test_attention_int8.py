"""Attention to an int8 cache is attention to the numbers that the cache stands for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.ops.layers.int8_heads import quantize_heads, widen_heads
from pallas_kernels.support import H100, assuming
from tests.gpus import kernels_in
from tests.pallas_kernels.layers.attention_cases import (
    MANY_PREFIXES,
    OWN_LENGTHS,
    QWEN_HEADS,
    attend,
    in_groups,
    in_packed_pages,
    in_pages,
    make_case,
)


def rounded(heads):
    """As an int8 cache would give them back. NumPy divides exactly, as a GPU's XLA does not."""
    scales = np.asarray(quantize_heads(heads).scales)
    return (np.rint(np.float32(heads) / scales) * scales).astype(heads.dtype)


def in_both_forms(case):
    """With an int8 cache, and with the numbers that it stands for."""
    case["pending"] = jax.tree.map(rounded, case.get("pending"))
    stored = {part: quantize_heads(getattr(case["cache"], part)) for part in ("keys", "values")}
    wide = case | {part: rounded(case[part]) for part in ("key", "value")}
    wide["cache"] = dataclasses.replace(
        case["cache"], **{k: widen_heads(x) for k, x in stored.items()}
    )
    case["cache"] = dataclasses.replace(case["cache"], **stored)
    return case, wide


INT8_CASES = {
    "ragged rows": lambda: make_case([0, 70], 128, nodes=2, pending=1),
    "a tree in a cluster": lambda: make_case([5, 700], 704, nodes=9, pending=3, **QWEN_HEADS),
    "parts": lambda: in_groups(MANY_PREFIXES[:8], OWN_LENGTHS[:8], 16, **QWEN_HEADS)[0],
    "a lane to each warp": lambda: in_groups(MANY_PREFIXES[:8], OWN_LENGTHS[:8], 128, **QWEN_HEADS)[
        0
    ],
    "bundles in warps": lambda: in_groups([320, 0, 320, 640] * 32, range(128), 64, **QWEN_HEADS)[0],
    "warps without pages": lambda: make_case([0, 63, 64, 650] * 20, 650, 1, heads=3, group=7),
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
    case, wide = in_both_forms(INT8_CASES[name]())
    output, own = jax.jit(functools.partial(js.tree_attention, backend=backend))(**case)
    np.testing.assert_array_equal(own.keys, wide["key"])
    np.testing.assert_array_equal(own.values, wide["value"])
    np.testing.assert_array_equal(output, attend(wide, backend))
    assert np.isfinite(np.float32(output)).all()


@pytest.mark.gpu
def test_warps_keep_a_nodes_nan_to_its_row_and_head():
    case = make_case([5, 64, 200] * 8, 256, nodes=1, **QWEN_HEADS)
    case["key"][0, 0, 1, 7] = case["value"][1, 0, 2, 9] = np.nan
    output = np.float32(attend(in_both_forms(case)[0], "pallas"))
    damaged = np.isnan(output).reshape(24, 8, -1)
    assert np.argwhere(damaged.any(axis=2)).tolist() == [[0, 1], [1, 2]]


@pytest.mark.kernels
def test_warps_lower_and_need_no_launch_to_join_their_lanes():
    case, wide = in_both_forms(make_case([5] * 8, 64, nodes=1, **QWEN_HEADS))
    with assuming(H100):
        launches = [kernels_in(lambda x: js.tree_attention(**x), x) for x in (case, wide)]
    assert launches == [{"attend"}, {"attend", "join"}]
