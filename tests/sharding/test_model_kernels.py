"""A model's kernels run on each device's share."""

import dataclasses
import functools
import random
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.ops.backend import insisting
from jaxspec.scheduling.placement import cut_by_heads
from pallas_kernels.support import H100, OLDEST_JAX, assuming, interpreting
from tests.gpus import kernels_in
from tests.models.random_weights import random_model, small_config
from tests.published_shapes import SHAPES
from tests.sharding.interpreter import without_callbacks
from tests.sharding.layouts import Layout, split, traffic

interpreted = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="needs a newer JAX")

CONFIG = small_config(48, 24, 4, 32, num_kv_heads=2, head_dim=16, num_layers=1, sink_logits=True)
HYBRID = dataclasses.replace(
    CONFIG,
    mixers=(js.DeltaNetConfig(num_key_heads=2, num_value_heads=2, key_dim=8, value_dim=8),),
    mlps=(js.ExpertsConfig(num_experts=3, num_chosen=2, width=16),),
)
SAMPLED = random.Random(0).choice(
    [name for name, s in SHAPES.items() if s.kv_heads % 2 == 0 and s.head_dim <= 256]
)
TOKENS = np.random.default_rng(0).integers(48, size=(4, 3))


def rollout(model, prompts):
    options = {"max_new_tokens": 2, "capacity": 2, "prompt_capacity": 3, "logprobs": True}
    return js.generate(jax.random.key(0), model, prompts, js.SamplingParams(top_p=0.9), **options)


@functools.cache
def on_one_device(function, config):
    with without_callbacks():
        return jax.device_get(jax.jit(function)(random_model(config), TOKENS))


@pytest.mark.sharding
@interpreted
@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (CONFIG, Layout("explicit", 1, 2)),
        (CONFIG, Layout("auto", 1, 8)),
        (HYBRID, Layout("auto", 2, 2)),
    ],
    ids=["2 devices", "8 devices", "a hybrid on 4"],
)
def test_any_mesh_gives_the_bits_of_one_device(config, layout):
    call, arguments = js.Transformer.__call__, (split(random_model(config), layout), TOKENS)
    with without_callbacks():
        compiled = jax.jit(call).lower(arguments[0], layout.place(TOKENS)).compile()
        assert js.backend_info(model=arguments[0]).bit_exact
    got = compiled(arguments[0], layout.place(TOKENS))
    np.testing.assert_array_equal(got, on_one_device(call, config))
    assert got.sharding.spec[-1] == "model"
    # The embedding's sum has one term that is not 0. Nothing as large as a weight moves.
    assert len(re.findall(r" all-reduce\(", compiled.as_text())) == 1
    assert traffic(compiled)[-1] <= TOKENS.size * 64


@pytest.mark.sharding
@interpreted
def test_a_rollout_on_a_mesh_keeps_its_bits_and_gathers_the_logits_once():
    layout = Layout("auto", 2, 2)
    arguments = split(random_model(CONFIG), layout), layout.place(TOKENS)
    with without_callbacks():
        compiled = jax.jit(rollout).lower(*arguments).compile()
    chex.assert_trees_all_equal(
        jax.device_get(compiled(*arguments)), on_one_device(rollout, CONFIG)
    )
    # A CPU sends bfloat16 as float32. A device has two rows; prefill's embedding has three nodes.
    sent = re.findall(r"f32\[([\d,]*)\]\S* (?:all|collective)-[\w-]+\(", compiled.as_text())
    of_the_layer, embeddings = ["2,1,64", "2,1,24", "2,1,32", "2,1,24"], ["2,1,24", "2,3,24"]
    assert sorted(sent) == sorted([*embeddings, *of_the_layer, "2,1,48"])


