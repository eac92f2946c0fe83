"""Talk with a model, a line at a time. It keeps its cache between turns."""

import argparse
import sys
from collections.abc import Iterator

import jax
import numpy as np

from jaxspec.cli import controls, drafters, models, prompts
from jaxspec.cli.interrupts import stopping_at_once
from jaxspec.cli.printing import print_text, report
from jaxspec.cli.prompt_file import Entry
from jaxspec.core.checks import static_int
from jaxspec.core.limits import MAX_TOKENS, bucket
from jaxspec.core.sequences import FinishReason
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.extend import extend
from jaxspec.decoding.loop import run_in_place
from jaxspec.decoding.reading import Chunk, RowReader, Snapshot
from jaxspec.decoding.start import init
from jaxspec.decoding.state import DecodingState, as_decoder
from jaxspec.text.streaming import TextStream, as_stop_strings

_RESET = "/reset"
_MIN_CAPACITY = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    prompts.add_arguments(parser.add_argument_group("input"), from_file=False)
    drafters.add_arguments(parser)
    controls.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with stopping_at_once("", owns_process=args.owns_process):
        chat, status = _Chat(args), 0
        for line in _lines():
            try:
                if line == _RESET:
                    chat.reset()
                elif line:
                    print_text(chat.answer(line))
            except ValueError as error:
                kept = f"The conversation is kept without this message; {_RESET} starts over"
                report("chat", "error", f"{error}. {kept}")
                status = 1
    return status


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
    """One conversation: its ids on the host, and a decoding state whose cache holds them."""

    def __init__(self, args: argparse.Namespace) -> None:
        # Whatever can be refused is refused before the weights are read.
        models.prepare(args)
        self._args, self._key, self._params = args, controls.key(args.seed), controls.params(args)
        self._limit = static_int("--max-new-tokens", args.max_new_tokens, 0, MAX_TOKENS)
        tokenizer = self._tokenizer = models.tokenizer(args)
        prompts.check(Entry("", {}), args, tokenizer)
        self._stop_strings = as_stop_strings(args.stop, tokenizer)
        processors = controls.processors(args, tokenizer)

        model = models.load(args.model, args)
        drafter = drafters.from_arguments(args, model, models.draft_loader(args, model, tokenizer))
        processors += controls.ban_unknown_ids(args, model, tokenizer)
        self._decoder = as_decoder(model, drafter, processors, args.verifier, args.backend).held()
        self._parts = {"drafter": drafter, "processors": processors, "backend": args.backend}
        self._stop = controls.stop(args, model, tokenizer)
        self.reset()

    def reset(self) -> None:
        self._history: list[int] = []
        self._state: DecodingState | None = None
        self._is_turn_closed = False

    def answer(self, line: str) -> Iterator[Chunk]:
        """Streams the answer. Unless it comes to a valid end, the history stays as it was."""
        given = self._encode(line)
        history = self._history + given
        state = self._begin_turn(history, given)
        reader = RowReader(0, TextStream(self._tokenizer, self._stop_strings, history))
        reader.skip(Snapshot.of(state.output))
        decoder, state = with_costs(self._decoder, state, run_in_place)  # Once for all rounds.
        while True:
            state = run_in_place(decoder, state, np.ones(1, bool), 1, 0)
            chunk = reader.read(Snapshot.of(state.output), state.output)
            yield chunk
            if chunk.output is not None:
                break
        if chunk.finish_reason == FinishReason.INVALID:
            return
        prompt = chunk.output.prompts[0, : chunk.output.prompt_lengths[0]].tolist()
        self._history = prompt + chunk.output.to_lists(include_eos=True)[0]
        # `--eos` may name an ordinary token, and `--stop` may spell one that closes a turn.
        last, is_eos = self._history[-1], chunk.finish_reason == FinishReason.EOS
        is_special = not self._tokenizer.decode([last])
        self._is_turn_closed = last in self._tokenizer.eos or (is_eos and is_special)
        # A stop string may have cut off tokens that the cache has.
        self._state = state if state.output.total_lengths[0] == len(self._history) else None

    def _encode(self, line: str) -> list[int]:
        args, tokenizer = self._args, self._tokenizer
        context_length = self._decoder.model.context_length
        if not self._history:
            return prompts.encode(Entry("", {"prompt": line}), args, tokenizer, context_length)
        prompts.refuse_far_too_long(line, tokenizer, context_length)
        if tokenizer.has_chat_template and not args.raw:
            new = [{"role": "user", "content": line}]
            return tokenizer.encode_turn(new, after_eos=self._is_turn_closed, system=args.system)
        around = tokenizer.encode("")
        return [token for token in tokenizer.encode(f"\n{line}") if token not in around]

    def _begin_turn(self, history: list[int], given: list[int]) -> DecodingState:
        """Adds the `given` ids to the last turn's state, or prefills `history` if that is full."""
        model, length = self._decoder.model, len(history)
        room = (model.context_length or MAX_TOKENS) - length
        if room < 1:
            got = f"{length}, before the answer"
            raise prompts.too_long("a conversation", model.context_length, got)
        state, self._state = self._state, None  # Its buffers are about to be donated.
        limit = min(self._limit, room)
        if state and state.output.num_drawn[0] + len(given) + limit <= state.output.tokens.shape[1]:
            return extend(state, model, [given], max_new_tokens=limit, **self._parts)
        self._key, key = jax.random.split(self._key)
        capacity = min(max(_MIN_CAPACITY, 2 * limit, length), room)
        sizes = {"max_new_tokens": limit, "capacity": bucket(capacity)}
        return init(key, model, [history], self._params, stop=self._stop, **sizes, **self._parts)
