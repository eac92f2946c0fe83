"""Two jobs through a `Scheduler`, with and without pages, on random weights like Qwen3-0.6B.

- shared: 256 requests of 900 shared and 100 own tokens in, and 16 out
- turns: 32 prompts of 1,000 tokens, 8 samples each, 4 turns of 128 out and 64 given, with log-probs

Each runs twice, and the second is timed. Its floor reads the weights and each distinct cached token
once a round at the full bandwidth, and prefills each distinct token once at the peak rate.

    python -m benchmarks.scheduler [--jobs shared turns] [--tiny]
"""

import argparse
import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.clock import timed
from benchmarks.generation.large_model import DATASHEET_BANDWIDTH, SHAPES

CONFIG = SHAPES["Qwen3-0.6B"]
TINY = replace(CONFIG, vocab_size=512, width=64, num_layers=2, head_dim=8, mlp_width=64)
SLOTS = 128
PEAK_FLOPS = 989e12  # An H100 SXM's datasheet, in bfloat16.


@dataclass(frozen=True)
class Job:
    """Each request goes on for `turns`, with `given` tokens after every answer but the last.

    The requests come in groups of `group_size`, which share their first `prefix_length` tokens.
    """

    requests: list[js.Request]
    distinct_tokens: int
    prefix_length: int
    group_size: int
    turns: int = 1
    given: int = 0

    @property
    def limits(self) -> np.ndarray:
        return np.array([request.max_new_tokens for request in self.requests])

    @property
    def prompt_lengths(self) -> np.ndarray:
        """`[turns, requests]`."""
        first = np.array([len(request.prompt) for request in self.requests])
        return first + np.arange(self.turns)[:, None] * (self.limits + self.given)


def make_jobs(vocab_size: int, shrink: int) -> dict[str, Job]:
    rng, count = np.random.default_rng(0), 256 // shrink

    def ids(length: int) -> list[int]:
        return rng.integers(vocab_size, size=length // shrink).tolist()

    def request(prompt: list[int], limit: int) -> js.Request:
        return js.Request(prompt, max_new_tokens=limit // shrink)

    system, own = ids(900), [ids(100) for _ in range(count)]
    groups, given = [ids(1000) for _ in range(count // 8)], 64 // shrink
    samples = [request(prompt, 128) for prompt in groups for _ in range(8)]
    return {
        "shared": Job(
            [request(system + each, 16) for each in own],
            distinct_tokens=len(system) + np.size(own),
            prefix_length=len(system),
            group_size=count,
        ),
        "turns": Job(
            samples,
            distinct_tokens=np.size(groups) + count * 3 * given,
            prefix_length=len(groups[0]),
            group_size=8,
            turns=4,
            given=given,
        ),
    }


def run(model: js.Transformer, job: Job, slots: int, **cache: js.PyTree) -> js.SchedulerStats:
    pool = js.Scheduler(
        jax.random.key(0),
        model,
        max_new_tokens=0,
        batch_size=slots,
        logprobs=job.turns > 1,
        prompt_capacity=int(job.prompt_lengths.max()),
        capacity=int(job.limits.max()),
        **cache,
    )
    turns = {pool.add(request): (request, 1) for request in job.requests}
    for done in pool:
        request, turn = turns.pop(done.index)
        assert len(done.tokens) == request.max_new_tokens
        if turn < job.turns:
            prompt = [*np.asarray(request.prompt).tolist(), *done.tokens, *[turn] * job.given]
            request = replace(request, prompt=prompt)
            turns[pool.add(request)] = request, turn + 1
    return pool.stats


def floor(model: js.Transformer, job: Job, slots: int) -> float:
    """In seconds, on an H100."""
    weights = sum(leaf.size for leaf in jax.tree.leaves(model))
    cache = jax.eval_shape(lambda: model.init_cache(1, 64))
    per_token = sum(leaf.size for leaf in jax.tree.leaves(cache)) // 64
    rounds = job.turns * job.limits.sum() / slots
    # A round reads a group's prefix once, so each of its running rows pays only a share.
    saved = job.prefix_length * (1 - 1 / min(job.group_size, slots))
    cached = (job.limits * (job.prompt_lengths - saved + job.limits / 2)).sum()
    reading = model.dtype.itemsize * (rounds * weights + cached * per_token) / DATASHEET_BANDWIDTH
    return reading + 2 * (weights - model.embedding[...].size) * job.distinct_tokens / PEAK_FLOPS


def main() -> None:
    parser = argparse.ArgumentParser(description="Two jobs through a Scheduler.")
    names, caches = ["shared", "turns"], ["pages", "slots"]
    parser.add_argument("--jobs", nargs="*", choices=names, default=names)
    parser.add_argument("--caches", nargs="*", choices=caches, default=caches)
    parser.add_argument("--cache-gb", type=float, default=36.0, help="the pool of pages")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and a 16th of each size")
    args = parser.parse_args()
    config, shrink = (TINY, 16) if args.tiny else (CONFIG, 1)
    jobs, slots = make_jobs(config.vocab_size, shrink), SLOTS // shrink

    model = js.Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    cache_bytes = 2**22 if args.tiny else int(args.cache_gb * 1e9)
    options = {"pages": {"cache_bytes": cache_bytes}, "slots": {"paged": False}}
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {slots} slots")
    print(
        "job     cache  first run  seconds  H100 floor  prefilled   distinct  passes  suspensions"
    )
    for name in args.jobs:
        job = jobs[name]
        for cache in args.caches:
            call = functools.partial(run, model, job, slots, **options[cache])
            (_, first), (stats, seconds) = timed(call), timed(call)
            print(
                f"{name:7} {cache:6} {first:9.1f} {seconds:8.2f} {floor(model, job, slots):11.2f} "
                f"{stats.prefilled_tokens:10,} {job.distinct_tokens:10,} {stats.prefill_passes:7} "
                f"{stats.suspensions:12}",
                flush=True,
            )


if __name__ == "__main__":
    main()
