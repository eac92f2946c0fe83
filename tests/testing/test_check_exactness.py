"""`check_exactness` passes honest code, catches each planted fault, and is as sharp as it says."""

import functools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import jaxspec as js
from jaxspec.testing import check_exactness
from jaxspec.testing.exactness import LEVEL, tiny_pair
from jaxspec.testing.goodness_of_fit import SMALLEST_MEAN, Case, Group, enumerate_groups, rejects
from tests.decoding import cases
from tests.tables import TableModel, random_model, table_model
from tests.testing.faults import FAULTS, with_fault

pytestmark = pytest.mark.optimised

SAMPLES, PROMPT = 2**15, (6, 5, 4, 2, 2, 0, 0, 0, 1, 6, 5, 7, 4, 4, 7, 5)
BRIEFLY = {"samples": 2000, "batch_size": 256}


@functools.cache
def honest_effects():
    return check_exactness(*with_fault())


@functools.cache
def group_probabilities():
    """Those of the default check of sampling."""
    case = Case(PROMPT, 8)
    groups = enumerate_groups(tiny_pair()[0], [case], 2**-10)[case]
    return np.array([group.probability for group in groups])


def rejection_rate(truth, level, trials):
    samples = np.random.default_rng(0).multinomial(SAMPLES, truth / truth.sum(), trials)
    return np.mean([rejects(counts, group_probabilities(), level) for counts in samples])


