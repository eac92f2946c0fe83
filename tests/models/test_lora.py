"""A model with adapters is the model whose weights have them added in."""

import functools

import chex
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.checkpoints.weights import fill_weights, named_weights
from jaxspec.models.network.lora import Factors, LoRA, adapters_of, projections_of
from tests.models.random_weights import random_lora
from tests.models.tiny import full_pass, reference_logits, tiny_hybrid, tiny_model

KEY, TOKENS = jax.random.key(0), np.arange(12).reshape(2, 6)


def merged(policy):
    model = policy.without_lora()
    for name, lora in adapters_of(policy).items():
        a, b = map(np.asarray, jax.jit(type(lora).matrices)(lora))
        weight = projections_of(model)[name].weight
        weight.set_raw_value(np.asarray(weight[...]) + b @ a)
    return model


@functools.cache
def policy():
    return random_lora(tiny_model(num_layers=1), rank=3, alpha=6)


def test_each_projection_has_factors_of_its_own():
    weights = {name: np.array(weight) for name, weight in named_weights(policy()).items()}

    def change(module, name):
        a, b = (weights[f"layers.0.{module}.lora.parts.{name}_proj.{x}"] for x in "ab")
        assert (len(a), b.shape[1]) == (3, 3)
        return 2 * b @ a

    heads = weights["layers.0.attention.qkv.weight"].reshape(2, 4, 4, 16)
    for name, rows in {"q": slice(2), "k": slice(2, 3), "v": slice(3, 4)}.items():
        heads[:, rows] += change("attention.qkv", name).reshape(2, -1, 4, 16)
    weights["layers.0.attention.output.weight"] += change("attention.output", "o")
    weights["layers.0.mlp.up.weight"][::2] += change("mlp.up", "gate")
    weights["layers.0.mlp.up.weight"][1::2] += change("mlp.up", "up")
    weights["layers.0.mlp.down.weight"] += change("mlp.down", "down")
    wanted = fill_weights(policy().without_lora(), lambda name, _: weights[name])
    logits = [reference_logits(wanted, row) for row in TOKENS]
    np.testing.assert_allclose(full_pass(policy(), TOKENS), logits, atol=1e-4)


def test_recurrent_layers_gates_and_experts_are_adapted():
    hybrid = random_lora(tiny_hybrid(), rank=2)
    assert {name.split(".", 2)[2] for name in adapters_of(hybrid)} == {
        *("delta_net.inputs", "delta_net.output", "mlp.up", "mlp.down"),
        *("attention.qkv", "attention.gate", "attention.output"),
        *("experts.up", "experts.down", "experts.shared.up", "experts.shared.down"),
    }
    wanted = full_pass(merged(hybrid), TOKENS)
    np.testing.assert_allclose(full_pass(hybrid, TOKENS), wanted, atol=1e-3)


def test_new_adapters_change_nothing_and_copy_nothing():
    model = tiny_model(num_layers=1)
    fresh = js.add_lora(KEY, model, 3, alpha=6)
    np.testing.assert_allclose(full_pass(fresh, TOKENS), full_pass(model, TOKENS), atol=1e-5)
    narrow = js.add_lora(KEY, tiny_model(dtype="bfloat16", num_layers=1), 3)
    factors = jax.tree.leaves(nnx.state(narrow, nnx.LoRAParam))
    assert [factor.dtype for factor in factors] == [jnp.float32] * 14
    assert len({factor.ravel()[0].item() for factor in map(np.asarray, factors[::2])}) == 7
    reference = fresh.without_lora()
    assert jax.tree.structure(reference) == jax.tree.structure(model)
    assert [*map(id, jax.tree.leaves(reference))] == [*map(id, jax.tree.leaves(model))]
    assert adapters_of(fresh)
    assert not adapters_of(model)


def test_targets_choose_the_projections():
    some = random_lora(tiny_model(num_layers=1), rank=3, targets=["q_proj", "v_proj"])
    (lora,) = adapters_of(some).values()
    a, b = lora.matrices()
    changed = np.asarray(b @ a).any(axis=1)
    assert changed.tolist() == ([True] * 8 + [False] * 4 + [True] * 4) * 2
    np.testing.assert_array_equal(lora.rows("q_proj") | lora.rows("v_proj"), changed)


