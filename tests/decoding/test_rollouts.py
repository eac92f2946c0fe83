"""What is recorded about each token, and rescoring it."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests import oracle
from tests.decoding.cases import Case, next_probs, processed
from tests.tables import BUSHY, CHECKSUMS, noisy_copy, random_model

MODEL = random_model(2)
SHARED = {"prompt": (1, 2), "frequency": 0.5, "min_length": 5, "eos": (0,), "max_new_tokens": 12}
CASES = [
    Case(temperature=0.7, top_k=2, **SHARED),
    Case(temperature=1.5, top_p=0.9, **SHARED),
    Case(temperature=1.0, **SHARED),
    Case(temperature=0.0, **SHARED),
]
CONTROLS = {
    "params": js.SamplingParams(
        *([getattr(case, name) for case in CASES] for name in ("temperature", "top_k", "top_p"))
    ),
    "processors": [js.Penalties(frequency=0.5), js.MinLength(5)],
    "stop": js.Stop(0),
}
KINDS = ("logprobs", "tempered_logprobs", "raw_logprobs")
LIMIT = 3
DRAFTERS = {"match": BUSHY, "rejection": js.ModelDrafter(noisy_copy(MODEL, 0.3), 2), "plain": None}


@functools.cache
def rollouts(way):
    options = {"top_logprobs": LIMIT, "entropy": True, "kept_tokens": LIMIT}
    call = (jax.random.key(1), MODEL, [[1, 2]] * 4)
    return js.generate(*call, max_new_tokens=12, drafter=DRAFTERS[way], **CONTROLS, **options)


@pytest.fixture
def out():
    return rollouts("match")


def full_pass(table, tokens):
    checksums = jnp.cumsum((1 + jnp.arange(tokens.shape[1])) * (tokens + 1), axis=1)
    return table[checksums % CHECKSUMS, tokens]


@jax.jit
def rescored(table, out):
    """The log-probs, and the gradient of their sum."""

    def total(table):
        scores = js.rescore(out.align(full_pass(table, out.history(pad=0))), out, **CONTROLS)
        return scores.logprobs.sum(), scores

    gradient, scores = jax.grad(total, has_aux=True)(table)
    return scores, gradient


def entropy(probs):
    return -np.sum(probs[probs > 0] * np.log(probs[probs > 0]))


@pytest.mark.parametrize("way", DRAFTERS)
def test_records_are_the_references(way):
    out = jax.tree.map(np.asarray, rollouts(way))
    assert out.tokens_per_round > 1.5 or way == "plain"
    for row, (case, tokens) in enumerate(zip(CASES, out.to_lists(include_eos=True), strict=True)):
        for index in range(len(tokens)):
            at, before = (row, index), tokens[:index]
            filtered, tempered, raw = next_probs(MODEL, case, before)
            logits, _ = processed(MODEL.logits_after([*case.prompt, *before]), case, before)
            best = oracle.ranking(logits)[:LIMIT]
            np.testing.assert_array_equal(out.top_tokens[at], best)
            np.testing.assert_allclose(np.exp(out.top_logprobs[at]), filtered[best], atol=1e-6)
            np.testing.assert_allclose(np.exp(out.top_raw_logprobs[at]), raw[best], atol=1e-6)
            assert out.entropy[at] == pytest.approx(entropy(filtered), abs=1e-5)
            assert out.tempered_entropy[at] == pytest.approx(entropy(tempered), abs=1e-5)
            assert out.kept[at] == np.count_nonzero(filtered)
            np.testing.assert_array_equal(out.kept_tokens[at], np.where(filtered[best], best, -1))
            assert out.kept_overflow[at] == (np.count_nonzero(filtered) > LIMIT)
    assert out.kept_overflow.any(axis=1)[[0, 2, 3]].tolist() == [False, True, False]
    assert (out.top_tokens[~out.mask] == -1).all()
    assert not out.entropy[~out.mask].any()


@pytest.mark.parametrize("recorded", [True, False])
def test_the_importance_ratio_is_one_and_then_never_nan(out, recorded):
    if not recorded:
        out = replace(out, kept_tokens=None, kept=None)
    scores, _ = rescored(MODEL.table, out)
    for kind in KINDS:
        np.testing.assert_allclose(getattr(scores, kind), getattr(out, kind), atol=1e-5)
    scores, gradient = rescored(-30 * np.asarray(MODEL.table), out)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((scores, gradient)))
    assert np.any(gradient)


def test_new_weights_are_scored_over_the_recorded_set(out):
    changed, case = random_model(3), CASES[0]
    scores = np.asarray(rescored(changed.table, out)[0].logprobs)
    tokens = out.to_lists(include_eos=True)[0]
    for index, token in enumerate(tokens):
        before = tokens[:index]
        kept, tempered = (
            next_probs(MODEL, case, before)[0] > 0,
            next_probs(changed, case, before)[1],
        )
        assert scores[0, index] == pytest.approx(
            np.log(tempered[token] / tempered[kept].sum()), abs=1e-5
        )


def test_the_gradient_agrees_with_a_difference(out):
    direction = np.random.default_rng(0).normal(size=MODEL.table.shape).astype(np.float32)
    table, size = np.asarray(MODEL.table), np.float32(1e-3)
    low, high = (
        np.sum(rescored(table + sign * size * direction, out)[0].logprobs) for sign in (-1, 1)
    )
    slope = np.vdot(rescored(table, out)[1], direction)
    assert slope == pytest.approx(float(high - low) / (2 * size), abs=0.02)


def test_unaligned_logits_are_refused(out):
    with pytest.raises(ValueError, match=r"logits must have shape \(4, 16, V\), as output.align"):
        js.rescore(np.zeros((4, 32, 5), np.float32), out, js.SamplingParams())


@pytest.mark.parametrize("stop", [None, js.Stop(words=[[1, 1]])])
def test_min_length_is_not_replayed_without_its_eos_ids(out, stop):
    logits, processors = np.zeros((4, 16, 5), np.float32), [js.MinLength(2)]
    with pytest.raises(ValueError, match="stop must name the ids that MinLength bans"):
        js.rescore(logits, out, js.SamplingParams(), processors=processors, stop=stop)
    with pytest.raises(ValueError, match="stop must name the ids that MinLength bans"):
        js.process_logits(processors, out, logits[:, 0], stop=stop)
    with pytest.raises(ValueError, match="stop must name the ids that MinLength bans"):
        js.rescore(logits, out, None, processors=[js.ProcessorChain(tuple(processors))], stop=stop)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("temperature", {"params": js.SamplingParams([0.5, 1.0])}),
        ("presence", {"processors": [js.Penalties(presence=[0.5, 1.0])]}),
        ("bias", {"processors": [js.LogitBias([{0: 1.0}, {1: 1.0}])]}),
        ("eos", {"processors": [js.MinLength(2)], "stop": js.Stop([[0], [1]])}),
    ],
)
def test_settings_for_each_prompt_are_told_to_be_repeated(out, name, settings):
    advice = r"output has 4 rows: if they are 2 prompts with num_samples=2, repeat each entry 2"
    with pytest.raises(ValueError, match=f"{name} must .* {advice}"):
        js.rescore(np.zeros((4, 16, 5), np.float32), out, **{"params": None} | settings)
