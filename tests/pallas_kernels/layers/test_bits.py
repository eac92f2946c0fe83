"""On a GPU, logits are a function of the weights and the tokens before them, bit for bit."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from pallas_kernels.support import H100, assuming
from tests.models.random_weights import random_lora, random_model, small_config
from tests.published_shapes import DELTA_NET, EXPERTS
from tests.published_shapes import SHAPES as PUBLISHED

pytestmark = pytest.mark.kernels


GPT2 = {"rope_theta": None, "norm": "layer", "activation": "gelu_tanh", "gated_mlp": False}
BIASES = dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), True)
GEMMA = {"norm_place": "both", "norm_offset": True, "embedding_scale": 31.0, "logit_cap": 30.0}
PARTIAL = (1,) * 32 + (0,) * 96
SHAPES = {
    "Qwen3": small_config(8192, 1024, 16, 3072, num_kv_heads=8, head_dim=128, qk_norm=True),
    "SmolLM2": small_config(8192, 576, 9, 1536, num_kv_heads=3),
    "GPT-2": small_config(50_257, 960, 15, 3840, **GPT2, **BIASES),
    "Gemma": small_config(8192, 960, 4, 2560, num_kv_heads=1, head_dim=256, window=100, **GEMMA),
    "Qwen3 experts": PUBLISHED["Qwen3-30B-A3B"].config(
        vocab_size=8192, qk_norm=True, mlps=(EXPERTS["Qwen3-30B-A3B"],)
    ),
    "gpt-oss": PUBLISHED["gpt-oss-20b"].config(
        vocab_size=8192, window=128, sink_logits=True, mlps=(EXPERTS["gpt-oss-20b"],), **BIASES
    ),
    "Qwen3.5": PUBLISHED["Qwen3.5-35B-A3B"].config(
        vocab_size=8192,
        num_layers=2,
        attention_gate=True,
        mixers=(DELTA_NET, js.AttentionConfig(num_kv_heads=2, head_dim=256, rope_scaling=PARTIAL)),
        mlps=(512, EXPERTS["Qwen3.5-35B-A3B"]),
    ),
    "Gemma 4": PUBLISHED["Gemma-4-26B-A4B, global"].config(
        vocab_size=8192,
        num_layers=2,
        value_norm=True,
        mixers=tuple(
            js.AttentionConfig(num_kv_heads=2, head_dim=512, keys_from=layer) for layer in (None, 0)
        ),
        mlps=(2112, EXPERTS["Gemma-4-26B-A4B"]),
        **GEMMA,
    ),
}
SHAPES |= {f"{name} with adapters": SHAPES[name] for name in ("Qwen3", "Qwen3 experts")}
# Decoding crosses the end of a tile, of a window, and of all eight lanes' first and second tiles.
LENGTHS, NEW_TOKENS = (1, 50, 90, 500, 1010, 64, 513, 7), 24
PARAMS = js.SamplingParams(temperature=np.tile([0, 0.7], 4), top_p=0.9)
RECORDS = "tokens", "logprobs", "tempered_logprobs", "raw_logprobs"
every_shape = pytest.mark.parametrize("shape", SHAPES)


class Rollout:
    """Eight requests, decoded plainly in one batch: what every other way must give."""

    def __init__(self, shape):
        rng = np.random.default_rng(1)
        self.model, self.keys = random_model(SHAPES[shape]), js.request_keys(jax.random.key(0), 8)
        if "adapters" in shape:
            self.model = random_lora(self.model)
        self.prompts = [rng.integers(40, size=length).tolist() for length in LENGTHS]
        self.output = self.generate()

    def generate(self, rows=range(8), call=js.generate, **options):
        rows = np.array(rows)
        params = PARAMS.replace(temperature=PARAMS.temperature[rows])
        prompts = [self.prompts[row] for row in rows]
        options = {"max_new_tokens": NEW_TOKENS, "logprobs": True, **options}
        return call(self.keys[rows], self.model, prompts, params, **options)

    def assert_equal(self, output, rows=range(8)):
        for name in RECORDS:
            got, wanted = (np.asarray(getattr(each, name)) for each in (output, self.output))
            np.testing.assert_array_equal(got[:, :NEW_TOKENS], wanted[rows, :NEW_TOKENS], name)


rollout_of = functools.cache(Rollout)


@pytest.mark.gpu
@every_shape
def test_the_batch_the_capacities_and_the_chunk_change_nothing(shape):
    rollout = rollout_of(shape)
    assert js.backend_info(model=rollout.model).bit_exact
    assert len(np.unique(rollout.output.raw_logprobs)) > 100
    rollout.assert_equal(rollout.generate([4], prefill_chunk_size=7, capacity=700), [4])
    rows = np.random.default_rng(2).integers(8, size=256)
    rollout.assert_equal(rollout.generate(rows, prefill_chunk_size=100), rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KnowingDrafter:
    """Hides the true tokens at shifting places in a tree of 40 nodes, so that deep ones count."""

    truth: jax.Array
    max_depth = 5

    def init(self, target, sequences):
        return None

    def propose(self, state, context):
        depth, place = np.divmod(np.arange(39), 8)
        made = context.sequences.lengths[:, None]
        true_place = (3 * (made + depth) + made) % 8
        tokens = jnp.take_along_axis(self.truth, made + depth, axis=1, mode="clip")
        tokens = jnp.where(place == true_place, tokens, 100 + place)
        parents = jnp.where(depth > 0, 1 + 8 * (depth - 1) + (true_place + 5) % 8, 0)
        root = context.root[:, None]
        nodes = jnp.hstack([root, tokens]), jnp.hstack([jnp.full_like(root, -1), parents])
        return js.DraftTree(*nodes, jnp.full(len(root), 40), self.max_depth)

    def prefill(self, state, *_):
        return state

    update = prefill


@pytest.mark.gpu
@every_shape
@pytest.mark.parametrize("rows", [[3], list(range(8))], ids=["alone", "batch"])
def test_a_place_in_a_tree_changes_nothing(shape, rows):
    rollout = rollout_of(shape)
    output = rollout.generate(rows, drafter=KnowingDrafter(rollout.output.tokens[np.array(rows)]))
    rollout.assert_equal(output, rows)
    assert output.stats.rounds.max() <= NEW_TOKENS // 4


def network(cls, model, **options):
    config, profile = dataclasses.replace(model.config, num_layers=1), js.TargetProfile.of(model)
    return cls(profile, config, [-1, 0], rngs=nnx.Rngs(0), dtype=model.dtype, **options)


DRAFTERS = {
    "n-gram": lambda model: js.NgramDrafter(),
    "model": js.ModelDrafter,
    "lookahead": lambda model: js.LookaheadDrafter(),
    "EAGLE-3": lambda model: js.EagleDrafter(network(js.EagleNetwork, model), 3),
    "DSpark": lambda model: js.BlockDrafter(
        network(js.BlockNetwork, model, block_size=4, mask_token=0, markov_rank=64)
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_drafter_changes_nothing(drafter):
    rollout = rollout_of("SmolLM2")
    drafter = DRAFTERS[drafter](rollout.model)
    rollout.assert_equal(rollout.generate(drafter=drafter, verifier="match"))


@pytest.mark.gpu
def test_timing_an_adaptives_rounds_changes_nothing():
    rollout = rollout_of("Qwen3.5")
    rollout.assert_equal(rollout.generate(drafter=js.Adaptive(js.NgramDrafter(), lengths=[0, 4])))


@pytest.mark.gpu
def test_streams_and_slots_change_nothing():
    rollout = rollout_of("Qwen3")
    wanted = jax.device_get(rollout.output)
    chunks = list(rollout.generate(call=js.stream))
    for row in range(8):
        streamed = np.concatenate([chunk.logprobs for chunk in chunks if chunk.row == row])
        np.testing.assert_array_equal(streamed, wanted.logprobs[row, :NEW_TOKENS])
    requests = [
        js.Request(prompt, PARAMS.replace(temperature=temperature))
        for prompt, temperature in zip(rollout.prompts, PARAMS.temperature, strict=True)
    ]
    options = {"max_new_tokens": NEW_TOKENS, "logprobs": True, "batch_size": 3}
    for done in js.generate_many(jax.random.key(0), rollout.model, requests, **options):
        rollout.assert_equal(done.output, [done.index])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["SmolLM2", "gpt-oss", "Qwen3.5", "Gemma 4"])
def test_pages_and_shared_prefixes_change_nothing(shape):
    rollout = rollout_of(shape)
    options = {"max_new_tokens": NEW_TOKENS, "logprobs": True, "batch_size": 3}
    pool = js.Scheduler(jax.random.key(0), rollout.model, cache_bytes=2**29, **options)
    for row in 2 * [*range(8)]:
        params = PARAMS.replace(temperature=PARAMS.temperature[row])
        pool.add(js.Request(rollout.prompts[row], params, key=rollout.keys[row]))
    for done in pool:
        rollout.assert_equal(done.output, [done.index % 8])
    assert pool.stats.reused_tokens >= sum(LENGTHS) - 8


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["SmolLM2", "gpt-oss", "Qwen3.5"])
def test_a_prefill_between_rounds_changes_nothing(shape):
    rollout, rows = rollout_of(shape), [1, 4, 6]
    options = {"max_new_tokens": NEW_TOKENS, "logprobs": True, "batch_size": 3}
    sizes = {"cache_bytes": 2**29, "prompt_capacity": 1024}
    pool = js.Scheduler(jax.random.key(0), rollout.model, **sizes, **options)
    pool._dispatcher.caches.prefill_per_round = 256
    for row in rows:
        params = PARAMS.replace(temperature=PARAMS.temperature[row])
        pool.add(js.Request(rollout.prompts[row], params, key=rollout.keys[row]))
        if row == rows[0]:
            pool.step()
    pool.step()
    assert [len(pool.peek(index)[0].tokens) for index in range(2)] == [2, 0]
    for done in pool:
        rollout.assert_equal(done.output, [rows[done.index]])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["Gemma", "Qwen3 experts", "gpt-oss", "Qwen3.5", "Gemma 4"])
def test_a_second_turn_on_cached_pages_has_the_bits_of_score(shape):
    model, prompts = rollout_of(shape).model, rollout_of(shape).prompts[1:5]
    options = {"max_new_tokens": NEW_TOKENS, "logprobs": True, "batch_size": 3}
    pool = js.Scheduler(jax.random.key(0), model, cache_bytes=2**29, **options)
    for prompt in prompts:
        pool.add(prompt)
    for done in list(pool):
        pool.add([5, 6, 7], after=done)
    batch = js.Generation.stack(pool)
    assert batch.mask.sum() == 2 * NEW_TOKENS * len(prompts)
    assert pool.stats.reused_tokens >= sum(map(len, prompts)) - len(prompts)
    np.testing.assert_array_equal(js.score(model, batch).logprobs, batch.logprobs)


@pytest.mark.gpu
def test_drafting_in_calls_that_are_queued_ahead_changes_nothing():
    rollout, rows = rollout_of("SmolLM2"), np.repeat([3, 4, 6], 5)
    options = {"drafter": js.ModelDrafter(rollout.model, 2), "verifier": "match"}
    sizes = {"max_new_tokens": NEW_TOKENS, "batch_size": 16, "cache_bytes": 2**28}
    pool = js.Scheduler(jax.random.key(0), rollout.model, logprobs=True, **sizes, **options)
    for row in rows:
        params = PARAMS.replace(temperature=PARAMS.temperature[row])
        pool.add(js.Request(rollout.prompts[row], params, key=rollout.keys[row]))
    for done in pool:
        rollout.assert_equal(done.output, [rows[done.index]])
    assert pool.stats.prefilled_tokens == sum(LENGTHS[row] - 1 for row in {*rows})
    chunks = list(rollout.generate([3], call=js.stream, **options))
    rollout.assert_equal(chunks[-1].output, [3])
    assert len(chunks) == chunks[-1].output.stats.rounds[0] < NEW_TOKENS


@pytest.mark.gpu
def test_a_full_batch_of_groups_that_drains_changes_nothing():
    """With the defaults: packed prefill, shared prefixes read once, and ever smaller batches."""
    rollout, rng = rollout_of("Qwen3"), np.random.default_rng(3)
    counts = 62, 30, 22, 6
    rows, limits = np.repeat(range(8), 15), rng.permutation(np.repeat([2, 5, 9, 24], counts))
    pool = js.Scheduler(
        jax.random.key(0), rollout.model, max_new_tokens=1, logprobs=True, cache_bytes=2**28
    )
    for row, limit in zip(rows, limits, strict=True):
        params = PARAMS.replace(temperature=PARAMS.temperature[row])
        pool.add(
            js.Request(rollout.prompts[row], params, max_new_tokens=limit, key=rollout.keys[row])
        )
    for _ in range(8):  # With these, the prompts fill a large pass.
        pool.add(rng.integers(40, size=1000).tolist())
    wanted, finished = jax.device_get(rollout.output), []
    while len(pool):
        finished += pool.step()
    assert len(finished) == 128
    for done in sorted(finished, key=lambda done: done.index)[:120]:
        for name in RECORDS:
            got, plain = getattr(done.output, name)[0], getattr(wanted, name)[rows[done.index]]
            np.testing.assert_array_equal(got[: limits[done.index]], plain[: limits[done.index]])


@pytest.mark.gpu
@every_shape
def test_every_importance_ratio_is_one_in_a_training_step(shape):
    model, output = rollout_of(shape).model, rollout_of(shape).output

    def loss(model, output):
        scores = js.rescore(output.align(model(output.history(pad=0))), output, PARAMS)
        return scores.tempered_logprobs.sum(), scores

    gradient, scores = jax.jit(jax.grad(loss, has_aux=True))(model, output)
    for name in RECORDS[1:]:
        np.testing.assert_array_equal(getattr(scores, name), getattr(output, name), name)
    if any(layer.experts for layer in model.layers):
        return  # In float32 some tokens choose other experts, and so have another gradient.
    exact, _ = jax.jit(jax.grad(loss, has_aux=True))(jax.tree.map(jnp.float32, model), output)
    for got, wanted in zip(*map(jax.tree.leaves, jax.device_get((gradient, exact))), strict=True):
        assert np.linalg.norm(np.float32(got) - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.gpu
@every_shape
def test_groups_scored_from_float32_master_weights_have_the_rollouts_bits(shape):
    rollout, rows = rollout_of(shape), np.repeat(range(8), 2)
    params = PARAMS.replace(temperature=np.full(16, 0.7))
    prompts = [rollout.prompts[row] for row in rows]
    options = {"max_new_tokens": NEW_TOKENS, "logprobs": True}
    output = js.generate(jax.random.key(1), rollout.model, prompts, params, **options).grouped(2)
    # They round to the rollout's weights. Adapters are in float32 already.
    master = jax.tree.map(
        lambda weight: weight if weight.dtype == "float32" else jnp.float32(weight) * (1 + 2**-10),
        rollout.model,
    )

    def loss(master, output):
        scores = js.score(jax.tree.map(jnp.bfloat16, master), output, params=params)
        return scores.logprobs.sum(), scores

    gradient, scores = jax.jit(jax.grad(loss, has_aux=True))(master, output)
    for name in RECORDS[1:]:
        np.testing.assert_array_equal(getattr(scores, name), getattr(output, name), name)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [False, True], ids=["weights", "cache"])
@pytest.mark.parametrize("shape", ["Qwen3", "Qwen3 experts", "Qwen3 with adapters"])
def test_a_trainer_that_rounds_has_the_bits_of_int8_rollouts(shape, cache):
    model, rng = random_model(SHAPES[shape]), np.random.default_rng(1)
    policy = random_lora(model) if "adapters" in shape else model
    small = js.quantize(policy, cache=cache)
    assert js.backend_info(model=small).bit_exact
    options = {"max_new_tokens": NEW_TOKENS, "num_samples": 2, "logprobs": True}
    pool = js.Scheduler(jax.random.key(0), small, batch_size=8, cache_bytes=2**28, **options)
    for length in LENGTHS:
        pool.add(rng.integers(40, size=length).tolist())
    batch = js.Generation.stack(sorted(pool, key=lambda done: done.index), group_size=2)

    def loss(policy, batch):
        logprobs = js.score(js.quantize(policy, cache=cache, trainable=True), batch).logprobs
        return logprobs.sum(), logprobs

    gradient, logprobs = jax.jit(jax.grad(loss, has_aux=True))(policy, batch)
    assert len(np.unique(logprobs)) > 100
    np.testing.assert_array_equal(logprobs, batch.logprobs)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient))


@pytest.mark.gpu
def test_score_vmap_and_jvp_keep_the_bits():
    model, output = rollout_of("SmolLM2").model, rollout_of("SmolLM2").output
    scores = js.score(model, output, params=PARAMS)
    for name in RECORDS[1:]:
        np.testing.assert_array_equal(getattr(scores, name), getattr(output, name), name)
    tokens, call = output.history(pad=0)[:, :70], jax.jit(js.Transformer.__call__)
    wanted = call(model, tokens)
    mapped = jax.jit(jax.vmap(call, (None, 0)))(model, tokens.reshape(2, 4, 70))
    np.testing.assert_array_equal(mapped.reshape(wanted.shape), wanted)
    moved = jax.jit(lambda model: jax.jvp(lambda m: m(tokens), (model,), (model,)))(model)
    np.testing.assert_array_equal(moved[0], wanted)
    assert np.isfinite(moved[1]).all()


@pytest.mark.gpu
def test_forced_tokens_cost_nothing_and_score_replays_a_constraint():
    model, tokenizer, budgets = (
        random_model(SHAPES["SmolLM2"]),
        js.ByteTokenizer(),
        np.arange(8) + 2,
    )
    keys = {"properties": {x: {"type": "boolean"} for x in "abc"}, "additionalProperties": False}
    options = {"required": True, "after": "</think>", "call_format": "llama3"}
    calls = js.Constraint.tools([{"name": "f", "parameters": keys}], tokenizer, **options)
    rules = {"params": js.SamplingParams(0.7, top_p=0.9), "stop": js.Stop(eos=300)}
    rules["processors"] = [js.ThinkingBudget(budgets, "</think>", tokenizer), calls]
    options = {"max_new_tokens": 128, "logprobs": True, "drafter": js.NgramDrafter(), **rules}
    output = js.generate(jax.random.key(0), model, [[1, 2]] * 8, **options)
    assert (output.finish_reason == js.FinishReason.EOS).all()
    assert output.tokens_per_round > 1.5
    forced = np.arange(8)[:, None], budgets[:, None] + np.arange(8)
    assert np.asarray(output.tokens)[forced].tolist() == [list(b"</think>")] * 8
    assert not np.any([np.asarray(getattr(output, x))[forced] for x in RECORDS[1:3]])
    scores = js.score(model, output, **rules)
    for name in RECORDS[1:]:
        np.testing.assert_array_equal(getattr(scores, name), getattr(output, name), name)


@pytest.mark.gpu
def test_check_model_holds_a_model_to_its_bits():
    config = dataclasses.replace(SHAPES["SmolLM2"], num_layers=1, sink_logits=True)
    model = random_model(config, jnp.float16)
    assert set(js.testing.check_model(model, model, bitwise=True).values()) == {0}


@pytest.mark.gpu
def test_three_steps_of_rl_with_adapters_have_every_first_ratio_at_one():
    """In Qwen3-4B's shape. A prompt, a reply, a tool's result and a reply make 4,096 tokens."""
    sizes = {"num_layers": 36, "num_kv_heads": 8, "head_dim": 128, "qk_norm": True}
    config = small_config(151_936, 2560, 32, 9728, **sizes)
    assert_first_ratios_are_one(dataclasses.replace(config, context_length=8192), 1024)


def assert_first_ratios_are_one(config, part):
    model, rng = (
        js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16"),
        np.random.default_rng(0),
    )
    policy = js.add_lora(jax.random.key(0), model)
    graph, adapters, frozen = nnx.split(policy, nnx.LoRAParam, ...)
    options = {"prompt_capacity": part, "capacity": 3 * part, "num_samples": 4, "logprobs": True}
    options |= {"max_new_tokens": part, "drafter": js.NgramDrafter(), "cache_bytes": 2**23 * part}
    pool = js.Scheduler(jax.random.key(1), policy, **options)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(adapters, frozen, batch):
        logprobs = js.score(nnx.merge(graph, adapters, frozen), batch).logprobs
        return -logprobs.mean(), logprobs

    for _ in range(3):
        prompt, result = rng.integers(config.vocab_size, size=(2, part)).tolist()
        pool.add(prompt)
        for done in list(pool):
            pool.add(result, after=done)
        batch = js.Generation.stack(pool, group_size=4)
        gradients, logprobs = gradient(adapters, frozen, batch)
        assert batch.mask.sum() == 8 * part
        np.testing.assert_array_equal(logprobs, batch.logprobs)
        assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))
        adapters = jax.tree.map(lambda x, slope: x - 1e-3 * jnp.sign(slope), adapters, gradients)
        pool.set_model(nnx.merge(graph, adapters, frozen))
    assert all(np.any(each) for each in jax.tree.leaves(adapters))


@every_shape
def test_backend_info_promises_every_familys_bits(shape):
    model = nnx.eval_shape(
        lambda: js.Transformer(SHAPES[shape], rngs=nnx.Rngs(0), dtype="bfloat16")
    )
    with assuming(H100):
        assert js.backend_info(model=model).bit_exact is True
