# pyright: reportMissingImports=false
"""`python -m benchmarks.generation.gradient`: the gradient of `score`, beside transformers'.

Both get the same weights and tokens. transformers runs with SDPA and gradient checkpointing. Each
has a process, and the GPU to itself: transformers holds all logits, which take most of an H100.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.clock import median_seconds
from benchmarks.generation.timing import print_table
from benchmarks.rollouts.jobs import SHAPES


class Result(NamedTuple):
    loss: float
    gradient_norm: float  # Of the first layer's first norm.
    seconds: float
    peak_bytes: int  # For jaxspec, as XLA's buffer assignment has them.


def measured(step: Callable[[], tuple[float, float]], peak_bytes: Callable[[], int]) -> Result:
    return Result(*step(), median_seconds(step), peak_bytes())


def ours(shape: str, tokens: np.ndarray, folder: str | None) -> Result:
    """It also exports its random weights to `folder`."""
    config = replace(SHAPES[shape].transformer_config(), context_length=tokens.shape[1])
    model = js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    if folder:
        js.export_model(model, folder)

    def loss(model: js.Transformer, tokens: jax.Array) -> jax.Array:
        return -js.score(model, tokens[:, :1], tokens[:, 1:]).raw_logprobs.mean()

    compiled: js.PyTree = jax.jit(jax.value_and_grad(loss)).lower(model, tokens).compile()

    def step() -> tuple[float, float]:
        value, gradient = jax.block_until_ready(compiled(model, tokens))
        first = gradient.layers[0].attention_norm.weight[...]
        return float(value), float(np.linalg.norm(np.float32(first)))

    memory = compiled.memory_analysis()
    print(f"jaxspec's temporaries take {memory.temp_size_in_bytes / 1e9:.1f} GB.", flush=True)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return measured(step, lambda: held + memory.temp_size_in_bytes)


def theirs(tokens: np.ndarray, folder: str) -> Result:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    load: js.PyTree = transformers.AutoModelForCausalLM.from_pretrained
    peer = load(folder, dtype="bfloat16", attn_implementation="sdpa").to(device).train()
    peer.gradient_checkpointing_enable()
    ids = torch.from_numpy(tokens).long().to(device)

    def step() -> tuple[float, float]:
        peer.zero_grad()
        loss = peer(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.item(), peer.model.layers[0].input_layernorm.weight.grad.float().norm().item()

    return measured(step, torch.cuda.max_memory_allocated)


def in_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["Qwen3-4B", "Qwen3-0.6B", "tiny"], default="Qwen3-4B")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--alone", action="store_true", help="without transformers")
    args = parser.parse_args()
    size = args.rows, args.length
    tokens = np.random.default_rng(0).integers(SHAPES[args.shape].vocab_size, size=size, dtype="i4")

    with tempfile.TemporaryDirectory() as folder:
        results = {"jaxspec": in_process(ours, args.shape, tokens, None if args.alone else folder)}
        if not args.alone:
            results["transformers"] = in_process(theirs, tokens, folder)
    rows = (
        [name, f"{loss:.4f}", f"{norm:.3g}", f"{seconds:.3f}", f"{peak / 1e9:.1f}"]
        for name, (loss, norm, seconds, peak) in results.items()
    )
    header = ["", "Loss", "Gradient of the first norm", "Seconds", "Peak GB"]
    print_table(f"{args.shape}, {args.rows} rows of {args.length:,} tokens", header, rows)


if __name__ == "__main__":
    main()
