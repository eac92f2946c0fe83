# pyright: reportMissingImports=false
"""Exports the byte-level target and its EAGLE-3, and runs those files in jaxspec and in vLLM.

Both draft a chain, which is sampled and verified token by token, or is greedy at temperature 0.
Their tokens a round should agree within 5%; the exit status is 1 if they do not. What
`byte_level` has not yet trained is trained first.

    python -m benchmarks.generation.beside_vllm [--toy] [--engines jaxspec]
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import jax
import numpy as np

import jaxspec as js
from benchmarks.clock import median_seconds
from benchmarks.generation import byte_level
from benchmarks.generation.timing import print_table
from jaxspec.checkpoints.toy import TOY_FOLDERS
from jaxspec.training.corpus import python_corpus

LENGTH = 7
NEW_TOKENS = 224  # vLLM stops drafting near the end of the context.
TOLERANCE = 0.05

Engine = Callable[[np.ndarray, float], float]
"""Continues a batch of prompts at a temperature, and gives its rows' mean rounds a token."""


class Result(NamedTuple):
    tokens_a_round: float
    tokens_a_second: list[float]


def jaxspec(folder: Path, speculates: bool) -> Engine:
    target, seeds = js.load_model(folder / "target"), itertools.count()
    drafter = js.load_drafter(folder / "eagle", target) if speculates else None

    def run(prompts: np.ndarray, temperature: float) -> float:
        key, params = jax.random.key(next(seeds)), js.SamplingParams(temperature)
        out = js.generate(key, target, prompts, params, max_new_tokens=NEW_TOKENS, drafter=drafter)
        return float(np.mean(out.stats.rounds)) / NEW_TOKENS

    return run


def vllm_arguments(folder: Path, speculates: bool) -> dict[str, object]:
    drafting = {
        "method": "eagle3",
        "model": str(folder / "eagle"),
        "num_speculative_tokens": LENGTH,
        "draft_sample_method": "probabilistic",
    }
    return {
        "model": str(folder / "target"),
        "speculative_config": drafting if speculates else None,
        "max_num_seqs": max(byte_level.BATCHES),
        "gpu_memory_utilization": 0.3,
        "enable_prefix_caching": False,  # The timed runs repeat their prompts.
        "disable_log_stats": not speculates,  # These count its rounds.
    }


def vllm(folder: Path, speculates: bool) -> Engine:
    from vllm import LLM, SamplingParams

    llm = LLM(**vllm_arguments(folder, speculates), attention_backend="FLASH_ATTN")

    def drafts() -> int:
        return sum(x.value for x in llm.get_metrics() if x.name == "vllm:spec_decode_num_drafts")

    def run(prompts: np.ndarray, temperature: float) -> float:
        params = SamplingParams(temperature=temperature, max_tokens=NEW_TOKENS, detokenize=False)
        before = drafts() if speculates else 0
        requests = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
        results = llm.generate(requests, params, use_tqdm=False)
        assert {len(result.outputs[0].token_ids) for result in results} == {NEW_TOKENS}
        # Its prefill draws each row's first token, and ours does not.
        return (drafts() - before) / (len(prompts) * (NEW_TOKENS - 1)) if speculates else 1.0

    return run


ENGINES = {"jaxspec": jaxspec, "vllm": vllm}


def export(target_folder: Path, eagle_folder: Path, folder: Path) -> None:
    target = js.load_model(target_folder, "bfloat16")
    eagle = js.load_drafter(eagle_folder, target)
    assert isinstance(eagle, js.EagleDrafter)
    js.export_model(target, folder / "target")
    eagle = replace(eagle, length=LENGTH)
    js.save_drafter(eagle, folder / "eagle", target_name=str(folder / "target"))


def measure(
    engine: str, speculates: bool, folder: Path, prompts: np.ndarray, batches: list[int]
) -> dict[float, Result]:
    """By temperature. Rounds are counted over all `prompts`, and a speed over at least eight."""
    run = ENGINES[engine](folder, speculates)

    def in_batches(count: int, batch: int, temperature: float) -> float:
        return fmean(run(part, temperature) for part in np.split(prompts[:count], count // batch))

    def speed(batch: int, temperature: float) -> float:
        count = max(batch, byte_level.LEAST_PROMPTS)
        run(prompts[:batch], temperature)  # Compiles.
        call = functools.partial(in_batches, count, batch, temperature)
        return count * NEW_TOKENS / median_seconds(call)

    return {
        temperature: Result(
            1 / in_batches(len(prompts), max(batches), temperature),
            [speed(batch, temperature) for batch in batches],
        )
        for temperature in byte_level.TEMPERATURES
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=byte_level.FOLDER, help="of `byte_level`")
    parser.add_argument("--toy", action="store_true", help="run the toy target and its EAGLE-3")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--batches", nargs="+", type=int, choices=byte_level.BATCHES)
    args, corpus = parser.parse_args(), python_corpus()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process keeps what it takes.
    batches = args.batches or [1, 64]
    prompts = byte_level.held_out_prompts(corpus, 4 * max(*batches, 2))
    folder_of = (
        TOY_FOLDERS.__getitem__ if args.toy else byte_level.Weights(corpus, args.folder).folder
    )

    context, results = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        export(folder_of("target"), folder_of("eagle"), Path(folder))
        for case in itertools.product(args.engines, (False, True)):
            with ProcessPoolExecutor(1, context) as worker:  # Each has the GPU to itself.
                results[case] = worker.submit(
                    measure, *case, Path(folder), prompts, batches
                ).result()

    header = ["Engine", "Tokens a round", *(f"Tokens/s at batch {batch}" for batch in batches)]
    for temperature in byte_level.TEMPERATURES:
        rows = [
            [
                engine + ", EAGLE-3" * speculates,
                f"{result[temperature].tokens_a_round:.2f}",
                *(f"{speed:,.0f}" for speed in result[temperature].tokens_a_second),
            ]
            for (engine, speculates), result in results.items()
        ]
        print_table(f"Temperature {temperature:g}", header, rows)
    if set(args.engines) == set(ENGINES):
        ours, theirs = results["jaxspec", True], results["vllm", True]
        ratios = np.array([theirs[t].tokens_a_round / ours[t].tokens_a_round for t in ours])
        print("\nvLLM's tokens a round over ours:", ", ".join(f"{each:.3f}" for each in ratios))
        raise SystemExit(int(np.abs(ratios - 1).max() > TOLERANCE))


if __name__ == "__main__":
    main()
