"""Speculation changes nothing: not greedy tokens, not the distribution, not the log-probs."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec as js
from jaxspec import FinishReason
from tests import stats
from tests.decoding.cases import BATCH, CAPACITY, Case, arguments, assert_logprobs, outcomes, run
from tests.tables import BUSHY, VOCAB, FixedDrafter, noisy_copy, random_model, table_model

pytestmark = pytest.mark.optimised

TARGET = random_model(0)
LENGTH = 3
NEVER = -np.inf


def ways(draft):
    return {
        "plain": {},
        "rejection": {"drafter": js.ModelDrafter(draft, length=LENGTH)},
        "match": {"drafter": BUSHY},
    }


WAYS = ways(noisy_copy(TARGET, 0.7))
every_way = pytest.mark.parametrize("way", WAYS)

token = st.integers(0, VOCAB - 1)
words = st.lists(st.lists(token, min_size=1, max_size=4).map(tuple), max_size=3).map(tuple)
greedy_cases = st.builds(
    Case,
    prompt=st.lists(token, min_size=1, max_size=6).map(tuple),
    max_new_tokens=st.sampled_from([CAPACITY, CAPACITY, 7, 4, 1, 0]),
    eos=st.lists(token, max_size=2).map(tuple),
    stop_words=words,
    bias=st.tuples(*[st.sampled_from([0.0, 0.0, 0.6, -0.9, NEVER])] * VOCAB),
    repetition=st.sampled_from([1.0, 1.7, 0.6]),
    presence=st.sampled_from([0.0, 0.8, -0.3]),
    frequency=st.sampled_from([0.0, 0.4]),
    include_prompt=st.booleans(),
    min_length=st.integers(0, CAPACITY),
    bad_words=words,
    no_repeat=st.integers(0, 4),
    brackets=st.booleans(),
)
quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)

# Each control alone, on a prompt and a model where it changes the outcome.
BASE = Case(prompt=(1, 2, 1), max_new_tokens=3, temperature=1.0)
CONTROLS = {
    "temperature": {"temperature": 0.5},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.3},
    "eos": {"eos": (0, 3)},
    "stop_words": {"stop_words": ((1, 0), (2, 2))},
    "bias": {"bias": (1.0, 0.0, NEVER, -1.0, 0.0)},
    "repetition": {"repetition": 3.0},
    "presence": {"presence": 1.5},
    "frequency": {"frequency": -0.8, "include_prompt": True},
    "min_length": {"eos": (0,), "min_length": 2},
    "bad_words": {"bad_words": ((0,), (1, 3), (2, 4, 4))},
    "no_repeat": {"no_repeat": 2},
    "decay": {"top_p": 0.95, "decay": 0.6, "floor": 0.45, "reset_token": 2},
    "grammar": {"brackets": True},
}
EVERYTHING = replace(
    BASE,
    **{name: value for control in CONTROLS.values() for name, value in control.items()}
    | {
        "temperature": 1.6,
        "top_k": 4,
        "min_p": 0.02,
        "bias": (0.5, 0, 0, 0.3, 0),
        "repetition": 1.3,
    }
    | {"bad_words": ((1, 1),), "max_new_tokens": 5, "decay": 0.9},
)
SAMPLED = [replace(BASE, **control) for control in CONTROLS.values()] + [EVERYTHING]


def draw_outcomes(model, cases, calls, **options):
    """For each case, an integer code of each of its rows' tokens and finish reason."""
    given = arguments(cases)
    codes = []
    for seed in range(calls):
        out = js.generate(jax.random.key(seed), model, **given, **options)
        codes.append(code(np.asarray(out.tokens), np.asarray(out.finish_reason)))
    return np.concatenate(codes).reshape(-1, len(cases)).T


def code(tokens, reason):
    digits = np.asarray(tokens, np.int64) + 1
    return digits @ (VOCAB + 1) ** np.arange(digits.shape[-1]) * len(FinishReason) + reason