def test_honest_code_passes():
    assert honest_effects() == pytest.approx(
        {"sampling": 0.055, "filters": 0.053, "penalties": 0.053}, abs=0.003
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    with pytest.raises(AssertionError, match=f"Rule fails the check of {FAULTS[fault]}: after"):
        check_exactness(*with_fault(fault))


def test_a_failure_says_what_differs_and_why():
    def message(fault):
        with pytest.raises(AssertionError) as caught:
            check_exactness(*with_fault(fault), samples=4000)
        return str(caught.value)

    found = re.search(
        r"([\d.]+)% of 4000 outputs start with \[.*\], and ([\d.]+)% should.*a mismatch",
        message("a redraw after a mismatch by id"),
    )
    assert abs(float(found[1]) - float(found[2])) > 3
    assert "never draws. Likely causes: stale penalty counts" in message("stale penalty counts")
    assert "flagged as invalid after the new tokens [" in message("rows flagged for no reason")


def test_a_pass_without_an_accepted_draft_does_not_count():
    with pytest.raises(AssertionError, match="never had a draft accepted"):
        check_exactness(*with_fault("no draft is used"), samples=256)


@pytest.mark.parametrize(
    ("probs", "check"), [([0.997, 0.002, 0.001], "sampling"), ([1 / 8] * 8, "filters")]
)
def test_a_pass_with_all_outputs_in_one_group_does_not_count(probs, check):
    target = table_model(np.log([*probs, *[1e-9] * (8 - len(probs))]))
    with pytest.raises(AssertionError, match=f"the check of {check} shows nothing"):
        check_exactness(js.NgramDrafter(1), target=target, samples=256, batch_size=256)


def test_the_reported_effect_is_seen_and_half_of_it_is_not():
    # The hardest bias to see scales half of the mass up, and the other half down.
    probabilities, effect = group_probabilities(), honest_effects()["sampling"]
    signs = np.where(np.cumsum(probabilities) < 0.5, 1, -1)
    bias = 2 * effect * signs * probabilities
    assert np.abs(bias).sum() / 2 == pytest.approx(effect)
    assert rejection_rate(probabilities + bias, LEVEL, 1000) >= 0.99
    assert rejection_rate(probabilities + bias / 2, LEVEL, 1000) < 0.1


@pytest.mark.parametrize("level", [0.2, 0.02])
def test_true_samples_are_rejected_as_often_as_the_level_says(level):
    assert rejection_rate(group_probabilities(), level, 4000) == pytest.approx(level, rel=0.35)


def test_false_alarms_are_as_rare_as_stated_where_chi_square_fits_worst():
    share, counts = SMALLEST_MEAN / SAMPLES, np.arange(200)
    probabilities = np.array([share, 1 - share])
    alarms = [rejects(np.array([n, SAMPLES - n]), probabilities, LEVEL) for n in counts]
    assert 0 < stats.binom.pmf(counts[alarms], SAMPLES, share).sum() < 1e-6 / 3


class TestOtherSubjects:
    def test_a_verifier_alone(self):
        with pytest.raises(AssertionError, match="ModelDrafter with verifier 'typical' fails the"):
            check_exactness(verifier="typical", **BRIEFLY)

    def test_a_drafter_made_for_the_tiny_target(self):
        def reads_hidden_states(target):
            return js.RecurrentDrafter(js.RecurrentHead(target, rngs=nnx.Rngs(0)), 2, 2)

        assert 0.1 < check_exactness(reads_hidden_states, **BRIEFLY)["penalties"] < 0.2

    def test_a_drafter_with_a_target_of_its_own(self):
        target = random_model(0, eos=(1,))
        heads = js.MedusaHeads(target, 2, rngs=nnx.Rngs(0))
        drafter = js.MedusaDrafter(heads, [(0,), (1,), (0, 0)])
        assert check_exactness(drafter, target=target, prompt=[3], **BRIEFLY)["filters"] < 0.2


def test_groups_hold_the_probabilities_of_a_separate_enumeration():
    model = random_model(1)
    settings = {"temperature": 0.9, "top_k": 4, "top_p": 0.93, "min_p": 0.1, "frequency": 0.7}
    case = Case((1, 2), 4, **settings)
    outcomes = cases.outcomes(model, cases.Case((1, 2), 4, **settings))
    groups = enumerate_groups(model, [case], 0.01)[case]
    assert any(group.choices is not None for group in groups)
    for probability, prefix, choices in groups:
        starts = [prefix] if choices is None else [(*prefix, token) for token in choices]
        held = [p for (tokens, _), p in outcomes.items() if tokens[: len(starts[0])] in starts]
        assert 0.01 <= probability == pytest.approx(sum(held), abs=1e-12)
    assert sum(group.probability for group in groups) == pytest.approx(1)


@pytest.mark.parametrize(
    ("probs", "settings"),
    [
        ([0.4, 0.39999, 0.2], {"temperature": 0.0}),
        ([0.4, 0.3, 0.29999], {"top_k": 2}),
        ([0.6, 0.3, 0.1], {"top_p": 0.90001}),
        ([0.6, 0.3, 0.1], {"min_p": 0.50001}),
    ],
)
def test_a_cutoff_that_rounding_could_move_is_not_judged(probs, settings):
    case = Case((0,), 1, **settings)
    assert enumerate_groups(table_model(np.log(probs)), [case], 0.01)[case] == [Group(1.0)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"drafter": random_model(0)}, TypeError, "drafter must be a Drafter; got a model"),
        ({"verifier": "exact"}, ValueError, "verifier must be a function or one of"),
        ({"target": np.zeros(3)}, TypeError, "target must be a Model"),
        ({"target": random_model(0)}, ValueError, "drafter must be given"),
        ({"target": TableModel(jnp.zeros(1, jnp.bfloat16))}, ValueError, "float32 weights"),
        ({"prompt": [[1]]}, ValueError, "prompt must be one sequence of ids"),
        ({"prompt": [8]}, ValueError, "prompt must be ids from 0 to 7; got 8"),
        ({"samples": 10}, ValueError, "samples must be at least 256; got 10"),
        ({"batch_size": 1}, ValueError, "batch_size must be from 16"),
        (
            {"drafter": js.NgramDrafter(), "target": random_model(0, context_length=20)},
            ValueError,
            "prompt must leave room for 16 tokens in the target's context of 20",
        ),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        check_exactness(**arguments)
