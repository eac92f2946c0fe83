"""The packed pass gives the plain pass's values and derivatives, in less memory and arithmetic."""

import collections
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.core.model import DeltaChain, causal_block
from jaxspec.models.lora import with_adapters
from jaxspec.models.network.lora import adapters_of
from jaxspec.models.network.modules import MLP
from jaxspec.models.whole_pass import whole_pass
from tests.models.random_weights import random_lora, random_model, small_config
from tests.models.tiny import DELTA_NET, EXPERTS, tiny_model

# Two chunks of the three are in use. Rows share prefixes that end inside and between tiles, a row
# is a prefix of the one before, and one is empty.
WIDTH, LENGTHS = 150, np.int32([150, 131, 70, 40, 0, 150, 150, 150, 1])
TOKENS = np.random.default_rng(0).integers(16, size=(9, WIDTH), dtype=np.int32)
TOKENS[1, :64], TOKENS[2, :30] = TOKENS[0, :64], TOKENS[0, :30]
TOKENS[3] = TOKENS[2]
INSIDE = (np.arange(WIDTH) < LENGTHS[:, None])[..., None]
ONE_LAYER = tiny_model(context_length=256, num_layers=1)


@pytest.fixture(autouse=True)
def _tiny_models_are_packed_too(monkeypatch):
    monkeypatch.setattr("jaxspec.models.whole_pass._FEW_PRODUCTS", 0)


def packed(model, tokens=TOKENS):
    return whole_pass(model, tokens, lengths=jnp.asarray(LENGTHS)).hidden


def plain(model, tokens=TOKENS):
    block = DeltaChain(**vars(causal_block(tokens)))
    return model.forward(model.init_cache(len(tokens), 0), block).hidden


def loss(run, model):
    hidden = jnp.where(INSIDE, run(model), 0)
    return jnp.sin(jnp.float32(hidden) + np.arange(9, dtype="float32")[:, None, None]).sum(), hidden


gradient = jax.jit(jax.grad(loss, argnums=1, has_aux=True), static_argnums=0)


def assert_close(got, wanted, tolerance=1e-4):
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), strict=True):
        error = np.linalg.norm(np.float32(x) - y)
        assert error <= tolerance * np.linalg.norm(y), jax.tree_util.keystr(path)


ATTENTION = js.AttentionConfig(num_kv_heads=2, head_dim=4)
MODELS = {
    "a window with sinks": {"num_layers": 1, "window": 40, "sinks": 3, "sink_logits": True},
    "shared keys": {
        "mixers": (ATTENTION, replace(ATTENTION, keys_from=0)),
        "qk_norm": True,
        "attention_gate": True,
        "layer_input_width": 2,
    },
    "an int8 cache": {"num_layers": 1, "int8_cache": True},
    "recurrent, with experts": {"num_layers": 1, "mixers": (DELTA_NET,), "mlps": (EXPERTS,)},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_states_and_the_gradient_are_those_of_a_plain_pass(name):
    model = tiny_model(context_length=256, **MODELS[name])
    assert_close(gradient(packed, model), gradient(plain, model))


def test_adapters_on_bfloat16_weights_get_their_gradient_under_strict_modes():
    model = random_lora(random_model(replace(ONE_LAYER.config, head_dim=8)), rank=2)

    def total(run, base, adapters):
        return loss(run, with_adapters(base, adapters))[0]

    step, adapters = jax.jit(jax.grad(total, argnums=2), static_argnums=0), adapters_of(model)
    wanted = step(plain, jax.tree.map(jnp.float32, model), adapters)
    strict = jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")
    with strict[0], strict[1], jax.enable_x64(True):
        assert_close(step(packed, model, adapters), wanted, 0.05)


def test_forward_mode_higher_derivatives_and_vmap_agree_with_a_plain_pass():
    def derivatives(run, scale):
        def total(scale):
            model = jax.tree.map(lambda weight: weight, ONE_LAYER)
            model.layers[0].attention_norm.weight[...] *= scale
            return loss(run, model)[0]

        mapped = jax.grad(lambda scales: jax.vmap(total)(scales).sum())(scale * jnp.arange(1, 3))
        forward = jax.jvp(total, (scale,), (scale,))[1]
        return forward, jax.grad(jax.grad(total))(scale), mapped

    both = (jax.jit(derivatives, static_argnums=0)(run, 0.7) for run in (packed, plain))
    assert_close(*both, 1e-3)


def test_a_subclass_that_overrides_forward_is_not_bypassed():
    class Narrowed(js.Transformer):
        def forward(self, cache, block, pending=None, *, layers=()):
            return js.ModelOutput(self.embed(block.tokens)[..., :1], None)

    model = jax.eval_shape(lambda: Narrowed(ONE_LAYER.config, rngs=nnx.Rngs(0)))
    assert jax.eval_shape(packed, model).shape == (*TOKENS.shape, 1)


def test_a_gradients_memory_is_linear_in_the_tokens():
    length, config = 2**14, replace(ONE_LAYER.config, context_length=2**14, mlp_width=1024)
    model = jax.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0)))
    step = jax.jit(jax.grad(lambda model, tokens: model(tokens).sum()))
    compiled = step.lower(model, jax.ShapeDtypeStruct((1, length), jnp.int32)).compile()
    # Less than the MLP's activations. A layer's scores would take 64 times as much.
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length * config.mlp_width


