"""`score`: its values, its gradient and its memory. Across turns, see test_turns.py."""

import operator
from dataclasses import dataclass, replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from tests import oracle
from tests.compilations import compilations
from tests.models.tiny import tiny_hybrid, tiny_model
from tests.tables import random_model, static

MODEL = random_model(5, context_length=12)
PROMPTS, CONTINUATIONS = [[1, 2, 3], [4], [0, 1]], [[2, 2], [], [3, 0, 4, 4, 1]]
KINDS = ("logprobs", "tempered_logprobs", "raw_logprobs")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bigram:
    """Little but a head."""

    embedding: jax.Array
    unembedding: jax.Array
    vocab_size: int = static(0)
    context_length, eos = None, ()

    def init_cache(self, batch_size, capacity):
        return ()

    def forward(self, cache, block, pending=None, *, layers=()):
        return js.ModelOutput(self.embed(block.tokens), ())

    def commit(self, cache, pending, nodes, count):
        return cache

    def embed(self, tokens):
        return self.embedding[tokens % len(self.embedding)]

    def head(self, hidden):
        return hidden @ self.unembedding.T


def test_each_form_of_continuations_gets_the_references_logprobs():
    expected = np.zeros((2, 3, 5))
    for row, (prompt, tokens) in enumerate(zip(PROMPTS, CONTINUATIONS, strict=True)):
        for place, token in enumerate(tokens):
            logits = MODEL.logits_after(prompt + tokens[:place])
            expected[:, row, place] = [np.log(oracle.probs(logits, t)[token]) for t in (0.5, 1)]
    padded = np.array([row + [-1] * (5 - len(row)) for row in CONTINUATIONS])
    for given in (CONTINUATIONS, padded):
        scores = js.score(MODEL, PROMPTS, given, js.SamplingParams(0.5))
        got = scores.tempered_logprobs, scores.raw_logprobs
        np.testing.assert_allclose(got, expected, atol=1e-5)
        np.testing.assert_array_equal(scores.mask, padded >= 0)


def test_the_entropies_and_the_best_tokens_are_the_references():
    params = js.SamplingParams(0.5, top_k=2)
    scores = js.score(MODEL, PROMPTS, CONTINUATIONS, params, entropy=True, top_logprobs=3)
    scores = jax.device_get(scores)
    for row, place in zip(*np.nonzero(scores.mask), strict=True):
        logits = MODEL.logits_after(PROMPTS[row] + CONTINUATIONS[row][:place])
        at, best = jax.tree.map(operator.itemgetter((row, place)), scores), np.argsort(-logits)[:3]
        tempered = oracle.probs(logits, 0.5)
        kept = tempered[best[:2]] / tempered[best[:2]].sum()
        assert at.top_tokens.tolist() == best.tolist()
        assert at.is_greedy == (CONTINUATIONS[row][place] == best[0])
        got = at.entropy, at.tempered_entropy, *at.top_logprobs, *at.top_raw_logprobs
        entropies = (-(p * np.log(p)).sum() for p in (kept, tempered))
        wanted = *entropies, *np.log(kept), -np.inf, *np.log(oracle.probs(logits, 1)[best])
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert 0 < scores.is_greedy.sum() < scores.mask.sum()
    assert (scores.top_tokens[~scores.mask] == -1).all()
    assert not scores.top_logprobs[~scores.mask].any()


