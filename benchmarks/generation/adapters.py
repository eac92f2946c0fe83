"""`python -m benchmarks.generation.adapters`: what adapters add to the cost of a step."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.generation import architectures, large_model
from benchmarks.generation.large_model import CONTEXT, PARAMS
from benchmarks.generation.timing import print_table, seconds_a_round
from benchmarks.rollouts import jobs

SHAPES = large_model.SHAPES | architectures.SHAPES
SHAPES["Qwen3-4B"] = jobs.SHAPES["Qwen3-4B"].transformer_config()
RANK, TARGET = 16, 1.15


def measure(name: str, layers: int | None, batches: list[int]) -> list[list[object]]:
    config = architectures.first_layers(SHAPES[name], layers or SHAPES[name].num_layers)
    model = js.Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    policy = js.add_lora(jax.random.key(0), model, RANK)

    def seconds(model: js.Transformer, batch: int) -> float:
        prompts = np.random.default_rng(0).integers(config.vocab_size, size=(batch, CONTEXT))
        state = js.init(jax.random.key(0), model, prompts, PARAMS, max_new_tokens=128)
        return seconds_a_round(state, model, None)

    rows = []
    for batch in batches:
        plain, adapted = seconds(model, batch), seconds(policy, batch)
        verdict = "yes" if adapted <= TARGET * plain else "no"
        times = (f"{1e3 * each:.2f}" for each in (plain, adapted))
        rows.append([name, batch, *times, f"{adapted / plain:.2f}", verdict])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["Qwen3-0.6B", "Qwen3-4B"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--layers", type=int, help="fewer, for a quick run")
    args = parser.parse_args()
    header = ["Shape", "Batch", "ms a step", "With adapters", "Ratio", f"At most {TARGET}"]
    rows = (row for name in args.shapes for row in measure(name, args.layers, args.batches))
    print_table(f"Rank {RANK} on every projection, random bfloat16 weights", header, rows)


if __name__ == "__main__":
    main()
