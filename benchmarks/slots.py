"""Slot refill against fixed batches, on outputs of widely varying length.

Both run the same requests with the same keys. A fixed batch lasts as long as its longest output;
`generate_many` gives a slot to the next request as soon as one finishes.

    python -m benchmarks.slots [--model NAME] [--requests 96] [--batch-size 8]
"""

import argparse

import jax
import numpy as np

import jaxspec as js
from benchmarks.clock import timed

LONGEST = 448


def main() -> None:
    parser = argparse.ArgumentParser(description="Slot refill against fixed batches.")
    parser.add_argument("--model", help="a hub name or a folder; by default, the toy target")
    parser.add_argument("--requests", type=int, default=96)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.requests % args.batch_size:
        parser.error("--requests must be a multiple of --batch-size")

    model = js.toy_pair()[0] if args.model is None else js.load_model(args.model)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(32, 127, rng.integers(4, 33)).tolist() for _ in range(args.requests)]
    # Log-uniform, as many short answers and a few long ones are. The limit stands in for an EOS.
    limits = np.exp(rng.uniform(np.log(8), np.log(LONGEST), args.requests)).astype(int)
    keys = js.request_keys(jax.random.key(0), args.requests)
    shared: dict = {"stop": js.Stop(eos=[]), "capacity": LONGEST, "prompt_capacity": 32}
    batches = [slice(i, i + args.batch_size) for i in range(0, args.requests, args.batch_size)]

    def fixed() -> list[list[int]]:
        outputs = [
            js.generate(keys[rows], model, prompts[rows], max_new_tokens=limits[rows], **shared)
            for rows in batches
        ]
        return [tokens for output in outputs for tokens in output.to_lists()]

    def refilled() -> list[list[int]]:
        completions = js.generate_many(
            keys,
            model,
            prompts,
            max_new_tokens=limits,
            batch_size=args.batch_size,
            progress=False,
            **shared,
        )
        return [each.tokens for each in sorted(completions, key=lambda each: each.index)]

    same = sum(a == b for a, b in zip(fixed(), refilled(), strict=True))  # This compiles both.
    times = np.array([[timed(fixed)[1], timed(refilled)[1]] for _ in range(args.repeats)])
    fixed_time, refilled_time = np.median(times, axis=0)
    ratios = times[:, 0] / times[:, 1]
    occupancy = limits.sum() / sum(args.batch_size * limits[rows].max() for rows in batches)

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {args.model or 'toy target'}")
    print(
        f"{args.requests} requests in {args.batch_size} slots; outputs of {limits.min()} to "
        f"{limits.max()} tokens, mean {limits.mean():.0f}; {same} the same both ways"
    )
    print(f"fixed batches {limits.sum() / fixed_time:8.0f} tokens/s, slots {occupancy:.0%} in use")
    print(f"slot refill   {limits.sum() / refilled_time:8.0f} tokens/s")
    print(f"ratio         {np.median(ratios):8.2f} ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
