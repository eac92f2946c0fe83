"""The settings that all distillation shares."""

from dataclasses import dataclass, replace

from jaxspec.core.checks import positive, static_int

USUAL_CONTEXT = 8192
"""Of a drafter whose target has no limit."""

_USUAL_RATE = 3e-3  # Compared by identity, to tell it from the same number when that is given.
_WIDEST_AT_THE_USUAL_RATE = 192


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How long to train, and on how much.

    Attributes:
        steps: The number of AdamW updates.
        learning_rate: The peak, between a linear warm-up and a cosine decay. If it is not given,
            EAGLE-3 and block networks wider than 192 take the default times `192 / width`.
        batch_tokens: About how many positions an update learns from.
        passage_length: The text is cut into passages this long, or as long as a model's context
            if that is shorter. The target reads each on its own.
        max_tokens: The most training tokens that the target reads. Their hidden states stay in
            the host's memory. Of a longer text, passages are chosen at random.
        seed: Decides the first weights, the passages and their order.
    """

    steps: int = 1000
    learning_rate: float = _USUAL_RATE
    batch_tokens: int = 1024
    passage_length: int = 256
    max_tokens: int = 2**18
    seed: int = 0

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("steps", "batch_tokens", "passage_length", "max_tokens"):
            fields[name] = static_int(name, fields[name], 1, 2**31 - 1)
        if self.learning_rate is not _USUAL_RATE:
            fields["learning_rate"] = positive("learning_rate", self.learning_rate)
        fields["seed"] = static_int("seed", self.seed, 0, 2**32 - 1)


def as_config(config: TrainingConfig | None) -> TrainingConfig:
    if not isinstance(config, TrainingConfig | None):
        raise TypeError(f"config must be a TrainingConfig or None; got {type(config).__name__}")
    return config or TrainingConfig()


def for_width(config: TrainingConfig, width: int) -> TrainingConfig:
    """With a rate that suits a network so wide, unless the user chose one."""
    if config.learning_rate is not _USUAL_RATE:
        return config
    return replace(config, learning_rate=_USUAL_RATE * min(1, _WIDEST_AT_THE_USUAL_RATE / width))
