"""An int8 cache: its rounding, and that every pass sees the same rounded keys and values."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.model import causal_block
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.ops.layers.int8_heads import quantize_heads, round_to_int8
from tests.models.tiny import extend, full_pass, tiny_model

KEY, TOKENS = jax.random.key(0), np.random.default_rng(0).integers(16, size=(2, 12), dtype=np.int32)
ATTENTION = js.AttentionConfig(num_kv_heads=2, head_dim=4)
LAYERS = {
    "num_layers": 3,
    "mixers": (ATTENTION, ATTENTION, replace(ATTENTION, keys_from=0)),
    "window": (None, 5, None),
    "sinks": 1,
}
MODEL, WIDE = tiny_model(int8_cache=True, **LAYERS), tiny_model(**LAYERS)


def logprobs_of(prompt, tokens):
    """By a pass without a cache."""
    whole = np.resize([*prompt, *tokens], TOKENS.shape).astype(np.int32)
    logprobs = np.asarray(jax.nn.log_softmax(full_pass(MODEL, whole)))[0]
    return logprobs[len(prompt) - 1 + np.arange(len(tokens)), tokens]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_head_is_rounded_to_the_nearest_and_a_second_rounding_changes_nothing(dtype):
    peaks = np.concatenate([np.arange(1024, 2048) * 2.0**power for power in (-23, -10, 4)])
    shares = np.random.default_rng(0).uniform(-1, 1, (len(peaks), 64))
    heads = (np.c_[shares, (-1) ** np.arange(len(peaks))] * peaks[:, None]).astype(jnp.dtype(dtype))
    heads = jnp.asarray(heads[np.abs(heads).max(axis=1) < 65_000])
    stored = jax.jit(quantize_heads)(heads)
    integers, scales = np.float64(stored.integers), np.float64(stored.scales)
    assert (np.abs(integers).max(axis=1) == 127).all()
    assert np.abs(np.float64(heads) / scales - integers).max() <= 0.50001
    rounded = jax.jit(round_to_int8)(heads)
    np.testing.assert_array_equal(rounded, (integers * scales).astype(heads.dtype))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(quantize_heads)(rounded), stored)


def test_zeros_stay_zeros_and_damage_shows():
    heads = jax.jit(round_to_int8)(jnp.array([[0, 0], [1, np.inf], [np.nan, 1]]))
    np.testing.assert_array_equal(heads, [[0, 0], [np.nan] * 2, [np.nan] * 2])


def test_chunks_with_rejected_tokens_give_the_logits_of_a_pass_without_a_cache():
    cache, wanted = MODEL.init_cache(2, 12), full_pass(MODEL, TOKENS)
    assert [keys.integers.shape[2] for keys in cache.keys] == [12, 5]
    for start in range(0, 9, 2):
        cache, logits = extend(MODEL, cache, TOKENS[:, start : start + 4], 2)
        np.testing.assert_allclose(logits, wanted[:, start : start + 4], atol=1e-4)
    assert 1e-3 < np.abs(wanted - full_pass(WIDE, TOKENS)).mean() < 0.05


def test_the_gradient_goes_straight_through_the_rounding():
    @jax.jit
    @jax.grad
    def gradient(model):
        return jnp.sin(model(TOKENS)).sum()

    narrow, wide = (
        gradient(tiny_model(num_layers=1, int8_cache=int8)).layers[0].attention.qkv.weight[...]
        for int8 in (True, False)
    )
    assert 0 < np.linalg.norm(narrow - wide) < 0.05 * np.linalg.norm(wide)


def test_a_gradient_through_the_cache_is_refused_but_a_loss_may_draw_its_tokens():
    def committed(model):
        return extend(model, model.init_cache(2, 12), TOKENS[:, :4], 2)[0].keys[0].scales.sum()

    def loss(model):
        return model(js.generate(KEY, model, TOKENS, max_new_tokens=2).tokens).sum()

    jax.eval_shape(jax.grad(loss), tiny_model(num_layers=1, int8_cache=True))
    with pytest.raises(TypeError, match="int8 cache have no gradient"):
        jax.eval_shape(jax.grad(committed), MODEL)


def test_drafts_on_shared_pages_have_the_log_probs_of_a_pass_without_a_cache():
    sizes = {"batch_size": 2, "capacity": 5, "prompt_capacity": 7, "page_size": 4}
    pool = js.Scheduler(
        KEY, MODEL, max_new_tokens=5, drafter=js.NgramDrafter(2), logprobs=True, **sizes
    )
    prompts = [TOKENS[0, :7], TOKENS[0, :7], TOKENS[1, :3]]
    for prompt in prompts:
        pool.add(prompt)
    for each in pool:
        wanted = logprobs_of(prompts[each.index], each.tokens)
        np.testing.assert_allclose(each.output.logprobs[0], wanted, atol=1e-4)
    assert pool.stats.reused_tokens >= sizes["page_size"]  # A page was shared.


def test_a_page_is_counted_and_copied_with_its_scales():
    cache = PagedCache.without_pages(MODEL, 8).grown([2, 2])
    assert cache.page_bytes(None) == 2 * 2 * 8 * (4 + 4)
    cache = jax.tree.map(
        lambda leaf: jnp.arange(leaf.size, dtype=leaf.dtype).reshape(leaf.shape), cache
    )
    copied = jax.tree.map(jnp.copy, cache).copied(np.int32([[0], [1]]), np.int32([[1], [0]]))
    for layer, slots in enumerate([np.r_[:8, :8], np.r_[8:16, 8:16]]):
        for new, old in zip(
            *(jax.tree.leaves(x.values[layer]) for x in (copied, cache)), strict=True
        ):
            np.testing.assert_array_equal(new, old[:, :, slots])


def test_pending_nodes_are_seen_as_they_will_be_stored():
    @jax.jit
    def second_half(model):
        cache, whole = model.init_cache(2, 12), causal_block(TOKENS)
        pending = model.forward(cache, causal_block(TOKENS[:, :6])).pending
        block = jax.tree.map(lambda leaf: leaf[:, 6:], whole)
        return model.head(model.forward(cache, block, pending).hidden)

    np.testing.assert_allclose(second_half(MODEL), full_pass(MODEL, TOKENS)[:, 6:], atol=1e-4)


def test_the_check_of_exactness_refuses_a_target_whose_cache_rounds():
    with pytest.raises(ValueError, match="target must have no int8 cache"):
        js.testing.check_exactness(drafter=js.NgramDrafter(), target=MODEL)
