"""The models' shapes, and the jobs that both engines get."""

from typing import NamedTuple

import numpy as np

SLOTS, POOL_BYTES, CONTEXT = 128, 18 * 10**9, 4096


class Shape(NamedTuple):
    """Of a Qwen3 with a tied head."""

    width: int
    layers: int
    heads: int
    mlp_width: int
    kv_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151_936


SHAPES = {
    "Qwen3-4B": Shape(2560, 36, 32, 9728),
    "Qwen3-0.6B": Shape(1024, 28, 16, 3072),
    "tiny": Shape(16, 1, 2, 16, kv_heads=1, head_dim=8, vocab_size=64),
}


class Job(NamedTuple):
    """Each prompt gets exactly its number of new tokens, at temperature 1."""

    prompts: list[list[int]]
    lengths: list[int]
    logprobs: bool = False

    def shortened(self, factor: int) -> "Job":
        return self._replace(lengths=[max(length // factor, 1) for length in self.lengths])


def make_jobs(vocab_size: int, seed: int, lengths_seed: int) -> dict[str, Job]:
    """`seed` decides the prompts' ids, so that no run finds another's in a prefix cache."""
    ids, sizes = np.random.default_rng(seed), np.random.default_rng(lengths_seed)

    def prompts(*lengths: int) -> list[list[int]]:
        return [ids.integers(vocab_size, size=length).tolist() for length in lengths]

    given, wanted = sizes.integers(100, 1025, (2, 256)).tolist()
    long_tailed = sizes.lognormal(np.log(300), 0.8, 128).clip(16, 2048).astype(int).tolist()
    samples = [prompt for prompt in prompts(*[2000] * 16) for _ in range(8)]
    return {
        "groups": Job(samples, long_tailed, logprobs=True),
        "mixed": Job(prompts(*given), wanted),
        "prefill": Job(prompts(*[2048] * 32), [1] * 32),
        "one": Job(prompts(1024), [256]),
    }
