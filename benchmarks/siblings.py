"""Tokens a round when the samples of a prompt draft for each other, beside the n-gram drafter's.

python -m benchmarks.siblings
python -m benchmarks.siblings --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts 1
"""

import argparse

import jax
import numpy as np

import jaxspec as js
from benchmarks.drafters import load


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Tokens a round of SuffixDrafter.")
    add = parser.add_argument
    add("--model", help="a chat model's hub name or folder; by default, the toy target")
    add("--prompts", type=int, help="how many of each set; by default, all")
    add("--samples", type=int, default=16)
    add("--temperature", type=float, default=0.6)
    add("--max-new-tokens", type=int, default=128)
    add("--seed", type=int, default=0)
    add("--no-rollouts", action="store_true", help="skip the run with earlier rollouts")
    parser.set_defaults(draft=None, heads=[], dtype="float32")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    model, _, _, sets = load(args)
    del sets["seeding"]
    prompts = [prompt for each in sets.values() for prompt in each[: args.prompts]]

    def run(drafter: js.Drafter | None, seed: int = args.seed) -> js.Generation:
        return js.generate(
            *(jax.random.key(seed), model, prompts, js.SamplingParams(args.temperature)),
            max_new_tokens=args.max_new_tokens,
            num_samples=args.samples,
            drafter=drafter,
        )

    drafters = {"Suffix": js.SuffixDrafter(4)}
    if not args.no_rollouts:
        drafters["Suffix, with earlier rollouts"] = js.SuffixDrafter(
            4, rollouts=run(None, args.seed + 1).tokens
        )
    baseline = run(js.NgramDrafter(4))
    print("| Drafter | Tokens a round | Against n-gram | The same text |\n|---|---|---|---|")
    print(f"| N-gram | {baseline.tokens_per_round:.2f} | | |", flush=True)
    for name, drafter in drafters.items():
        out = run(drafter)
        same = np.all(out.tokens == baseline.tokens, axis=1)
        gain = out.tokens_per_round / baseline.tokens_per_round
        print(f"| {name} | {out.tokens_per_round:.2f} | {gain:.3f} | {same.sum()}/{len(same)} |")


if __name__ == "__main__":
    main()