def p_value(codes, expected):
    index = {code(*outcome): i for i, outcome in enumerate(expected)}
    seen, inverse = np.unique(codes, return_inverse=True)
    bins = np.array([index.get(each, -1) for each in seen])
    return stats.p_value(bins[inverse], list(expected.values()))


@every_way
@quick
@given(cases=st.lists(greedy_cases, min_size=8, max_size=8), seed=st.integers(0, 50))
def test_greedy_output_is_the_references_under_every_control(way, cases, seed):
    target = random_model(seed)
    out = run(target, cases, **ways(noisy_copy(target, 0.4))[way])
    for row, (case, tokens) in enumerate(zip(cases, out.to_lists(include_eos=True), strict=True)):
        assert outcomes(target, case) == {(tuple(tokens), out.finish_reason[row]): 1.0}
        assert out.lengths[row] == len(tokens) - (out.finish_reason[row] == FinishReason.EOS)
        assert out.mask[row].tolist() == [i < len(tokens) for i in range(CAPACITY)]
        assert_logprobs(target, case, out, row)


def test_match_gives_the_text_of_plain_sampling():
    cases = [replace(case, max_new_tokens=CAPACITY) for case in SAMPLED] * 16
    plain, out = run(TARGET, cases), run(TARGET, cases, **WAYS["match"])
    assert out.to_lists(include_eos=True) == plain.to_lists(include_eos=True)
    np.testing.assert_array_equal(out.finish_reason, plain.finish_reason)
    np.testing.assert_allclose(out.logprobs, plain.logprobs, atol=1e-6)
    assert plain.tokens_per_round <= 1 < 1.8 < out.tokens_per_round


@every_way
def test_sampled_logprobs_are_the_targets(way):
    cases = [replace(case, max_new_tokens=CAPACITY) for case in SAMPLED]
    out = run(TARGET, cases, **WAYS[way])
    for row, case in enumerate(cases):
        assert_logprobs(TARGET, case, out, row)


# "match" gives the tokens of "plain", so it has its distribution.
@pytest.mark.parametrize("way", ["plain", "rejection"])
def test_whole_sequences_have_the_targets_distribution_under_each_control(way):
    drawn = draw_outcomes(TARGET, SAMPLED, 60, **WAYS[way])
    for case, codes in zip(SAMPLED, drawn, strict=True):
        assert p_value(codes, outcomes(TARGET, case)) > stats.SIGNIFICANCE, case
        assert p_value(codes, outcomes(TARGET, BASE)) < stats.SIGNIFICANCE, "it changes nothing"


