"""Watch speculative decoding on the toy models, offline, and time it beside plain decoding."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypedDict

import jax

from jaxspec.cli import controls, drafters
from jaxspec.cli.info import describe_backend
from jaxspec.core.params import SamplingParams
from jaxspec.decoding.generate import generate
from jaxspec.decoding.output import Generation
from jaxspec.decoding.reading import Chunk
from jaxspec.decoding.stream import stream
from jaxspec.processors.bad_words import BadWords
from jaxspec.text.streaming import TextStream
from jaxspec.text.tokenizer import ByteTokenizer

_GREEN, _BOLD, _RESET = "\033[32m", "\033[1m", "\033[0m"
_TIMED_RUNS = 5
# The toy models read more code than prose. These keep them from indenting, commenting and babbling.
_MIN_P, _CODE = 0.1, (b"\n ", b"#")


class _Options(TypedDict):
    max_new_tokens: int
    processors: list[BadWords]
    verifier: str


class _Timed(NamedTuple):
    output: Generation
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", default="The for statement is used to", help="the text to continue")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="bytes; default: 256")
    add("--temperature", type=float, default=0.7, metavar="T", help="0 is greedy; default: 0.7")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--all", action="store_true", help="compare every drafter, each of which must compile")
    add("--color", choices=("auto", "always", "never"), default="auto", help="default: auto")


def run(args: argparse.Namespace) -> int:
    from jaxspec.checkpoints.toy import toy_pair  # Flax takes a while to import.

    target, draft = toy_pair()
    prompts = [ByteTokenizer().encode(args.prompt)]
    params = SamplingParams(args.temperature, min_p=_MIN_P)
    call = (controls.key(args.seed), target, prompts, params)
    # Under "match" a key gives the text of plain sampling, so the table can show that it does.
    options = _Options(
        max_new_tokens=args.max_new_tokens,
        processors=[BadWords([list(word) for word in _CODE])],
        verifier="match",
    )
    run_with = partial(generate, *call, **options)
    contenders = drafters.for_demo(draft, every=args.all)
    chunks = stream(*call, drafter=next(iter(contenders.values())), **options)

    colour = _wants_colour(args.color)
    print(f"Device: {jax.devices()[0].device_kind}. Backend: {describe_backend()}.")
    if colour:
        print(f"Accepted drafts are {_GREEN}green{_RESET}; the target drew the rest itself.")
    else:
        print("On a terminal, or with --color always, accepted drafts are green.")
    print("Compiling...\n", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # XLA compiles outside the interpreter's lock.
        others = [None, *list(contenders.values())[1:]]
        first_calls = pool.map(lambda drafter: run_with(drafter=drafter), others)
        _show_text(args.prompt, chunks, colour)
        jax.block_until_ready(list(first_calls))

    print(f"{'':<14}{'tokens/round':>14}{'accepted':>10}{'tokens/s':>10}{'speed':>8}  same text")
    rows = _timed([partial(run_with, drafter=each) for each in (None, *contenders.values())])
    for name, row in zip(("plain", *contenders), rows, strict=True):
        _show_row(name, row, plain=rows[0])
    print(f"\nSpeeds are the best of {_TIMED_RUNS} runs at batch 1, compilation aside.")
    if jax.default_backend() == "cpu":
        print("A CPU pays for each draft that it checks, so it gains far less than a GPU does.")
    if not args.all:
        print("--all adds seven more drafters, from n-gram lookup to EAGLE-3 and DSpark.")
    return 0


def _wants_colour(choice: str) -> bool:
    if choice == "auto":
        return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return choice == "always"


def _show_text(prompt: str, chunks: Iterable[Chunk], colour: bool) -> None:
    text = TextStream(ByteTokenizer())
    print(f"{_BOLD}{prompt}{_RESET}" if colour else prompt, end="", flush=True)
    for chunk in chunks:
        pieces = [text.push(token) for token in chunk.tokens]
        accepted = "".join(pieces[: chunk.num_accepted])
        print(f"{_GREEN}{accepted}{_RESET}" if colour else accepted, end="")
        print("".join(pieces[chunk.num_accepted :]), end="", flush=True)
    print(text.flush(), end="\n\n")


def _timed(calls: list[Callable[[], Generation]]) -> list[_Timed]:
    """Each call's best run. They take turns, so that a busy moment of the machine slows all."""

    def once(call: Callable[[], Generation]) -> _Timed:
        start = time.perf_counter()
        return _Timed(jax.block_until_ready(call()), time.perf_counter() - start)

    turns = [[once(call) for call in calls] for _ in range(_TIMED_RUNS)]
    return [min(runs, key=lambda run: run.seconds) for runs in zip(*turns, strict=True)]


def _show_row(name: str, row: _Timed, plain: _Timed) -> None:
    output, seconds = row
    accepted = "-" if row is plain else f"{float(output.stats.acceptance_rate):.0%}"
    same = "-" if row is plain else "yes" if output.to_lists() == plain.output.to_lists() else "no"
    print(
        f"{name:<14}{float(output.tokens_per_round):>14.2f}{accepted:>10}"
        f"{int(output.num_drawn.sum()) / seconds:>10.0f}{plain.seconds / seconds:>7.2f}x  {same}"
    )
