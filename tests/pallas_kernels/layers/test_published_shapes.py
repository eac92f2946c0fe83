"""Every published size of every family fits the kernels' shared memory, and lowers."""

import itertools
import random

import jax
import pytest

from pallas_kernels.support import H100, assuming
from tests.gpus import GPUS, kernels_in
from tests.published_shapes import EXPERTS, SHAPES, traced_round

pytestmark = pytest.mark.kernels

NODES = 1, 2, 5, 8, 17, 64  # A row's: the root alone, or with a chain or a tree of drafts.
# The counts at which a product's choice of tiles changes in kind.
ROWS = 1, 8, 9, 16, 17, 32, 33, *range(64, 513, 64), 1024, 2560, 4096, 512 * 17, 512 * 64

# The most shared memory, and the least.
large_and_small = pytest.mark.parametrize("gpu", [H100, GPUS["12.0"]], ids=["227 KB", "99 KB"])


@large_and_small
def test_every_product_fits_a_block_and_has_a_step_on_its_way(gpu):
    from pallas_kernels.layers.linear.tiling import choose_persistent, choose_tiling
    from pallas_kernels.layers.matrix.panels import fits

    unusual = itertools.product((13, 21_900, 30_000), (8, 576, 4096, 6144, 8200))
    products = {each for shape in SHAPES.values() for each in shape.products()} | {*unusual}
    cases = [
        (product, rows, parts)
        for index, product in enumerate(sorted(products))
        for rows in {*ROWS, *range(1 + index % 64, 513, 64)}  # Between them, every count to 512.
        for parts in (1, 2)
    ]
    with assuming(gpu):
        for (outputs, size), rows, parts in cases:
            for normed in (False, True) if rows <= 16 else (False,):
                tiling = choose_tiling(rows, outputs, size, parts=parts, normed=normed)
                assert tiling.stages > 2 or tiling.stages * tiling.depth >= size
                assert fits(tiling.memory(size)), (rows, outputs, size)
            if persistent := choose_persistent(rows, outputs, size, parts=parts):
                assert persistent.stages > 2
                assert fits(persistent.memory())


@large_and_small
@pytest.mark.parametrize(("bits", "rank"), [(16, 64), (16, 192), (8, 16), (4, 0)])
def test_products_with_adapters_or_narrow_weights_fit_a_block(gpu, bits, rank):
    from pallas_kernels.layers.linear.tiling import choose_streamed, choose_tiling
    from pallas_kernels.layers.linear.transposed import turning_memory
    from pallas_kernels.layers.matrix.panels import fits

    products = sorted({each for shape in SHAPES.values() for each in shape.products()})
    with assuming(gpu):
        for (outputs, size), rows in itertools.product(products, (1, 16, 40, 128, 1024)):
            options = {"parts": 1 + outputs // 1024 % 2, "bits": bits}
            tiling = choose_tiling(rows, outputs, size, normed=True, rank=rank, **options)
            assert tiling.stages > 2 or tiling.stages * tiling.depth >= size + rank
            assert fits(tiling.memory(size)), (rows, outputs, size)
            assert fits([turning_memory(tiling.warpgroups, tiling.rows)])
            streamed = choose_streamed(rows, outputs, size, normed=True, **options)
            assert bool(streamed) == (bits == 8 and gpu is H100)
            assert not streamed or fits(streamed.streamed_memory(size))


@large_and_small
def test_every_grouped_product_fits_a_block(gpu):
    from pallas_kernels.layers.linear.tiling import choose_grouped_tiling
    from pallas_kernels.layers.matrix.panels import fits

    with assuming(gpu):
        for (name, experts), rows in itertools.product(EXPERTS.items(), {*ROWS, *range(1, 64)}):
            counts, width = (rows, experts.num_chosen, experts.num_experts), SHAPES[name].width
            for outputs, size, parts in ((experts.width, width, 2), (width, experts.width, 1)):
                tiling = choose_grouped_tiling(*counts, outputs, size, parts=parts)
                assert tiling.stages > 2 or tiling.stages * tiling.depth >= size
                assert fits(tiling.memory(size)), (name, rows)


@large_and_small
def test_attention_fits_a_block(gpu):
    from pallas_kernels.layers.attention.division import choose_division, divide_rows
    from pallas_kernels.layers.attention.heads import HeadShape
    from pallas_kernels.layers.matrix.panels import fits

    assert all(gpu.attention_sizes(size)[1] >= 16 for size in (256, 512))
    heads = {(s.kv_heads, s.heads // s.kv_heads, s.head_dim) for s in SHAPES.values()}
    with assuming(gpu):
        for (count, group, size), nodes in itertools.product(heads, (*NODES, 10, 256, 2048)):
            shape = HeadShape(nodes, count, group, size)
            batches = range(1, 513) if gpu is H100 else (*range(1, 33), *range(33, 513, 31))
            for batch in batches:
                assert fits(choose_division(batch, shape).memory(shape))
                in_warps = batch % 16 == 8
                if nodes == 1 and (bundled := divide_rows(batch, shape, True, in_warps)):
                    assert fits(bundled.memory(shape))


def seeded_sample(count):
    rng = random.Random(0)
    names = rng.sample(sorted(SHAPES), count)
    return [(name, round(512 ** rng.random()), rng.choice(NODES[:-1])) for name in names]


@pytest.mark.parametrize(
    ("name", "batch", "nodes"),
    [("Qwen3-4B", 1, 10), ("Gemma-3-4B", 12, 1), ("Gemma-4-31B, global", 2, 5), *seeded_sample(4)],
)
def test_a_layer_lowers(name, batch, nodes):
    with assuming(H100):
        traced = traced_round(SHAPES[name].config(qk_norm=True), batch, nodes)
        assert "jaxspec_linear" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("rows", "size"), [(10, 2560), (16, 3072), (8, 4096)])
def test_a_launch_takes_only_the_memory_that_its_tiling_counts(rows, size):
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    from jaxspec.ops.layers.linear import linear
    from jaxspec.ops.layers.parts import Normalisation
    from pallas_kernels.layers.linear.tiling import choose_tiling

    def product(inputs, weight, scale):
        return linear(inputs, weight, norm=Normalisation(scale))

    shapes = [jax.ShapeDtypeStruct(s, "bfloat16") for s in [(rows, size), (6144, size), (size,)]]
    with assuming(H100):
        memory = choose_tiling(rows, 6144, size, parts=1, normed=True).memory(size)
        with artificial_shared_memory_limit(sum(2 * 64 * each.shape[0] for each in memory)):
            assert kernels_in(product, *shapes) == {"linear"}
