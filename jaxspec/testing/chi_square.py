"""Pearson's test of counts against probabilities, and the effect that it can see."""

import math

import numpy as np
from scipy import special, stats

SMALLEST_MEAN = 32
"""A group must expect this many samples, or the statistic is not close to chi-square."""


def rejects(counts: np.ndarray, probabilities: np.ndarray, level: float) -> bool:
    """Whether `counts` stray further than all but `level` of a chi-square distribution."""
    return bool(stats.chisquare(counts, probabilities * counts.sum()).pvalue < level)


def visible_distance(num_groups: int, samples: int, level: float, miss: float) -> float:
    """The total variation distance that `rejects` overlooks with a chance of `miss` at most."""
    if num_groups == 1:
        return 1.0
    freedom = num_groups - 1
    noncentrality = special.chndtrinc(stats.chi2.isf(level, freedom), freedom, miss)
    # However a distance d is spread over the groups, the noncentrality is at least 4 n d².
    return min(1.0, math.sqrt(noncentrality / (4 * samples)))
