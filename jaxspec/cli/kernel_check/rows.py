"""Logits and filters on which rounding cannot change what is kept, so backends must agree."""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxspec.core.params import SamplingParams

NODES = 5  # A root and four drafts.
FEWEST_TOKENS = 256
_ZIPF = 1.5  # Some sixty tokens then hold nine tenths of a row's mass.


class Setting(NamedTuple):
    """One row's parameters, and the lowest logit that they keep."""

    name: str
    floor: float
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Rows:
    """Rows that all hold the same values, each at other ids.

    Attributes:
        logits: `[B, NODES, V]`.
        draft_logits: The same with the best two tokens swapped.
    """

    def __init__(self, batch_size: int, vocab_size: int, dtype: DTypeLike) -> None:
        rng = np.random.default_rng(0)
        values = (-_ZIPF * np.log(np.arange(1, vocab_size + 1))).astype(dtype)
        ranks = rng.permutation(vocab_size)
        self._ids, self._shifts = (
            np.argsort(ranks),
            rng.integers(0, vocab_size, (batch_size, NODES)),
        )

        def spread(row: np.ndarray) -> np.ndarray:
            return np.array([[np.roll(row, shift) for shift in each] for each in self._shifts])

        self.logits = spread(values[ranks])
        self.draft_logits = spread(values[np.where(ranks < 2, 1 - ranks, ranks)])
        self.settings = _settings(values.astype(np.float64))

    def likely_tokens(self, parents: np.ndarray) -> np.ndarray:
        """`[B, NODES]`: for each node, one of its parent's three best tokens. Siblings differ."""
        ranks = np.indices(self._shifts.shape).sum(axis=0) % 3
        tokens = (self._ids[ranks] + self._shifts[:, parents]) % len(self._ids)
        return tokens.astype(np.int32)

    def kinds(self, call: int | np.ndarray) -> np.ndarray:
        """Which of `settings` each row has. They rotate with each call, so every row gets all."""
        return np.add.outer(call, np.arange(len(self.logits))) % len(self.settings)

    def params(self, call: int) -> SamplingParams:
        return _as_params([self.settings[kind] for kind in self.kinds(call)])

    def usual_params(self) -> SamplingParams:
        """A top-p of about 0.9 in every row."""
        return _as_params(self.settings[:1] * len(self.logits))


def _settings(values: np.ndarray) -> list[Setting]:
    def top_p(count: int, temperature: float, top_k: int | None = None) -> float:
        """The top-p that falls halfway through the mass of the last of `count` tokens."""
        mass = np.cumsum(np.exp(values[:top_k] / temperature))
        return float(mass[count - 2 : count].mean() / mass[-1])

    many = min(1000, len(values) // 2)
    return [
        Setting("top-p", values[55], top_p=top_p(56, 1)),
        Setting("no filter", values[-1]),
        Setting("greedy", values[0], temperature=0),
        Setting("top-p on a flat row", values[many - 1], temperature=2, top_p=top_p(many, 2)),
        Setting("top-k", values[9], temperature=1.5, top_k=10),
        Setting("top-k and top-p", values[5], 0.8, top_k=100, top_p=top_p(6, 0.8, 100)),
        Setting("min-p", values[11], min_p=float(np.exp(values[11:13].mean()))),
    ]


def _as_params(settings: list[Setting]) -> SamplingParams:
    _, _, temperature, top_k, top_p, min_p = zip(*settings, strict=True)
    return SamplingParams(
        temperature=np.array(temperature, np.float32),
        top_k=np.array(top_k, np.int32),
        top_p=np.array(top_p, np.float32),
        min_p=np.array(min_p, np.float32),
    )
