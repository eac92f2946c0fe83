"""The transformer, against a NumPy reference and the protocol's checks."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.models.network.rotary import rotation
from jaxspec.testing import check_model
from tests.models.tiny import SIZES, extend, full_pass, random_heads, reference_logits, tiny_model

pytestmark = pytest.mark.quick

TOKENS = np.random.default_rng(0).integers(16, size=(2, 12))
OWNING, SHARING = (js.AttentionConfig(num_kv_heads=2, head_dim=4, keys_from=x) for x in (None, 0))


def reference(model):
    return lambda tokens: np.stack([reference_logits(model, row) for row in np.asarray(tokens)])


def test_cached_ragged_and_tree_passes_equal_the_reference():
    # One layer sees everything, and the other a window that the sequences wrap several times.
    model = tiny_model(window=(4, None), sinks=1)
    assert max(check_model(model, reference(model)).values()) < 1e-4


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU compiles layers apart")
def test_a_deep_models_layers_are_compiled_apart_and_equal_the_reference():
    model = tiny_model(num_layers=8, window=(4, None) * 4)
    cache, first = extend(model, model.init_cache(2, 12), TOKENS[:, :6], 6)
    logits = np.hstack([first, extend(model, cache, TOKENS[:, 6:], 6)[1]])
    np.testing.assert_allclose(logits, reference(model)(TOKENS), atol=1e-3)

    def calls_apart(model):
        return extend.lower(model, cache, TOKENS[:, 6:], 6).as_text().count("xla_late")

    assert calls_apart(model) == (8 if hasattr(jax, "Inline") else 0)
    assert calls_apart(jax.eval_shape(js.quantize, model)) == 0


def test_bfloat16_stays_close_and_gives_float32_logits():
    model = tiny_model(dtype="bfloat16", num_layers=1)
    cache, logits = extend(model, model.init_cache(2, 12), TOKENS, 12)
    chex.assert_type([logits, cache.keys[0]], [jnp.float32, jnp.bfloat16])
    np.testing.assert_allclose(logits, reference(model)(TOKENS), atol=0.15)


@pytest.mark.parametrize(
    "changes", [{"window": 4, "sinks": 1}, {"rope_theta": None, "norm": "layer"}]
)
def test_strict_promotion_and_x64_change_no_type(changes):
    model = tiny_model(dtype="bfloat16", num_layers=1, qkv_bias=True, **changes)
    heads = jax.device_put(random_heads())

    def run():
        hidden = model.embed(jnp.asarray(TOKENS))
        return model(TOKENS), heads(hidden, hidden)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        chex.assert_type(jax.eval_shape(run), [jnp.float32, jnp.bfloat16])


def test_layers_are_the_residual_stream_after_each():
    model = tiny_model()
    block = js.Block(jnp.array([[3]]), jnp.array([[0]]), jnp.array([[[True]]]))

    @jax.jit
    def run(model):
        output = model.forward(model.init_cache(1, 0), block, layers=(-1, 0))
        return output, model.norm(output.layers[0])

    output, last = run(model)
    np.testing.assert_allclose(last, output.hidden, atol=1e-6)
    assert np.abs(np.subtract(*output.layers)).max() > 0.1
    with pytest.raises(ValueError, match="layers must be from -2 to 1; got 2"):
        model.forward(model.init_cache(1, 0), block, layers=(2,))


def test_a_loop_updates_the_cache_in_place():
    model = tiny_model(num_layers=1)
    # Large enough to dwarf the 32 MiB that matrix products reserve on a GPU.
    cache = jax.eval_shape(lambda: model.init_cache(2, 2**21))

    def loop(model, cache):
        return jax.lax.fori_loop(0, 9, lambda _, c: extend(model, c, TOKENS[:, :2], 1)[0], cache)

    memory = jax.jit(loop, donate_argnums=1).lower(model, cache).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.keys[0].size * 4 / 2


def test_float32_products_ask_accelerators_for_full_precision():
    text = full_pass.trace(tiny_model(), TOKENS).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_rotary_angles_are_exact_far_into_a_sequence(on_cpu, monkeypatch):
    monkeypatch.setattr("jaxspec.models.network.rotary.on_cpu", lambda: on_cpu)
    positions, config = np.array([[5, 2, 10**9 + 5, 10**9 + 2]]), tiny_model().config.attention
    cos, sin = jax.jit(lambda positions: rotation(config, positions))(positions)
    turns = (np.asarray(cos) + 1j * np.asarray(sin))[0, :, 0]
    np.testing.assert_allclose(turns[0] / turns[1], np.exp([3j, 0.03j]), atol=1e-6)
    np.testing.assert_allclose(turns[2] / turns[3], np.exp([3j, 0.03j]), atol=1e-6)


def test_a_window_shares_the_weights_and_lifts_the_context_limit():
    model = tiny_model()
    windowed = model.with_window(8, sinks=2)
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (model, windowed)), strict=True))
    assert (model.config.window, model.context_length, windowed.context_length) == (None, 32, None)
    for window in (None, 64, (8, None)):
        assert windowed.with_window(window).context_length == 32
    assert tiny_model(rope_theta=None).with_window(8).context_length == 32
    cache = jax.eval_shape(lambda: windowed.init_cache(1, 10**6))
    chex.assert_shape(cache.keys, (1, 2, 8, 4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 0}, "width must be at least 1; got 0"),
        ({"num_kv_heads": 3}, r"num_kv_heads must divide num_heads \(4\); got 3"),
        ({"head_dim": 5}, "head_dim must be even"),
        ({"eos": 16}, "eos must be from 0 to 15; got 16"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"tied_head": "false"}, "tied_head must be true or false"),
        ({"rope_scaling": [1.0]}, "rope_scaling must have head_dim // 2 = 2 factors"),
        ({"window": (4,)}, "one for each of the 2 layers"),
        ({"window": 4, "sinks": 4}, "sinks must be fewer than window"),
        ({"sinks": 1}, "sinks must be fewer than window"),
        ({"window": 4, "sinks": 1, "rope_theta": None}, "sinks must be 0 with learned positions"),
        ({"mlps": [8]}, "mlps must be None, or have an entry for each of the 2 layers"),
        ({"mixers": ["attention"] * 2}, "mixers must each be an AttentionConfig or a DeltaNet"),
        ({"mixers": [SHARING, OWNING]}, "keys_from of layer 0 must be an earlier layer"),
        ({"mixers": [OWNING, SHARING], "window": (4, None)}, "the same heads, .* and window"),
        ({"norm_place": "pre"}, "norm_place must be one of"),
        ({"logit_cap": 0}, "logit_cap must be finite and above 0"),
    ],
)
def test_bad_config(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.TransformerConfig(**SIZES | changes)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (np.zeros(3, int), r"tokens must be integers \[B, T\]"),
        (np.array([[16]]), "tokens must be from 0 to 15; got 16"),
        (np.zeros((1, 33), int), "length of tokens must be from 1 to 32; got 33"),
    ],
)
def test_bad_tokens(tokens, message):
    with pytest.raises(ValueError, match=message):
        tiny_model()(tokens)


def test_gradients_equal_the_references_finite_differences():
    # The first token attends to itself alone, as a saturated head does: its scores have no effect.
    model, tokens = tiny_model(num_layers=1), TOKENS[:1, :3]
    gradient = jax.jit(jax.grad(lambda model: model(tokens)[..., 0].sum()))(model)
    direction = tiny_model(seed=1, num_layers=1)

    def along(step):
        moved = jax.tree.map(lambda w, d: np.float64(w) + step * np.float64(d), model, direction)
        return reference_logits(moved, tokens[0])[:, 0].sum()

    slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    assert slope == pytest.approx((along(1e-6) - along(-1e-6)) / 2e-6, rel=1e-4)
