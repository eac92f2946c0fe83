"""What can be checked of bit-exactness without a GPU: tiny models, and `backend_info`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params
from jax.flatten_util import ravel_pytree

import jaxspec as js
from jaxspec.core.model import causal_block
from jaxspec.core.packing import Groups, Packing
from jaxspec.models.caches.window import Window
from jaxspec.models.network.attention import packed_attention
from jaxspec.ops.backend import insisting
from jaxspec.ops.layers.operands import HeadSettings
from jaxspec.ops.layers.packed_attention import attend_packed
from jaxspec.ops.layers.parts import Normalisation
from jaxspec.testing.model import first_loose_sum
from pallas_kernels.support import H100, assuming, interpreting, obstacle
from tests.gpus import GPUS, kernels_in
from tests.models.random_weights import random_lora, random_model, small_config
from tests.models.tiny import extend

pytestmark = pytest.mark.kernels


TINY = small_config(24, 24, 2, 40, num_kv_heads=1, head_dim=16, num_layers=1)
TINY_HYBRID = dataclasses.replace(
    TINY,
    mixers=(js.DeltaNetConfig(num_key_heads=1, num_value_heads=2, key_dim=8, value_dim=8),),
    mlps=(js.ExpertsConfig(num_experts=3, num_chosen=2, width=8),),
)


def test_a_tree_on_a_cache_has_the_bits_of_one_pass():
    """The path of nodes 0, 2 and 3 crosses the end of a tile."""
    model = random_model(TINY)
    tokens = jnp.asarray(np.random.default_rng(0).integers(24, size=(1, 66)))

    @jax.jit
    def both(model):
        first = js.Block(tokens[:, :63], jnp.arange(63)[None], jnp.tri(63, dtype=bool)[None])
        cache = model.init_cache(1, 63)
        cache = model.commit(
            cache, model.forward(cache, first).pending, first.positions, jnp.array([63])
        )
        tree = js.DraftTree(
            tokens[:, [63, 0, 64, 65]], jnp.array([[-1, 0, 0, 2]]), jnp.array([4]), 2
        )
        nodes = model.forward(cache, js.Block(tree.tokens, 63 + tree.depths, tree.mask)).hidden
        return model.head(nodes)[0, [0, 2, 3]], model(tokens)[0, 63:]

    with interpreting(obstacle(1) is not None), insisting():
        np.testing.assert_array_equal(*both(model))


def assert_score_has_the_rollouts_bits(sampler, policy, unrounded):
    options = {"max_new_tokens": 3, "capacity": 3, "prompt_capacity": 1, "logprobs": True}
    with interpreting(obstacle(1) is not None), insisting():
        output = js.generate(jax.random.key(0), sampler, [[1]], **options)
        np.testing.assert_array_equal(js.score(policy, output).logprobs, output.logprobs)
    exact = js.score(jax.tree.map(np.float32, unrounded), output).logprobs
    np.testing.assert_allclose(output.logprobs, exact, atol=0.05)


def test_adapters_have_the_same_bits_in_a_rollout_and_in_score():
    policy = random_lora(random_model(TINY), rank=3)
    with assuming(H100):
        assert js.backend_info(model=policy).bit_exact
        assert first_loose_sum(policy).startswith("Every sum runs on the kernels")
    assert_score_has_the_rollouts_bits(policy, policy, policy)


def test_a_trainer_that_rounds_weights_and_cache_has_an_int8_rollouts_bits():
    model = random_model(dataclasses.replace(TINY, width=32, mlp_width=48))
    small, policy = (js.quantize(model, cache=True, trainable=each) for each in (False, True))
    assert_score_has_the_rollouts_bits(small, policy, model)


def test_a_hybrids_last_token_has_the_bits_of_its_training_pass():
    """The gradient is that of XLA in float32."""
    model, tokens = random_model(TINY_HYBRID), np.array([[3, 1, 4, 5]])

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def train(model):
        logits = model(tokens)[0]
        return jnp.sin(logits).sum(), logits[3]

    with interpreting(obstacle(1) is not None), insisting():
        cache, _ = extend(model, model.init_cache(1, 4), tokens[:, :3], 2)
        decoded = extend(model, cache, np.array([[4, 5, 0]]), 0)[1][0, 1]
        gradient, trained = train(model)
    np.testing.assert_array_equal(decoded, trained)
    exact, _ = train(jax.tree.map(jnp.float32, model))
    got, wanted = (ravel_pytree(each)[0].astype("float32") for each in (gradient, exact))
    assert np.linalg.norm(got - wanted) < 0.05 * np.linalg.norm(wanted)


def test_packed_rows_have_the_bits_of_whole_ones():
    """The second row leaves the first inside a tile, and reads the first's keys from a ring."""
    tokens, window = np.stack([np.arange(32), np.r_[:21, 40:51]]), Window(12)
    packing = Packing.of(jnp.array(tokens), jnp.array([32, 32]), Groups(2, 43), streams=1)
    table = jnp.bfloat16(np.random.default_rng(0).standard_normal((51, 1, 3, 16)))
    settings = HeadSettings(0.25, key_norm=Normalisation(table[0, 0, 0]))

    @jax.jit
    def both(table):
        packed = attend_packed((table[packing.tokens], None, None), settings, packing, window)
        cache = js.KVCache.empty(
            2, 0, num_layers=1, num_kv_heads=1, head_dim=16, dtype="bfloat16", window=12
        )
        rows = table[tokens], cache.layer(0), causal_block(tokens), None, settings
        return packing.unpack(packed), packed_attention(*rows)[0]

    with interpreting(obstacle(1) is not None), insisting():
        np.testing.assert_array_equal(*both(table))


