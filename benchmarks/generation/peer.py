# pyright: reportMissingImports=false
"""transformers, on the same weights."""

from typing import Any

import torch
import transformers

import jaxspec as js


def as_llama(model: js.Transformer) -> Any:
    """A copy of an untied Llama-like `model`, on its device and in its dtype."""
    config = model.config
    with torch.device("meta"):
        theirs = transformers.LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.width,
            intermediate_size=config.mlp_width,
            num_hidden_layers=config.num_layers,
            num_attention_heads=config.num_heads,
            num_key_value_heads=config.num_kv_heads,
            max_position_embeddings=config.context_length,
            rms_norm_eps=config.norm_eps,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
            eos_token_id=None,
        )
        llama: Any = transformers.LlamaForCausalLM(theirs)

    def tensor(weight: Any) -> Any:
        return torch.from_dlpack(weight[...])

    weights = {
        "model.embed_tokens": tensor(model.embedding),
        "model.norm": tensor(model.norm.weight),
        "lm_head": tensor(model.unembedding),
    }
    layers: js.PyTree = model.layers  # All have attention, an MLP and both norms.
    for index, layer in enumerate(layers):
        qkv = tensor(layer.attention.qkv.weight)
        qkv = qkv.reshape(config.num_kv_heads, -1, config.head_dim, config.width)
        up = tensor(layer.mlp.up.weight)
        parts = {
            "input_layernorm": tensor(layer.attention_norm.weight),
            "self_attn.q_proj": qkv[:, :-2].reshape(-1, config.width),
            "self_attn.k_proj": qkv[:, -2].reshape(-1, config.width),
            "self_attn.v_proj": qkv[:, -1].reshape(-1, config.width),
            "self_attn.o_proj": tensor(layer.attention.output.weight),
            "post_attention_layernorm": tensor(layer.mlp_norm.weight),
            "mlp.gate_proj": up[0::2],
            "mlp.up_proj": up[1::2],
            "mlp.down_proj": tensor(layer.mlp.down.weight),
        }
        weights |= {f"model.layers.{index}.{name}": part for name, part in parts.items()}
    llama.load_state_dict({f"{n}.weight": w.contiguous() for n, w in weights.items()}, assign=True)
    llama.model.rotary_emb = type(llama.model.rotary_emb)(theirs).to(llama.device)
    return llama.eval()


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def last_logits(model: Any, prompt: list[int]) -> Any:
    with torch.inference_mode():
        logits = model(torch.tensor([prompt], device=model.device)).logits
    return logits[0, -1].float().cpu().numpy()


def generate(model: Any, prompt: list[int], max_new_tokens: int, **options: Any) -> list[int]:
    """The new tokens, EOS included."""
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **options
    )
    return output[0, len(prompt) :].tolist()
