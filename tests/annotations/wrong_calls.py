"""Calls that pyright must refuse: it reports each `ignore` that hides nothing. Nothing runs."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

import jax

import jaxspec as js
from jaxspec.testing import check_exactness, check_model


def steps(key: jax.Array, logits: jax.Array, tree: js.DraftTree) -> None:
    js.sample("key", logits)  # pyright: ignore[reportArgumentType]
    js.sample(0, logits)  # pyright: ignore[reportArgumentType]
    js.sample(key, "logits")  # pyright: ignore[reportArgumentType]
    js.sample(key, logits, 0.9)  # pyright: ignore[reportArgumentType]
    js.sample(key, logits, position=0.5)  # pyright: ignore[reportArgumentType]
    js.sample(key, logits, backend=None)  # pyright: ignore[reportArgumentType]
    print(js.sample(key, logits).token)  # pyright: ignore[reportAttributeAccessIssue]
    js.SamplingParams("0.7")  # pyright: ignore[reportArgumentType]
    js.SamplingParams(top_k=0.5)  # pyright: ignore[reportArgumentType]
    js.top_k(logits, 0.9)  # pyright: ignore[reportArgumentType]
    js.accept_drafts(key, logits, [[0.5]])  # pyright: ignore[reportArgumentType]
    js.verify_match(key, logits, tree)  # pyright: ignore[reportArgumentType]


def settings(model: js.Model) -> None:
    js.Stop(eos="</s>")  # pyright: ignore[reportArgumentType]
    js.BadWords(["Oslo"])  # pyright: ignore[reportArgumentType]
    js.Penalties(repetition="high")  # pyright: ignore[reportArgumentType]
    js.Request("Hello")  # pyright: ignore[reportArgumentType]
    js.ModelDrafter("gpt2")  # pyright: ignore[reportArgumentType]
    js.MedusaDrafter(model)  # pyright: ignore[reportArgumentType]
    js.LookaheadDrafter(window=0.5)  # pyright: ignore[reportArgumentType]
    js.TrainingConfig(steps=1e3)  # pyright: ignore[reportArgumentType]


def generation(key: jax.Array, model: js.Model) -> None:
    js.generate(key, "gpt2", [[1]], max_new_tokens=8)  # pyright: ignore[reportArgumentType]
    js.generate(key, model, ["Hello"], max_new_tokens=8)  # pyright: ignore[reportArgumentType]
    js.generate(key, model, [1, 2], max_new_tokens=8)  # pyright: ignore[reportArgumentType]
    js.generate(key, model, [[1]], max_new_tokens=0.5)  # pyright: ignore[reportArgumentType]
    js.generate(key, model, [[1]], max_new_tokens=8, top_k=5)  # pyright: ignore[reportCallIssue]
    state = js.init(key, model, [[1]], max_new_tokens=8)
    js.step(state, model, drafter=model)  # pyright: ignore[reportArgumentType]
    js.step(state, model, processors=js.MinLength(2))  # pyright: ignore[reportArgumentType]
    js.step(state, model, verifier=len)  # pyright: ignore[reportArgumentType]
    js.decode(state.output, model)  # pyright: ignore[reportArgumentType]
    js.generate_many(key, model, "Hello", max_new_tokens=8)  # pyright: ignore[reportArgumentType]
    js.beam_search(model, [[1]], max_new_tokens=8, stop=["."])  # pyright: ignore[reportArgumentType]


def tools(model: js.Model) -> None:
    js.load_model(model)  # pyright: ignore[reportArgumentType]
    js.save_model("folder", "folder")  # pyright: ignore[reportArgumentType]
    js.train_medusa(model, "Some text")  # pyright: ignore[reportArgumentType]
    check_model(js.NgramDrafter())  # pyright: ignore[reportArgumentType]
    check_exactness(model)  # pyright: ignore[reportArgumentType]
