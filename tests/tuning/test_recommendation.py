"""The search and its advice, on given measurements."""

import numpy as np
import pytest

import jaxspec as js
from jaxspec.tuning import search
from jaxspec.tuning.report import Trial, tokens_per_round
from tests.tables import random_model

pytestmark = pytest.mark.quick


def trial(name, drafter, rate, seconds):
    """Each draft passes with probability `rate`."""
    accepted = tuple(rate**depth for depth in range(1, getattr(drafter, "max_depth", 0) + 1))
    return Trial(name, drafter, 1.0 + sum(accepted), accepted, float(seconds), 0.0, 0.0)


@pytest.fixture
def tuned(monkeypatch):
    """Tunes where each named drafter has an acceptance rate, and a cost for each depth."""

    def tuned(**candidates):
        def measure(name, decoder, prefill, batches):
            _, rate, cost = candidates.get(name, (None, 0.0, lambda depth: 1))
            return trial(name, decoder.drafter, rate, cost(decoder.max_depth))

        monkeypatch.setattr(search, "measure", measure)
        drafters = {name: drafter for name, (drafter, _, _) in candidates.items()}
        key = np.zeros((1, 2), np.uint32)
        return js.tune(key, random_model(0), [[1]], max_new_tokens=8, drafters=drafters)

    return tuned


COSTS = {
    "cheap drafts": lambda depth: 1 + 0.02 * depth,
    "dear drafts": lambda depth: 1 + 0.4 * depth,
    "a jump, then flat": lambda depth: 1.6 + 0.03 * depth,
    "flat, then steep": lambda depth: max(1, (depth + 1) / 3),
}


@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
@pytest.mark.parametrize("rate", [0.3, 0.6, 0.9])
def test_few_trials_come_within_a_tenth_of_the_best_length(tuned, rate, cost):
    report = tuned(lookup=(js.NgramDrafter(4), rate, cost))
    speeds = [1, *((1 - rate ** (k + 1)) / (1 - rate) / cost(k) for k in range(1, 33))]
    assert report.best.tokens_per_second >= 0.9 * max(speeds)
    assert len({each.length for each in report.trials}) == len(report.trials) <= 5


def test_the_search_is_bounded_and_keeps_the_other_settings(tuned):
    report = tuned(lookup=(js.NgramDrafter(1, max_ngram=2), 1.0, lambda depth: 1))
    assert [each.length for each in report.trials] == [None, 1, 2, 4, 8]
    assert report.drafter == js.NgramDrafter(8, max_ngram=2)
    assert str(report).endswith("Use lookup with length 8: 9.00x the speed of plain decoding.")


def test_no_length_past_a_drafters_own_limit_is_tried(tuned, monkeypatch):
    monkeypatch.setattr(js.NgramDrafter, "max_length", 3, raising=False)
    report = tuned(lookup=(js.NgramDrafter(1), 1.0, lambda depth: 1))
    assert [each.length for each in report.trials] == [None, 1, 2, 3]


def test_no_length_is_compiled_for_a_drafter_that_cannot_win(tuned):
    tree = js.RecyclingDrafter(8)
    report = tuned(poor=(js.NgramDrafter(4), 0.5, COSTS["dear drafts"]), tree=(tree, 0.8, np.sqrt))
    assert [each.name for each in report.trials] == ["plain", "poor", "tree"]
    assert report.drafter is tree


@pytest.mark.parametrize(("rate", "pays"), [(0.0, False), (0.04, False), (0.06, True)])
def test_a_gain_within_the_noise_means_no_drafter(rate, pays):
    report = js.TuningReport((trial("plain", None, 0, 1), trial("a", js.NgramDrafter(1), rate, 1)))
    assert (report.drafter is not None) == pays
    assert ("Use no drafter" in str(report)) != pays


def test_the_forecast_suits_steady_drafters_and_bursty_ones():
    assert tokens_per_round([0.7**depth for depth in range(1, 9)], 2) == pytest.approx(
        1 + 0.7 + 0.49
    )
    # Half of the text is copied in long runs, at 9 tokens a round, and half is never guessed.
    assert tokens_per_round([0.1] * 8, 2) == pytest.approx(2 / (1 + 1 / 3))
    assert tokens_per_round([0.1] * 8, 17) == pytest.approx(2 / (1 + 1 / 18))
