"""Tree attention in 16 bits, on both backends, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.models.caches.window import Window
from jaxspec.ops.backend import backend_scope
from jaxspec.ops.layers.operands import AttentionInputs, HeadSettings
from jaxspec.ops.layers.parts import Normalisation
from jaxspec.ops.layers.xla.attention import attend as attend_in_xla
from jaxspec.ops.layers.xla.attention_tangent import attention_tangent
from pallas_kernels.support import H100, assuming
from tests.gpus import kernels_in
from tests.pallas_kernels.layers.attention_cases import assert_close, attend, make_case, reference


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
