"""What tuning measured, and what follows from it: the best trial, and the next length to try.

Each draft length costs a compilation, so the speed of those not yet measured is forecast.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxspec.core.drafter import Drafter
from jaxspec.core.protocols import HasMaxLength, implements

_LEAST_SPEEDUP = 1.05
"""The least speed-up that counts. A smaller one is within the noise of a short timing."""
_LONGEST = 32


@dataclass(frozen=True)
class Trial:
    """One drafter at one length, or plain decoding, measured on all the prompts.

    Attributes:
        name: The drafter's name, which all its lengths share.
        drafter: None for plain decoding.
        tokens_per_round: The mean over all rows and rounds. A round is one pass of the target.
        acceptance_by_depth: The share of all rounds that accepted a draft at depth 1, 2, ...
        round_seconds: The time of a round for the whole batch, drafting included.
        prefill_seconds: The time to prefill a batch.
        compile_seconds: The time to compile both.
    """

    name: str
    drafter: Drafter | None = field(repr=False)
    tokens_per_round: float
    acceptance_by_depth: tuple[float, ...]
    round_seconds: float
    prefill_seconds: float
    compile_seconds: float

    @property
    def length(self) -> int | None:
        """The drafter's `length`, if it has one that tuning can vary."""
        is_field = "length" in getattr(self.drafter, "__dataclass_fields__", ())
        depth = len(self.acceptance_by_depth)
        return depth if is_field and getattr(self.drafter, "length", None) == depth else None

    @property
    def tokens_per_second(self) -> float:
        """The speed of one running row, without prefill."""
        return self.tokens_per_round / self.round_seconds


@dataclass(frozen=True)
class TuningReport:
    """The result of `tune`. Printing it gives a table and the recommendation.

    Attributes:
        trials: What was measured, in order, plain decoding first.
    """

    trials: tuple[Trial, ...]

    @property
    def best(self) -> Trial:
        """The fastest trial, or plain decoding unless another beats it by 5%."""
        plain, fastest = self.trials[0], max(self.trials, key=lambda trial: trial.tokens_per_second)
        return fastest if self._speedup(fastest) >= _LEAST_SPEEDUP else plain

    @property
    def drafter(self) -> Drafter | None:
        """What to pass as `drafter=`: that of `best`, so None if speculation does not pay."""
        return self.best.drafter

    def __str__(self) -> str:
        names = list(dict.fromkeys(trial.name for trial in self.trials))
        trials = sorted(self.trials, key=lambda trial: (names.index(trial.name), trial.length or 0))
        width = max(map(len, names))
        heading = "length  tokens/round  ms/round  speed  prefill ms  compile s"
        rows = [
            f"{trial.name:<{width}}{trial.length or '-':>8}{trial.tokens_per_round:>14.2f}"
            f"{1000 * trial.round_seconds:>10.2f}{self._speedup(trial):>6.2f}x"
            f"{1000 * trial.prefill_seconds:>12.1f}{trial.compile_seconds:>11.1f}"
            for trial in trials
        ]
        return "\n".join([f"{'':<{width}}  {heading}", *rows, "", self._advice()])

    def _speedup(self, trial: Trial) -> float:
        return trial.tokens_per_second / self.trials[0].tokens_per_second

    def _advice(self) -> str:
        best = self.best
        if best.drafter is None:
            return f"Use no drafter: none was {_LEAST_SPEEDUP - 1:.0%} faster than plain decoding."
        length = f" with length {best.length}" if best.length else ""
        return f"Use {best.name}{length}: {self._speedup(best):.2f}x the speed of plain decoding."


def next_length(trials: Sequence[Trial]) -> tuple[Trial, int] | None:
    """A trial to repeat at another length, and that length; None if none promises a real gain."""
    to_beat = _LEAST_SPEEDUP * TuningReport(tuple(trials)).best.tokens_per_second
    choice = None
    for name in dict.fromkeys(trial.name for trial in trials):
        measured = {each.length: each for each in trials if each.name == name and each.length}
        for length, speed in _forecast_speeds(trials[0], measured):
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


def _forecast_speeds(plain: Trial, measured: dict[int, Trial]) -> Iterator[tuple[int, float]]:
    """Tokens a second at each other length, up to twice the longest that was measured."""
    if not measured:
        return
    seconds = {0: plain.round_seconds} | {k: each.round_seconds for k, each in measured.items()}
    longest = max(measured)
    trial = measured[longest]
    limit = trial.drafter.max_length if implements(trial.drafter, HasMaxLength) else _LONGEST
    last = max(longest, min(2 * longest, limit, _LONGEST))
    for length in range(1, last + 1):
        if length not in measured:
            yield length, _forecast_tokens(trial, length) / _forecast_seconds(seconds, length)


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
