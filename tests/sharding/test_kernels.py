"""A split batch keeps the kernels."""

import functools
import sys
import types

import chex
import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec import ops
from jaxspec.ops.logits import xla
from pallas_kernels.support import OLDEST_JAX, interpreting
from tests.sharding.layouts import Layout, traffic

KEY = jax.random.key(5)
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(16, 2, 136)).astype(np.float32)
DRAFTS = RNG.integers(136, size=(16, 1), dtype=np.int32)
PARAMS = js.SamplingParams(RNG.uniform(0.5, 1.5, 16), top_p=0.9)


def every_operation(key, logits, drafts, params, vocab_axis=None, backend="pallas"):
    return (
        js.sample(key, logits[:, 0], params, position=3, backend=backend),
        js.sorted_candidates(logits, params, 4, backend=backend),
        js.accept_drafts(key, logits, drafts, logits[:, 1:], params, backend=backend),
        jax.vmap(lambda x: js.top_k(x, 3, backend=backend), 1, 1)(logits),
    ), ()


@pytest.fixture
def launches(monkeypatch, kernels_supported):
    """Puts the twins in the kernels' place, and lists the rows that each was last traced for.

    The interpreter needs callbacks, which code made during partitioning cannot have.
    """
    rows = {}

    def launch(name, first, *arrays, **options):
        rows[name] = first.shape
        # `custom_partitioning` refuses constants, which the twins have, unless a `jit` holds them.
        return jax.jit(functools.partial(getattr(xla, name), **options))(first, *arrays)

    fake = types.SimpleNamespace(**{name: functools.partial(launch, name) for name in xla.__all__})
    monkeypatch.setitem(sys.modules, "jaxspec.ops.logits.pallas", fake)
    monkeypatch.setattr(ops.logits, "pallas", fake, raising=False)
    with interpreting(True):
        yield rows
    jax.clear_caches()


@pytest.mark.sharding
def test_each_device_launches_on_its_own_rows(launches):
    layout, arguments = Layout("explicit", 8, 1), (KEY, LOGITS, DRAFTS, PARAMS)
    compiled = layout.compile(every_operation, *arguments)
    assert launches == {
        "draw": (2,),
        "select_sorted": (2, 2),
        "verify_chain": (2, 2),
        "find_cutoff": (2, 2),
    }
    assert traffic(compiled) == []
    (drawn, best, _, masked), _ = jax.device_get(compiled(*layout.place(arguments)))
    wanted = js.sample(KEY, LOGITS[:, 0], PARAMS, position=3, backend="xla")
    np.testing.assert_array_equal(drawn.tokens, wanted.tokens)
    ranking = np.argsort(-LOGITS)
    np.testing.assert_array_equal(best.tokens, ranking[..., :4])
    np.testing.assert_array_equal(np.argsort(-masked)[..., :3], ranking[..., :3])
    assert np.isfinite(masked).sum() == 16 * 2 * 3


@pytest.mark.sharding
def test_a_vocabulary_that_the_compiler_splits_goes_to_the_twins(launches, monkeypatch):
    def draw(logits, backend):
        return js.sample(KEY, logits, PARAMS, backend=backend).tokens

    layout, logits = Layout("auto", 2, 4), RNG.normal(size=(16, 1200)).astype(np.float32)
    with pytest.raises(Exception, match=r"backend='pallas' cannot run: .* split along 'model'"):
        layout.compile(functools.partial(draw, backend="pallas"), logits)

    def as_on_a_gpu(*operands, default, **by_platform):
        return by_platform.get("cuda", default)(*operands)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_a_gpu)
    launches.clear()
    with interpreting(False):
        compiled = layout.compile(functools.partial(draw, backend="auto"), logits)
    assert launches == {"draw": (16,)}  # Traced for its shapes, and then replaced.
    assert traffic(compiled)[-1] == 8 * 4  # A number for each proposal of a row.
    np.testing.assert_array_equal(compiled(layout.place(logits)), draw(logits, "xla"))


@pytest.mark.sharding
@pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="the kernels need a newer JAX")
@pytest.mark.usefixtures("kernels_supported")
def test_under_shard_map_the_kernels_lower_for_cuda():
    rows = jax.P("data")
    mapped = jax.shard_map(
        js.sample, mesh=Layout("manual", 8, 1).mesh, in_specs=rows, out_specs=rows
    )
    traced = jax.jit(mapped).trace(js.request_keys(KEY, 16), LOGITS[:, 0])
    launches = [
        line
        for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        if "@mosaic_gpu" in line
    ]
    jax.clear_caches()
    assert launches
    assert all("tensor<2x136xf32>" in line for line in launches)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_on_a_mesh_of_the_gpus_at_hand(kind, monkeypatch):
    # One device alone would otherwise skip the route of a mesh.
    monkeypatch.setattr("jaxspec.ops.logits.dispatch.is_partitioned", lambda _: kind != "manual")
    layout = Layout(kind, np.gcd(16, jax.device_count()).item(), 1)
    key = js.request_keys(KEY, 16) if kind == "manual" else KEY
    step = functools.partial(every_operation, backend="auto")
    compiled = layout.compile(step, key, LOGITS, DRAFTS, PARAMS)
    results = compiled(*layout.place((key, LOGITS, DRAFTS, PARAMS)))
    monkeypatch.undo()
    jax.clear_caches()
    assert "mosaic_gpu" in compiled.as_text()
    assert traffic(compiled) == []
    chex.assert_trees_all_equal(*jax.device_get((results, step(KEY, LOGITS, DRAFTS, PARAMS))))
