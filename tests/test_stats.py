"""The suite's own test of distributions can fail, however its outcomes are pooled."""

import numpy as np
import pytest

from tests.stats import SIGNIFICANCE, p_value

pytestmark = pytest.mark.quick

FLAT = np.full(600, 1 / 600)
ONE_COMMON = np.append(0.1, 0.9 * FLAT)


@pytest.mark.parametrize("expected", [FLAT, ONE_COMMON], ids=["all rare", "one common"])
def test_an_error_among_rare_outcomes_is_seen(expected):
    drawn = np.random.default_rng(0).choice(len(expected), 3000, p=expected)
    assert p_value(drawn, expected) > 0.01
    assert p_value(np.where(drawn > 400, drawn - 100, drawn), expected) < SIGNIFICANCE


def test_a_small_error_that_all_rare_outcomes_share_is_seen():
    drawn = np.random.default_rng(0).choice(601, 3000, p=np.append(0.14, 0.86 * FLAT))
    assert p_value(drawn, ONE_COMMON) < SIGNIFICANCE


@pytest.mark.parametrize(("draws", "expected"), [(15, [0.5, 0.5]), (1000, [0.999, 0.001])])
def test_a_sample_that_fills_only_one_bin_is_refused(draws, expected):
    with pytest.raises(ValueError, match="draw more"):
        p_value(np.ones(draws, int), expected)


def test_a_certain_outcome_must_be_every_draw():
    assert (p_value([1, 1], [0, 1]), p_value([1, 0], [0, 1])) == (1, 0)
