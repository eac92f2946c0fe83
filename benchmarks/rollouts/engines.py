# pyright: reportMissingImports=false
"""Starts and times an engine: a function that runs a job on random weights, and counts tokens."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.rollouts.jobs import CONTEXT, SHAPES, SLOTS, Job, Shape, make_jobs

Engine = Callable[[Job], int]


def jaxspec(shape: Shape, sized: bool = True, int8: bool = False) -> Engine:
    """If not `sized`, the scheduler chooses its own slots and pool.

    With `int8` weights and cache, the pool has half the bytes, as it does for vLLM in FP8.
    """
    import jax
    from flax import nnx

    import jaxspec as js

    config = shape.transformer_config()
    key, model = jax.random.key(0), js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    model = js.quantize(model, cache=True) if int8 else model
    make = functools.partial(js.Scheduler, key, model, max_new_tokens=1, logprobs=True)
    pool = make(batch_size=SLOTS, cache_bytes=shape.pool_bytes // (1 + int8)) if sized else make()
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


def jaxspec_on_mma(shape: Shape) -> Engine:
    """With the kernels of an RTX 3090: `mma.sync`, no clusters, and 99 KB of shared memory."""
    from pallas_kernels.support import assuming, target

    os.environ["JAXSPEC_UNTESTED_GPU"] = "1"
    lesser = target()._replace(capability=(8, 6), shared_memory=99 * 1024, clusters=False)
    assuming.set_global(lesser)
    return jaxspec(shape)


class RandomWeights:
    """Extends vLLM's worker. Its dummy weights are near 0, which a GPU multiplies faster."""

    def draw_weights(self) -> None:
        for name, weight in vars(self)["model_runner"].model.named_parameters():
            if weight.ndim > 1 and weight.element_size() == 2:  # Not FP8 weights or their scales.
                weight.data.normal_(0, 0.02)
            elif "norm" in name:
                weight.data.fill_(1)


def vllm(shape: Shape, fp8: bool = False) -> Engine:
    """In its default mode, with its compiler, CUDA graphs and prefix caching."""
    from vllm import LLM, SamplingParams, __version__

    # Qwen3.5 comes with a vision tower, and by default needs FlashInfer for its prefill.
    text_only = {
        "language_model_only": True,
        "additional_config": {"gdn_prefill_backend": "triton"},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config))
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_num_seqs=SLOTS,
            kv_cache_memory_bytes=shape.pool_bytes // (1 + fp8),
            enable_prefix_caching=True,  # Not its default with recurrent layers.
            gpu_memory_utilization=0.1,  # With a pool of given size, only what must be free.
            attention_backend="FLASH_ATTN",
            worker_extension_cls=f"{__name__}.{RandomWeights.__name__}",
            **({"quantization": "fp8", "kv_cache_dtype": "fp8"} if fp8 else {}),
            **(text_only if "text_config" in shape.config else {}),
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
    "jaxspec-int8": functools.partial(jaxspec, int8=True),
    "jaxspec-mma": jaxspec_on_mma,
    "vllm": vllm,
    "vllm-fp8": functools.partial(vllm, fp8=True),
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
