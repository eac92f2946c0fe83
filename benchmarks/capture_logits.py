"""Captures real logits for the kernel benchmark: `python -m benchmarks.capture_logits`."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from benchmarks.kernels.inputs import CAPTURED

PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell me a short story about a lighthouse.",
    "What is 17 times 23? Show your steps.",
    "Translate into French: the train leaves at noon.",
    "Suggest a name for a bakery, and say why.",
    "Explain what a database index does.",
    "Write four lines of verse about rain.",
    "Fix the grammar: she don't like no apples.",
    "Plan a weekend in Lisbon.",
    "What caused the fall of the Roman Empire?",
    "Write a SQL query that counts orders by month.",
    "How do I cook rice?",
    "Compare cats and dogs as pets.",
    "Write an email that asks for a day off.",
    "Invent a board game and give its rules.",
)
POSITIONS = (2, 7, 14, 23)  # In each reply.


def capture(target_name: str, draft_name: str, output: Path) -> None:
    """Stores both models' logits, as bfloat16 bits, at a few places in the target's own replies."""
    target, draft = (js.load_model(name, dtype="float32") for name in (target_name, draft_name))
    tokenizer = js.load_tokenizer(target_name)
    prompts = [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in PROMPTS]
    replies = js.generate(
        jax.random.key(0), target, prompts, max_new_tokens=max(POSITIONS), stop=js.Stop(eos=[])
    ).to_lists()
    texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    width = max(map(len, texts))
    tokens = np.array([text + [0] * (width - len(text)) for text in texts])
    places = np.array([len(prompt) - 1 for prompt in prompts])[:, None] + POSITIONS

    @jax.jit
    def bits(model: js.Transformer) -> jax.Array:
        logits = jnp.take_along_axis(model(tokens), places[..., None], axis=1)
        return logits.reshape(places.size, -1).astype(jnp.bfloat16).view(jnp.uint16)

    output.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(output, target_bits=bits(target), draft_bits=bits(draft))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    capture(arguments.target, arguments.draft, CAPTURED)
