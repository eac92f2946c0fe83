"""The speed of `Adaptive` around each drafter, beside plain decoding and each fixed length.

A fixed length is the same compiled program, with costs that leave it no choice. The contenders take
turns, and each one's best time counts, prefill included.

    python -m benchmarks.adaptive [--batches 1 16] [--drafters ngram medusa]
"""

import argparse
import functools
from dataclasses import replace

import jax
import numpy as np

import jaxspec as js
from benchmarks.clock import timed
from benchmarks.drafters import add_model_arguments, choose, line_up, load
from benchmarks.generation.timing import print_table, side_by_side

_TURNS = 5
_LEAST_PROMPTS = 4


def contenders(drafter: js.Drafter) -> dict[str, js.Adaptive | None]:
    adaptive = js.Adaptive(drafter)
    fixed = {
        str(length): replace(adaptive, costs=[1 if k == length else 1e6 for k in adaptive.lengths])
        for length in adaptive.lengths[1:]
    }
    return {"plain": None, "adaptive": adaptive, **fixed}


def main() -> None:
    parser = argparse.ArgumentParser(description="Adaptive beside plain and fixed lengths.")
    add_model_arguments(parser)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64, 256])
    parser.add_argument("--temperature", type=float, default=1.0)
    args = parser.parse_args()
    model, draft, trained, sets = load(args)
    del sets["seeding"]
    prompts = [prompt for each in sets.values() for prompt in each]
    # Under `Adaptive` they all verify by match, so the draft model is there once.
    alike = ("recycling-seeded", "model-rejection", "model-block")
    named = {k: x for k, (x, _) in line_up(model, draft, trained).items() if x and k not in alike}

    def run(drafter: js.Adaptive | None, batch: int) -> list[js.Generation]:
        count = max(batch, _LEAST_PROMPTS)
        return [
            js.generate(
                jax.random.key(start),
                model,
                [prompts[index % len(prompts)] for index in range(start, start + batch)],
                js.SamplingParams(args.temperature),
                max_new_tokens=args.max_new_tokens,
                prompt_capacity=max(map(len, prompts)),
                drafter=drafter,
            )
            for start in range(0, count, batch)
        ]

    def row(name: str, drafter: js.Drafter, batch: int) -> list[str]:
        calls = {k: functools.partial(run, v, batch) for k, v in contenders(drafter).items()}
        outputs = {label: call() for label, call in calls.items()}
        turns = [[timed(call)[1] for call in calls.values()] for _ in range(_TURNS)]
        seconds = np.min(turns, axis=0)
        _, adaptive, *fixed = seconds[0] / seconds
        pairs = zip(outputs["plain"], outputs["adaptive"], strict=True)
        same = np.concatenate([np.all(a.tokens == b.tokens, axis=1) for a, b in pairs])
        speeds = ", ".join(f"{k}: {x:.2f}" for k, x in zip([*calls][2:], fixed, strict=True))
        return [name, str(batch), f"{adaptive:.2f}", speeds, f"{same.sum()}/{len(same)}"]

    chosen = choose("--drafters", args.drafters, named).items()
    # Given costs, `Adaptive` compiles without timing itself, which it must do alone.
    programs = [None, *([*contenders(each).values()][-1] for _, each in chosen)]
    side_by_side(functools.partial(run, x, batch) for x in programs for batch in args.batches)
    rows = (row(name, each, batch) for name, each in chosen for batch in args.batches)
    header = ["Drafter", "Batch", "Adaptive", "Fixed lengths", "The plain text"]
    print_table("Times as fast as plain decoding", header, rows)


if __name__ == "__main__":
    main()