def test_a_layer_is_five_launches_and_xla_means_none():
    model, tokens = random_model(TINY), np.zeros((1, 1), np.int32)
    with assuming(H100):
        traced = jax.jit(js.Transformer.__call__).trace(model, tokens)
        launches = traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")
        plain = functools.partial(js.generate, max_new_tokens=2, backend="xla")
        assert kernels_in(plain, jax.random.key(0), model, tokens) == set()
    assert launches == 5 + 2


@pytest.mark.parametrize("drafter", [None, js.NgramDrafter(2)], ids=["plain", "drafts"])
def test_a_prefill_pass_and_a_round_give_a_recurrent_state_to_one_kernel(drafter):
    def launches(jaxpr, in_loop=False):
        for equation in jaxpr.eqns:
            if (name := equation.params.get("name")) in ("jaxspec_delta_net", "jaxspec_absorb"):
                yield name, in_loop
            for inner in jaxprs_in_params(equation.params):
                yield from launches(inner, in_loop or equation.primitive.name == "while")

    model = random_model(dataclasses.replace(TINY_HYBRID, mlps=None))
    run = functools.partial(js.generate, max_new_tokens=4, drafter=drafter)
    with assuming(H100):
        traced = jax.jit(run).trace(jax.random.key(0), model, np.zeros((1, 4), np.int32))
    last = [("jaxspec_absorb", False)] if drafter else []
    prefill, rounds = ("jaxspec_delta_net", False), ("jaxspec_delta_net", True)  # One chunk.
    assert [*launches(traced.jaxpr.jaxpr)] == [prefill, rounds, *last]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: random_model(TINY, jnp.float32), "the kernel needs bfloat16 or float16"),
        (lambda: random_model(dataclasses.replace(TINY, mlp_width=41)), "a width that 8 divides"),
        (lambda: random_model(TINY).with_window(8, sinks=2), "a window without sink tokens"),
        (lambda: js.FunctionModel(jnp.sin, vocab_size=8), "check_model(model, bitwise=True)"),
    ],
)
def test_backend_info_says_why_the_bits_vary(change, reason):
    with assuming(H100):
        info = js.backend_info(model=change())
    assert (info.name, info.bit_exact) == ("pallas", False)
    assert reason in info.reason


def test_backend_info_promises_the_bits_off_hopper_only_after_the_opt_in(monkeypatch):
    model = random_model(TINY)
    with assuming(H100):
        assert js.backend_info(model=model).bit_exact is True
        assert js.backend_info("xla", model=model).bit_exact is False
        assert js.backend_info().bit_exact is None
    with assuming(GPUS["8.0"]):
        assert js.backend_info(model=model).bit_exact is True
        monkeypatch.delenv("JAXSPEC_UNTESTED_GPU")
        assert js.backend_info(model=model).bit_exact is False


class LooseHead(js.Transformer):
    def head(self, hidden):
        return jnp.dot(hidden, self.embedding[...].T, preferred_element_type="float32")


def test_the_first_sum_off_the_kernels_is_found():
    with assuming(H100):
        assert first_loose_sum(random_model(TINY)).startswith("Every sum runs on the kernels")
        found = first_loose_sum(LooseHead(TINY, rngs=nnx.Rngs(0), dtype=jnp.bfloat16))
    assert "dot_general at" in found
    assert "LooseHead.head" in found
