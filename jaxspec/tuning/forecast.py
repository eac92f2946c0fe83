"""Forecasts the speed of draft lengths not yet measured, since each costs a compilation."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from jaxspec.core.protocols import HasMaxLength, implements
from jaxspec.tuning.report import WORTHWHILE, Trial, TuningReport

_LONGEST = 32


def next_length(trials: Sequence[Trial]) -> tuple[Trial, int] | None:
    """A trial to repeat at another length, and that length; None if none promises a real gain."""
    to_beat = WORTHWHILE * TuningReport(tuple(trials)).best.tokens_per_second
    choice = None
    for name in dict.fromkeys(trial.name for trial in trials):
        measured = {each.length: each for each in trials if each.name == name and each.length}
        for length, speed in _speeds(trials[0], measured):
            if speed > to_beat:
                to_beat, choice = speed, (measured[max(measured)], length)
    return choice


def tokens_per_round(acceptance_by_depth: Sequence[float], length: int) -> float:
    """What the same runs of right guesses would yield if each round drafted `length` tokens.

    A run is a series of accepted drafts. Cutting the measured runs into rounds of the new length
    allows for drafters that are right in bursts, as a lookup is. A constant rate would not.
    """
    at_least = np.array([1.0, *acceptance_by_depth])
    exactly = -np.diff(at_least, append=0.0)
    rounds = np.arange(1, len(at_least) + 1) / (length + 1)
    # A wrong guess ends its round. A run that was accepted whole goes on into the next.
    rounds[:-1] = np.ceil(rounds[:-1])
    return float(at_least.sum() / (exactly @ rounds))


def _speeds(plain: Trial, measured: dict[int, Trial]) -> Iterator[tuple[int, float]]:
    """Tokens a second at each other length, up to twice the longest that was measured."""
    if not measured:
        return
    seconds = {0: plain.round_seconds} | {k: each.round_seconds for k, each in measured.items()}
    longest = max(seconds)
    drafter = measured[longest].drafter
    limit = drafter.max_length if implements(drafter, HasMaxLength) else _LONGEST
    for length in range(1, min(2 * longest, max(longest, min(limit, _LONGEST))) + 1):
        if length not in measured:
            yield (
                length,
                _forecast_tokens(measured[longest], length) / _forecast_seconds(seconds, length),
            )


def _forecast_seconds(seconds: dict[int, float], length: int) -> float:
    """A round's time at `length`. It errs low, so that a doubtful length gets measured."""
    lengths = sorted(seconds)
    index = min(bisect.bisect(lengths, length), len(lengths) - 1)
    low, high = lengths[index - 1 : index + 1]
    rise, share = max(seconds[high] - seconds[low], 0), (length - low) / (high - low)
    if length < high:  # The first few nodes may be free, as on a GPU.
        return seconds[low] + rise * share**2
    return seconds[high] + rise * (share - 1) / 2  # Or the first may cost most, as on a CPU.


def _forecast_tokens(trial: Trial, length: int) -> float:
    """The tokens a round at `length`, from a trial at another."""
    # A row's last round may end on a draft, and so yield one token fewer than the forecast counts.
    shortfall = trial.tokens_per_round / (1 + sum(trial.acceptance_by_depth))
    return shortfall * tokens_per_round(trial.acceptance_by_depth, length)
