"""`python -m benchmarks.generation.large_model`: random weights in the shape of Llama-3.1-8B."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.clock import median_seconds, timed
from benchmarks.generation.stand_ins import FreeDrafter, Recording
from benchmarks.generation.timing import print_table, seconds_a_round, side_by_side

_LLAMA = functools.partial(
    js.TransformerConfig, vocab_size=128_256, context_length=131_072, num_heads=32, num_kv_heads=8
)
SHAPES = {
    "Qwen3-0.6B": js.TransformerConfig(
        vocab_size=151_936,
        context_length=40_960,
        width=1024,
        num_layers=28,
        num_heads=16,
        num_kv_heads=8,
        head_dim=128,
        mlp_width=3072,
        qk_norm=True,
    ),
    "Llama-3.2-1B": _LLAMA(width=2048, num_layers=16, mlp_width=8192),
    "Llama-3.1-8B": _LLAMA(width=4096, num_layers=32, mlp_width=14_336, tied_head=False),
}
CONFIG = SHAPES["Llama-3.1-8B"]
CONTEXT, NEW_TOKENS, DRAFTS = 1024, 128, 4
PARAMS = js.SamplingParams(temperature=0.8, top_p=0.9)
DATASHEET_BANDWIDTH = 3.35e12  # Of an H100 SXM, in bytes a second.
HAS_PEER = all(map(importlib.util.find_spec, ("torch", "transformers")))


class Case(NamedTuple):
    batch: int
    drafts: int
    capacity: int = 256

    @property
    def drafter(self) -> FreeDrafter | None:
        return FreeDrafter(self.drafts) if self.drafts else None


CASES = [Case(1, 0), Case(1, DRAFTS), Case(1, 0, 31_744), Case(64, 0), Case(64, DRAFTS)]


def make_prompts(batch: int) -> np.ndarray:
    return np.random.default_rng(0).integers(CONFIG.vocab_size, size=(batch, CONTEXT))


def prepare(model: js.Transformer, case: Case) -> tuple[js.DecodingState, Recording]:
    """The state after prefill, and a stand-in for the model. Compiles a round of each."""
    prompts = make_prompts(case.batch)
    state = js.init(
        jax.random.key(0),
        model,
        prompts,
        PARAMS,
        max_new_tokens=case.capacity,
        drafter=case.drafter,
    )
    recording = Recording.of(model, state.cache, prompts[:, : 1 + case.drafts])
    for each in (model, recording):
        jax.block_until_ready(js.decode(state, each, drafter=case.drafter, max_rounds=1))
    return state, recording


def report_rounds(model: js.Transformer, batch: int) -> None:
    cases = [case for case in CASES if case.batch == batch]
    prepared = side_by_side(functools.partial(prepare, model, case) for case in cases)
    rows, wholes = [], []
    for case, (state, recording) in zip(cases, prepared, strict=True):
        whole, rest = (seconds_a_round(state, each, case.drafter) for each in (model, recording))
        wholes.append(whole)
        figures = f"{1e3 * whole:.2f}", f"{whole / wholes[0]:.2f}", f"{rest / whole:.1%}"
        rows.append([case.drafts, f"{CONTEXT + case.capacity:,}", *figures])
    header = ["Drafts", "Cache slots", "ms a round", "Plain steps", "Outside the forward pass"]
    print_table(f"Rounds at batch {batch}", header, rows)


def report_generate(model: js.Transformer) -> None:
    prompt = make_prompts(1)[0].tolist()
    calls: dict[str, Callable[[], object]] = {
        "jaxspec": lambda: js.generate(
            jax.random.key(0), model, [prompt], PARAMS, max_new_tokens=NEW_TOKENS, capacity=256
        )
    }
    firsts = {"jaxspec": timed(calls["jaxspec"])[1]}
    if HAS_PEER:
        from benchmarks.generation import peer

        llama = peer.as_llama(model)
        ours = jax.jit(lambda model, ids: model(ids)[0, -1])(model, np.array([prompt[:64]]))
        agreement = np.corrcoef(ours, peer.last_logits(llama, prompt[:64]))[0, 1]
        assert agreement > 0.95, f"the two models' logits correlate by only {agreement}"
        options = {"temperature": PARAMS.temperature, "top_p": PARAMS.top_p, "top_k": 0}
        run = functools.partial(peer.generate, llama, prompt, NEW_TOKENS, do_sample=True, **options)
        # With a static cache, transformers compiles its decoding step.
        caches = {"transformers": None, "transformers, compiled": "static"}
        for name, cache in caches.items():
            calls[name] = functools.partial(run, cache_implementation=cache)
            firsts[name] = timed(calls[name])[1]
    seconds = {name: median_seconds(call) for name, call in calls.items()}
    rows = [
        [
            name,
            f"{NEW_TOKENS / t:.1f}",
            f"{max(seconds.values()) / t:.2f}",
            f"{firsts[name] - t:.1f}",
        ]
        for name, t in seconds.items()
    ]
    header = ["generate", "Tokens/s", "Speed", "Extra seconds of the first call"]
    print_table(f"{NEW_TOKENS} tokens at batch 1, prefill included", header, rows)


def main() -> None:
    model = js.Transformer(CONFIG, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    report_generate(model)
    if HAS_PEER:
        importlib.import_module("torch").cuda.empty_cache()  # Batch 64 needs the room.
    report_rounds(model, batch=1)
    report_rounds(model, batch=64)


if __name__ == "__main__":
    main()
