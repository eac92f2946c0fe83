"""Measures each drafter as it is given, then the few other lengths that look best."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import request_words
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.progress import progress_bar
from jaxspec.core.prompts import as_prompts, check_prompt_ids
from jaxspec.core.sequences import FinishReason, check_context
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, IntLike, KeyLike, Prompts, PyTree
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.output import Stats
from jaxspec.decoding.start import init
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder
from jaxspec.tuning.report import Trial, TuningReport, next_length

_PLAIN = "plain"
_MORE_LENGTHS = 3
# A short timing is noisy, so quick passes over the prompts are repeated, and the best counts.
_ENOUGH_SECONDS = 1.0
_MOST_PASSES = 5

Prefill = Callable[[Drafter | None, np.ndarray], DecodingState]
"""Prefills a batch, given a drafter and the indices of the batch's prompts."""


def tune(
    key: KeyLike,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: IntLike,
    drafters: Sequence[Drafter] | Mapping[str, Drafter],
    batch_size: IntLike = 1,
    processors: Sequence[ProcessorLike] = (),
    stop: Stop | None = None,
    verifier: Verifier | str = "auto",
    backend: Backend = "auto",
    progress: bool | None = None,
) -> TuningReport:
    """Times plain decoding and each drafter on your prompts, and recommends the fastest.

    A drafter's `length`, if it has one, is only where the search starts. Up to three other lengths
    are measured in all, and each compiles anew. The arguments not described here are those of
    `generate`, but every prompt shares the settings.

    Args:
        max_new_tokens: One limit for all prompts.
        drafters: The candidates: a list, or a dict that names them.
        batch_size: The rows that you will run at once. Prompts repeat to fill the last batch.
        progress: Whether to show a progress bar; by default, on a terminal.
    """
    candidates = {_PLAIN: None} | _named(drafters)
    decoders = {
        name: as_decoder(model, drafter, processors, verifier, backend).held()
        for name, drafter in candidates.items()
    }
    batch_size = static_int("batch_size", batch_size, 1, MAX_ROWS)
    max_new_tokens = static_int("max_new_tokens", max_new_tokens, 1, MAX_TOKENS)
    # Padded together, all batches have one shape. A bad prompt is refused before any compiles.
    tokens, lengths = map(np.asarray, as_prompts(prompts))
    check_prompt_ids(tokens, lengths, model.vocab_size)
    check_context(lengths, max_new_tokens, model.context_length)
    keys = np.asarray(request_words(key, lengths.shape))
    batches = list(np.resize(np.arange(len(keys)), (-(-len(keys) // batch_size), batch_size)))

    def prefill(drafter: Drafter | None, rows: np.ndarray) -> DecodingState:
        return init(
            keys[rows],
            model,
            (tokens[rows], lengths[rows]),
            params,
            max_new_tokens=max_new_tokens,
            drafter=drafter,
            processors=decoders[_PLAIN].processors,
            stop=stop,
            prompt_capacity=tokens.shape[1],
            backend=backend,
        )

    trials: list[Trial] = []
    most = len(decoders) + _MORE_LENGTHS
    with progress_bar(progress)(desc="Tuning", total=most, unit="trial") as bar:
        for name, decoder in decoders.items():
            trials.append(measure(name, decoder, prefill, batches))
            bar.update()
        while len(trials) < most and (choice := next_length(trials)):
            trial, length = choice
            assert is_dataclass(trial.drafter)
            decoder = replace(decoders[trial.name], drafter=replace(trial.drafter, length=length))
            trials.append(measure(trial.name, decoder, prefill, batches))
            bar.update()
    return TuningReport(tuple(trials))


def _named(drafters: Sequence[Drafter] | Mapping[str, Drafter]) -> dict[str, PyTree]:
    """The argument `drafters`, as a dict. The drafters in it are checked later."""
    if isinstance(drafters, list | tuple):
        kinds = [type(drafter).__name__ for drafter in drafters]
        drafters = {
            kind if kinds.count(kind) == 1 else f"{kind} [{index}]": drafters[index]
            for index, kind in enumerate(kinds)
        }
    if not isinstance(drafters, Mapping):
        raise TypeError(f"drafters must be a list or a dict; got {type(drafters).__name__}")
    if not drafters:
        raise ValueError("drafters must hold at least one drafter; got none")
    if _PLAIN in drafters or any(drafter is None for drafter in drafters.values()):
        raise ValueError(f"drafters must leave out None and the name {_PLAIN!r}, which always runs")
    return {str(name): drafter for name, drafter in drafters.items()}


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
