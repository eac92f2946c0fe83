"""The models' shapes, and the jobs that both engines get."""

import json
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxspec import TransformerConfig

SLOTS, CONTEXT = 128, 4096

Config = dict[str, object]


class Shape(NamedTuple):
    """A model's `config.json`, which both engines read, and the size of their pools."""

    config: Config
    vocab_size: int
    pool_bytes: int

    def transformer_config(self) -> "TransformerConfig":
        """As `load_model` would read it. JAX is imported only now, to spare vLLM's process."""
        from jaxspec.checkpoints.hf_config import from_transformers
        from jaxspec.checkpoints.settings import ConfigReader

        return from_transformers(ConfigReader(json.loads(json.dumps(self.config)), []), {}).config


def _qwen3(width: int, layers: int, heads: int, mlp_width: int, **changes: object) -> Config:
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": _QWEN3_IDS,
        "max_position_embeddings": CONTEXT,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": mlp_width,
        "tie_word_embeddings": True,
    }
    return config | changes


_QWEN3_IDS, _QWEN3_5_IDS = 151_936, 248_320
_EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_RECURRENT = {
    "model_type": "qwen3_5_text",
    "vocab_size": _QWEN3_5_IDS,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_QWEN3_5: Config = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "text_config": _qwen3(2560, 16, 16, 9216, architectures=None, **_RECURRENT),
}
_TINY = {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 64}
SHAPES = {
    "Qwen3-4B": Shape(_qwen3(2560, 36, 32, 9728), _QWEN3_IDS, 18 * 10**9),
    "Qwen3-0.6B": Shape(_qwen3(1024, 28, 16, 3072), _QWEN3_IDS, 18 * 10**9),
    "Qwen3-30B-A3B/8-layers": Shape(_qwen3(2048, 8, 32, 6144, **_EXPERTS), _QWEN3_IDS, 3 * 10**9),
    "Qwen3.5-4B/16-layers": Shape(_QWEN3_5, _QWEN3_5_IDS, 9 * 10**9),
    "tiny": Shape(_qwen3(16, 1, 2, 16, **_TINY), 64, 10**8),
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
