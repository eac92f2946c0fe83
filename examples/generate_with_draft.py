"""Generates a batch with a draft model, and gets the text of plain sampling in fewer passes."""

import functools

import jax

import jaxspec as js

PROMPTS = ["The for statement is used to", "def __init__(self"]


def main() -> None:
    target, draft = js.toy_pair()  # Or two calls of js.load_model, and js.load_tokenizer.
    tokenizer = js.ByteTokenizer()
    generate = functools.partial(
        js.generate,
        jax.random.key(0),
        target,
        [tokenizer.encode(prompt) for prompt in PROMPTS],
        js.SamplingParams(temperature=0.7, top_p=0.9),
        max_new_tokens=64,
    )
    # The default verifier keeps the distribution. "match" also keeps the text that a key gives.
    out = generate(drafter=js.ModelDrafter(draft, length=4), verifier="match")
    for prompt, tokens in zip(PROMPTS, out.to_lists(), strict=True):
        print(repr(prompt + tokenizer.decode(tokens)))
    print(f"{out.tokens_per_round:.2f} tokens for each pass of the target")

    assert out.to_lists() == generate().to_lists()
    assert out.tokens_per_round > 1.5


if __name__ == "__main__":
    main()
