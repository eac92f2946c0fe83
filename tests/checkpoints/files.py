"""A small Llama checkpoint in transformers' format."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

LLAMA = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 24,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
EMBEDDING = "model.embed_tokens.weight"


def random_tensors(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def llama_tensors(head_dim=6):
    layer = {f"self_attn.{x}_proj": (4 * head_dim, 24) for x in "qkv"}
    layer |= {"self_attn.o_proj": (24, 4 * head_dim), "mlp.down_proj": (24, 8)}
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (8, 24))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (24,))
    shapes = {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    return random_tensors(shapes | {EMBEDDING: (10, 24), "model.norm.weight": (24,)})


def write_llama(folder, config=None, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | (config or {})))
    save_file(tensors or llama_tensors(), folder / "model.safetensors")


def stored_tensors(folder):
    return {key: x for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}
