"""Times the jobs that RL runs, on jaxspec and, if it is installed, on vLLM.

- groups: 16 prompts of 2,000 tokens, 8 samples each, of long-tailed lengths, with log-probs
- mixed: 256 requests of 100 to 1,024 tokens in and out
- prefill: 32 prompts of 2,048 tokens
- one: a single request, of 1,024 tokens in and 256 out

For each shape, the engines warm up together, in a process each, and are then timed in turn. A job
of over 4 s is timed once, and a shorter one takes the best of three.

    python -m benchmarks.rollouts [--shapes Qwen3-4B] [--jobs groups one] [--engines jaxspec]
"""

import argparse
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.rollouts.engines import ENGINES, measure, warm_up
from benchmarks.rollouts.jobs import SHAPES, make_jobs


def main() -> None:
    names = list(make_jobs(1, 0, 0))
    installed = ["jaxspec", "vllm"] if importlib.util.find_spec("vllm") else ["jaxspec"]
    parser = argparse.ArgumentParser(description="The jobs that RL runs, on jaxspec and on vLLM.")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["Qwen3-4B"])
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=installed)
    parser.add_argument("--seed", type=int, default=0, help="of the jobs' lengths")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The engines share the GPU.

    for shape in args.shapes:
        compare(shape, args.engines, args.jobs, args.seed)


def compare(shape: str, engines: list[str], jobs: list[str], seed: int) -> None:
    """Prints each engine's time for each job, and that time over the first engine's."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {each: stack.enter_context(ProcessPoolExecutor(1, context)) for each in engines}
        starts = {each: workers[each].submit(warm_up, each, shape, jobs, seed) for each in engines}
        for engine, start in starts.items():
            print(f"{engine}, {shape}: ready in {start.result():.0f} s", flush=True)
        for job in jobs:
            times = [workers[x].submit(measure, x, shape, job, seed).result() for x in engines]
            cells = (
                f"{engine} {seconds:.3f} s ({seconds / times[0]:.2f})"
                for engine, seconds in zip(engines, times, strict=True)
            )
            print(f"{shape}, {job}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
