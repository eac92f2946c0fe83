"""`python -m benchmarks.generation.byte_level`: trains a 24-layer target, then times drafters."""

import argparse
import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NotRequired, TypedDict

import jax
import numpy as np

import jaxspec as js
from benchmarks.clock import median_seconds, timed
from benchmarks.drafters import choose
from benchmarks.generation.timing import print_table, side_by_side
from jaxspec.training.corpus import Corpus, python_corpus
from jaxspec.training.toy import Recipe, train_pair
from jaxspec.training.trainer import Trainer

TARGET = js.TransformerConfig(
    vocab_size=256,
    context_length=512,
    width=1024,
    num_layers=24,
    num_heads=8,
    num_kv_heads=4,
    mlp_width=2816,
    qk_norm=True,
)
DRAFT = replace(TARGET, width=256, num_layers=2, num_heads=4, num_kv_heads=2, mlp_width=768)
RECIPE = Recipe(TARGET, DRAFT, steps=1000, batch_size=16, learning_rate=5e-4, dtype="bfloat16")
HEAD_TRAINING = js.TrainingConfig(steps=1000, batch_tokens=4096, max_tokens=2**20)
# These attend to the text, so they learn on passages as long as those that they will draft in.
BLOCK_TRAINING = replace(HEAD_TRAINING, steps=2000, learning_rate=1e-3, passage_length=512)
EAGLE_TRAINING = replace(BLOCK_TRAINING, steps=6000, learning_rate=4e-4)
NETWORKS = {
    "eagle": functools.partial(js.train_eagle, config=EAGLE_TRAINING, length=3),
    "block": functools.partial(js.train_block, config=BLOCK_TRAINING),
}
FOLDER = Path(__file__).parents[1] / "data" / "byte_level"
DEPTH = 6
PROMPT_LENGTH = NEW_TOKENS = 256
BATCHES = (1, 8, 32, 64)
TEMPERATURES = (0.0, 1.0)
LEAST_PROMPTS = 8


class Contender(TypedDict):
    """The arguments to `generate` that differ between the rows of the table."""

    drafter: js.Drafter | None
    verifier: NotRequired[str]


def train_target(corpus: Corpus, folder: Path) -> None:
    ((target, draft), report), seconds = timed(lambda: train_pair(Trainer(), RECIPE, corpus))
    print(f"The target and its draft took {seconds:.0f} s. {report}")
    for name, model in {"draft": draft, "target": target}.items():
        js.save_model(model, folder / name)


def train_heads(corpus: Corpus, folder: Path) -> None:
    target = js.load_model(folder / "target", dtype="bfloat16")
    text = target, corpus.train, HEAD_TRAINING
    trainers = {
        "medusa": lambda: js.train_medusa(*text, num_heads=DEPTH, held_out=corpus.held_out),
        "recurrent": lambda: js.train_recurrent(*text, length=DEPTH, held_out=corpus.held_out),
    }
    results, seconds = timed(lambda: side_by_side(trainers.values()))
    print(f"The heads took {seconds:.0f} s.")
    for name, (heads, _) in zip(trainers, results, strict=True):
        js.save_heads(heads, folder / name)


def train_network(name: str, corpus: Corpus, folder: Path) -> None:
    target = js.load_model(folder / "target", dtype="bfloat16")
    (drafter, report), seconds = timed(
        lambda: NETWORKS[name](target, corpus.train, held_out=corpus.held_out)
    )
    print(f"{name} took {seconds:.0f} s. {report}")
    js.save_drafter(drafter, folder / name)


def trained(corpus: Corpus, folder: Path, networks: Collection[str]) -> dict[str, Path]:
    """Trains what `folder` lacks, and returns the folders of the target and of `networks`."""
    if not (folder / "target").exists():
        train_target(corpus, folder)
    for name in networks:
        if not (folder / name).exists():
            train_network(name, corpus, folder)
    return {name: folder / name for name in ("target", *networks)}


def held_out_prompts(corpus: Corpus, count: int) -> np.ndarray:
    starts = np.linspace(0, len(corpus.held_out) - PROMPT_LENGTH, count, dtype=int)
    prompts = corpus.held_out[starts[:, None] + np.arange(PROMPT_LENGTH)].astype(np.int32)
    return np.random.default_rng(0).permutation(prompts)


