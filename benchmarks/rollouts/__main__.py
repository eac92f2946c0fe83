"""Times the jobs that RL runs, on jaxspec and, if it is installed, on vLLM.

- groups: 16 prompts of 2,000 tokens, 8 samples each, of long-tailed lengths, with log-probs
- mixed: 256 requests of 100 to 1,024 tokens in and out
- prefill: 32 prompts of 2,048 tokens
- one: a single request, of 1,024 tokens in and 256 out

Each engine and shape has a process. All warm up together, and are then timed in turn. A job of over
4 s is timed once, and a shorter one takes the best of three.

    python -m benchmarks.rollouts [--shapes Qwen3-4B] [--jobs groups one] [--engines jaxspec]
"""

import argparse
import importlib.util
import itertools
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

    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {
            pair: stack.enter_context(ProcessPoolExecutor(1, context))
            for pair in itertools.product(args.engines, args.shapes)
        }
        starts = {
            pair: worker.submit(warm_up, *pair, args.jobs, args.seed)
            for pair, worker in workers.items()
        }
        for (engine, shape), start in starts.items():
            print(f"{engine}, {shape}: ready in {start.result():.0f} s", flush=True)
        for shape, job in itertools.product(args.shapes, args.jobs):
            seconds = {
                engine: workers[engine, shape]
                .submit(measure, engine, shape, job, args.seed)
                .result()
                for engine in args.engines
            }
            cells = [f"{engine} {each:.3f} s" for engine, each in seconds.items()]
            if {"vllm", "jaxspec"} <= set(seconds):
                cells.append(f"ratio {seconds['vllm'] / seconds['jaxspec']:.2f}")
            print(f"{shape}, {job}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
