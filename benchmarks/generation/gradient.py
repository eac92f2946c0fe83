# pyright: reportMissingImports=false
"""`python -m benchmarks.generation.gradient`: the gradient of `score`, beside transformers'.

Both get the same weights and tokens. transformers runs with SDPA and gradient checkpointing.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.clock import median_seconds
from benchmarks.generation.timing import print_table
from benchmarks.rollouts.jobs import SHAPES

Step = Callable[[], tuple[float, float]]  # It gives the loss, and the norm of a weight's gradient.


def ours(model: js.Transformer, tokens: np.ndarray) -> tuple[Step, int]:
    """A step, and the bytes of its temporaries."""

    def loss(model: js.Transformer, tokens: jax.Array) -> jax.Array:
        return -js.score(model, tokens[:, :1], tokens[:, 1:]).raw_logprobs.mean()

    compiled: js.PyTree = jax.jit(jax.value_and_grad(loss)).lower(model, tokens).compile()

    def step() -> tuple[float, float]:
        value, gradient = jax.block_until_ready(compiled(model, tokens))
        first = gradient.layers[0].attention_norm.weight[...]
        return float(value), float(np.linalg.norm(np.float32(first)))

    return step, compiled.memory_analysis().temp_size_in_bytes


def theirs(model: js.Transformer, tokens: np.ndarray) -> Step:
    import torch
    import transformers

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        js.export_model(model, folder)
        load: js.PyTree = transformers.AutoModelForCausalLM.from_pretrained
        peer = load(folder, dtype="bfloat16", attn_implementation="sdpa").to(device).train()
    peer.gradient_checkpointing_enable()
    ids = torch.from_numpy(tokens).long().to(device)

    def step() -> tuple[float, float]:
        peer.zero_grad()
        loss = peer(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.item(), peer.model.layers[0].input_layernorm.weight.grad.float().norm().item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["Qwen3-4B", "Qwen3-0.6B", "tiny"], default="Qwen3-4B")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--alone", action="store_true", help="without transformers")
    args = parser.parse_args()
    config = replace(SHAPES[args.shape].transformer_config(), context_length=args.length)
    model = js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    rng = np.random.default_rng(0)
    tokens = rng.integers(model.vocab_size, size=(args.rows, args.length), dtype=np.int32)

    step, temporaries = ours(model, tokens)
    steps = {"jaxspec": step} | ({} if args.alone else {"transformers": theirs(model, tokens)})
    results = {name: (*step(), median_seconds(step, 5)) for name, step in steps.items()}
    rows = (
        [name, f"{loss:.4f}", f"{norm:.3g}", f"{time:.3f}", f"{time / results['jaxspec'][2]:.2f}"]
        for name, (loss, norm, time) in results.items()
    )
    header = ["", "Loss", "Gradient of the first norm", "Seconds", "Ratio"]
    print_table(f"{args.shape}, {args.rows} rows of {args.length:,} tokens", header, rows)
    print(f"\njaxspec's temporaries take {temporaries / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
