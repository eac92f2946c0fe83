"""Whole generations on a mesh, with a tensor-parallel model."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from jax import P

import jaxspec as js
from tests.checkpoints.published_drafters import write_dflash, write_eagle
from tests.models.tiny import tiny_hybrid, tiny_model
from tests.sharding.layouts import AUTO, EXPLICIT, traffic

pytestmark = pytest.mark.sharding

KEY = jax.random.key(4)
PROMPTS = np.random.default_rng(0).integers(200, size=(4, 3), dtype=np.int32)
PARAMS = js.SamplingParams(top_p=0.9)
CALL = {"params": PARAMS, "max_new_tokens": 4, "num_samples": 2, "logprobs": True}
ONE_HOT = js.FunctionModel(lambda tokens: jax.nn.one_hot(tokens, 200), vocab_size=200)


def whole_model():
    return tiny_model(num_layers=1, num_kv_heads=4, vocab_size=2**15)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    js.save_model(whole_model(), folder)
    return lambda layout: js.load_model(folder, mesh=layout.mesh)


def plain(key, model, prompts):
    return js.generate(key, model, prompts, **CALL)


def speculate(key, model, prompts):
    """The model drafts for itself within a short window, so some drafts pass and some fail."""
    return js.generate(
        *(key, model, prompts, PARAMS),
        max_new_tokens=6,
        drafter=js.ModelDrafter(model.with_window(3), length=1),
        processors=[js.Penalties(repetition=1.3), js.BadWords([[7]]), js.LogitBias({3: 1.0})],
    )


@functools.cache
def on_one_device(function):
    return jax.device_get(function(KEY, whole_model(), PROMPTS))


def assert_same(output, wanted):
    for got, expected in zip(*map(jax.tree.leaves, (output, wanted)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "function"), [(AUTO, plain), (EXPLICIT, speculate)], ids=["auto", "explicit"]
)
def test_generate_gives_the_same_text_and_moves_no_logits(load, layout, function):
    arguments = KEY, load(layout), layout.place(PROMPTS)
    compiled = jax.jit(function).lower(*arguments).compile()
    output = compiled(*arguments)
    assert_same(output, on_one_device(function))
    # A device has four rows or nodes, each of 256 chunks: even a number a chunk would not fit.
    assert traffic(compiled)[-1] <= 4 * 128
    assert output.tokens.sharding.spec[0] == "data"
    assert function is plain or 0 < output.stats.acceptance_rate < 1


@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["wholly", "in part"])
def test_generate_under_shard_map(load, manual):
    mapped = jax.shard_map(
        plain,
        mesh=AUTO.mesh,
        in_specs=(P("data"), P(), P("data")),
        out_specs=P("data"),
        axis_names=manual,
    )
    keys, prompts = AUTO.place((js.request_keys(KEY, 4), PROMPTS))
    assert_same(jax.jit(mapped)(keys, load(AUTO), prompts), on_one_device(plain))


@pytest.mark.parametrize(
    "drafter",
    [
        js.NgramDrafter(),
        js.SuffixDrafter(),
        js.LookaheadDrafter(),
        js.RecyclingDrafter(),
        js.ModelDrafter(ONE_HOT),
        js.Adaptive(js.NgramDrafter(), costs={0: 1.0, 2: 1.2}),
    ],
    ids=lambda drafter: type(drafter).__name__,
)
def test_every_loop_is_typed_for_shard_map(drafter):
    assert_typed_for_shard_map(ONE_HOT, drafter)


def test_recurrent_layers_and_experts_are_typed_for_shard_map():
    assert_typed_for_shard_map(tiny_hybrid(), js.RecyclingDrafter(tree=4))


def assert_typed_for_shard_map(model, drafter):
    def generate(keys, prompts):
        options = {"drafter": drafter, "processors": [js.NoRepeatNgram(2), js.MinLength(1)]}
        return js.generate(keys, model, prompts, max_new_tokens=2, **options).tokens

    mapped = jax.shard_map(generate, mesh=AUTO.mesh, in_specs=P("data"), out_specs=P("data"))
    assert jax.eval_shape(mapped, js.request_keys(KEY, 4), PROMPTS).shape == (4, 16)


@pytest.mark.parametrize(
    ("write", "sizes"), [(write_eagle, {}), (write_eagle, {"tree": 4}), (write_dflash, {})]
)
def test_published_drafters_are_typed_for_shard_map(tmp_path, write, sizes):
    drafter = replace(js.load_drafter(write(tmp_path), tiny_model()), **sizes)
    assert_typed_for_shard_map(tiny_model(), drafter)


def test_a_head_that_returns_a_shard_is_refused():
    class Narrow(js.Transformer):
        def head(self, hidden):
            return super().head(hidden)[..., :8]

    model = jax.eval_shape(lambda: Narrow(tiny_model(num_layers=1).config, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="head must return a logit for each of 16 ids; got 8"):
        jax.eval_shape(lambda model: js.generate(KEY, model, [[1]], max_new_tokens=1), model)


def test_init_step_and_stream_on_explicit_axes(load):
    model, prompts, wanted = load(EXPLICIT), EXPLICIT.place(PROMPTS), on_one_device(plain)
    state = js.init(KEY, model, prompts, **CALL)
    for _ in range(4):
        state = js.step(state, model).state
    assert_same(state.output, wanted)
    assert state.cache.keys[0].sharding.spec[:2] == ("data", "model")

    chunks = js.stream(KEY, model, prompts, **CALL)
    assert {c.row: c.output.to_lists()[0] for c in chunks if c.output} == dict(
        enumerate(wanted.to_lists())
    )

    logits = state.output.align(model(state.output.history(pad=0)))
    assert jax.typeof(logits).sharding.spec == P("data", None, "model")

    def total(logits, output):
        scores = js.rescore(logits, output, PARAMS).logprobs
        return scores.sum(), scores

    gradient, scores = jax.jit(jax.grad(total, has_aux=True))(logits, state.output)
    np.testing.assert_allclose(scores, wanted.logprobs, atol=1e-4)
    assert np.abs(gradient).max() > 0.1


def test_a_function_written_for_explicit_axes():
    table = np.random.default_rng(0).normal(size=(200, 200)).astype(np.float32)
    specs = P(None, "model"), P("data")

    @jax.sharding.explicit_axes(in_sharding=specs)
    def bigram(table, tokens):
        return table.at[tokens].get(out_sharding=P("data", None, "model"))

    def generate(function, table, prompts):
        model = js.FunctionModel(function, vocab_size=200, weights=table)
        return js.generate(KEY, model, prompts, PARAMS, max_new_tokens=4).to_lists()

    wanted = generate(lambda table, tokens: table[tokens], table, PROMPTS)
    with jax.set_mesh(EXPLICIT.mesh):
        assert generate(bigram, *jax.device_put((table, PROMPTS), specs)) == wanted


def test_attention_and_commit_called_directly_on_explicit_axes():
    cache = js.KVCache.empty(4, 8, num_layers=1, num_kv_heads=4, head_dim=2)
    heads = np.random.default_rng(0).normal(size=(4, 3, 4, 2)).astype(np.float32)
    nodes = jax.numpy.tile(np.arange(3), (4, 1))
    block = js.Block(nodes, nodes, nodes[:, :, None] >= nodes[:, None])

    @jax.jit
    def attend(heads):
        output, own = js.tree_attention(heads, heads, heads, cache.layer(0), block)
        return output, cache.commit([own], nodes, nodes[:, -1])

    spec = P("data", None, "model", None)
    results = attend(jax.device_put(heads, jax.NamedSharding(EXPLICIT.mesh, spec)))
    assert_same(results, attend(heads))
    assert jax.typeof(results[0]).sharding.spec == spec


def test_a_model_on_one_device_takes_tokens_that_are_split_along_an_explicit_axis():
    model = tiny_model(num_layers=1, vocab_size=200)
    logits = model(jax.device_put(PROMPTS, jax.NamedSharding(EXPLICIT.mesh, P("data"))))
    assert_same(logits, model(PROMPTS))
    assert jax.typeof(logits).sharding.spec == P("data", None, None)


def turns(keys, prompts):
    parts = {"processors": [js.Penalties(frequency=9.0)]}
    state = js.init(keys, ONE_HOT, prompts, max_new_tokens=0, capacity=8, **parts)
    state = js.extend(state, ONE_HOT, prompts, max_new_tokens=2, **parts)
    return js.score(ONE_HOT, js.decode(state, ONE_HOT, **parts).output, **parts)


@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_extend_and_score_are_typed_for_a_mesh(kind):
    arguments = EXPLICIT.place((js.request_keys(KEY, 4), PROMPTS))
    mapped = jax.shard_map(turns, mesh=EXPLICIT.mesh, out_specs=P("data"))
    scores = jax.jit(turns if kind == "explicit" else mapped).trace(*arguments).out_info
    assert scores.logprobs.sharding.spec[0] == "data"