def load(folder: Path) -> tuple[js.Transformer, dict[str, Contender]]:
    target, draft = (js.load_model(folder / name, dtype="bfloat16") for name in ("target", "draft"))
    medusa, recurrent = (js.load_heads(folder / name, target) for name in ("medusa", "recurrent"))
    assert isinstance(medusa, js.MedusaHeads)
    assert isinstance(recurrent, js.RecurrentHead)
    eagle, block = (js.load_drafter(folder / name, target) for name in NETWORKS)
    assert isinstance(eagle, js.EagleDrafter)
    lookahead = js.LookaheadDrafter(window=4, ngram=5, guesses=4)
    drafters = {
        "plain": None,
        "n-gram": js.NgramDrafter(length=8),
        "lookahead": lookahead,
        "lookahead, adaptive": js.Adaptive(lookahead),
        "recycling": js.RecyclingDrafter(32),
        "Medusa": js.MedusaDrafter(medusa, tree=32),
        "recurrent": js.RecurrentDrafter(recurrent, paths=4, length=DEPTH),
        "draft model": js.ModelDrafter(draft, length=4),
        "EAGLE-3": replace(eagle, length=7),
        **{f"EAGLE-3, {length}": replace(eagle, length=length) for length in (5, 11)},
        "EAGLE-3, tree": replace(eagle, length=7, tree=32),
        "EAGLE-3, adaptive": js.Adaptive(replace(eagle, length=11), lengths=[0, 5, 11]),
    }
    by_block = {
        "draft model, block": drafters["draft model"],
        "DSpark, block": block,
        **{f"EAGLE-3, {length}, block": replace(eagle, length=length) for length in (5, 11)},
    }
    contenders = {name: Contender(drafter=drafter) for name, drafter in drafters.items()}
    contenders |= {
        name: Contender(drafter=each, verifier="block") for name, each in by_block.items()
    }
    return target, contenders


def untimed(options: Contender) -> Contender:
    """The same program. Given costs, `Adaptive` does not time itself, which it must do alone."""
    if not isinstance(drafter := options["drafter"], js.Adaptive):
        return options
    return {**options, "drafter": replace(drafter, costs=np.ones(len(drafter.lengths)))}


def measure(
    corpus: Corpus, target: js.Transformer, contenders: dict[str, Contender], batches: list[int]
) -> None:
    prompts = held_out_prompts(corpus, max(*batches, LEAST_PROMPTS))

    def run(options: Contender, batch: int, temperature: float) -> list[js.Generation]:
        params = js.SamplingParams(temperature)
        return [
            js.generate(
                jax.random.key(n), target, part, params, max_new_tokens=NEW_TOKENS, **options
            )
            for n, part in enumerate(
                prompts[: max(batch, LEAST_PROMPTS)].reshape(-1, batch, PROMPT_LENGTH)
            )
        ]

    calls = [
        functools.partial(run, untimed(x), n, 0.0) for x in contenders.values() for n in batches
    ]
    _, seconds = timed(lambda: side_by_side(calls))
    print(f"Compiling {len(calls)} loops side by side took {seconds:.0f} s.")

    def rows(temperature: float) -> Iterator[list[str]]:
        plain: dict[int, float] = {}
        for name, options in contenders.items():
            rounds = np.mean(
                [each.stats.rounds for each in run(options, max(batches), temperature)]
            )
            cells = [name, f"{NEW_TOKENS / rounds:.2f}"]
            for batch in batches:
                seconds = median_seconds(functools.partial(run, options, batch, temperature))
                rate = max(batch, LEAST_PROMPTS) * NEW_TOKENS / seconds
                speed = rate / plain.setdefault(batch, rate)
                cells.append(f"{rate:,.0f} tokens/s" if name == "plain" else f"{speed:.2f}x")
            yield cells

    header = ["Drafter", "Tokens a round", *(f"Batch {batch}" for batch in batches)]
    for temperature in TEMPERATURES:
        print_table(f"Temperature {temperature:g}", header, rows(temperature))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="keeps the trained weights")
    parser.add_argument("--train-only", action="store_true")
    parser.add_argument("--batches", nargs="+", type=int, choices=BATCHES, default=BATCHES)
    parser.add_argument("--drafters", nargs="+", help="beside plain decoding; default: all")
    args, corpus = parser.parse_args(), python_corpus()
    trained(corpus, args.folder, NETWORKS)
    if not (args.folder / "recurrent").exists():
        train_heads(corpus, args.folder)
    if not args.train_only:
        target, contenders = load(args.folder)
        chosen = {"plain": contenders["plain"]} | choose("--drafters", args.drafters, contenders)
        measure(corpus, target, chosen, args.batches)


if __name__ == "__main__":
    main()
