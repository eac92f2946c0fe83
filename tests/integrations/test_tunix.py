"""Against the real tunix. It needs an environment of its own, so this file runs only if named."""

import functools
import itertools
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

import jaxspec as js
from jaxspec.integrations import tunix
from jaxspec.integrations.tunix import Actor, Rollout, from_tunix
from tests.compilations import compilations

jax.config.update("jax_num_cpu_devices", 2)

VOCAB, PAD, BOS, EOS = 12, 0, 1, 2
SIZES = {"embed_dim": 16, "hidden_dim": 24, "num_heads": 4, "head_dim": 8, "num_kv_heads": 2}
PROJECTIONS = ".*(_proj|_einsum)"
MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
# A training batch is then wide enough for an `Actor` to pack it.
CONFIG = RolloutConfig(
    max_tokens_to_generate=6, max_prompt_length=32, temperature=0.8, return_logprobs=True
)


class Letters:
    """`_` is the padding, `^` the BOS and `.` the EOS."""

    letters = "_^.abcdefghi"

    def encode(self, text):
        return [self.letters.index(letter) for letter in text]

    def decode(self, ids):
        return "".join(self.letters[i] for i in ids)

    pad_id, bos_id, eos_id = (lambda _, own=own: own for own in (PAD, BOS, EOS))


def qwen(**fields):
    own = {"vocab_size": VOCAB, "rope_theta": 100, "norm_eps": 1e-3, "num_layers": 1}
    return qwen3.Qwen3, qwen3.ModelConfig(**SIZES | own | fields)


def llama():
    own = {"vocab_size": VOCAB, "rope_theta": 100, "norm_eps": 1e-3, "weight_tying": True}
    return llama3.Llama3, llama3.ModelConfig(num_layers=1, **SIZES, **own)


def old_gemma(post_norms, **fields):
    kinds = gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL
    own = {"use_post_attn_norm": post_norms, "use_post_ffw_norm": post_norms} | fields
    own |= {"final_logit_softcap": 2.0 if post_norms else None, "sliding_window_size": 3}
    sizes = {"num_layers": 2, "num_embed": VOCAB, "attention_types": kinds}
    return gemma.Gemma, gemma.ModelConfig(**SIZES | sizes | own)


def new_gemma():
    by_width = gemma3.QueryPreAttentionNormalisation.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS
    own = {"global_base_frequency": 50, "global_scale_factor": 2.0, "sliding_window_size": 3}
    own |= {"query_pre_attn_norm": by_width, "param_dtype": jnp.float32}
    return gemma3.Gemma3, gemma3.ModelConfig(num_layers=6, num_embed=VOCAB, **SIZES, **own)


def built(make, scale=0.3):
    """The module that `make` gives, with weights from NumPy, which compiles nothing."""
    rng = np.random.default_rng(0)

    def fill(path, leaf):
        values = rng.normal(0, scale, leaf.shape) + (leaf.ndim == 1)
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            values = rng.integers(-7, 8, leaf.shape)
        elif "scale" in jax.tree_util.keystr(path) and leaf.ndim > 1:
            values = 0.1 * np.abs(values)
        return jax.device_put(values.astype(leaf.dtype))

    graph, state = nnx.split(nnx.eval_shape(make))
    return nnx.merge(graph, jax.tree.map_with_path(fill, state))


def theirs(family, scale=0.3, **lora):
    kind, config = family

    def make():
        model = kind(config, rngs=nnx.Rngs(0))
        if not lora:
            return model
        provider = qwix.LoraProvider(**{"rank": 2, "alpha": 3.0} | lora)
        return qwix.apply_lora_to_model(model, provider, *inputs(), rngs=nnx.Rngs(0))

    return built(make, scale)


def ours(scale=0.3):
    sizes = {"width": 16, "num_layers": 1, "num_heads": 2, "mlp_width": 24, "context_length": 999}
    config = js.TransformerConfig(vocab_size=VOCAB, **sizes)
    return built(lambda: js.Transformer(config, rngs=nnx.Rngs(0)), scale)


def inputs():
    tokens = np.random.default_rng(0).integers(VOCAB, size=(2, 7))
    return tokens, np.tile(np.arange(7), (2, 1)), None, np.tile(np.tri(7, dtype=bool), (2, 1, 1))


