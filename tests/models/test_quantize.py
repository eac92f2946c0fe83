"""A quantised model is the model whose weights are its values times their scales."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.checkpoints.weights import fill_weights, named_weights
from jaxspec.ops.layers.linear import linear
from jaxspec.ops.layers.quantized import Quantized, to_int8
from tests.models.random_weights import normal, random_lora
from tests.models.tiny import EXPERTS, full_pass, reference_logits, tiny_hybrid, tiny_model

KEY, TOKENS = jax.random.key(0), np.arange(12).reshape(2, 6)


def plain(**changes):
    return tiny_model(num_layers=1, **changes)


def quantized_names(model):
    names = named_weights(jax.eval_shape(js.quantize, model))
    return {name.removesuffix(".values") for name in names if name.endswith(".values")}


def simulated(model):
    """`model` in floats, with each quantised weight rounded by NumPy."""
    weights, names = named_weights(model), quantized_names(model)

    def read(name, _):
        weight = np.asarray(weights[name])
        steps = np.abs(weight).max(axis=-1, keepdims=True) / 127
        return np.round(weight / steps) * steps if name in names else weight

    return fill_weights(model, read)


def loss(model):
    return jax.nn.log_softmax(model(TOKENS))[..., 3].sum()


gradient = jax.jit(jax.grad(loss))


def test_each_output_is_rounded_to_its_own_scale():
    weight = np.array([[254, -3.2, 0.9], [-1.27, 0.014, 0.5], [0, 0, 0], [1, np.nan, 1]], "float32")
    small = to_int8(weight)
    assert small.values.dtype == np.int8
    np.testing.assert_array_equal(small.values[:3], [[127, -2, 0], [-127, 1, 50], [0, 0, 0]])
    np.testing.assert_allclose(small.scales[:, 0], [2, 0.01, 0, np.nan], rtol=1e-6)
    assert np.isnan(small.widen()[3]).all()


@pytest.mark.parametrize("group", [None, 128], ids=["int8", "FP8 by block"])
def test_a_large_weight_is_widened_in_parts_for_few_rows(group):
    weight, inputs = to_int8(normal(520, 512, dtype="float32")), normal(2, 3, 512, dtype="float32")
    if group:
        values, scales = weight.values.astype(jnp.float8_e4m3fn), normal(520, 4, dtype="float32")
        weight = Quantized(values, jnp.asarray(scales) / 64, weight.dtype, group)
    scales = np.repeat(weight.scales, 512 // weight.scales.shape[1], axis=1)
    wanted = inputs @ (np.asarray(weight.values, float) * scales).T
    np.testing.assert_allclose(linear(jnp.asarray(inputs), weight), wanted, atol=1e-3)


def test_products_and_the_head_are_quantised_and_routers_are_not():
    assert {name.split(".", 2)[-1] for name in quantized_names(tiny_hybrid())} == {
        "embedding",
        *(f"delta_net.{name}.weight" for name in ("inputs", "output")),
        *(f"attention.{name}.weight" for name in ("qkv", "gate", "output")),
        *(f"{x}.{y}.weight" for x in ("mlp", "experts", "experts.shared") for y in ("up", "down")),
    }
    tables = {name for name in quantized_names(plain(tied_head=False)) if "." not in name}
    assert tables == {"unembedding"}


def test_logits_are_those_of_the_rounded_weights():
    logits = full_pass(js.quantize(plain()), TOKENS)
    wanted = [reference_logits(simulated(plain()), row) for row in TOKENS]
    np.testing.assert_allclose(logits, wanted, atol=1e-4)
    assert np.abs(logits - reference_logits(plain(), TOKENS[0]))[0].max() > 5e-3


def test_recurrent_layers_experts_and_adapters_run_over_rounded_weights():
    policy = random_lora(tiny_hybrid(), rank=2)
    wanted = full_pass(simulated(policy), TOKENS)
    np.testing.assert_allclose(full_pass(js.quantize(policy), TOKENS), wanted, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trainable_form_has_the_same_bits_and_copies_nothing(dtype):
    model = plain(dtype=dtype)
    small, trainable = js.quantize(model), js.quantize(model, trainable=True)
    assert small.dtype == trainable.dtype == model.dtype
    np.testing.assert_array_equal(full_pass(trainable, TOKENS), full_pass(small, TOKENS))
    assert [*map(id, jax.tree.leaves(trainable))] == [*map(id, jax.tree.leaves(model))]
    chex.assert_trees_all_equal(js.quantize(trainable), js.quantize(small), small)


@pytest.mark.parametrize("build", [plain, lambda: tiny_model(mlps=(EXPERTS,), num_layers=1)])
def test_the_gradient_goes_straight_through(build):
    got = jax.jit(jax.grad(lambda model: loss(js.quantize(model, trainable=True))))(build())
    chex.assert_trees_all_close(got, gradient(simulated(build())), atol=2e-4)


def test_an_update_of_the_trainable_form_is_rounded_anew():
    policy = js.quantize(plain(), trainable=True)
    optimizer = nnx.Optimizer(policy, optax.sgd(0.01), wrt=nnx.Param)
    before = full_pass(policy, TOKENS)
    optimizer.update(policy, nnx.state(gradient(policy)))
    np.testing.assert_array_equal(full_pass(policy, TOKENS), full_pass(js.quantize(policy), TOKENS))
    assert not np.allclose(full_pass(policy, TOKENS), before, atol=0.01)


def packed_loss(model):
    """Long enough for the pass that takes its tokens in chunks."""
    tokens = np.arange(2048).reshape(1, -1) % 16
    return js.score(model, tokens[:, :8], tokens[:, 8:]).raw_logprobs.mean()


@pytest.mark.parametrize("objective", [loss, packed_loss])
def test_without_trainable_a_gradient_is_an_error(objective):
    model = plain(context_length=2048)
    small = js.quantize(model)
    with pytest.raises(TypeError, match="trainable=True"):
        jax.eval_shape(jax.grad(lambda model: objective(js.quantize(model))), model)
    with pytest.raises(TypeError, match="trainable=True"):
        jax.eval_shape(jax.grad(objective, allow_int=True), small)
    with pytest.raises(TypeError, match="int8"):
        nnx.grad(objective)(small)


def test_adapters_train_over_quantised_weights():
    @jax.jit
    def of_adapters(policy):
        return nnx.grad(packed_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(policy)

    policy = random_lora(plain(context_length=2048), rank=2, targets=["up_proj"])
    got = of_adapters(js.quantize(policy))
    chex.assert_trees_all_close(got, of_adapters(simulated(policy)), atol=1e-5)
    assert all(np.abs(leaf).max() > 1e-3 for leaf in jax.tree.leaves(got))


def test_a_scheduler_takes_new_weights_and_score_gives_their_logprobs():
    model, updated = js.quantize(plain(), cache=True), plain(seed=1)
    pool = js.Scheduler(KEY, model, max_new_tokens=6, batch_size=2, logprobs=True)
    pool.set_model(js.quantize(updated, cache=True))
    pool.add([1, 2, 3])
    batch = js.Generation.stack(pool)
    scores = js.score(js.quantize(updated, cache=True, trainable=True), batch)
    np.testing.assert_allclose(scores.logprobs, batch.logprobs, atol=1e-5)
    with pytest.raises(ValueError, match="the class and the settings of the scheduler's"):
        pool.set_model(updated)


def test_a_trainable_model_drafts_for_its_frozen_form_without_a_miss():
    draft, greedy = js.quantize(plain(), trainable=True), js.SamplingParams(0)
    options = {"max_new_tokens": 7, "drafter": js.ModelDrafter(draft, length=2)}
    output = js.generate(KEY, js.quantize(plain()), [[1, 2]], greedy, **options)
    wanted = reference_logits(simulated(plain()), output.history(pad=0)[0, :8]).argmax(axis=-1)
    np.testing.assert_array_equal(output.tokens[0, :7], wanted[1:])
    assert output.stats.rounds[0] == 3


def test_an_export_has_the_rounded_weights_or_the_trainable_ones(tmp_path):
    for trainable, wanted in {False: simulated(plain()), True: plain()}.items():
        folder = tmp_path / str(trainable)
        js.export_model(js.quantize(plain(), cache=True, trainable=trainable), folder)
        got = named_weights(js.load_model(folder))
        chex.assert_trees_all_close(got, named_weights(wanted), atol=1e-6)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="model must be a Transformer; got dict"):
        js.quantize({})
    with pytest.raises(TypeError, match="trainable"):
        js.quantize(plain(), trainable="yes")
    with pytest.raises(TypeError, match="must not be cast; got bfloat16"):
        jax.eval_shape(lambda x: loss(jax.tree.map(jnp.bfloat16, x)), js.quantize(plain()))
    with pytest.raises(ValueError, match="not quantised yet"):
        js.quantize(js.quantize(plain()), trainable=True)
