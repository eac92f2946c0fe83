"""The time of a scheduler's round in XLA, on pages and without, on random weights.

Every row has a prompt of its own. The two schedulers take turns, a round each. On a CPU the clock
is the process's, so other work on the machine counts little.

    python -m benchmarks.pages [--shape Qwen3-4B --rows 128 --dtype bfloat16] [--lengths 720]
"""

import argparse
import functools
import time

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


def round_times(model: js.Transformer, rows: int, length: int, capacity: int) -> np.ndarray:
    """The median seconds without pages, and on pages."""
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    prompts = np.random.default_rng(0).integers(model.vocab_size, size=(rows, length))
    limit = ROUNDS + WARM_UP + 1
    start = functools.partial(
        js.Scheduler, max_new_tokens=limit, capacity=limit, prompt_capacity=capacity - limit
    )
    pools = [
        start(jax.random.key(0), model, batch_size=rows, backend="xla", paged=paged)
        for paged in (False, True)
    ]
    for pool in pools:
        for prompt in prompts:
            pool.add(prompt)

    def one_round(pool: js.Scheduler) -> float:
        start = clock()
        pool.step()
        return clock() - start

    times = [[*map(one_round, pools)] for _ in range(WARM_UP + ROUNDS)]
    return np.median(times[WARM_UP:], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description="A round in XLA, on pages and without.")
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs="*", default=[100, 720], help="of the prompts")
    parser.add_argument("--capacity", type=int, default=1024, help="of a row, in tokens")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    model = js.Transformer(SHAPES[args.shape], rngs=nnx.Rngs(0), dtype=args.dtype)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {args.rows} rows, {args.dtype}")
    print("tokens  slots, ms  pages, ms  ratio")
    for length in args.lengths:
        slots, pages = 1e3 * round_times(model, args.rows, length, args.capacity)
        print(f"{length:6} {slots:10.2f} {pages:10.2f} {pages / slots:6.2f}", flush=True)


if __name__ == "__main__":
    main()
