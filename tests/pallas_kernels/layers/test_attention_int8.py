"""Attention to an int8 cache is attention to the numbers that the cache stands for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.ops.layers.int8_heads import quantize_heads, widen_heads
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
