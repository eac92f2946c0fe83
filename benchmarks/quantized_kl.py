"""How far `quantize` moves a model's distributions, on replies that the float32 model samples.

python -m benchmarks.quantized_kl [--model NAME]
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js

TASKS = json.loads(Path(__file__).with_name("drafter_prompts.json").read_text())["chat_model"]
QUESTIONS = [
    question for task in ("chat", "code", "editing", "maths") for question in TASKS[task][:2]
]


def divergences(name: str, new_tokens: int) -> dict[str, float]:
    """The mean KL from float32 over the replies' tokens, in nats, for each form of the model."""
    model, tokenizer = js.load_model(name, "float32"), js.load_tokenizer(name)
    prompts = [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in QUESTIONS]
    replies = js.generate(jax.random.key(0), model, prompts, max_new_tokens=new_tokens)

    @jax.jit
    def logprobs(model: js.Transformer, replies: js.Generation) -> jax.Array:
        return jax.nn.log_softmax(replies.align(model(replies.history(pad=0))))

    def divergence(other: js.Transformer) -> float:
        by_token = (jnp.exp(exact) * (exact - logprobs(other, replies))).sum(axis=-1)
        return float(np.asarray(by_token)[replies.mask].mean())

    exact, narrow = logprobs(model, replies), jax.tree.map(jnp.bfloat16, model)
    return {
        "bfloat16": divergence(narrow),
        "int8 weights": divergence(js.quantize(narrow)),
        "int8 weights and cache": divergence(js.quantize(narrow, cache=True)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=96)
    args = parser.parse_args()
    for held, value in divergences(args.model, args.new_tokens).items():
        print(f"{held:24}{value:.4f}")
