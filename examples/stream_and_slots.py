"""Streams one answer as it is written, then serves several requests through two slots."""

from typing import Any

import jax

import jaxspec as js


def main() -> None:
    model, _ = js.toy_pair()
    key, tokenizer, greedy = jax.random.key(0), js.ByteTokenizer(), js.SamplingParams(0.0)
    options: dict[str, Any] = {"max_new_tokens": 64, "tokenizer": tokenizer}
    prompt, pieces = tokenizer.encode("The statement"), []
    for chunk in js.stream(key, model, [prompt], greedy, **options):
        print(chunk.text, end="", flush=True)
        pieces.append(chunk.text)
    print("\n")

    # A request may bring its own settings. It takes a slot as soon as one is free.
    requests = [
        prompt,
        js.Request(tokenizer.encode("import "), max_new_tokens=8),
        js.Request(tokenizer.encode("def "), js.SamplingParams(0.8), max_new_tokens=16),
        js.Request(prompt, stop_strings=["e "]),
    ]
    texts = {}
    for done in js.generate_many(key, model, requests, greedy, batch_size=2, **options):
        print(done.index, done.finish_reason.name, repr(done.text))
        texts[done.index] = done.text

    assert list(texts)[:2] == [1, 2], "short requests do not wait for the long one"
    assert texts[0] == "".join(pieces), "a request does not depend on its neighbours"
    assert texts[3] == texts[0][: texts[0].index("e ") + 2]


if __name__ == "__main__":
    main()
