"""The time of a scheduler's round in XLA, on pages and without, on random weights.

Every row has a prompt of its own. The two schedulers first take turns, a `step` each. Then each
runs its job to the end, with many rounds to a call. On a CPU the clock is the process's, so other
work on the machine counts little.

    python -m benchmarks.pages [--shape Qwen3-4B --rows 128 --dtype bfloat16] [--lengths 720]
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.rollouts import jobs

SMALL = js.TransformerConfig(
    vocab_size=4096,
    context_length=8192,
    width=576,
    num_layers=2,
    num_heads=9,
    num_kv_heads=3,
    mlp_width=1536,
)
"""Two layers of SmolLM2-135M. Its small head leaves attention a large share."""
SHAPES = {"small": SMALL, "Qwen3-4B": jobs.SHAPES["Qwen3-4B"].transformer_config()}
ROUNDS, WARM_UP = 30, 3


def round_times(model: js.Transformer, lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Seconds without pages, and on pages: the median `step`, then the mean round of a job."""
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    rng, limit = np.random.default_rng(0), WARM_UP + 2 * ROUNDS
    prompts = [rng.integers(model.vocab_size, size=length) for length in lengths]
    start = functools.partial(
        js.Scheduler, max_new_tokens=limit, capacity=limit, prompt_capacity=capacity - limit
    )
    pools = [
        start(jax.random.key(0), model, batch_size=len(prompts), backend="xla", paged=paged)
        for paged in (False, True)
    ]

    def seconds(call: Callable[[js.Scheduler], object], pool: js.Scheduler) -> float:
        start = clock()
        call(pool)
        return clock() - start

    def run() -> np.ndarray:
        for pool, prompt in itertools.product(pools, prompts):
            pool.add(prompt)
        steps = [
            [seconds(js.Scheduler.step, pool) for pool in pools] for _ in range(WARM_UP + ROUNDS)
        ]
        rest = [seconds(list, pool) / ROUNDS for pool in pools]
        return np.array([np.median(steps[WARM_UP:], axis=0), rest])

    run()  # A warm-up, since the end of a job compiles programs too.
    return run()


def main() -> None:
    parser = argparse.ArgumentParser(description="A round in XLA, on pages and without.")
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs="*", default=[100, 720], help="of the prompts")
    parser.add_argument("--ragged", action="store_true", help="prompts of 1 token up to the length")
    parser.add_argument("--capacity", type=int, default=1024, help="of a row, in tokens")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    model = js.Transformer(SHAPES[args.shape], rngs=nnx.Rngs(0), dtype=args.dtype)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {args.rows} rows, {args.dtype}")
    print("tokens  round of  slots, ms  pages, ms  ratio")
    for length in args.lengths:
        lengths = np.linspace(1 if args.ragged else length, length, args.rows, dtype=int)
        times = 1e3 * round_times(model, lengths, args.capacity)
        for name, (slots, pages) in zip(("a step", "a job"), times, strict=True):
            print(
                f"{length:6} {name:>9} {slots:10.2f} {pages:10.2f} {pages / slots:6.2f}", flush=True
            )


if __name__ == "__main__":
    main()
