"""`python -m benchmarks.generation.cpu`: greedy SmolLM2 in float32, beside transformers."""

import argparse
import functools
import json
from collections import Counter
from collections.abc import Callable

import jax

import jaxspec as js
from benchmarks.clock import timed
from benchmarks.drafters import PROMPTS
from benchmarks.generation import peer
from benchmarks.generation.timing import print_table

TOPICS = ("chat", "code", "editing")
# One shape serves all prompts, and small chunks keep their padding cheap.
PROMPT_CAPACITY, CHUNK_SIZE = 256, 32

Contender = Callable[[list[int], int], list[int]]


def line_up(args: argparse.Namespace) -> dict[str, Contender]:
    target, draft = (js.load_model(name, dtype="float32") for name in (args.model, args.draft))
    theirs, assistant = peer.load(args.model), peer.load(args.draft)

    def ours(prompt: list[int], limit: int, drafter: js.Drafter | None = None) -> list[int]:
        return js.generate(
            jax.random.key(0),
            target,
            [prompt],
            js.SamplingParams(0.0),
            max_new_tokens=limit,
            drafter=drafter,
            capacity=args.max_new_tokens,
            prompt_capacity=PROMPT_CAPACITY,
            prefill_chunk_size=CHUNK_SIZE,
        ).to_lists(include_eos=True)[0]

    greedy = functools.partial(peer.generate, theirs, do_sample=False)
    return {
        "transformers": greedy,
        "transformers, assisted": functools.partial(greedy, assistant_model=assistant),
        "jaxspec": ours,
        "jaxspec, with the draft": functools.partial(
            ours, drafter=js.ModelDrafter(draft, length=4)
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    contenders, tokenizer = line_up(args), js.load_tokenizer(args.model)
    texts = json.loads(PROMPTS.read_text())["chat_model"]

    def first_call(run: Contender) -> float:
        first, second = (timed(lambda: run([1, 2], 2))[1] for _ in range(2))
        return first - second

    firsts = {name: first_call(run) for name, run in contenders.items()}
    tokens, seconds, same = Counter(), Counter(), Counter()
    for topic, text in [(name, each) for name in TOPICS for each in texts[name]]:
        prompt, outputs = tokenizer.encode_chat([{"role": "user", "content": text}]), {}
        for name, run in contenders.items():  # In turns, so that a busy spell slows all alike.
            outputs[name], taken = timed(functools.partial(run, prompt, args.max_new_tokens))
            tokens.update(dict.fromkeys([(name, topic), (name, "all")], len(outputs[name])))
            seconds.update(dict.fromkeys([(name, topic), (name, "all")], taken))
            same[name] += outputs[name] == outputs["transformers"]
    rows = [
        [
            name,
            *(f"{tokens[name, topic] / seconds[name, topic]:.2f}" for topic in (*TOPICS, "all")),
            f"{same[name]}/{same['transformers']}",
            f"{firsts[name]:.1f}",
        ]
        for name in contenders
    ]
    header = ["", *TOPICS, "all", "Same text", "Extra seconds of the first call"]
    print_table("Tokens a second, prefill included", header, rows)


if __name__ == "__main__":
    main()
