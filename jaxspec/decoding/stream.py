"""Generation that yields tokens as they come."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from jaxspec.core.checks import flag
from jaxspec.core.drafter import Drafter
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, KeyLike, PerRowInt, Prompts
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.options import Options, Settings, parse_options
from jaxspec.decoding.output import Generation
from jaxspec.decoding.reading import Chunk, RowReader, Snapshot, copy_output
from jaxspec.decoding.start import first_state, prefilled
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder
from jaxspec.decoding.weights import WeightWatch
from jaxspec.ops.backend import on_cpu
from jaxspec.text.streaming import TextStream, as_stop_strings
from jaxspec.text.tokenizer import TextDecoder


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

    It gives the same tokens for the same arguments, and returns to the host once a round. If the
    weights are updated in place meanwhile, the rows are prefilled again and go on with those.
    An accelerator runs one round ahead of the chunks, so that round still has the old weights.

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
    run = functools.partial(run_in_place, in_graph=True)
    decoder, state = with_costs(decoder, state, run)

    def launch() -> Generation:
        nonlocal state
        if weights.has_changed():
            state = replace(state, cache=None, drafter_state=None)  # Frees their memory first.
            cache, drafter_state = prefilled(decoder, state.output, settings)
            state = replace(state, cache=cache, drafter_state=drafter_state)
        state = run(decoder, state, np.isin(rows, list(readers)), 1)
        return state.output if on_cpu() else copy_output(state.output)

    ahead = None
    while readers:
        output = ahead or launch()
        ahead = None if on_cpu() else launch()  # An accelerator then works while the host reads.
        snapshot = Snapshot.of(output)
        for row in list(readers):
            chunk = readers[row].read(snapshot, output)
            if chunk.finish_reason:
                del readers[row]
            yield chunk