MODELS = {
    "Qwen3 with LoRA": lambda: theirs(qwen(), module_path=".*([qvo]|up|down)_proj"),
    "Llama3 with QLoRA": lambda: theirs(llama(), module_path=".*[qkvo]_proj", weight_qtype="int8"),
    "Qwen3 with experts": lambda: theirs(qwen(num_experts=3, num_experts_per_tok=2)),
    "Gemma with LoRA": lambda: theirs(old_gemma(False, num_kv_heads=4), module_path=PROJECTIONS),
    "Gemma with more norms": lambda: theirs(old_gemma(True), module_path=".*kv_einsum"),
    "Gemma3": lambda: theirs(new_gemma()),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_gives_tunixs_logits(name):
    model = MODELS[name]()
    expected, _ = nnx.jit(lambda model: model(*map(as_array, inputs())))(model)
    got = jax.jit(lambda model: model(inputs()[0]))(from_tunix(model))
    np.testing.assert_allclose(got, expected, atol=2e-4)


def as_array(value):
    return None if value is None else jnp.asarray(value)


def engine(actor, config=CONFIG):
    tokenizer = TokenizerAdapter(Letters())
    return Rollout(rollout_actor=actor, tokenizer=tokenizer, mesh=MESH, rollout_config=config)


@pytest.mark.parametrize("make", [MODELS["Qwen3 with LoRA"], lambda: Actor(ours())])
def test_the_rollouts_logprobs_are_the_trainers_even_with_a_padding_id_in_a_prompt(make):
    config = replace(CONFIG, top_k=8, eos_tokens=[EOS, PAD], seed=3)
    rollout, prompts = engine(make(), config), ["ab_cd"] * 4 + ["e"] * 3 + ["ab_cd"]
    out, again = (rollout.generate(prompts, config) for _ in range(2))
    completions = np.array([np.pad(row, (0, 6 - len(row))) for row in out.tokens])
    expected = rollout.get_per_token_logps(out.left_padded_prompt_tokens, completions)
    for row, tokens, text, logprobs in zip(
        expected, out.tokens, out.text, out.logprobs, strict=True
    ):
        np.testing.assert_allclose(logprobs, row[: len(tokens)], atol=1e-4)
        assert text == Letters().decode(tokens).rstrip("._")
    assert {row[-1] in (EOS, PAD) for row in out.tokens if len(row) < 6} == {True}
    assert out.text != again.text
    assert out.left_padded_prompt_tokens[4].tolist() == [PAD] * 30 + [BOS, 7]


def test_an_actor_gives_the_models_logits_on_long_padded_rows():
    model, tokens = ours(), np.random.default_rng(0).integers(1, VOCAB, size=(3, 200))
    spans, mask = [(0, 200), (150, 160), (7, 100)], np.zeros((3, 1, 200), bool)
    for row, (start, end) in zip(mask, spans, strict=True):
        row[:, start:end] = True
    arguments = map(as_array, (tokens, tokens, None, mask & np.tri(200, dtype=bool)))
    logits, _ = nnx.jit(lambda actor: actor(*arguments))(Actor(model))
    for row, (start, end) in enumerate(spans):
        alone = jax.jit(type(model).__call__)(model, np.roll(tokens[row : row + 1], -start))
        np.testing.assert_allclose(logits[row, start:end], alone[0, : end - start], atol=1e-4)


def train(actor, steps, mesh=MESH, reference=None, chunk_size=0, offload=False, **options):
    """Runs tunix's GRPO. Gives each step's reward and compilations, and its ratios' gaps to 1."""
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(0.03),
        eval_every_n_steps=1000,
        max_steps=steps,
        compute_logps_chunk_size=chunk_size,
    )
    cluster = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=functools.partial(Rollout, **options),
        training_config=training,
        rollout_config=CONFIG,
        offload_to_cpu=offload,
        gc_collect_after_weight_sync=False,
    )
    rl = rl_cluster.RLCluster(
        actor=actor, reference=reference, tokenizer=Letters(), cluster_config=cluster
    )
    rewards, counts = [], []

    def reward(prompts, completions, **_):
        scores = [text.count("a") / 6 for text in completions]
        rewards.append(np.mean(scores))
        counts.append(len(compiled))
        return scores

    learner = GRPOLearner(
        rl, GRPOConfig(num_generations=8, beta=0.01 if reference else 0.0), reward
    )
    keeping_listeners = mock.patch("jax.monitoring.clear_event_listeners")  # tunix clears them.
    with mesh, keeping_listeners, compilations() as compiled:
        learner.train(itertools.repeat({"prompts": np.array(["bc", "def"])}, steps))
    history = functools.partial(rl.actor_trainer.metrics_logger.get_metric_history, "actor")
    ratios = np.stack([history(f"is_ratio/{end}", "train") for end in ("min", "max")])
    return rewards, counts, np.abs(ratios - 1)