@pytest.mark.parametrize("way", ["plain", "rejection"])
def test_an_opposed_draft_leaves_no_bias_within_or_across_rounds(way):
    p, q = ([*np.log(probs), NEVER, NEVER] for probs in ([0.1, 0.5, 0.4], [0.6, 0.35, 0.05]))
    target = table_model(p)
    (codes,) = draw_outcomes(target, [BASE], 200_000 // BATCH + 1, **ways(table_model(q))[way])
    assert p_value(codes, outcomes(target, BASE)) > stats.SIGNIFICANCE


def test_a_draft_that_is_always_the_same_gets_no_second_chance():
    target, case = table_model([0, 0, NEVER, NEVER, NEVER]), replace(BASE, max_new_tokens=4)
    (codes,) = draw_outcomes(target, [case], 4, drafter=FixedDrafter.of([0, 0]))
    assert p_value(codes, outcomes(target, case)) > stats.SIGNIFICANCE


def test_a_draft_equal_to_the_target_is_always_accepted():
    cases = [replace(case, max_new_tokens=CAPACITY) for case in [*SAMPLED, Case()]] * 16
    out = run(TARGET, cases, **ways(TARGET)["rejection"])
    np.testing.assert_array_equal(out.stats.accepted_by_depth, out.stats.reached_by_depth)
    valid = out.finish_reason != FinishReason.INVALID
    np.testing.assert_array_equal(out.stats.rounds[valid], -(-out.num_drawn[valid] // (LENGTH + 1)))


def test_rejection_accepts_as_often_as_the_distributions_overlap():
    p, q = np.array([0.1, 0.4, 0.3, 0.1, 0.1]), np.array([0.5, 0.2, 0.1, 0.1, 0.1])
    out = run(table_model(np.log(p)), [BASE] * BATCH, **ways(table_model(np.log(q)))["rejection"])
    assert out.stats.acceptance_rate == pytest.approx(np.minimum(p, q).sum(), abs=0.03)


@every_way
def test_a_row_depends_on_its_own_key_and_settings_alone(way):
    keys = js.request_keys(jax.random.key(3), BATCH)

    def tokens(keys, cases):
        return np.asarray(js.generate(keys, TARGET, **arguments(cases), **WAYS[way]).tokens)

    first, moved = tokens(keys, [EVERYTHING, Case()]), tokens(keys[::-1], [SAMPLED[0], EVERYTHING])
    np.testing.assert_array_equal(first[::2], moved[::-2])


def cycle():
    """1, 2, 3, 1, ..., with 0 and 4 leading into it."""
    return table_model(9 * np.eye(VOCAB)[[1, 2, 3, 1, 1]])


def test_accepted_drafts_do_not_overshoot_the_budget():
    out = run(cycle(), [Case(max_new_tokens=3)], drafter=FixedDrafter.of([2, 3, 1, 2, 3]))
    assert out.to_lists() == [[2, 3, 1]]
    assert out.finish_reason[0] == FinishReason.LENGTH
    assert out.stats.rounds.tolist() == [1]
    assert out.stats.reached_by_depth.tolist() == [[1, 1, 1, 0, 0]]
    assert out.stats.accepted_by_depth.tolist() == [[1, 1, 1, 0, 0]]


def test_statistics_count_the_drafts_that_were_tested():
    # The rounds emit (2, 3, 1), then (2, 3, 1) again, each time rejecting the third draft.
    out = run(cycle(), [Case(max_new_tokens=6)], drafter=FixedDrafter.of([2, 3, 0, 2]))
    assert out.stats.rounds.tolist() == [2]
    assert out.stats.reached_by_depth.tolist() == [[2, 2, 2, 0, 0]]
    assert out.stats.accepted_by_depth.tolist() == [[2, 2, 0, 0, 0]]


@pytest.mark.parametrize("length", range(6))
def test_penalty_counts_move_with_every_token(length):
    target, case = table_model([3, 2, 0, NEVER, NEVER]), Case(max_new_tokens=6, frequency=0.4)
    out = run(target, [case], drafter=FixedDrafter.of([0] * length))
    assert out.to_lists() == [[0, 0, 0, 1, 0, 1]]


@every_way
def test_a_nan_flags_only_a_row_that_reaches_it(way):
    table = np.array(cycle().table)
    table[:, 3, 0] = np.nan
    cases = [
        Case(),
        Case(max_new_tokens=2),
        Case(eos=(3,)),
        Case(bad_words=((3,),), max_new_tokens=4),
    ]
    out = run(table_model(table), cases, **ways(cycle())[way])
    assert out.to_lists() == [[2, 3], [2, 3], [2], [2, 0, 1, 2]]
    assert [FinishReason(r).name for r in out.finish_reason] == [
        "INVALID",
        "LENGTH",
        "EOS",
        "LENGTH",
    ]
    assert np.isfinite(out.raw_logprobs).all()


def test_a_broken_draft_model_costs_only_speed():
    out = run(TARGET, [Case()], **ways(table_model([np.nan] * VOCAB))["rejection"])
    assert out.to_lists() == run(TARGET, [Case()]).to_lists()
    assert out.stats.reached_by_depth.sum() == 0


def test_a_draft_id_out_of_range_flags_a_row_only_if_it_is_reached():
    cases = [Case(prompt=(1,), max_new_tokens=2), Case(prompt=(2,), max_new_tokens=2)]
    out = run(cycle(), cases, drafter=FixedDrafter.of([2, VOCAB]))
    assert out.to_lists() == [[2], [3, 1]]
    assert out.finish_reason.tolist() == [FinishReason.INVALID, FinishReason.LENGTH]
