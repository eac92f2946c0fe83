"""Assembles a `Transformer`'s weights from tensors named and laid out as transformers does."""

import re

import numpy as np

from jaxspec.models.config import TransformerConfig
from jaxspec.models.tensors import Tensors

# Our modules' names, then theirs. Several of theirs are fused into one of ours.
_LLAMA = {
    "embedding": ("embed_tokens",),
    "norm": ("norm",),
    "attention_norm": ("input_layernorm",),
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.query_norm": ("self_attn.q_norm",),
    "attention.key_norm": ("self_attn.k_norm",),
    "attention.output": ("self_attn.o_proj",),
    "mlp_norm": ("post_attention_layernorm",),
    "mlp.up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down": ("mlp.down_proj",),
}
_GPT2 = {
    "embedding": ("wte",),
    "position_embedding": ("wpe",),
    "norm": ("ln_f",),
    "attention_norm": ("ln_1",),
    "attention.qkv": ("attn.c_attn",),
    "attention.output": ("attn.c_proj",),
    "mlp_norm": ("ln_2",),
    "mlp.up": ("mlp.c_fc",),
    "mlp.down": ("mlp.c_proj",),
}
_WEIGHT_NAME = re.compile(r"^(?:layers\.(\d+)\.)?(.+?)(?:\.(weight|bias))?$")

REDUNDANT = re.compile(r"lm_head\.weight|.*\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq")
"""Tensors that may go unread: a tied head's copy, and buffers that old versions stored."""


def read_weight(
    tensors: Tensors, config: TransformerConfig, name: str, shape: tuple[int, ...]
) -> np.ndarray:
    """The weight that a `Transformer` calls `name`."""
    if name == "unembedding":
        return tensors.read("lm_head.weight", shape)
    layer, module, kind = _WEIGHT_NAME.findall(name)[0]
    gpt2 = config.rope_theta is None
    root, stack, modules = ("transformer.", "h", _GPT2) if gpt2 else ("model.", "layers", _LLAMA)
    prefix = root if any(key.startswith(root) for key in tensors) else ""
    prefix += f"{stack}.{layer}." if layer else ""
    keys = [f"{prefix}{theirs}.{kind or 'weight'}" for theirs in modules[module]]

    def read(key: str, rows: int) -> np.ndarray:
        if gpt2 and layer:  # GPT-2's layers store their matrices [inputs, outputs].
            return tensors.read(key, (*shape[1:], rows)).T
        return tensors.read(key, (rows, *shape[1:]))

    if module == "attention.qkv":
        heads = (config.num_heads, config.num_kv_heads, config.num_kv_heads)
        if gpt2:
            return _interleave(np.split(read(keys[0], shape[0]), 3), config.num_kv_heads)
        parts = [read(key, n * config.head_dim) for key, n in zip(keys, heads, strict=True)]
        return _interleave(parts, config.num_kv_heads)
    if len(keys) > 1:
        return _interleave([read(key, config.mlp_width) for key in keys], config.mlp_width)
    return read(keys[0], shape[0])


def _interleave(parts: list[np.ndarray], groups: int) -> np.ndarray:
    """Cuts each part's rows into `groups`, and joins them group by group."""
    columns = parts[0].shape[1:]
    grouped = [part.reshape(groups, -1, *columns) for part in parts]
    return np.concatenate(grouped, axis=1).reshape(-1, *columns)
