"""A goodness-of-fit test that can fail."""

import numpy as np
from scipy import stats

SIGNIFICANCE = 1e-6


def p_value(outcomes, expected):
    """Of integer `outcomes` under the probabilities `expected`; 0 if one is impossible."""
    outcomes, expected = np.ravel(outcomes), np.ravel(expected).astype(np.float64)
    if outcomes.min() < 0 or outcomes.max() >= expected.size:
        return 0.0
    counts = np.bincount(outcomes, minlength=expected.size)
    if counts[expected == 0].any():
        return 0.0
    counts, means = counts[expected > 0], expected[expected > 0] * outcomes.size
    # Chi-square is unreliable on rare bins, so they are pooled until the pool is large enough.
    order = np.argsort(means, kind="stable")
    counts, means = counts[order], means[order]
    pooled = max(np.sum(means < 10), np.searchsorted(np.cumsum(means), 10) + 1)
    counts, means = (np.append(x[pooled:], x[:pooled].sum()) for x in (counts, means))
    if counts.size == 1:
        return 1.0
    return stats.chisquare(counts, means, sum_check=False).pvalue


def assert_distribution(outcomes, expected):
    __tracebackhide__ = True
    observed = p_value(outcomes, expected)
    assert observed > SIGNIFICANCE, (
        f"p = {observed:.1e}: saw {np.unique(outcomes, return_counts=True)}, expected {expected}"
    )
