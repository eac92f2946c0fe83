"""Writing to a cache in 16 bits or in int8, against plain indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.ops.layers.attention import append
from jaxspec.ops.layers.int8_heads import int8_zeros, quantize_heads, round_to_int8, widen_heads

SLOTS = 64
NODES, LENGTHS, COUNT = (
    np.array([[2, 0], [1, 2], [0, 0]]),
    np.array([5, 63, 0]),
    np.array([2, 2, 0]),
)


def make_case(arrays, heads):
    """The second row overflows its cache, and the third commits nothing."""
    normal = np.random.default_rng(0).standard_normal
    stored = normal((arrays, 3, heads, SLOTS, 64)).astype(jnp.bfloat16)
    fresh = normal((arrays, 3, 3, heads, 64)).astype(jnp.bfloat16)
    wanted = stored.copy()
    for row, slot, node in [(0, 5, 2), (0, 6, 0), (1, 63, 1)]:
        wanted[:, row, :, slot] = fresh[:, row, node]
    return list(jnp.asarray(stored)), list(jnp.asarray(fresh)), wanted


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
@pytest.mark.parametrize("store", [jnp.asarray, quantize_heads], ids=["16 bits", "int8"])
def test_the_kernel_writes_the_chosen_nodes_and_nothing_else(backend, store):
    stored, fresh, wanted = make_case(2, heads=3)
    stored, wanted = (list(map(store, arrays)) for arrays in (stored, wanted))
    slots = jnp.array([[5, 6], [63, 64], [2**31 - 1] * 2])
    write = jax.jit(append, static_argnames="backend")
    written = write(stored, fresh, jnp.array(NODES), slots, backend=backend)
    jax.tree.map(np.testing.assert_array_equal, written, wanted)


@pytest.mark.parametrize("layers", [1, pytest.param(70, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("commit", [js.KVCache.commit, jax.jit(js.KVCache.commit)])
def test_commit_leaves_the_cache_that_it_was_given(commit, layers):
    stored, fresh, wanted = make_case(2 * layers, heads=8)
    before = np.array(stored)
    halves = tuple(stored[:layers]), tuple(stored[layers:])
    cache = js.KVCache(*halves, jnp.array(LENGTHS), (None,) * layers)
    pending = list(map(js.PendingKV, fresh[:layers], fresh[layers:]))
    after = commit(cache, pending, jnp.array(NODES), jnp.array(COUNT))
    np.testing.assert_array_equal(after.keys + after.values, wanted)
    np.testing.assert_array_equal(stored, before)


@pytest.mark.gpu
def test_a_rounded_node_keeps_its_value_in_an_int8_cache_of_many_layers():
    rng, slots = np.random.default_rng(0), jnp.arange(SLOTS)[None]
    shape = 100, 1, SLOTS, 8, 128
    sizes = np.exp(rng.normal(0, 8, (*shape[:-1], 1)))
    fresh = round_to_int8(jnp.asarray(rng.standard_normal(shape) * sizes, jnp.bfloat16))
    stored = [int8_zeros((1, 8, SLOTS, 128), jnp.bfloat16) for _ in fresh]
    written = append(stored, list(fresh), slots, slots, backend="pallas")
    np.testing.assert_array_equal(list(map(widen_heads, written)), fresh.swapaxes(2, 3))


def test_layers_of_several_kinds_and_any_head_dim_are_written(backend):
    sizes = {"num_layers": 2, "num_kv_heads": 1, "head_dim": 3, "window": [None, 2]}
    cache = js.KVCache.empty(1, 4, dtype=jnp.float16, **sizes)
    fresh = jnp.arange(1, 10, dtype=jnp.float16).reshape(1, 3, 1, 3)
    pending = [js.PendingKV(fresh, -fresh)] * 2
    after = cache.commit(pending, jnp.array([[0, 1, 2]]), jnp.array([3]), backend=backend)
    whole, ring = [[1, 2, 3], [4, 5, 6], [7, 8, 9], [0, 0, 0]], [[7, 8, 9], [4, 5, 6]]
    assert [keys[0, 0].tolist() for keys in after.keys] == [whole, ring]
    assert [(-values[0, 0]).tolist() for values in after.values] == [whole, ring]


@pytest.mark.gpu
def test_a_model_on_the_kernels_agrees_with_its_full_pass():
    sizes = {"width": 256, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "mlp_width": 64}
    config = js.TransformerConfig(vocab_size=50, context_length=1024, qk_norm=True, **sizes)
    model = js.Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    prompts = [list(range(50)) * 6, [3]]
    options = {"max_new_tokens": 100, "logprobs": True, "drafter": js.RecyclingDrafter(8)}
    out = js.generate(jax.random.key(0), model, prompts, **options)
    scores = js.rescore(out.align(model(out.history(pad=0))), out, js.SamplingParams())
    np.testing.assert_allclose(scores.raw_logprobs, out.raw_logprobs, atol=0.02)