def test_grpo_trains_tunixs_model_through_lora():
    rewards, counts, gaps = train(theirs(qwen(), 0.3, module_path=PROJECTIONS), 16)
    assert np.mean(rewards[-4:]) > np.mean(rewards[:4]) + 0.3
    assert counts[-1] == counts[1]
    assert gaps.max() < 1e-4  # So each step's rollouts had its weights.


def test_grpo_trains_our_model_with_speculation():
    rewards, counts, gaps = train(Actor(ours(0.1)), 16, drafter=js.NgramDrafter(2))
    assert np.mean(rewards[-4:]) > np.mean(rewards[:4]) + 0.3
    assert counts[-1] == counts[1]
    assert gaps.max() < 1e-4


def test_grpo_trains_our_adapters_on_two_devices_against_a_reference():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(1, 2), ("fsdp", "tp"))
    policy = js.add_lora(jax.random.key(0), ours(0.2), rank=4)
    rewards, _, gaps = train(Actor(policy), 12, mesh, Actor(policy.without_lora()), chunk_size=4)
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2
    assert gaps.max() < 1e-4


def test_float32_weights_learn_through_a_pass_in_16_bits_and_may_be_offloaded():
    actor = Actor(ours(0.1), "bfloat16")
    assert jax.eval_shape(lambda: actor(*map(as_array, inputs()), True))[0].dtype == jnp.bfloat16
    rewards, _, gaps = train(actor, 8, offload=True)
    assert np.mean(rewards[-2:]) > np.mean(rewards[:2]) + 0.3
    assert gaps.max() < 0.1


def test_a_bit_exact_actor_gets_its_logprobs_from_tunixs_own_function(monkeypatch):
    monkeypatch.setattr(tunix, "backend_info", lambda model: js.BackendInfo("pallas", "", True))
    rollout = engine(Actor(ours()))
    out = rollout.generate(["a"] * 8, CONFIG)
    completions = np.array([np.pad(row, (0, 6 - len(row))) for row in out.tokens])
    expected = rollout.get_per_token_logps(out.left_padded_prompt_tokens, completions)
    for row, logprobs in zip(expected, out.logprobs, strict=True):
        np.testing.assert_array_equal(logprobs, row[: len(logprobs)])


@pytest.mark.gpu
def test_on_the_kernels_every_first_ratio_is_exactly_1():
    sizes = {"width": 256, "num_layers": 2, "num_heads": 4, "mlp_width": 512, "context_length": 64}
    model = js.Transformer(js.TransformerConfig(vocab_size=VOCAB, **sizes), rngs=nnx.Rngs(0))
    _, _, gaps = train(Actor(model, "bfloat16"), 3)
    assert gaps.max() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: engine(ours()), "or a Transformer in an Actor; got Transformer"),
        (lambda: engine(theirs(old_gemma(True, attn_logits_soft_cap=50.0))), "have no cap"),
        (lambda: engine(theirs(qwen(), module_path=".*")), "only the projections .* got lm_head"),
        (lambda: engine(Actor(ours()), replace(CONFIG, beam_size=2)), "beam_size must be None"),
        (lambda: Actor(ours())(*inputs()[:3], None), "turn tunix's sequence packing off"),
        (lambda: engine(Actor(ours(np.nan))).generate(["a"] * 8, CONFIG), "may hold NaN"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError, FloatingPointError), match=message):
        call()
