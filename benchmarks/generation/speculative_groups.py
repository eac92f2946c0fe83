"""Times the rollouts' `groups` job on the trained byte-level model, plainly and with its EAGLE-3.

The prompts are 128 held-out bytes, and the outputs a sixth as long as that job's. Every way must
give the same text. What `byte_level` has not yet trained is trained first.

    python -m benchmarks.generation.speculative_groups [--toy]
"""

import argparse
from dataclasses import replace

import jax

import jaxspec as js
from benchmarks.clock import timed
from benchmarks.generation import byte_level
from benchmarks.generation.byte_level import LENGTHS
from benchmarks.generation.timing import print_table
from benchmarks.rollouts.jobs import SLOTS, make_jobs
from jaxspec.checkpoints.toy import TOY_FOLDERS
from jaxspec.training.corpus import python_corpus

PROMPTS, PROMPT_LENGTH, SHORTER, TRIES = 16, 128, 6, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="use the toy target and its EAGLE-3")
    corpus, is_toy = python_corpus(), parser.parse_args().toy
    folder_of = TOY_FOLDERS.__getitem__ if is_toy else byte_level.Weights(corpus).folder
    target = js.load_model(folder_of("target"))
    eagle = js.load_drafter(folder_of("eagle"), target)
    assert isinstance(eagle, js.EagleDrafter)
    limits = make_jobs(1, 0, 0)["groups"].shortened(SHORTER).lengths
    # Each try has prompts of its own, so that it finds none in the prefix cache.
    tries = byte_level.held_out_prompts(corpus, (1 + TRIES) * PROMPTS)[:, :PROMPT_LENGTH]
    tries = tries.reshape(1 + TRIES, PROMPTS, -1).repeat(len(limits) // PROMPTS, axis=1).tolist()

    def measure(drafter: js.Drafter | None) -> tuple[list[list[int]], float]:
        """The text of the last try, and the least time. The first try is left out."""
        pool = js.Scheduler(
            jax.random.key(0),
            target,
            max_new_tokens=max(limits),
            capacity=max(limits),
            prompt_capacity=PROMPT_LENGTH,
            batch_size=SLOTS,
            drafter=drafter,
            verifier="match",
            logprobs=True,
        )
        pool.compile()

        def run(prompts: list[list[int]]) -> list[list[int]]:
            for prompt, limit in zip(prompts, limits, strict=True):
                pool.add(js.Request(prompt, max_new_tokens=limit))
            return [done.tokens for done in sorted(pool, key=lambda done: done.index)]

        results = [timed(lambda prompts=prompts: run(prompts)) for prompts in tries]
        return results[-1][0], min(seconds for _, seconds in results[1:])

    plain_text, plain = measure(None)
    adaptive = js.Adaptive(replace(eagle, length=LENGTHS[-1]), lengths=LENGTHS)
    fixed = {f"{length} drafts": replace(eagle, length=length) for length in LENGTHS[1:]}
    drafters = {"Adaptive": adaptive} | fixed

    def row(name: str, drafter: js.Drafter) -> list[str]:
        text, seconds = measure(drafter)
        same = sum(ours == theirs for ours, theirs in zip(text, plain_text, strict=True))
        return [name, f"{seconds:.3f}", f"{plain / seconds:.2f}", f"{same} of {len(text)}"]

    header = ["EAGLE-3", "Seconds", "Times as fast", "Equal texts"]
    print_table(f"groups, plainly in {plain:.3f} s", header, map(row, drafters, drafters.values()))


if __name__ == "__main__":
    main()
