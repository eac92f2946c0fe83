"""Calls that pyright must accept, and what it must know of their results. Nothing here runs."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from jaxspec.testing import check_exactness, check_model


def steps(key: jax.Array, logits: jax.Array, backend: str) -> None:
    params = js.SamplingParams([0.7, 1], top_k=np.array([5, 0]), top_p=[0.9, None], min_p=None)
    params = params.replace(temperature=params.temperature * 2)
    js.SamplingParams(np.float32(0.5), top_k=np.int64(3), top_p=jnp.ones(2))
    assert_type(js.sample(key, logits, params, backend=backend).tokens, jax.Array)
    js.sample(np.zeros(2, np.uint32), np.zeros((2, 8)), position=[0, 3], active=[True, False])
    js.sample(key, [[0.0, 1.0]], vocab_size=np.int64(2), vocab_axis=("x", "y"))
    assert_type(js.top_k(js.top_p(js.min_p(logits, 0.1), [0.9, 1]), 5), jax.Array)
    js.token_logprobs(logits, [3, 4])
    js.draw_keys(js.request_keys(key, 2), [0, 1], js.Role.DRAFT, node=np.arange(2))
    verdict = js.accept_drafts(key, logits, [[1, 2]], None, params, [2], threshold=0.5)
    sequences = js.Sequences.start([[1, 2]], 8)
    assert_type(js.forward_tokens(sequences, verdict, js.Stop(eos=2)), js.Sequences)
    js.process_logits([js.Penalties(1.1)], sequences, logits)


def trees(key: jax.Array, logits: np.ndarray) -> None:
    tree = js.merge_paths([[[0, 1], [0, 2]]], lengths=2).tree
    verdict = js.verify_typical(key, tree, logits, epsilon=[0.1])
    assert_type(js.format_tree(tree, verdict, decode=js.ByteTokenizer().decode), str)
    assert_type(js.compact_cache({"keys": jnp.zeros(3)}, 0, verdict.path), dict[str, jax.Array])
    js.unpack_mask(js.pack_mask([[True, False]]), 2)


@dataclass(frozen=True)
class Hotter:
    def init(self, sequences: js.Sequences, stop: js.Stop, vocab_size: int) -> jax.Array:
        return sequences.lengths

    def advance(self, state: jax.Array, token: jax.Array) -> jax.Array:
        return state + 1

    def apply(
        self, state: jax.Array, logits: jax.Array, params: js.SamplingParams
    ) -> tuple[jax.Array, js.SamplingParams]:
        return logits, params.replace(temperature=params.temperature + state)


def generation(key: jax.Array, verifier: str) -> None:
    model, tokenizer = js.load_model(Path("folder"), dtype=jnp.bfloat16), js.load_tokenizer("name")
    processors = [js.BadWords([[1, 2]]), js.LogitBias({3: -1.0}), js.MinLength([1, 2]), Hotter()]
    for prompts in ([tokenizer.encode("a")], np.ones((1, 2), int), (jnp.ones((1, 2)), [2])):
        out = js.generate(
            key,
            model,
            prompts,
            max_new_tokens=np.array([8]),
            drafter=js.ModelDrafter(js.FunctionModel(lambda tokens: tokens, 8), length=2),
            processors=processors,
            stop=js.Stop(eos=[*model.eos, 7], words=[[1, 2]]),
            verifier=verifier,
            num_samples=2,
        )
        assert_type(out.to_lists(), list[list[int]])
        js.rescore(out.align(model(out.history(pad=0))), out, js.SamplingParams())
    typical = functools.partial(js.verify_typical, epsilon=0.2)
    for rule in (js.verify_block, typical):
        js.step(js.init(key, model, [[1]], max_new_tokens=8), model, verifier=rule, active=[True])
    requests = iter([[1], js.Request([2], max_new_tokens=3, stop_strings="\n")])
    for done in js.generate_many(key, model, requests, max_new_tokens=8, tokenizer=tokenizer):
        assert_type(done, js.Completion)
    for chunk in js.stream(key, model, [[1]], max_new_tokens=8, stop_strings=["a", "b"]):
        assert_type(chunk.text, str | None)
    js.beam_search(model, [[1]], max_new_tokens=8, length_penalty=[0.5], early_stopping="never")


def drafters(key: jax.Array) -> None:
    target, draft = js.toy_pair()
    heads, report = js.train_medusa(target, np.arange(999), js.TrainingConfig(steps=5))
    medusa = js.MedusaDrafter(heads, js.best_medusa_tree(report.accuracy, 8), active_nodes=[3, 8])
    assert_type(len(medusa.tree), int)
    candidates = [medusa, js.LookaheadDrafter([2, 3], max_window=4), js.RecyclingDrafter(8)]
    best = js.tune(key, target, [[1]], max_new_tokens=8, drafters=candidates).best
    assert_type(best, js.Trial)
    js.generate(key, target, [[1]], max_new_tokens=8, drafter=best.drafter)
    check_exactness(lambda target: js.ModelDrafter(target), js.verify_match, prompt=[1, 2])
    check_model(draft, draft)
