"""Tiny random models of transformers, one or more for each architecture."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOWS = {"layer_types": [SLIDING, FULL], "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 20}
HYBRID = {
    "layer_types": [LINEAR, FULL],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
GEMMA4 = WINDOWS | {
    "head_dim": 8,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 50,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.3, 1.7],
        "long_factor": [1.5, 3.0, 7.0],
    },
}

FAMILIES = {
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "phi3": {"sliding_window": 5, "partial_rotary_factor": 0.5},
    "olmo2": {"attention_bias": True},
    "olmo3": WINDOWS | {"rope_scaling": YARN},
    "ministral": WINDOWS | {"head_dim": 8},
    "gemma3_text": WINDOWS
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 7,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
    },
    "gemma4_unified_text": WINDOWS
    | {
        "head_dim": 8,
        "global_head_dim": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 3.0,
    },
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1], "head_dim": 16},
    "gpt_oss": WINDOWS
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "head_dim": 8,
        "swiglu_limit": 1.5,
    },
    "qwen3_5_text": HYBRID | {"attention_bias": True},
    "qwen3_5_moe_text": HYBRID | SHARED | {"intermediate_size": None},
    "qwen3_next": HYBRID | SHARED | {"decoder_sparse_step": 2},
}
GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
VARIANTS = {
    "gemma4_text": GEMMA4
    | GEMMA4_EXPERTS
    | {
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
    },
    "qwen3_moe": {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 5},
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
MULTIMODAL = {
    "gemma3": VISION | {"image_size": 32, "patch_size": 2},
    "gemma4": VISION | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
    "gemma4_unified": {
        "patch_size": 2,
        "mm_embed_dim": 8,
        "mm_posemb_size": 4,
        "output_proj_dims": 8,
    },
    "qwen3_5": QWEN_VISION | {"out_hidden_size": 32},
    "qwen3_5_moe": QWEN_VISION | {"out_hidden_size": 32},
}


def settings(kind, **changes):
    merged = SIZES | FAMILIES.get(kind, {}) | changes
    return {key: x for key, x in merged.items() if x is not None or key.endswith("token_id")}


def randomised(torch, model):
    """Norms, biases, sinks and scales start at 0 or 1, which would hide them."""
    for weight in {weight.data_ptr(): weight for weight in model.state_dict().values()}.values():
        weight += 0.2 * torch.randn_like(weight)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # Some heads then remember the whole sequence.
            weight.copy_(torch.linspace(-5, 2, len(weight)))
    return model.eval()


def random_model(torch, transformers, kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **settings(kind, **changes))
    torch.manual_seed(0)
    return randomised(torch, transformers.AutoModelForCausalLM.from_config(config))


def random_multimodal(torch, transformers, kind):
    parts = {
        "text_config": settings(f"{kind}_text", pad_token_id=0),
        "vision_config": MULTIMODAL[kind],
    }
    if kind == "gemma4_unified":
        parts["audio_config"] = {"audio_embed_dim": 8}
    config = transformers.AutoConfig.for_model(kind, **parts)
    return randomised(torch, transformers.AutoModelForImageTextToText.from_config(config))


def logits_of(torch, model, tokens):
    return model(input_ids=torch.tensor(tokens), use_cache=False).logits.numpy()
