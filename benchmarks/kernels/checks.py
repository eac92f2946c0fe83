"""Holds the timed results to the tests' float64 oracle."""

from typing import Any

import jax
import numpy as np

from benchmarks.kernels.cases import LIMIT, Case
from benchmarks.kernels.inputs import Inputs
from tests import oracle


def last_row(inputs: Inputs, result: Any) -> tuple[Any, Any]:
    return jax.tree.map(lambda x: np.asarray(x[-1]), (inputs._replace(key=None), result))


def check(case: Case, inputs: Any, result: Any) -> None:
    """Raises AssertionError unless one row's result agrees with the oracle."""
    if case.step == "accept":
        accepted = int(result.num_accepted)
        assert result.tokens[:accepted].tolist() == inputs.draft_tokens[:accepted].tolist(), case
        assert np.all(result.tokens[accepted + 1 :] == -1), case
        assert result.tokens[accepted] in _kept(case, inputs.logits[accepted])[1], case
        return
    least, most = _kept(case, inputs.logits)
    if case.step == "mask":
        assert set(least) <= set(np.flatnonzero(result > -np.inf)) <= set(most), case
    elif case.step == "candidates":
        assert least.size <= result.kept <= most.size, case
        assert result.tokens[: result.kept].tolist() == most[: min(result.kept, LIMIT)].tolist(), (
            case
        )
    else:
        assert result.ok, case
        assert result.tokens in most, case
    if case.step == "logprobs":
        assert least.size <= result.kept <= most.size, case
        wanted = oracle.probs(inputs.logits, case.temperature, int(result.kept))[result.tokens]
        assert abs(result.logprobs - np.log(wanted)) < 1e-4, case


def _kept(case: Case, row: np.ndarray) -> list[np.ndarray]:
    """The ids that must be kept, and those that may be."""
    ranking = oracle.ranking(row)
    return [ranking[:count] for count in oracle.kept_range(row, *case.setting)]
