"""The settings that all distillation shares."""

from dataclasses import dataclass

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
