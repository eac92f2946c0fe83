"""A scheduler's round and a training step, compiled for eight H100s that are not here.

Each model has two layers at its published widths. docs/contributing/tests.md has the setup.
"""

import math
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax import NamedSharding, P

import jaxspec as js
from jaxspec.decoding.loop import LOOPS_IN_GRAPHS, run_on_copy
from jaxspec.decoding.state import as_decoder
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.placement import Slices, cut_by_heads
from pallas_kernels.support import H100, assuming
from tests.pallas_kernels.compile_for import absent_devices
from tests.published_shapes import EXPERTS, SHAPES
from tests.sharding.layouts import collectives, split

pytestmark = pytest.mark.compile

LAYERS, ROWS, PAGES, TOKENS = 2, 128, 4096, 2048
# Only LLVM's and the assembler's work is cut short. It decides no collective and no buffer.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


@pytest.fixture(autouse=True)
def as_on_h100s(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with assuming(H100):
        yield


def shaped(leaf, sharding):
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def trainers_model(name, shape):
    """Its weights are cut along both axes of a mesh of this shape."""
    mesh = jax.sharding.Mesh(np.reshape(absent_devices(H100, 8), shape), ("data", "model"))
    experts = {"mlps": (EXPERTS[name],) * LAYERS} if name in EXPERTS else {}
    config = SHAPES[name].config(num_layers=LAYERS, tied_head=False, qk_norm=True, **experts)
    model = nnx.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16"))
    return split(model, mesh, "data"), mesh


def num_bytes(tree):
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def compiled_round(name, shape):
    """A replica's loop of rounds on its pool, with its model and its state."""
    trainers, mesh = trainers_model(name, shape)
    slices = Slices(mesh, trainers)
    mesh = slices.meshes[0]
    shardings = (NamedSharding(mesh, spec) for spec in slices.specs)
    model = jax.tree.map(lambda weight: shaped(weight, next(shardings)), trainers)

    def start(model):
        params, prompts = js.SamplingParams(top_p=0.9), np.ones((ROWS, 64), np.int32)
        state = js.init(jax.random.key(0), model, prompts, params, max_new_tokens=64, logprobs=True)
        pool = PagedCache.without_pages(model, 64).grown([PAGES])
        pool = replace(pool, tables=(np.zeros((ROWS, 64), np.int32),), lengths=state.cache.lengths)
        return replace(state, cache=pool)

    def run(model, state):
        return run_on_copy(as_decoder(model, None, ()), state, True, 16, 16)

    state = jax.eval_shape(start, jax.tree.map(lambda weight: shaped(weight, None), model))
    state = jax.tree.map(lambda leaf: shaped(leaf, NamedSharding(mesh, P())), state)
    placing = jax.jit(lambda pool: cut_by_heads(pool, mesh)).lower(state.cache).compile()
    state = replace(state, cache=jax.tree.map(shaped, state.cache, placing.output_shardings))
    step = jax.jit(run, donate_argnums=1, compiler_options=LOOPS_IN_GRAPHS | QUICKLY)
    return step.lower(model, state).compile(), model, state


def compiled_training_step(name, shape):
    """Adam on the gradient of `score`, for one row of `TOKENS` a slice."""
    (model, mesh), optimizer = trainers_model(name, shape), optax.adam(1e-6)

    def train(model, moments, rows):
        def loss(model):
            return -js.score(model, rows[:, :512], rows[:, 512:]).logprobs.mean()

        updates, moments = optimizer.update(jax.grad(loss)(model), moments)
        return optax.apply_updates(model, updates), moments

    adam, *others = jax.eval_shape(optimizer.init, model)
    moments = adam._replace(mu=model, nu=model), *others
    rows = jax.ShapeDtypeStruct(
        (4 * shape[0], TOKENS), "int32", sharding=NamedSharding(mesh, P("data"))
    )
    step = jax.jit(train, donate_argnums=(0, 1), compiler_options=QUICKLY)
    return step.lower(model, moments, rows).compile(), model


@pytest.mark.parametrize(("name", "devices"), [("Qwen3-32B", 8), ("Qwen3-30B-A3B", 4)])
def test_a_round_gathers_only_activations_and_each_device_holds_its_share(name, devices):
    (compiled, model, state), shape = compiled_round(name, (8 // devices, devices)), SHAPES[name]
    inner = shape.mlp_width * (EXPERTS[name].num_chosen if name in EXPERTS else 1)
    gathers = [shape.heads * shape.head_dim, shape.width, inner, shape.width] * LAYERS
    wanted = [
        ("all-reduce", shape.width),
        *(("all-gather", x) for x in [*gathers, shape.vocab_size]),
    ]
    by_row = [(kind, math.prod(each) / ROWS) for kind, each in collectives(compiled)]
    assert sorted(by_row) == sorted(wanted)
    assert "jaxspec_attend" in compiled.as_text()

    memory, pool = compiled.memory_analysis(), num_bytes((state.cache.keys, state.cache.values))
    assert memory.argument_size_in_bytes < 1.01 * (num_bytes(model) + pool) / devices
    assert memory.alias_size_in_bytes > pool / devices
    assert memory.temp_size_in_bytes < 2.1 * 4 * ROWS * shape.vocab_size  # The logits, twice.


@pytest.mark.parametrize("name", ["Qwen3-32B", "Qwen3-30B-A3B"])
def test_a_training_step_gathers_each_matrix_only_for_its_use(name):
    compiled, model = compiled_training_step(name, (2, 4))
    received = collectives(compiled)
    mlp = model.layers[0].mlp or model.layers[0].experts
    for weight in (model.layers[0].attention.qkv.weight, mlp.up.weight, mlp.down.weight):
        *experts, outputs, inputs = weight.shape
        # A quarter of it, going forward and again going back. In between it is not kept.
        assert received.count(("all-gather", (*experts, outputs // 4, inputs))) == 2 * LAYERS
        assert weight.shape not in [shape for _, shape in received]
    assert not [shape for _, shape in received if shape[:2] == (8, TOKENS)]  # The whole batch.

    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes < 1.01 * 3 * num_bytes(model) / 8  # With Adam's moments.
    assert memory.alias_size_in_bytes > 0.99 * memory.argument_size_in_bytes
    assert memory.temp_size_in_bytes < 6e9
