"""What a `Constraint` costs, and a thought, a tool call or a function: a round beside one without.

The tokenizer is SmolLM2's. The weights are random, in the shape of its smallest model, because
the constraint's share of a round is largest there.

    python -m benchmarks.constraints [--batches 1 64] [--dtype bfloat16]
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.clock import timed
from benchmarks.generation.timing import print_table, side_by_side

CONFIG = js.TransformerConfig(
    vocab_size=49_152,
    context_length=8192,
    width=576,
    num_layers=30,
    num_heads=9,
    num_kv_heads=3,
    mlp_width=1536,
)
SCHEMA = {
    "properties": {
        "name": {"type": "string"},
        "born": {"type": "string", "format": "date"},
        "height": {"type": "number"},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog", "fish"]}},
    },
    "required": ["name", "born", "height", "pets"],
}
QUESTION = "Invent a person, and give their name, birthday, height and pets in JSON."
TOOLS = [{"name": name, "parameters": SCHEMA} for name in ("add_person", "find_person")]
DRAFTERS = {"No drafts": None, "4 drafts": js.NgramDrafter(4)}
CASES = ["schema", "thought", "tools", "function"]
_ROUNDS, _TURNS = 16, 7


def cost_of_a_round(
    model: js.Model,
    prompts: list[list[int]],
    drafter: js.Drafter | None,
    processors: list[js.ProcessorLike],
) -> float:
    """A round's time over that of one without the processors. The two alternate, to share noise."""

    def prepare(processors: list[js.ProcessorLike]) -> Callable[[int], jax.Array]:
        parts: js.PyTree = {"drafter": drafter, "processors": processors}
        state = js.init(jax.random.key(0), model, prompts, max_new_tokens=128, **parts)

        def run(rounds: int) -> jax.Array:
            return js.decode(state, model, max_rounds=rounds, **parts).output.stats.rounds

        assert run(_ROUNDS).max() == _ROUNDS, "every row ended too soon"
        return run

    def seconds(run: Callable[[int], jax.Array]) -> float:
        """The time of the rounds, less that of a call that only dispatches and copies the state."""
        return timed(lambda: run(_ROUNDS))[1] - timed(lambda: run(0))[1]

    on, off = side_by_side([lambda: prepare(processors), lambda: prepare([])])
    return float(np.median([seconds(on) / seconds(off) for _ in range(_TURNS)]))


def no_echo(logits: jax.Array, history: js.Sequences) -> jax.Array:
    return logits - 5.0 * jax.nn.one_hot(history.last(1)[:, 0], logits.shape[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description="What a Constraint costs.")
    add = parser.add_argument
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a copy's folder")
    add("--batches", nargs="+", type=int, default=[1])
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--dtype", default="float32")
    args = parser.parse_args()
    tokenizer = js.load_tokenizer(args.tokenizer)
    model = js.Transformer(CONFIG, rngs=nnx.Rngs(0), dtype=jnp.dtype(args.dtype))
    js.Constraint.json({"type": "null"}, tokenizer)  # Reads the vocabulary.

    constraint, seconds = timed(lambda: js.Constraint.json(SCHEMA, tokenizer))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(constraint))
    print(f"Built in {seconds:.2f} s; {size / 1e6:.2f} MB a row, with padding")
    prompt = tokenizer.encode_chat([{"role": "user", "content": QUESTION}])

    # The budget ends half-way, so the rounds cover the thought, the marker and what follows it.
    budget, after = js.ThinkingBudget(_ROUNDS // 2, "</think>", tokenizer), "</think>"
    calls = js.Constraint.tools(TOOLS, tokenizer, required=True, after=after, call_format="hermes")
    cases: dict[str, list[js.ProcessorLike]] = {
        "schema": [constraint],
        "thought": [budget, js.Constraint.json(SCHEMA, tokenizer, after=after)],
        "tools": [budget, calls],
        "function": [no_echo],
    }

    def row(name: str, batch: int) -> list[str]:
        prompts = [prompt] * batch
        costs = (cost_of_a_round(model, prompts, x, cases[name]) for x in DRAFTERS.values())
        return [name, str(batch), *(f"{cost:.2f}" for cost in costs)]

    rows = (row(name, batch) for name in args.cases for batch in args.batches)
    print_table("A round, as a multiple of one without", ["Case", "Batch", *DRAFTERS], rows)


if __name__ == "__main__":
    main()