def on_pages(model, cache):
    """Two rows that share a full page each add a token, and then attend to it."""
    for tokens in jnp.asarray(TOKENS.T[:2, :2, None]):
        block = js.Block(tokens, cache.lengths[:, None], jnp.ones((2, 1, 1), bool))
        output = model.forward(cache, block)
        cache = model.commit(cache, output.pending, 0 * tokens, jnp.ones(2, int))
    return output.hidden, cache.keys[0]


@pytest.mark.sharding
@interpreted
def test_a_pool_that_is_cut_by_heads_keeps_its_bits_and_stays_where_it_is():
    model, layout, rng = random_model(CONFIG), Layout("auto", 1, 2), np.random.default_rng(0)
    cache = PagedCache.without_pages(model, 64).grown([3])
    cache = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), cache)
    tables, lengths = jnp.array([[1, 0], [1, 2]]), jnp.array([64, 70])
    cache = dataclasses.replace(cache, tables=(tables,), lengths=lengths)
    arguments = split(model, layout), jax.jit(cut_by_heads, static_argnums=1)(cache, layout.mesh)
    with without_callbacks():
        wanted = jax.jit(on_pages)(model, cache)
        compiled = jax.jit(on_pages).lower(*arguments).compile()
    hidden, keys = compiled(*arguments)
    chex.assert_trees_all_equal(*jax.device_get(((hidden, keys), wanted)))
    assert keys.addressable_data(0).shape[1] == 1
    assert traffic(compiled)[-1] < 64 * CONFIG.head_dim


@pytest.mark.sharding
@interpreted
def test_under_shard_map_a_split_batch_has_the_bits_of_one_device():
    model, mesh = random_model(CONFIG), Layout("manual", 2, 1).mesh
    call, rows = js.Transformer.__call__, jax.P("data")
    mapped = jax.shard_map(
        call, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False
    )
    with interpreting(True), insisting():
        wanted = jax.jit(call)(model, TOKENS[:2, :2])
        np.testing.assert_array_equal(jax.jit(mapped)(model, TOKENS[:2, :2]), wanted)


@pytest.mark.gpu
def test_a_batch_split_between_the_gpus_at_hand_has_the_bits_of_one(monkeypatch):
    model, layout = random_model(CONFIG), Layout("auto", np.gcd(4, jax.device_count()).item(), 1)
    wanted = jax.jit(js.Transformer.__call__)(model, TOKENS)
    jax.clear_caches()
    # One device alone would otherwise skip the route of a mesh.
    monkeypatch.setattr("jaxspec.ops.layers.rowwise.is_partitioned", lambda _: True)
    shardings = [jax.NamedSharding(layout.mesh, spec) for spec in (jax.P(), jax.P("data"))]
    got = jax.jit(js.Transformer.__call__)(*map(jax.device_put, (model, TOKENS), shardings))
    jax.clear_caches()
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.sharding
@interpreted
@pytest.mark.parametrize(
    ("kind", "name"), [("auto", "Qwen3-4B"), ("explicit", "Gemma-3-4B"), ("auto", SAMPLED)]
)
def test_generate_lowers_the_real_kernels_on_a_mesh(monkeypatch, kind, name):
    """The compiler cuts them only when it compiles, so each device's share is lowered by hand."""
    config, mesh = SHAPES[name].config(), Layout(kind, 1, 2).mesh

    def shapes(config):
        return nnx.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16"))

    generate = functools.partial(js.generate, max_new_tokens=2)
    model, prompt = split(shapes(config), mesh), np.ones((1, 10), np.int32)
    halves = {key: getattr(config, key) // 2 for key in ("num_heads", "num_kv_heads", "mlp_width")}
    share = shapes(dataclasses.replace(config, **halves))
    with assuming(H100):
        with jax.set_mesh(mesh):
            traced = jax.jit(generate).trace(jax.random.key(0), model, prompt)
            assert "CustomSPMDPartitioning" in traced.lower(lowering_platforms=("cuda",)).as_text()
        assert kernels_in(js.Transformer.__call__, share, prompt) >= {"linear", "attend"}
