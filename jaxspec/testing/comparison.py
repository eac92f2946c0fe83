"""Compares drawn outputs with their probabilities by Pearson's test, and describes a misfit."""

import functools
import math
from collections import defaultdict

import numpy as np
from scipy import special, stats

from jaxspec.testing.enumeration import Group

SMALLEST_MEAN = 32
"""A group must expect this many samples, or the statistic is not close to chi-square."""

_CHOICES_SHOWN = 6


def rejects(counts: np.ndarray, probabilities: np.ndarray, level: float) -> bool:
    """Whether Pearson's test rejects `probabilities`, at the significance `level`."""
    if len(counts) == 1:  # There is no degree of freedom, and SciPy would reject any rounding.
        return False
    return bool(stats.chisquare(counts, probabilities * counts.sum()).pvalue < level)


def visible_distance(num_groups: int, samples: int, level: float, miss: float) -> float:
    """The total variation distance that `rejects` overlooks with a chance of `miss` at most."""
    if num_groups == 1:
        return 1.0
    freedom = num_groups - 1
    noncentrality = special.chndtrinc(stats.chi2.isf(level, freedom), freedom, miss)
    # However a distance d is spread over the groups, the noncentrality is at least 4 n d².
    return min(1.0, math.sqrt(noncentrality / (4 * samples)))


def difference(outputs: np.ndarray, groups: list[Group], level: float) -> str | None:
    """The evidence, in words, that `outputs` do not follow `groups`; None if there is none."""
    membership = _membership(outputs, groups)
    if (membership < 0).any():
        return _impossible(outputs[membership < 0][0].tolist(), groups)
    counts = np.bincount(membership, minlength=len(groups))
    if rejects(counts, np.array([group.probability for group in groups]), level):
        return _clearest_bias(counts, groups)
    return None


def _membership(outputs: np.ndarray, groups: list[Group]) -> np.ndarray:
    """The index of each output's group, or -1."""

    @functools.cache
    def starting_with(prefix: tuple[int, ...]) -> np.ndarray:
        if not prefix:
            return np.arange(len(outputs))
        rows = starting_with(prefix[:-1])
        return rows[outputs[rows, len(prefix) - 1] == prefix[-1]]

    membership = np.full(len(outputs), -1)
    for index, (_, prefix, choices) in enumerate(groups):
        rows = starting_with(prefix)
        if choices is not None:
            rows = rows[np.isin(outputs[rows, len(prefix)], choices)]
        membership[rows] = index
    return membership


def _impossible(output: list[int], groups: list[Group]) -> str:
    starts = {group.prefix[:end] for group in groups for end in range(len(group.prefix) + 1)}
    end = next(end for end in range(len(output)) if tuple(output[: end + 1]) not in starts)
    if output[end] < 0:
        return f"a row was flagged as invalid after the new tokens {output[:end]}"
    return f"an output starts with {output[: end + 1]}, whose last token the target never draws"


def _clearest_bias(counts: np.ndarray, groups: list[Group]) -> str:
    """Describes the group, or the prefix of groups, whose share of the outputs fits worst."""
    shares = defaultdict(lambda: np.zeros(2))
    for count, (probability, prefix, choices) in zip(counts, groups, strict=True):
        starts = [str([*prefix[: end + 1]]) for end in range(len(prefix))]
        if choices is not None:
            listed = np.array2string(choices, separator=", ", threshold=_CHOICES_SHOWN)
            starts.append(f"{[*prefix]} and then one of {listed}")
        for start in starts:
            shares[start] += count / counts.sum(), probability
    start = max(shares, key=lambda start: _squared_z_score(*shares[start]))
    seen, wanted = shares[start]
    return f"{seen:.2%} of {counts.sum()} outputs start with {start}, and {wanted:.2%} should"


def _squared_z_score(seen: float, wanted: float) -> float:
    return (seen - wanted) ** 2 / max(wanted * (1 - wanted), 1e-9)
