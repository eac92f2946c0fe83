"""Generation that yields tokens as they come."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.options import Options, check_options
from jaxspec.decoding.reading import Chunk, RowReader, Snapshot
from jaxspec.decoding.start import init
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder
from jaxspec.decoding.text import TextStream, as_stop_strings


def stream(
    key: Any,
    model: Any,
    prompts: Any,
    params: Any = None,
    *,
    max_new_tokens: Any,
    drafter: Any = None,
    processors: Any = (),
    stop: Any = None,
    verifier: Any = "auto",
    backend: Any = "auto",
    tokenizer: Any = None,
    stop_strings: Any = (),
    **options: Unpack[Options],
) -> Iterator[Chunk]:
    """`generate`, yielding a `Chunk` for each running row after each round.

    It gives the same tokens for the same arguments, and returns to the host once a round.

    Args:
        tokenizer: If given, chunks have text, which never splits a character.
        stop_strings: A row ends with the token that completes the first of these in its decoded
            text, and its text ends with that string.
    """
    check_options("stream", options)
    decoder = as_decoder(model, drafter, processors, verifier, backend)
    stop_strings = as_stop_strings(stop_strings, tokenizer)
    state = init(
        key,
        model,
        prompts,
        params,
        max_new_tokens=max_new_tokens,
        drafter=drafter,
        processors=decoder.processors,
        stop=stop,
        **options,
    )
    readers = {
        row: RowReader(
            row, None if tokenizer is None else TextStream(tokenizer, stop_strings, last)
        )
        for row, last in enumerate(np.array(state.output.last(1)))
    }
    return _chunks(decoder, state, readers)


def _chunks(
    decoder: Decoder, state: DecodingState, readers: dict[int, RowReader]
) -> Iterator[Chunk]:
    rows = np.arange(len(readers))
    while readers:
        state = run_in_place(decoder, state, np.isin(rows, list(readers)), 1, False)
        snapshot = Snapshot.of(state.output)
        for row in list(readers):
            chunk = readers[row].read(snapshot, state.output)
            if chunk.finish_reason:
                del readers[row]
            yield chunk
