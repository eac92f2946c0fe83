"""What training measures on held-out text."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TrainingReport:
    """How well the drafts at each depth fit the target, given the text's own earlier tokens.

    Attributes:
        accuracy: `[depth, ranks]`: how often the best guess, the second best and so on is the
            target's likeliest token. Column 0 is a single draft's greedy acceptance.
        sampled_acceptance: `[depth]`: the chance that a single draft is accepted at temperature 1.
            A head drafts its best guess, and the other drafters sample.
        divergence: `[depth]`: the KL divergence from the target's distribution, in nats.
        train_tokens: How many distinct positions of the text were there to learn from.
        held_out_tokens: On how many positions these figures were measured.
    """

    accuracy: np.ndarray
    sampled_acceptance: np.ndarray
    divergence: np.ndarray
    train_tokens: int
    held_out_tokens: int

    def __str__(self) -> str:
        lines = [
            f"Trained on {self.train_tokens} tokens. Acceptance on {self.held_out_tokens} others:",
            f"{'depth':>5}{'greedy':>9}{'best of 4':>11}{'sampled':>9}{'KL':>7}",
        ]
        rows = zip(self.accuracy, self.sampled_acceptance, self.divergence, strict=True)
        for depth, (ranks, sampled, divergence) in enumerate(rows, 1):
            lines.append(
                f"{depth:>5}{ranks[0]:>9.1%}{ranks[:4].sum():>11.1%}{sampled:>9.1%}"
                f"{divergence:>7.2f}"
            )
        return "\n".join(lines)
