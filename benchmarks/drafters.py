"""Tokens a round and wall-clock speed of every drafter, at batch 1.

Times include prefill and leave out compilation. Each row pools the prompts of its set, which are
in `drafter_prompts.json`.

    python -m benchmarks.drafters
    python -m benchmarks.drafters --model HuggingFaceTB/SmolLM2-360M-Instruct \
        --draft HuggingFaceTB/SmolLM2-135M-Instruct [--heads FOLDER ...]
"""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np

import jaxspec as js

T = TypeVar("T")

PROMPTS = Path(__file__).with_name("drafter_prompts.json")


class Contender(NamedTuple):
    drafter: js.Drafter | None
    verifier: str = "auto"


class Result(NamedTuple):
    tokens: list[int]
    rounds: int
    seconds: float


class Runner(NamedTuple):
    """Runs prompts with one set of shapes, so that each contender compiles once."""

    model: js.Model
    max_new_tokens: int
    prompt_capacity: int

    def run(
        self, contender: Contender, prompt: list[int], temperature: float, rounds: int | None = None
    ) -> js.DecodingState:
        state = js.init(
            jax.random.key(sum(prompt)),
            self.model,
            [prompt],
            js.SamplingParams(temperature),
            max_new_tokens=self.max_new_tokens,
            drafter=contender.drafter,
            prompt_capacity=self.prompt_capacity,
        )
        state = js.decode(state, self.model, **contender._asdict(), max_rounds=rounds)
        return jax.block_until_ready(state)

    def measure(self, contender: Contender, prompt: list[int], temperature: float) -> Result:
        start = time.perf_counter()
        output = self.run(contender, prompt, temperature).output
        seconds = time.perf_counter() - start
        return Result(output.to_lists(include_eos=True)[0], int(output.stats.rounds[0]), seconds)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a chat model's hub name or folder; by default, the toy target")
    add("--draft", help="a smaller model for --model")
    add("--heads", nargs="+", default=[], help="heads, EAGLE-3, DFlash or DSpark for --model")
    add("--dtype", default="float32")
    add("--drafters", nargs="+", help="by default, all; plain decoding always runs")
    add("--max-new-tokens", type=int, default=128)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Tokens a round and speed of every drafter.")
    add_model_arguments(parser)
    parser.add_argument("--sets", nargs="+", help="by default, all")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0, 1.0])
    return parser.parse_args()


def load(
    args: argparse.Namespace,
) -> tuple[js.Transformer, js.Transformer | None, list[js.Drafter], dict[str, list[list[int]]]]:
    """The target, its draft model, the drafters trained for it and the sets of prompts."""
    texts = json.loads(PROMPTS.read_text())
    if args.model is None:
        sets = {name: [list(text.encode()) for text in each] for name, each in texts["toy"].items()}
        medusa, recurrent = js.toy_heads()
        heads = js.MedusaDrafter(medusa), js.RecurrentDrafter(recurrent)
        target, draft = js.toy_pair()
        return target, draft, [*heads, js.toy_drafter("eagle"), js.toy_drafter("block")], sets
    model, tokenizer = js.load_model(args.model, dtype=args.dtype), js.load_tokenizer(args.model)
    draft = args.draft and js.load_model(args.draft, dtype=args.dtype)
    sets = {
        name: [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in each]
        for name, each in texts["chat_model"].items()
    }
    return model, draft, [js.load_drafter(folder, model) for folder in args.heads], sets


def line_up(
    model: js.Model, draft: js.Model | None, trained: Sequence[js.Drafter]
) -> dict[str, Contender]:
    empty = js.RecyclingDrafter(80, table=np.full((model.vocab_size, 8), -1))
    contenders = {
        "ngram": Contender(js.NgramDrafter(length=8)),
        "suffix": Contender(js.SuffixDrafter()),
        "lookahead": Contender(js.LookaheadDrafter(window=7, ngram=5, guesses=7)),
        "recycling": Contender(empty),
        "recycling-seeded": Contender(empty),
    }
    if draft is not None:
        for verifier in ("match", "rejection", "block"):
            contenders[f"model-{verifier}"] = Contender(js.ModelDrafter(draft, length=4), verifier)
    for each in trained:
        contenders[type(each).__name__.removesuffix("Drafter").lower()] = Contender(each)
    return contenders


def choose(flag: str, names: list[str] | None, options: dict[str, T]) -> dict[str, T]:
    if names and not set(names) <= set(options):
        raise SystemExit(f"{flag} must be among {', '.join(options)}; got {', '.join(names)}")
    return {name: options[name] for name in names or options}


def seeded(runner: Runner, contender: Contender, prompts: list[list[int]]) -> Contender:
    for prompt in prompts:
        tables = runner.run(contender, prompt, 0.0).drafter_state
        assert isinstance(contender.drafter, js.RecyclingDrafter)
        contender = Contender(contender.drafter.seeded(tables))
    return contender


def report(label: str, results: list[Result], plain: list[Result]) -> None:
    def count(results: list[Result]) -> int:
        return sum(len(result.tokens) for result in results)

    def speed(results: list[Result]) -> float:
        return count(results) / sum(result.seconds for result in results)

    per_round = count(results) / sum(result.rounds for result in results)
    same = sum(a.tokens == b.tokens for a, b in zip(results, plain, strict=True))
    print(
        f"| {label} | {per_round:.2f} | {speed(results):.1f} "
        f"| {speed(results) / speed(plain):.2f}x | {same}/{len(plain)} |",
        flush=True,
    )


def main() -> None:
    args = parse_arguments()
    model, draft, trained, sets = load(args)
    longest = max(len(prompt) for prompts in sets.values() for prompt in prompts)
    runner, seeding = Runner(model, args.max_new_tokens, longest), sets.pop("seeding")
    sets = choose("--sets", args.sets, sets)
    contenders = choose("--drafters", args.drafters, line_up(model, draft, trained))

    print(
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {args.model or 'toy target'}, "
        f"up to {args.max_new_tokens} new tokens\n\n"
        "| Drafter | Temperature | Prompts | Tokens a round | Tokens/s | Speed | Same as plain |\n"
        "|---|---|---|---|---|---|---|"
    )
    plain: dict[tuple[float, str], list[Result]] = {}
    for name, contender in ({"plain": Contender(None)} | contenders).items():
        if name == "recycling-seeded":
            contender = seeded(runner, contender, seeding)
        runner.run(contender, seeding[0], 0.0, rounds=1)  # Compiles.
        for temperature in args.temperatures:
            results = {
                topic: [runner.measure(contender, prompt, temperature) for prompt in prompts]
                for topic, prompts in sets.items()
            }
            if len(sets) > 1:
                results["all"] = [result for each in results.values() for result in each]
            for topic, each in results.items():
                baseline = plain.setdefault((temperature, topic), each)
                report(f"{name} | {temperature:g} | {topic}", each, baseline)


if __name__ == "__main__":
    main()
