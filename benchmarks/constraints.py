"""What a `Constraint` costs a chat model: its automaton, and a round beside one without.

python -m benchmarks.constraints [--model NAME] [--batch-size N]
"""

import argparse
import statistics
import time

import jax

import jaxspec as js

ROUNDS, REPEATS = 4, 7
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


def cost_of_a_round(
    model: js.Model, prompts: list[list[int]], drafter: js.Drafter | None, constraint: js.Constraint
) -> float:
    """As a multiple of a round without the constraint. The two take turns, and so share noise."""
    chains, options = ([constraint], []), {"max_new_tokens": 64, "drafter": drafter}
    states = [js.init(jax.random.key(0), model, prompts, processors=x, **options) for x in chains]

    def seconds(state: js.DecodingState, chain: list[js.Constraint]) -> float:
        start = time.perf_counter()
        state = js.decode(state, model, drafter=drafter, processors=chain, max_rounds=ROUNDS)
        assert state.output.stats.rounds.max() == ROUNDS, "every row ended while it was being timed"
        return time.perf_counter() - start

    pairs = [[*map(seconds, states, chains)] for _ in range(1 + REPEATS)]
    return statistics.median(on / off for on, off in pairs[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description="What a Constraint costs a chat model.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()
    model, tokenizer = js.load_model(args.model), js.load_tokenizer(args.model)
    js.Constraint.json({"type": "null"}, tokenizer)  # Reads the vocabulary.

    start = time.perf_counter()
    constraint = js.Constraint.json(SCHEMA, tokenizer)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(constraint))
    print(f"Built in {time.perf_counter() - start:.2f} s; {size / 1e6:.2f} MB a row, with padding")
    prompts = [tokenizer.encode_chat([{"role": "user", "content": QUESTION}])] * args.batch_size
    for name, drafter in {"no drafts": None, "4 drafts": js.NgramDrafter(4)}.items():
        cost = cost_of_a_round(model, prompts, drafter, constraint)
        print(f"A round with {name}: {cost:.2f} times one without the constraint", flush=True)


if __name__ == "__main__":
    main()
