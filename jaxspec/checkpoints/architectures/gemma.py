"""The text models of Gemma 3 and Gemma 4."""

from dataclasses import replace

import numpy as np

from jaxspec.checkpoints.architectures.architecture import (
    LLAMA_TENSORS,
    Architecture,
    WeightRequest,
    gate_and_up,
    separate_qkv,
)
from jaxspec.checkpoints.architectures.common import (
    FULL,
    SLIDING,
    activation,
    all_but_every,
    attention_bias,
    decoder,
    depth,
    windows,
)
from jaxspec.checkpoints.architectures.experts import expert_tensors
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.core.types import JsonValue
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, ExpertsConfig


def _gemma(settings: ConfigReader, **fields: JsonValue) -> TransformerConfig:
    # With "vision", only the tokens of an image see one another.
    if settings.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise settings.refusal("use_bidirectional_attention", "off, as generation is causal")
    if settings.get("attn_logit_softcapping") is not None:
        raise settings.refusal("attn_logit_softcapping", "null, as attention's scores have no cap")
    cap = settings.get("final_logit_softcapping")
    return decoder(
        settings,
        activation=activation(settings, "hidden_activation", "gelu_pytorch_tanh"),
        norm_place="both",
        qk_norm=True,
        embedding_scale=settings.size("hidden_size") ** 0.5,
        logit_cap=None if cap is None else settings.number("final_logit_softcapping"),
        **attention_bias(settings),
        **fields,
    )


def _gemma3(settings: ConfigReader) -> TransformerConfig:
    settings.get("_sliding_window_pattern")  # `layer_types` states the same.
    return _gemma(
        settings,
        window=windows(settings, all_but_every(settings.size("sliding_window_pattern", 6))),
        norm_offset=True,
        attention_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
    )


def _gemma4(settings: ConfigReader) -> TransformerConfig:
    layers = depth(settings)
    sizes = [*(windows(settings, all_but_every(6)) or [None] * layers)[:-1], None]
    per_layer = settings.count("hidden_size_per_layer_input", 256)
    config = _gemma(
        settings,
        window=sizes,
        attention_scale=1.0,
        value_norm=True,
        layer_input_width=per_layer,
        layer_scale=True,
    )
    if settings.size("vocab_size_per_layer_input", 262144) != config.vocab_size and per_layer:
        raise settings.refusal("vocab_size_per_layer_input", f"vocab_size, {config.vocab_size}")

    # The last layers attend to the keys of the latest layer of their kind before them.
    owners = layers - settings.count("num_kv_shared_layers", 0)
    latest = {size: layer for layer, size in enumerate(sizes[: max(owners, 0)])}
    if set(latest) != set(sizes):
        raise settings.refusal("num_kv_shared_layers", "few enough to leave a layer of each type")
    mixers = _head_shapes(settings, config.attention, sizes)
    mixers[owners:] = [
        replace(mixers[i], keys_from=latest[sizes[i]]) for i in range(owners, layers)
    ]

    wider = 2 if settings.flag("use_double_wide_mlp") else 1
    widths = [config.mlp_width * (1 if layer < owners else wider) for layer in range(layers)]
    return replace(config, mixers=mixers, mlps=[_mlp(settings, width) for width in widths])


def _head_shapes(
    settings: ConfigReader, usual: AttentionConfig, sizes: list[int | None]
) -> list[AttentionConfig]:
    """Each layer's heads, from `per_layer_config`, or else from the keys for global layers."""
    heads = settings.size("num_global_key_value_heads", usual.num_kv_heads)
    wide = replace(
        usual,
        head_dim=settings.size("global_head_dim", 512),
        num_kv_heads=heads if settings.flag("attention_k_eq_v") else usual.num_kv_heads,
    )
    if "per_layer_config" not in settings.stated:
        return [usual if size else wide for size in sizes]
    mixers, by_layer = [usual] * len(sizes), settings.section("per_layer_config")
    for key in by_layer.stated:
        own = by_layer.section(key)
        if not (key.isdecimal() and int(key) < len(sizes)):
            raise settings.refusal("per_layer_config", f"keyed by layers below {len(sizes)}")
        if set(own.stated) - {"head_dim", "num_key_value_heads"}:
            raise by_layer.refusal(key, "no more than head_dim and num_key_value_heads")
        mixers[int(key)] = replace(
            usual,
            head_dim=own.size("head_dim", usual.head_dim),
            num_kv_heads=own.size("num_key_value_heads", usual.num_kv_heads),
        )
    return mixers


def _mlp(settings: ConfigReader, width: int) -> int | ExpertsConfig:
    if not settings.flag("enable_moe_block"):
        return width
    return ExpertsConfig(
        num_experts=settings.size("num_experts"),
        num_chosen=settings.size("top_k_experts"),
        width=settings.size("moe_intermediate_size"),
        shared_width=width,
        normed_branches=True,
    )


def _qkv(request: WeightRequest) -> np.ndarray:
    """A global layer may make its values with the projection of its keys."""
    if request.settings.flag("attention_k_eq_v") and not request.config.windows[request.layer]:
        return separate_qkv(request, value="self_attn.k_proj")
    return separate_qkv(request)


_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}
_TENSORS = LLAMA_TENSORS | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}

_GEMMA4 = Architecture(
    "Gemma4(Text)?",
    _gemma4,
    _DEFAULTS
    | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_parameters": {
            SLIDING: {},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    },
    _TENSORS
    | expert_tensors("experts")
    | {
        "attention.qkv": _qkv,
        "output_scale": "layer_scalar",
        "layer_inputs.embedding": "embed_tokens_per_layer.weight",
        "layer_inputs.projection": "per_layer_model_projection",
        "layer_inputs.norm": "per_layer_projection_norm",
        "input_gate.gate": "per_layer_input_gate",
        "input_gate.output": "per_layer_projection",
        "input_gate.norm": "post_per_layer_input_norm",
        "experts.router": "router.proj",
        "experts.router_norm": lambda request: request.tensor("router.scale", *request.shape),
        "experts.gains": "router.per_expert_scale",
        "experts.input_norm": "pre_feedforward_layernorm_2",
        "experts.output_norm": "post_feedforward_layernorm_2",
        "experts.shared.up": gate_and_up("mlp"),
        "experts.shared.down": "mlp.down_proj",
        "experts.shared_norm": "post_feedforward_layernorm_1",
    },
    unused=r"(vision_tower|audio_tower|embed_vision|embed_audio)\..*",
    local_theta="rope_local_base_freq",
)

BY_MODEL_TYPE = {
    "gemma3_text": Architecture(
        "Gemma3(Text)?",
        _gemma3,
        _DEFAULTS | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096},
        _TENSORS,
        unused=r"(vision_tower|multi_modal_projector)\..*",
        local_theta="rope_local_base_freq",
    ),
    "gemma4_text": _GEMMA4,
    # Gemma 4 12B, whose layers have neither inputs of their own nor experts.
    "gemma4_unified_text": replace(
        _GEMMA4,
        classes="Gemma4Unified(Text)?",
        defaults=_GEMMA4.defaults
        | {
            "max_position_embeddings": 262144,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        },
        unused=r"(vision_embedder|embed_vision|embed_audio)\..*",
    ),
}
