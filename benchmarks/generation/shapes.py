"""`python -m benchmarks.generation.shapes`: steps, prefill and training in three shapes."""

import argparse
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.clock import median_seconds
from benchmarks.generation.large_model import CONTEXT, DATASHEET_BANDWIDTH, PARAMS, SHAPES
from benchmarks.generation.timing import print_table, seconds_a_round, side_by_side
from jaxspec.ops.backend import backend_scope

PREFILL_LENGTH, CHUNK_SIZES, TRAINING_BATCH = 16_384, (256, 2048), 4
Lines = Iterator[tuple[str, float, str]]  # What was timed, its seconds, and what they amount to.


def random_tokens(model: js.Transformer, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.vocab_size, size=shape)


def step(model: js.Transformer, batch: int) -> Lines:
    prompts, config = random_tokens(model, batch, CONTEXT), model.config
    state = js.init(jax.random.key(0), model, prompts, PARAMS, max_new_tokens=128)
    unread = 0 if config.tied_head else model.embedding[...].size * model.dtype.itemsize
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(model)) - unread
    cache = 2 * sum(keys.nbytes * CONTEXT / keys.shape[2] for keys in state.cache.keys)
    seconds = seconds_a_round(state, model, None)
    share = (weights + cache) / DATASHEET_BANDWIDTH / seconds
    yield f"A step at batch {batch}", seconds, f"{share:.1%} of the bandwidth"


def prefill(model: js.Transformer) -> Lines:
    prompt, config = random_tokens(model, 1, PREFILL_LENGTH), model.config
    start = functools.partial(js.init, jax.random.key(0), model, prompt, max_new_tokens=1)
    calls = [functools.partial(start, prefill_chunk_size=size) for size in CHUNK_SIZES]
    weights = sum(leaf.size for leaf in jax.tree.leaves(model.layers))
    attention = PREFILL_LENGTH * config.num_layers * config.num_heads * (config.head_dim or 0)
    side_by_side(calls)
    for size, seconds in zip(CHUNK_SIZES, map(median_seconds, calls), strict=True):
        rate = 2 * PREFILL_LENGTH * (weights + attention) / seconds
        yield f"Prefill in chunks of {size:,}", seconds, f"{rate / 1e12:.0f} TFLOP/s"


def training(model: js.Transformer) -> Lines:
    @functools.partial(jax.jit, static_argnames="backend")
    @jax.value_and_grad
    def loss(model: js.Transformer, tokens: jax.Array, backend: str) -> jax.Array:
        with backend_scope(backend):
            logprobs = jax.nn.log_softmax(model(tokens[:, :-1]))
        return -jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1).mean()

    tokens = random_tokens(model, TRAINING_BATCH, CONTEXT + 1)
    calls = [functools.partial(loss, model, tokens, backend) for backend in ("auto", "xla")]
    side_by_side(calls)
    ours, plain = map(median_seconds, calls)
    yield "Forward and backward", ours, f"{ours / plain:.2f} of the time in plain XLA"


JOBS: dict[str, tuple[str, Callable[[js.Transformer], Lines]]] = {
    "small": ("Qwen3-0.6B", functools.partial(step, batch=1)),
    "batch": ("Qwen3-0.6B", functools.partial(step, batch=64)),
    "middle": ("Llama-3.2-1B", functools.partial(step, batch=1)),
    "large": ("Llama-3.1-8B", functools.partial(step, batch=1)),
    "prefill": ("Llama-3.1-8B", prefill),
    "training": ("Qwen3-0.6B", training),
}


@functools.lru_cache(maxsize=1)
def random_model(shape: str) -> js.Transformer:
    return js.Transformer(SHAPES[shape], rngs=nnx.Rngs(0), dtype=jnp.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    rows = (
        [shape, what, f"{1e3 * seconds:.2f}", amount]
        for shape, job in map(JOBS.__getitem__, parser.parse_args().jobs)
        for what, seconds, amount in job(random_model(shape))
    )
    print_table("Random bfloat16 weights", ["Shape", "Job", "ms", "That is"], rows)


if __name__ == "__main__":
    main()
