"""What tuning measured, and what follows from it."""

from dataclasses import dataclass, field

from jaxspec.core.drafter import Drafter

WORTHWHILE = 1.05
"""The least speed-up that counts. A smaller one is within the noise of a short timing."""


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
        names = getattr(self.drafter, "__dataclass_fields__", ())
        depth = len(self.acceptance_by_depth)
        return (
            depth if "length" in names and getattr(self.drafter, "length", None) == depth else None
        )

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
        return fastest if self._speedup(fastest) >= WORTHWHILE else plain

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
            return f"Use no drafter: none was {WORTHWHILE - 1:.0%} faster than plain decoding."
        length = f" with length {best.length}" if best.length else ""
        return f"Use {best.name}{length}: {self._speedup(best):.2f}x the speed of plain decoding."
