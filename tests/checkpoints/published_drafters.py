"""Writes tiny random drafters under the names that are published."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.models.tiny import SIZES

VOCAB, WIDTH, INNER = SIZES["vocab_size"], SIZES["width"], 8
LAYER = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
OFFSETS = np.array([1, 1, 4, 4, 9])


def _layer(prefix, inputs):
    shapes = {f"self_attn.{kind}_proj": (WIDTH, inputs) for kind in "qkv"}
    shapes |= {f"mlp.{kind}_proj": (INNER, WIDTH) for kind in ("gate", "up")}
    shapes |= {"self_attn.o_proj": (WIDTH, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
    shapes |= {"input_layernorm": WIDTH, "post_attention_layernorm": WIDTH}
    return {prefix + name: shape for name, shape in shapes.items()}


def _write(folder, config, shapes, tensors):
    random = np.random.default_rng(0)
    shapes |= {"fc": (WIDTH, 3 * WIDTH), "norm": WIDTH}
    drawn = {f"{key}.weight": np.float32(random.normal(0, 0.3, x)) for key, x in shapes.items()}
    stored = {key: x for key, x in (drawn | tensors).items() if x is not None}
    save_file(stored, f"{folder}/model.safetensors")
    with open(f"{folder}/config.json", "w") as file:
        json.dump({key: x for key, x in config.items() if x is not None}, file)
    return folder


def write_eagle(folder, tensors=(), prefix="midlayer.", **changes):
    """In its authors' layout. A change to None leaves a key or a tensor out."""
    config = LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(OFFSETS)}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    shapes = _layer(prefix, 2 * WIDTH)
    shapes |= {f"{prefix}hidden_norm": WIDTH, "lm_head": (len(OFFSETS), WIDTH)}
    return _write(folder, config | changes, shapes, {"d2t": OFFSETS, **dict(tensors)})


def write_dflash(folder, tensors=(), **changes):
    """In z-lab's layout."""
    config = LAYER | {"architectures": ["DFlashDraftModel"], "block_size": 3}
    config["dflash_config"] = {"target_layer_ids": [-1, 0, 1], "mask_token_id": 0}
    shapes = _layer("layers.0.", WIDTH) | {"hidden_norm": WIDTH}
    return _write(folder, config | changes, shapes, dict(tensors))