def test_the_gradient_is_that_of_the_merged_weight():
    gradient = jax.jit(jax.grad(lambda model: jnp.sin(model(TOKENS)).sum()))
    got, whole = gradient(policy()).layers[0].mlp.up, gradient(merged(policy())).layers[0].mlp.up
    factors, moved = policy().layers[0].mlp.up.lora.parts["gate_proj"], got.lora.parts["gate_proj"]
    rows = np.asarray(whole.weight[...])[::2]
    wanted = 2 * np.asarray(factors.b[...]).T @ rows, 2 * rows @ np.asarray(factors.a[...]).T
    chex.assert_trees_all_close((moved.a[...], moved.b[...]), wanted, atol=2e-3, rtol=1e-3)


def test_adapted_models_are_targets_and_drafts():
    drafter = js.ModelDrafter(policy(), 2)
    output = js.generate(
        KEY, policy(), TOKENS[:, :2], max_new_tokens=4, logprobs=True, drafter=drafter
    )
    assert output.stats.rounds.max() <= 2  # A model accepts all of its own drafts.
    logits = full_pass(merged(policy()), np.hstack([TOKENS[:, :2], output.tokens[:, :4]]))
    logprobs = np.asarray(jax.nn.log_softmax(logits))[:, 1:5]
    wanted = np.take_along_axis(logprobs, np.asarray(output.tokens)[:, :4, None], axis=2)
    np.testing.assert_allclose(output.logprobs[:, :4], wanted[..., 0], atol=1e-4)


def test_the_loop_of_rounds_neither_joins_nor_rounds_the_factors():
    narrow = random_lora(tiny_model(dtype="bfloat16", num_layers=1), rank=7)
    state = jax.eval_shape(lambda: js.init(KEY, narrow, [[1]], max_new_tokens=2))
    program = jax.jit(js.decode).trace(state, narrow)

    def operands_in_loops(jaxpr, is_inside):
        for equation in jaxpr.eqns:
            inner = [*jax.extend.core.jaxprs_in_params(equation.params)]
            if is_inside and not inner:
                yield from (value.aval.str_short() for value in equation.invars)
            for each in inner:
                yield from operands_in_loops(each, is_inside or equation.primitive.name == "while")

    taken = set(operands_in_loops(program.jaxpr, False))
    assert "bfloat16[32,24]" in taken  # The `b` of queries, keys and values, padded.
    assert "float32[7,16]" not in taken


def test_factors_cast_to_the_models_dtype_give_the_same_bits():
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    lora = LoRA({"o_proj": Factors(a, b, 1.7)}, (("o_proj", 1),))
    cast = jax.jit(lambda lora: jax.tree.map(jnp.bfloat16, lora).matrices(jnp.bfloat16))(lora)
    np.testing.assert_array_equal(cast, lora.matrices(jnp.bfloat16))


def test_flax_lora_around_a_projection_is_refused():
    model = tiny_model(num_layers=1).without_lora()
    attention = model.layers[0].attention
    attention.qkv = nnx.eval_shape(lambda: nnx.LoRA(16, 2, 32, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match=r"attention\.qkv must not be an nnx\.LoRA.*add_lora"):
        jax.eval_shape(full_pass, model, TOKENS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"rank": 0}, "rank must be"),
        (lambda: {"alpha": -1}, "alpha must be"),
        (lambda: {"targets": "q_proj"}, "targets must be a list"),
        (lambda: {"targets": []}, "targets must be some of"),
        (lambda: {"targets": ["q_proj", "out_proj"]}, r"projections, \['down_proj', .*out_proj"),
        (lambda: {"model": policy()}, "must have no adapters yet"),
        (lambda: {"model": js.FunctionModel(jnp.sin, vocab_size=8)}, "must be a Transformer"),
        (lambda: {"key": jax.random.split(KEY)}, "key must be one key"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.add_lora(**{"key": KEY, "model": tiny_model(num_layers=1)} | changes())
