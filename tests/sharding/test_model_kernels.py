"""A model's kernels run on each device's share."""

import dataclasses
import functools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.models.network.sharding import weight_sharding
from jaxspec.ops.backend import insisting
from jaxspec.ops.layers import attention, linear
from jaxspec.ops.layers.parts import Projection, Stream
from jaxspec.ops.layers.xla import attention as attention_twin
from jaxspec.ops.layers.xla import linear as linear_twin
from pallas_kernels.support import H100, OLDEST_JAX, assuming, interpreting, target
from tests.gpus import kernels_in
from tests.models.random_weights import random_model, small_config
from tests.published_shapes import SHAPES
from tests.sharding.layouts import Layout, traffic

interpreted = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="needs a newer JAX")

CONFIG = small_config(48, 24, 4, 32, num_kv_heads=2, head_dim=16, num_layers=1, sink_logits=True)
SAMPLED = random.Random(0).choice(
    [name for name, s in SHAPES.items() if s.kv_heads % 2 == 0 and s.head_dim <= 256]
)
TOKENS = np.random.default_rng(0).integers(48, size=(4, 3))


@pytest.fixture
def launches(monkeypatch, kernels_supported):
    """Puts the twins in the kernels' place, and lists the shapes that they were traced for.

    The interpreter needs callbacks, which code made during partitioning cannot have.
    """
    shapes = []

    def multiply(stream, projection, **options):
        shapes.append((len(stream.inputs), *projection.weight.shape))
        return linear_twin.linear(stream, projection, **options)

    def attend(operands, settings, **options):
        shapes.append(operands.groups.shape)
        return attention_twin.attend(operands, settings, **options)

    fake = types.SimpleNamespace(linear=multiply, attend=attend, normalise=lambda x, n: n.apply(x))
    for module in (linear, attention):
        monkeypatch.setattr(module, "kernels", lambda: fake)
    yield shapes
    jax.clear_caches()


@pytest.mark.sharding
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_each_device_takes_its_rows_and_its_cut_of_the_weights(launches, kind):
    model, mesh = random_model(CONFIG), Layout(kind, 4, 2).mesh

    def place(path, weight):
        name = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
        return jax.device_put(weight, weight_sharding(name, CONFIG, mesh, "model"))

    cut = jax.tree.map_with_path(place, model)
    tokens = jax.device_put(TOKENS, jax.NamedSharding(mesh, jax.P("data")))
    with insisting():
        lowered = jax.jit(js.Transformer.__call__).lower(cut, tokens)
        launches.clear()
        compiled = lowered.compile()
    products = {(1, 64, 24), (1, 24, 32), (1, 32, 24), (1, 24, 16), (1, 24, 24)}
    assert set(launches) == products | {(1, 3, 1, 4, 16)}
    assert "all-gather" not in compiled.as_text()
    assert traffic(compiled) == [3 * 24] * 6  # In and out: the embedding, and each half layer.
    wanted = model(TOKENS)
    np.testing.assert_allclose(compiled(cut, tokens), wanted, atol=0.05 * wanted.std())
    assert "cut between devices" in js.backend_info(model=cut).reason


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


@pytest.mark.sharding
@interpreted
def test_devices_add_up_their_shares_of_a_product():
    rng = np.random.default_rng(0)
    inputs, weight, bias, residual = (
        rng.integers(-3, 4, shape).astype(jnp.bfloat16) for shape in [(3, 16), (5, 16), 5, (3, 5)]
    )
    options = {"axis": "model", "dtype": jnp.bfloat16, "with_products": False}
    terms = jax.P(None, "model")
    mapped = jax.shard_map(
        functools.partial(linear.linear_on_share, **options),
        mesh=Layout("manual", 1, 2).mesh,
        in_specs=(Stream(terms, jax.P()), Projection(terms, jax.P())),
        out_specs=jax.P(),
        check_vma=False,
    )
    with interpreting(True):
        (got,) = jax.jit(mapped)(Stream(inputs, residual), Projection(weight, bias))
    np.testing.assert_array_equal(got, inputs @ weight.T + bias + residual)


@pytest.mark.gpu
@pytest.mark.skipif(not target().has_wgmma, reason="these kernels need Hopper")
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

    def placed(path, weight):
        name = jax.tree_util.keystr(path[:-1], simple=True, separator=".")
        sharding = weight_sharding(name, config, mesh, "model")
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=sharding)

    def shapes(config):
        return nnx.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16"))

    generate = functools.partial(js.generate, max_new_tokens=2)
    model, prompt = jax.tree.map_with_path(placed, shapes(config)), np.ones((1, 10), np.int32)
    halves = {key: getattr(config, key) // 2 for key in ("num_heads", "num_kv_heads", "mlp_width")}
    share = shapes(dataclasses.replace(config, **halves))
    with assuming(H100):
        with jax.set_mesh(mesh):
            traced = jax.jit(generate).trace(jax.random.key(0), model, prompt)
            assert "CustomSPMDPartitioning" in traced.lower(lowering_platforms=("cuda",)).as_text()
        assert kernels_in(js.Transformer.__call__, share, prompt) >= {"linear", "attend"}
