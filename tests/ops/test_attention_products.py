"""Attention's products in XLA, where they are sums that read a cache in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.ops.layers.operands import Pages
from jaxspec.ops.layers.xla.attention_products import key_products, weighted_values
from jaxspec.ops.layers.xla.cache import read_pages

PRODUCTS = [(key_products, "bhrd,bhkd->bhrk", 48), (weighted_values, "bhrk,bhkd->bhrd", 128)]
each_product = pytest.mark.parametrize(("product", "subscripts", "width"), PRODUCTS)


def operands(queries, width, dtype):
    rng = np.random.default_rng(0)
    shapes = (2, 3, queries, width), (2, 3, 128, 48)
    return [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


@each_product
@pytest.mark.parametrize(("queries", "dtype"), [(1, "float32"), (3, "bfloat16")])
def test_the_sums_are_the_product(product, subscripts, width, queries, dtype):
    rows, entries = operands(queries, width, dtype)
    found = jax.jit(functools.partial(product, fuse=True))(rows, entries)
    wanted = np.einsum(subscripts, np.float64(rows), np.float64(entries))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@each_product
def test_the_sums_have_the_products_gradient(product, subscripts, width):
    def gradient(function):
        loss = jax.grad(lambda both: jnp.sin(function(*both)).sum())
        return jax.jit(loss)(operands(2, width, "float32"))

    found = gradient(functools.partial(product, fuse=True))
    for mine, wanted in zip(
        found, gradient(functools.partial(jnp.einsum, subscripts)), strict=True
    ):
        np.testing.assert_allclose(mine, wanted, atol=2e-3)


@each_product
@pytest.mark.parametrize("queries", [1, 2])
def test_pages_are_read_without_a_copy(product, subscripts, width, queries):
    def on_pages(rows, pool, table):
        return product(rows, read_pages(pool, Pages(table, 64), table), fuse=True)

    rows, entries = operands(queries, width, "float32")
    arguments = rows, entries.reshape(1, 3, 256, 48), np.int32([[0, 1], [1, 0]])
    memory = jax.jit(on_pages).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < entries.nbytes / 2
