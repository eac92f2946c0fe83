"""Assembles a `Transformer`'s weights from tensors named and laid out as transformers does."""

import dataclasses
import re

import numpy as np

from jaxspec.models.checkpoints.tensors import Tensors
from jaxspec.models.network.config import TransformerConfig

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
_HEAD = "lm_head.weight"

BUFFERS = re.compile(r".*\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq")
"""Tensors that old versions of transformers stored, and that it now computes from the config."""


def settle_head(
    tensors: Tensors, config: TransformerConfig, doubts: list[str]
) -> TransformerConfig:
    """`config`, untied if it says tied but the stored head is not the embedding."""
    [embedding], shape = (
        _their_names(tensors, config, "embedding"),
        (config.vocab_size, config.width),
    )
    if not (config.tied_head and _HEAD in tensors and embedding in tensors):
        return config
    if np.array_equal(tensors.read(_HEAD, shape), tensors.read(embedding, shape)):
        return config
    doubts.append(
        f"its config ties the head to the embedding (tie_word_embeddings), but {_HEAD} differs "
        f"from {embedding}; the stored head is used"
    )
    return dataclasses.replace(config, tied_head=False)


def read_weight(
    tensors: Tensors, config: TransformerConfig, name: str, shape: tuple[int, ...]
) -> np.ndarray:
    """The weight that a `Transformer` calls `name`."""
    layer, module, _ = _WEIGHT_NAME.findall(name)[0]
    gpt2, keys = config.rope_theta is None, _their_names(tensors, config, name)
    if name == "embedding" and config.tied_head and keys[0] not in tensors and _HEAD in tensors:
        keys = [_HEAD]  # Some tools keep a shared tensor under this name alone.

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


def _their_names(tensors: Tensors, config: TransformerConfig, name: str) -> list[str]:
    if name == "unembedding":
        return [_HEAD]
    layer, module, kind = _WEIGHT_NAME.findall(name)[0]
    gpt2 = config.rope_theta is None
    root, stack, modules = ("transformer.", "h", _GPT2) if gpt2 else ("model.", "layers", _LLAMA)
    place = f"{stack}.{layer}." if layer else ""
    bare = [f"{place}{theirs}.{kind or 'weight'}" for theirs in modules[module]]
    return [key if key in tensors else root + key for key in bare]


def _interleave(parts: list[np.ndarray], groups: int) -> np.ndarray:
    """Cuts each part's rows into `groups`, and joins them group by group."""
    columns = parts[0].shape[1:]
    grouped = [part.reshape(groups, -1, *columns) for part in parts]
    return np.concatenate(grouped, axis=1).reshape(-1, *columns)