def test_pieces_give_the_values_and_gradient_of_one_pass_over_all_logits(monkeypatch):
    model = tiny_model(num_layers=1, context_length=512)
    size = model.vocab_size
    # The history is longer than a chunk of the cache, and the last piece is short.
    for name in ("_LOGITS_AT_ONCE", "_LOGITS_AT_ONCE_ON_CPU"):
        monkeypatch.setattr(f"jaxspec.scoring.score.{name}", 2 * 3 * size)
    monkeypatch.setattr("jaxspec.scoring.score._SAVED_STATE_BYTES", 2**13)
    rng = np.random.default_rng(0)
    started = js.Sequences.start(rng.integers(size, size=(2, 9)), 11, prompt_capacity=250)
    tokens = js.forward_tokens(started, rng.integers(4, size=(2, 11)))
    out = js.Generation(**vars(tokens), stats=None)
    controls = {"params": js.SamplingParams(0.7, top_k=5), "processors": [js.Penalties(2, 1, 1)]}

    def whole(model):
        return js.rescore(out.align(model(out.history(pad=0))), out, **controls)

    def with_gradient(scoring):
        def total(model):
            scores = scoring(model)
            values = jnp.stack([getattr(scores, kind) for kind in KINDS])
            return values.sum(), values

        return jax.jit(jax.grad(total, has_aux=True))(model)

    got = with_gradient(lambda model: js.score(model, out, **controls))
    chex.assert_trees_all_close(got, with_gradient(whole), rtol=1e-4, atol=1e-4)


def test_the_head_needs_under_a_gigabyte_forward_and_backward():
    size, width, processors = 151_936, 512, [js.Penalties(1.1)]
    weights = (jax.ShapeDtypeStruct((rows, width), jnp.float32) for rows in (64, size))
    tokens = (jax.ShapeDtypeStruct((8, length), jnp.int32) for length in (1, 4095))

    def loss(model, prompts, continuations):
        scores = js.score(model, prompts, continuations, js.SamplingParams(0.7), processors)
        return scores.tempered_logprobs.sum()

    compiled = jax.jit(jax.grad(loss)).lower(Bigram(*weights, size), *tokens).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**9


def test_a_bfloat16_gradient_is_no_worse_for_being_summed_over_pieces(monkeypatch):
    model = tiny_model(num_layers=1, tied_head=False, context_length=512, dtype="bfloat16")
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=(1, 497))
    for name in ("_LOGITS_AT_ONCE", "_LOGITS_AT_ONCE_ON_CPU"):
        monkeypatch.setattr(f"jaxspec.scoring.score.{name}", 2 * model.vocab_size)  # 256 pieces.

    def in_pieces(model):
        return js.score(model, tokens[:, :1], tokens[:, 1:]).logprobs.sum()

    def plain(model):
        return jax.nn.log_softmax(model(tokens[:, :-1]))[0, np.arange(496), tokens[0, 1:]].sum()

    ours, theirs = (
        np.float64(jax.jit(lambda model, f=f: jax.grad(f)(model).unembedding[...])(model))
        for f in (in_pieces, plain)
    )
    # Less than one rounding apart.
    assert np.linalg.norm(ours - theirs) < 2**-9 * np.linalg.norm(theirs)


def test_a_repeated_tokens_embedding_gets_its_whole_gradient():
    model, tokens = tiny_model(dtype="bfloat16"), jnp.full((1, 1024), 3)
    gradient = jax.jit(jax.grad(lambda model: model.embed(tokens).sum()))(model)
    assert gradient.embedding[3].tolist() == [1024] * model.config.width


def test_rescore_keeps_the_bfloat16_gradient_of_a_likely_token():
    """Its two terms, 1 and -p, differ by less than bfloat16 can tell."""
    tokens = js.forward_tokens(js.Sequences.start([[1]], 1, capacity=1), [[0]])
    out, logits = js.Generation(**vars(tokens), stats=None), jnp.array([[[8, 0]]], jnp.bfloat16)
    gradient = jax.grad(lambda logits: js.rescore(logits, out, None).logprobs.sum())(logits)
    np.testing.assert_allclose(np.float32(gradient[0, 0]), [3.3535e-4, -3.3535e-4], rtol=2**-8)


