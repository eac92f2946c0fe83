"""Talk with a model, a line at a time. It keeps its cache between turns."""

import argparse
import sys
from collections.abc import Iterator

import jax
import numpy as np

from jaxspec.cli import controls, drafters, models, prompts
from jaxspec.cli.interrupts import stopping_at_once
from jaxspec.cli.printing import print_text
from jaxspec.cli.prompt_file import Entry
from jaxspec.core.checks import static_int
from jaxspec.core.limits import MAX_TOKENS, bucket
from jaxspec.core.sequences import FinishReason
from jaxspec.decoding.extend import extend
from jaxspec.decoding.loop import priced_in_place, run_in_place
from jaxspec.decoding.reading import Chunk, RowReader, Snapshot
from jaxspec.decoding.start import init
from jaxspec.decoding.state import DecodingState, as_decoder
from jaxspec.text.streaming import as_stop_strings

_RESET = "/reset"
_LEAST_CAPACITY = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    prompts.add_arguments(parser.add_argument_group("input"), from_file=False)
    drafters.add_arguments(parser)
    controls.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with stopping_at_once("", owns_process=args.owns_process):
        chat = _Chat(args)
        for line in _lines():
            if line == _RESET:
                chat.reset()
            elif line:
                print_text(chat.answer(line))
    return 0


def _lines() -> Iterator[str]:
    prompt = "> " * sys.stdin.isatty()
    if prompt:
        print(f"{_RESET} starts over, and Ctrl-D ends.", file=sys.stderr)
    while True:
        print(prompt, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


class _Chat:
    """One conversation: its ids on the host, and a state that holds the same."""

    def __init__(self, args: argparse.Namespace) -> None:
        # Whatever can be refused is refused before the weights are read.
        models.check(args)
        self._args, self._key, self._params = args, controls.key(args.seed), controls.params(args)
        self._limit = static_int("--max-new-tokens", args.max_new_tokens, 0, MAX_TOKENS)
        tokenizer = self._tokenizer = models.tokenizer(args)
        prompts.check(Entry("", {}), args, tokenizer)
        self._stop_strings = as_stop_strings(args.stop, tokenizer)
        processors = controls.processors(args, tokenizer)

        model = models.load(args.model, args)
        drafter = drafters.from_arguments(args, model, models.draft_loader(args, tokenizer))
        processors += controls.text_only(args, model, tokenizer)
        self._decoder = as_decoder(model, drafter, processors, args.verifier, args.backend).held()
        self._parts = {"drafter": drafter, "processors": processors, "backend": args.backend}
        self._stop = controls.stop(args, model, tokenizer)
        self.reset()

    def reset(self) -> None:
        self._history: list[int] = []
        self._state: DecodingState | None = None
        self._after_eos = False

    def answer(self, line: str) -> Iterator[Chunk]:
        given = self._encode(line)
        self._history += given
        state = self._begin_turn(given)
        reader = RowReader(0, self._tokenizer, self._stop_strings, self._history)
        reader.skip(Snapshot.of(state.output))
        decoder, state = priced_in_place(self._decoder, state)  # Not in each round.
        while True:
            state = run_in_place(decoder, state, np.ones(1, bool), 1, 0)
            chunk = reader.read(Snapshot.of(state.output), state.output)
            yield chunk
            if chunk.output is not None:
                break
        prompt = chunk.output.prompts[0, : chunk.output.prompt_lengths[0]].tolist()
        self._history = prompt + chunk.output.to_lists(include_eos=True)[0]
        self._after_eos = chunk.finish_reason == FinishReason.EOS
        # A stop string may have cut off tokens that the cache has.
        self._state = state if state.output.total_lengths[0] == len(self._history) else None

    def _encode(self, line: str) -> list[int]:
        args, tokenizer = self._args, self._tokenizer
        if not self._history:
            context_length = self._decoder.model.context_length
            return prompts.encode(Entry("", {"prompt": line}), args, tokenizer, context_length)
        if tokenizer.has_chat_template and not args.raw:
            message = {"role": "user", "content": line}
            return tokenizer.encode_turn([message], after_eos=self._after_eos)
        around = tokenizer.encode("")
        return [token for token in tokenizer.encode(f"\n{line}") if token not in around]

    def _begin_turn(self, given: list[int]) -> DecodingState:
        """On the last turn's cache, unless that is full."""
        model, state, length = self._decoder.model, self._state, len(self._history)
        room = (model.context_length or MAX_TOKENS) - length
        if room < 1:
            raise ValueError(
                f"a conversation must fit the model's context of {model.context_length} tokens; "
                f"got {length}, before the answer"
            )
        limit = min(self._limit, room)
        if state and state.output.num_drawn[0] + len(given) + limit <= state.output.tokens.shape[1]:
            return extend(state, model, [given], max_new_tokens=limit, **self._parts)
        self._key, key = jax.random.split(self._key)
        capacity = min(max(_LEAST_CAPACITY, 2 * limit, length), room)
        sizes = {"max_new_tokens": limit, "capacity": bucket(capacity)}
        return init(
            key, model, [self._history], self._params, stop=self._stop, **sizes, **self._parts
        )
