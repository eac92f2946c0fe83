"""Generation that yields tokens as they come."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Unpack

import jax
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import flag
from jaxspec.core.drafter import Drafter
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, KeyLike, PerRowInt, Prompts
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.loop import LOGGED_ROUNDS, run_and_log
from jaxspec.decoding.options import Options, Settings, parse_options
from jaxspec.decoding.output import Generation
from jaxspec.decoding.reading import Chunk, RowReader, Snapshot, copy_output, ready_to_fetch
from jaxspec.decoding.start import first_state, prefilled
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder
from jaxspec.decoding.weights import WeightWatch
from jaxspec.ops.backend import on_cpu
from jaxspec.text.streaming import TextStream, as_stop_strings
from jaxspec.text.tokenizer import TextDecoder

_BYTES_READ_PER_CALL = 2**36
"""A GPU reads so many weights in about 25 ms: longer than the host needs, and too short to see."""


def stream(
    key: KeyLike,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: PerRowInt,
    drafter: Drafter | None = None,
    processors: Sequence[ProcessorLike] = (),
    stop: Stop | None = None,
    verifier: str | Verifier = "auto",
    backend: Backend = "auto",
    tokenizer: TextDecoder | None = None,
    stop_strings: str | Sequence[str] = (),
    include_stop_string: bool = True,
    **options: Unpack[Options],
) -> Iterator[Chunk]:
    """`generate`, yielding a `Chunk` for each running row after each round.

    It gives the same tokens for the same arguments. If the weights are updated in place meanwhile,
    the rows are prefilled again and go on with those. An accelerator runs up to 16 rounds ahead
    of the chunks, so those rounds still have the old weights.

    Args:
        tokenizer: If given, chunks have text, which never splits a character.
        stop_strings: A row ends with the token that completes the first of these in its decoded
            text, and its text ends with that string.
        include_stop_string: If false, the text ends before that string. The tokens keep it.
    """
    decoder = as_decoder(model, drafter, processors, verifier, backend).held()
    settings = parse_options("stream", options, decoder)
    stop_strings = as_stop_strings(stop_strings, tokenizer)
    include = flag("include_stop_string", include_stop_string)
    state = first_state(key, decoder, prompts, params, max_new_tokens, stop, settings)
    ids, lengths = np.array(state.output.prompts), np.array(state.output.prompt_lengths)

    def text_after(prompt: np.ndarray) -> TextStream | None:
        if tokenizer is None:
            return None
        return TextStream(tokenizer, stop_strings, prompt, include_stop_string=include)

    readers = {row: RowReader(row, text_after(ids[row, :n])) for row, n in enumerate(lengths)}
    return _chunks(decoder, state, readers, settings, WeightWatch(decoder.model))


def _chunks(
    decoder: Decoder,
    state: DecodingState,
    readers: dict[int, RowReader],
    settings: Settings,
    weights: WeightWatch,
) -> Iterator[Chunk]:
    rows = np.arange(len(readers))
    decoder, state = with_costs(decoder, state, lambda *arguments: run_and_log(*arguments)[0])

    def launch(rounds: int) -> tuple[Generation, Array, int]:
        nonlocal state
        if weights.has_changed():
            state = replace(state, cache=None, drafter_state=None)  # Frees their memory first.
            cache, drafter_state = prefilled(decoder, state.output, settings)
            state = replace(state, cache=cache, drafter_state=drafter_state)
        state, log = run_and_log(decoder, state, np.isin(rows, list(readers)), rounds)
        return state.output if on_cpu() else copy_output(state.output), log, rounds

    ahead, rounds_ahead = None, _rounds_per_call(decoder.model)
    while readers:
        output, log, rounds = ahead or launch(1)
        ahead = None if on_cpu() else launch(rounds_ahead)  # It runs while the host reads.
        latest, log = Snapshot.of(output), np.asarray(log)
        num_ended = np.count_nonzero(latest.finish_reason[list(readers)])
        if ahead:
            output = ready_to_fetch(output, num_ended, is_busy=True)
        for index in range(rounds):
            snapshot = latest.as_of(log[:, index])
            for row in list(readers):
                chunk = readers[row].read(snapshot, output)
                if chunk.finish_reason:
                    del readers[row]
                yield chunk


def _rounds_per_call(model: Model) -> int:
    size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(model))
    return min(max(_BYTES_READ_PER_CALL // max(size, 1), 1), LOGGED_ROUNDS)
