"""Pearson's test of counts against probabilities, and the effect that it can see.

Both ends use closed-form bounds on chi-square tails, which err on the safe side. With `k` degrees
of freedom and noncentrality `c`, each of these has a chance of at most `exp(-x)`:

    X >= k + 2 sqrt(k x) + 2 x           if c = 0
    X <= k + c - 2 sqrt((k + 2 c) x)
"""

import math

import numpy as np

SMALLEST_MEAN = 32
"""A group must expect this many samples, or the statistic is not close to chi-square."""


def rejects(counts: np.ndarray, probabilities: np.ndarray, false_alarm: float) -> bool:
    """Whether `counts` stray further than all but `false_alarm` of true samples."""
    means = probabilities * counts.sum()
    statistic = np.sum((counts - means) ** 2 / means)
    return bool(statistic >= _threshold(len(probabilities) - 1, false_alarm))


def visible_distance(num_groups: int, samples: int, false_alarm: float, miss: float) -> float:
    """The total variation distance that `rejects` overlooks with a chance of `miss` at most."""
    if num_groups == 1:
        return 1.0
    freedom, x = num_groups - 1, -math.log(miss)
    gap = _threshold(freedom, false_alarm) - freedom
    noncentrality = gap + 4 * x + 2 * math.sqrt(x * (freedom + 2 * gap + 4 * x))
    # However a distance d is spread over the groups, the noncentrality is at least 4 n d².
    return min(1.0, math.sqrt(noncentrality / (4 * samples)))


def _threshold(freedom: int, false_alarm: float) -> float:
    x = -math.log(false_alarm)
    return freedom + 2 * math.sqrt(freedom * x) + 2 * x
