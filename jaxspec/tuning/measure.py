"""Times one drafter on a user's prompts."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxspec.core.drafter import Drafter
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.sequences import FinishReason
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.output import Stats
from jaxspec.decoding.state import Decoder, DecodingState
from jaxspec.tuning.report import Trial

# A short timing is noisy, so quick passes over the prompts are repeated, and the best counts.
_ENOUGH_SECONDS = 1.0
_MOST_PASSES = 5

Prefill = Callable[[Drafter | None, np.ndarray], DecodingState]
"""Prefills a batch, given a drafter and the indices of the batch's prompts."""


class _Run(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    num_drawn: np.ndarray
    stats: Stats


def measure(name: str, decoder: Decoder, prefill: Prefill, batches: Sequence[np.ndarray]) -> Trial:
    """Runs every batch to its end, with the programs that `generate` would use."""
    cold = _run(decoder, prefill, batches[0], max_rounds=1)
    passes, deadline = [], time.perf_counter() + _ENOUGH_SECONDS
    while not passes or (len(passes) < _MOST_PASSES and time.perf_counter() < deadline):
        passes.append([_run(decoder, prefill, rows, MAX_TOKENS) for rows in batches])
    runs = min(passes, key=lambda runs: sum(run.decode_seconds for run in runs))

    row_rounds = sum(int(run.stats.rounds.sum()) for run in runs)
    batch_rounds = sum(int(run.stats.rounds.max()) for run in runs)
    accepted = np.concatenate([run.stats.accepted_by_depth for run in runs]).sum(axis=0)
    round_seconds = sum(run.decode_seconds for run in runs) / batch_rounds
    warm_seconds = runs[0].prefill_seconds + round_seconds
    return Trial(
        name,
        decoder.drafter,
        tokens_per_round=sum(int(run.num_drawn.sum()) for run in runs) / row_rounds,
        acceptance_by_depth=tuple((accepted / row_rounds).tolist()),
        round_seconds=round_seconds,
        prefill_seconds=sum(run.prefill_seconds for run in runs) / len(runs),
        compile_seconds=max(cold.prefill_seconds + cold.decode_seconds - warm_seconds, 0.0),
    )


def _run(decoder: Decoder, prefill: Prefill, rows: np.ndarray, max_rounds: int) -> _Run:
    start = time.perf_counter()
    state = jax.block_until_ready(prefill(decoder.drafter, rows))
    prefilled, every_row = time.perf_counter(), np.ones(len(rows), bool)
    decoder, state = with_costs(decoder, state, run_in_place)
    state = jax.block_until_ready(run_in_place(decoder, state, every_row, max_rounds))
    end = time.perf_counter()

    output = jax.device_get(state.output)
    if (failed := rows[output.finish_reason == FinishReason.INVALID]).size:
        raise ValueError(
            f"prompts[{failed[0]}] ended as INVALID: the logits held a NaN, every token was "
            "banned, or a draft was out of range"
        )
    return _Run(prefilled - start, end - prefilled, output.num_drawn, output.stats)
