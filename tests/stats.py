"""A chi-square test of goodness of fit, which refuses a sample too small to fail it."""

import numpy as np
from scipy import stats

SIGNIFICANCE = 1e-6
# Chi-square is unreliable on a bin that expects fewer draws than this.
SMALLEST_MEAN = 10


def p_value(outcomes, expected):
    """Of integer `outcomes` under the probabilities `expected`; 0 if one is impossible.

    Rare outcomes are pooled in two ways, and the smaller p-value counts. One pool of them all shows
    a small error that they share. Many small pools show an error among them.
    """
    outcomes, expected = np.ravel(outcomes), np.ravel(expected).astype(np.float64)
    if outcomes.min() < 0 or outcomes.max() >= expected.size:
        return 0.0
    counts = np.bincount(outcomes, minlength=expected.size)
    if counts[expected == 0].any():
        return 0.0
    counts, means = counts[expected > 0], expected[expected > 0] * outcomes.size
    if counts.size == 1:  # Only one outcome is possible, and every draw was that one.
        return 1.0
    order = np.argsort(means, kind="stable")
    counts, means = counts[order], means[order]
    small_pools = _pool_starts(means)
    if len(small_pools) == 1:
        raise ValueError(f"{outcomes.size} draws fill only one bin, so any would pass; draw more")
    one_pool = [0, *range(max(np.sum(means < SMALLEST_MEAN), small_pools[1]), means.size)]
    pooled = [
        (np.add.reduceat(counts, starts), np.add.reduceat(means, starts))
        for starts in (one_pool, small_pools)
        if len(starts) > 1
    ]
    return min(stats.chisquare(*bins, sum_check=False).pvalue for bins in pooled)


def _pool_starts(means):
    """Cuts `means` into the shortest runs that each expect enough draws."""
    starts, total = [0], 0.0
    for index, mean in enumerate(means):
        if total >= SMALLEST_MEAN:
            starts.append(index)
            total = 0.0
        total += mean
    return starts if total >= SMALLEST_MEAN or len(starts) == 1 else starts[:-1]


def assert_distribution(outcomes, expected):
    __tracebackhide__ = True
    observed = p_value(outcomes, expected)
    assert observed > SIGNIFICANCE, (
        f"p = {observed:.1e}: saw {np.unique(outcomes, return_counts=True)}, expected {expected}"
    )
