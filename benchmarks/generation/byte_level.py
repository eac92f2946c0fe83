"""`python -m benchmarks.generation.byte_level`: trains a 24-layer target, then times drafters."""

import argparse
import functools
from collections.abc import Callable, Iterator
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
DEPTH = 6  # Of the heads.
HEAD_TRAINING = js.TrainingConfig(steps=1000, batch_tokens=4096, max_tokens=2**20)
# These attend to the text, so they learn on passages as long as those that they will draft in.
BLOCK_TRAINING = replace(HEAD_TRAINING, steps=2000, learning_rate=1e-3, passage_length=512)
EAGLE_TRAINING = replace(BLOCK_TRAINING, steps=6000, learning_rate=4e-4)
NETWORKS = {
    "medusa": functools.partial(js.train_medusa, config=HEAD_TRAINING, num_heads=DEPTH),
    "recurrent": functools.partial(js.train_recurrent, config=HEAD_TRAINING, length=DEPTH),
    "eagle": functools.partial(js.train_eagle, config=EAGLE_TRAINING, length=3),
    "block": functools.partial(js.train_block, config=BLOCK_TRAINING),
}
FOLDER = Path(__file__).parents[1] / "data" / "byte_level"
LENGTHS = 0, 5, 11  # Those that `Adaptive` chooses from.
PROMPT_LENGTH = NEW_TOKENS = 256
BATCHES = (1, 8, 32, 64)
TEMPERATURES = (0.0, 1.0)
LEAST_PROMPTS = 8


class Contender(TypedDict):
    """The arguments to `generate` that differ between the rows of the table."""

    drafter: js.Drafter | None
    verifier: NotRequired[str]


class Weights:
    """The trained models in a folder. One that is missing there is trained when first needed."""

    def __init__(self, corpus: Corpus, folder: Path = FOLDER) -> None:
        self.corpus, self.root = corpus, folder

    def folder(self, name: str) -> Path:
        """That of "target", "draft", or one of `NETWORKS`."""
        folder = self.root / name
        if name in NETWORKS and not folder.exists():
            self._train_network(name)
        elif not folder.exists():
            self._train_pair()
        return folder

    @functools.cached_property
    def target(self) -> js.Transformer:
        return js.load_model(self.folder("target"), dtype="bfloat16")

    def draft_model(self) -> js.Drafter:
        return js.ModelDrafter(js.load_model(self.folder("draft"), dtype="bfloat16"), length=4)

    def drafter(self, name: str, **changes: int) -> js.Drafter:
        """One of `NETWORKS`, with these fields changed."""
        drafter: js.PyTree = js.load_drafter(self.folder(name), self.target)
        return replace(drafter, **changes)

    def _train_pair(self) -> None:
        (pair, report), seconds = timed(lambda: train_pair(Trainer(), RECIPE, self.corpus))
        print(f"The target and its draft took {seconds:.0f} s. {report}")
        for name, model in zip(("target", "draft"), pair, strict=True):
            js.save_model(model, self.root / name)

    def _train_network(self, name: str) -> None:
        train = functools.partial(NETWORKS[name], self.target, self.corpus.train)
        (trained, report), seconds = timed(lambda: train(held_out=self.corpus.held_out))
        print(f"{name} took {seconds:.0f} s. {report}")
        if isinstance(trained, js.MedusaHeads | js.RecurrentHead):
            js.save_heads(trained, self.root / name)
        else:
            js.save_drafter(trained, self.root / name)


def _eagle(length: int, **changes: int) -> Callable[[Weights], js.Drafter]:
    return lambda weights: weights.drafter("eagle", length=length, **changes)


_LOOKAHEAD = js.LookaheadDrafter(window=4, ngram=5, guesses=4)
# For each row of the table, how to make its drafter, and its verifier.
ROWS: dict[str, tuple[Callable[[Weights], js.Drafter], str]] = {
    "n-gram": (lambda _: js.NgramDrafter(length=8), "auto"),
    "lookahead": (lambda _: _LOOKAHEAD, "auto"),
    "lookahead, adaptive": (lambda _: js.Adaptive(_LOOKAHEAD), "auto"),
    "recycling": (lambda _: js.RecyclingDrafter(32), "auto"),
    "Medusa": (lambda weights: weights.drafter("medusa", tree=32), "auto"),
    "recurrent": (lambda weights: weights.drafter("recurrent", paths=4, length=DEPTH), "auto"),
    "draft model": (Weights.draft_model, "auto"),
    "draft model, block": (Weights.draft_model, "block"),
    "DSpark, block": (lambda weights: weights.drafter("block"), "block"),
    "EAGLE-3, 7": (_eagle(7), "auto"),
    "EAGLE-3, tree": (_eagle(7, tree=32), "auto"),
    **{
        f"EAGLE-3, {length}, {verifier}": (_eagle(length), verifier)
        for verifier in ("block", "match")
        for length in LENGTHS[1:]
    },
    "EAGLE-3, adaptive": (lambda x: js.Adaptive(_eagle(LENGTHS[-1])(x), lengths=LENGTHS), "match"),
}


def held_out_prompts(corpus: Corpus, count: int) -> np.ndarray:
    starts = np.linspace(0, len(corpus.held_out) - PROMPT_LENGTH, count, dtype=int)
    prompts = corpus.held_out[starts[:, None] + np.arange(PROMPT_LENGTH)].astype(np.int32)
    return np.random.default_rng(0).permutation(prompts)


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
    parser.add_argument("--batches", nargs="+", type=int, choices=BATCHES, default=BATCHES)
    parser.add_argument("--drafters", nargs="+", help="beside plain decoding; default: all")
    args, corpus = parser.parse_args(), python_corpus()
    weights, contenders = Weights(corpus, args.folder), {"plain": Contender(drafter=None)}
    for name, (make, verifier) in choose("--drafters", args.drafters, ROWS).items():
        contenders[name] = Contender(drafter=make(weights), verifier=verifier)
    measure(corpus, weights.target, contenders, args.batches)


if __name__ == "__main__":
    main()
