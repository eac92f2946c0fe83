"""The settings that all trainers take, and the report that they return."""

from dataclasses import dataclass

import numpy as np

from jaxspec.core.checks import positive, static_int

USUAL_CONTEXT = 8192
"""The context length of a drafter whose target has no limit."""
USUAL_RATE = 3e-3
"""The default learning rate, before it is scaled down for a wide network."""


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How long to train, and on how much.

    Attributes:
        steps: The number of AdamW updates.
        learning_rate: The peak, between a linear warm-up and a cosine decay. If None, 0.003;
            EAGLE-3 and block networks wider than 192 take that times `192 / width`.
        batch_tokens: About how many positions an update learns from.
        passage_length: The text is cut into passages this long, or as long as a model's context
            if that is shorter. The target reads each on its own.
        max_tokens: For heads and draft models, the most training tokens that the target reads.
            Their hidden states stay in the host's memory. Of a longer text, passages are chosen at
            random.
        seed: Decides the first weights, the passages and their order.
    """

    steps: int = 1000
    learning_rate: float | None = None
    batch_tokens: int = 1024
    passage_length: int = 256
    max_tokens: int = 2**18
    seed: int = 0

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("steps", "batch_tokens", "passage_length", "max_tokens"):
            fields[name] = static_int(name, fields[name], 1, 2**31 - 1)
        if self.learning_rate is not None:
            fields["learning_rate"] = positive("learning_rate", self.learning_rate)
        fields["seed"] = static_int("seed", self.seed, 0, 2**32 - 1)


def as_config(config: TrainingConfig | None) -> TrainingConfig:
    if not isinstance(config, TrainingConfig | None):
        raise TypeError(f"config must be a TrainingConfig or None; got {type(config).__name__}")
    return config or TrainingConfig()


def passage_length(config: TrainingConfig, depth: int, *context_lengths: int | None) -> int:
    """The config's, cut to the models' contexts. It must hold a token and `depth` drafts."""
    length = min([config.passage_length, *filter(None, context_lengths)])
    return static_int("passage_length", length, depth + 1)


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
