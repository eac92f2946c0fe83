# pyright: reportMissingImports=false
"""Starts and times an engine: a function that runs a job on random weights, and counts tokens."""

import functools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.rollouts.jobs import CONTEXT, POOL_BYTES, SHAPES, SLOTS, Job, Shape, make_jobs

Engine = Callable[[Job], int]


def jaxspec(shape: Shape, sized: bool = True) -> Engine:
    """If not `sized`, the scheduler chooses its own slots and pool."""
    import jax
    from flax import nnx

    import jaxspec as js

    config = js.TransformerConfig(
        vocab_size=shape.vocab_size,
        context_length=CONTEXT,
        width=shape.width,
        num_layers=shape.layers,
        num_heads=shape.heads,
        num_kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        mlp_width=shape.mlp_width,
        qk_norm=True,
    )
    key, model = jax.random.key(0), js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    make = functools.partial(js.Scheduler, key, model, max_new_tokens=1, logprobs=True)
    on_gpu = jax.default_backend() == "gpu"
    pool = make(batch_size=SLOTS, cache_bytes=POOL_BYTES if on_gpu else None) if sized else make()
    # The batch grows to the longest request so far. This spares the warm-up its smaller shapes.
    pool.cancel(pool.add(js.Request([0] * (CONTEXT // 2), max_new_tokens=CONTEXT // 2)))

    def run(job: Job) -> int:
        if len(job.prompts) == 1:
            return int(
                js.generate(key, model, job.prompts, max_new_tokens=job.lengths[0]).lengths[0]
            )
        for prompt, length in zip(job.prompts, job.lengths, strict=True):
            pool.add(js.Request(prompt, max_new_tokens=length))
        return sum(len(done.tokens) for done in pool)

    return run


class RandomWeights:
    """Extends vLLM's worker. Its dummy weights are near 0, which a GPU multiplies faster."""

    def draw_weights(self) -> None:
        for weight in vars(self)["model_runner"].model.parameters():
            weight.data.normal_(0, 0.02) if weight.ndim > 1 else weight.data.fill_(1)


def vllm(shape: Shape) -> Engine:
    """In its default mode, with its compiler, CUDA graphs and prefix caching."""
    from vllm import LLM, SamplingParams, __version__

    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": shape.vocab_size,
        "max_position_embeddings": CONTEXT,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp_width,
        "tie_word_embeddings": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_num_seqs=SLOTS,
            kv_cache_memory_bytes=POOL_BYTES,
            gpu_memory_utilization=0.1,  # With a pool of given size, only what must be free.
            attention_backend="FLASH_ATTN",
            worker_extension_cls=f"{__name__}.{RandomWeights.__name__}",
        )
    llm.collective_rpc(RandomWeights.draw_weights.__name__)
    print(f"vLLM {__version__}", flush=True)

    def run(job: Job) -> int:
        shared = {"ignore_eos": True, "detokenize": False, "logprobs": 0 if job.logprobs else None}
        params = [SamplingParams(max_tokens=length, **shared) for length in job.lengths]
        prompts = [{"prompt_token_ids": prompt} for prompt in job.prompts]
        results = llm.generate(prompts, params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return run


ENGINES: dict[str, Callable[[Shape], Engine]] = {
    "jaxspec": jaxspec,
    "jaxspec-unsized": functools.partial(jaxspec, sized=False),
    "vllm": vllm,
}
_LONG_JOB_SECONDS, _TRIES = 4, 3
_engines: dict[tuple[str, str], Engine] = {}  # In a worker, its own.


def warm_up(engine: str, shape: str, jobs: Sequence[str], lengths_seed: int) -> float:
    """Starts an engine, and runs each job, the long ones with an eighth of their new tokens."""
    start = time.perf_counter()
    run = _engines[engine, shape] = ENGINES[engine](SHAPES[shape])
    for name, job in make_jobs(SHAPES[shape].vocab_size, 0, lengths_seed).items():
        if name in jobs:
            run(job.shortened(8) if len(job.prompts) > 1 else job)
    return time.perf_counter() - start


def measure(engine: str, shape: str, name: str, lengths_seed: int) -> float:
    times = []
    for seed in range(1, 1 + _TRIES):
        job = make_jobs(SHAPES[shape].vocab_size, seed, lengths_seed)[name]
        start = time.perf_counter()
        made = _engines[engine, shape](job)
        times.append(time.perf_counter() - start)
        assert made == sum(job.lengths), f"{engine} made {made} tokens, not {sum(job.lengths)}"
        if times[-1] > _LONG_JOB_SECONDS:
            break
    return min(times)