def test_recurrent_layers_are_scored_a_chunk_at_a_time():
    hybrid = tiny_hybrid()
    config = replace(hybrid.config, context_length=2048, mixers=hybrid.config.mixers[:1] * 2)
    model = jax.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0)))

    def scored(model, tokens):
        return js.score(model, tokens[:, :1], tokens[:, 1:])

    compiled = jax.jit(scored).lower(model, jax.ShapeDtypeStruct((1, 2048), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 2048**2  # One matrix of floats.


@pytest.mark.parametrize("form", [list, np.array], ids=["lists", "arrays"])
def test_new_lengths_in_a_bucket_compile_nothing(form):
    def score(length):
        return js.score(MODEL, form([[1] * (1 + length % 3)] * 3), form([[2] * length] * 3))

    longest = np.asarray(score(9).logprobs)
    with compilations() as compiled:
        scores = [score(length) for length in range(1, 9)]
    assert not compiled
    assert [each.mask.shape for each in scores] == [(3, length) for length in range(1, 9)]
    np.testing.assert_array_equal(scores[5].logprobs, longest[:, :6])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.gpu
def test_on_the_kernels_equal_logits_give_the_rollouts_bits(dtype):
    size = 5000
    table = 3 * jax.random.normal(jax.random.key(1), (size, 64), dtype)
    model = Bigram(jnp.eye(64, dtype=dtype), table, size)  # Its products are exact.
    params = js.SamplingParams([0.7, 1.0, 1.3], top_k=[0, 0, 40], top_p=[0.9, 1.0, 0.95])
    for processors, drafter in (([], js.NgramDrafter()), ([js.Penalties(1.2, 0.3)], None)):
        controls = {"params": params, "processors": processors, "backend": "pallas"}
        records = {"max_new_tokens": 16, "logprobs": True, "kept_tokens": 8, "drafter": drafter}
        out = js.generate(jax.random.key(0), model, PROMPTS, **records, **controls)
        logits = out.align(model.head(model.embed(out.history(pad=0))))
        for scores in (js.rescore(logits, out, **controls), js.score(model, out, **controls)):
            for kind in KINDS:
                np.testing.assert_array_equal(getattr(scores, kind), getattr(out, kind), kind)


def test_a_function_model_is_differentiable_in_its_weights():
    table = jnp.zeros((5, 5)).at[1, 0].set(2)
    model = js.FunctionModel(lambda table, tokens: table[tokens], 5, table)

    def ours(model):
        scores = js.score(model, [[1]], [[3]], entropy=True, top_logprobs=1)
        return (scores.raw_logprobs + 2 * scores.entropy + 3 * scores.top_logprobs[..., 0]).sum()

    def plain(table):
        logprobs = jax.nn.log_softmax(table[1])
        return logprobs[3] - 2 * jnp.exp(logprobs) @ logprobs + 3 * logprobs[0]

    got, wanted = jax.jit(jax.grad(ours))(model).weights, jax.jit(jax.grad(plain))(table)
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_traced_faults_score_nan_in_their_own_rows():
    prompts = np.ones((4, 8), np.int32), np.array([2, 2, 8, 0])
    tokens = np.array([[1, 2, 9, 9, 9], [1, 9, 0, 0, 0], [1] * 5, [1] * 5]), np.array([2, 2, 5, 1])
    scores = jax.jit(lambda *given: js.score(MODEL, *given).raw_logprobs)(prompts, tokens)
    assert np.isnan(scores).sum(axis=1).tolist() == [0, 2, 5, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PROMPTS,), "continuations must be given, unless prompts is a Generation"),
        ((PROMPTS, [[1]]), "continuations must have an entry for each row, 3; got 1"),
        (([[1]], [[5]]), "continuations must be ids from 0 to 4; got 5"),
        (([[]], [[1]]), r"prompts\[0\] is empty"),
        (([[1] * 5], [[1] * 8]), r"context of 12 tokens; got 5 \+ 8 in row 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.score(MODEL, *arguments)


def test_a_generation_brings_its_own_continuations_or_follows_other_prompts():
    out = js.forward_tokens(js.Sequences.start([[4]] * 3, 5), CONTINUATIONS)
    with pytest.raises(TypeError, match=r"got SamplingParams\. Pass params= by name"):
        js.score(MODEL, out, js.SamplingParams())
    moved, plain = (js.score(MODEL, PROMPTS, each) for each in (out, CONTINUATIONS))
    np.testing.assert_allclose(moved.raw_logprobs[:, :5], plain.raw_logprobs, atol=1e-6)