def test_the_backward_pass_keeps_one_state_a_layer():
    def kept_bytes(num_layers):
        config = replace(ONE_LAYER.config, num_layers=num_layers)
        model = jax.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0)))
        kept = jax.eval_shape(lambda model: jax.vjp(packed, model)[1], model)
        return 4 * sum(leaf.size for leaf in jax.tree.leaves(kept))

    assert kept_bytes(3) - kept_bytes(2) < 1.5 * 4 * TOKENS.size * ONE_LAYER.config.width


def grouped_rollouts():
    """Two groups of four, whose prompts have 300 and 200 tokens. Little of the capacity is used."""
    rng = np.random.default_rng(1)
    prompts = [row for size in (300, 200) for row in 4 * [rng.integers(16, size=size).tolist()]]
    started = js.Sequences.start(prompts, 9, capacity=64, prompt_capacity=320)
    tokens = js.forward_tokens(started, [[row] * (1 + row) for row in range(8)])
    return js.Generation(**vars(tokens), stats=None).grouped(4)


def test_padding_and_a_groups_repeated_prompt_cost_no_arithmetic(monkeypatch):
    model, counts = tiny_model(context_length=512, num_layers=1, mlp_width=8), collections.Counter()

    def counted(name, method):
        def call(module, hidden, *rest):
            jax.debug.callback(lambda: counts.update({name: hidden.size // hidden.shape[-1]}))
            return method(module, hidden, *rest)

        return call

    monkeypatch.setattr(MLP, "__call__", counted("mlp", MLP.__call__))
    monkeypatch.setattr(js.Transformer, "head", counted("head", js.Transformer.head))
    monkeypatch.setattr("jaxspec.core.packing._CPU_CHUNK", 64)
    monkeypatch.setattr("jaxspec.scoring.score._LOGITS_AT_ONCE_ON_CPU", 8 * model.vocab_size)
    jax.block_until_ready(js.score(model, grouped_rollouts()))
    jax.effects_barrier()
    assert counts == {"mlp": 576, "head": 40}  # 536 tokens and 36 to score, in whole chunks.


def test_a_group_size_changes_no_score_and_a_false_one_gives_no_wrong_score():
    model, rollouts = tiny_model(context_length=512, num_layers=1), grouped_rollouts()
    history = rollouts.history(pad=0)
    logits = rollouts.align(jax.jit(lambda m: m.head(plain(m, history)))(model))
    picked = np.take_along_axis(jax.nn.log_softmax(logits), rollouts.tokens[..., None], axis=2)
    wanted, order = picked[..., 0] * rollouts.mask, np.array([0, 4, 1, 5, 2, 6, 3, 7])
    score = jax.jit(lambda rollouts: js.score(model, rollouts).logprobs)
    np.testing.assert_allclose(score(rollouts), wanted, atol=1e-4)

    shuffled = jax.tree.map(lambda leaf: leaf[order], rollouts)
    np.testing.assert_allclose(js.score(model, shuffled).logprobs, wanted[order], atol=1e-4)
    got = score(shuffled)  # Traced, they cannot be checked. Four of them fit the buffers.
    np.testing.assert_allclose(got[:4], wanted[order[:4]], atol=1e-4)
    assert np.isnan(got[4:, 0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "length", "gigabytes"), [(4, 4096, 8), (1, 32_768, 16)])
def test_the_gradient_of_qwen3_4b_fits(rows, length, gigabytes):
    """With all its layers, as XLA's mistakes of scheduling cost a buffer for each."""
    sizes = {"num_layers": 36, "num_kv_heads": 8, "head_dim": 128, "qk_norm": True}
    config = replace(small_config(151_936, 2560, 32, 9728, **sizes), context_length=length)
    model = jax.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16"))
    tokens = (jax.ShapeDtypeStruct((rows, length // 4 * part), "int32") for part in (1, 3))
    step = jax.jit(jax.value_and_grad(lambda *given: js.score(*given).logprobs.mean()))
    compiled = step.lower(model, *tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < gigabytes * 10**9
