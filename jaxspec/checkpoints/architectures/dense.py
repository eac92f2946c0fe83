"""Dense models. To add one, write how its config is read, and give it an `Architecture` below."""

from dataclasses import replace

import numpy as np

from jaxspec.checkpoints.architectures.architecture import (
    LLAMA_TENSORS,
    Architecture,
    WeightRequest,
    interleave,
    stacked_qkv,
)
from jaxspec.checkpoints.architectures.common import (
    activation,
    all_but_every,
    attention_bias,
    decoder,
    depth,
    window_size,
    windows,
)
from jaxspec.checkpoints.settings import ConfigReader, first_stated
from jaxspec.core.types import JsonValue
from jaxspec.models.network.config import TransformerConfig


def _gpt2(settings: ConfigReader) -> TransformerConfig:
    def size(*synonyms: str, default: int | None = None) -> int:
        _, key = first_stated(*((settings, key) for key in synonyms))
        return settings.size(key, default)

    # The tensors' shapes confirm each size but the heads', where transformers' choice must hold.
    width = size("n_embd", "hidden_size")
    return TransformerConfig(
        vocab_size=settings.size("vocab_size"),
        context_length=size("n_positions", "max_position_embeddings", default=1024),
        width=width,
        num_layers=size("n_layer", "num_hidden_layers"),
        num_heads=size("num_attention_heads", "n_head"),
        mlp_width=settings.size("n_inner", 4 * width),
        norm="layer",
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        activation=activation(settings, "activation_function", "gelu_new"),
        gated_mlp=False,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        rope_theta=None,
    )


def _llama(settings: ConfigReader, **fields: JsonValue) -> TransformerConfig:
    biases = attention_bias(settings) | {"mlp_bias": settings.flag("mlp_bias")}
    return decoder(settings, **biases, **fields)


def _mistral(settings: ConfigReader) -> TransformerConfig:
    if settings.get("layer_types") is None:
        return decoder(settings, window=window_size(settings))
    return decoder(settings, window=windows(settings, lambda _: True))


def _qwen(settings: ConfigReader, **fields: JsonValue) -> TransformerConfig:
    settings.get("max_window_layers")  # Without a window, it may hold anything.
    window = windows(
        settings,
        lambda layer: layer >= settings.count("max_window_layers", 28),
        settings.flag("use_sliding_window"),
    )
    return decoder(settings, window=window, **fields)


def _qwen2(settings: ConfigReader) -> TransformerConfig:
    return _qwen(settings, qkv_bias=True)


def _qwen3(settings: ConfigReader) -> TransformerConfig:
    return _qwen(settings, qk_norm=True, **attention_bias(settings))


def _smollm3(settings: ConfigReader) -> TransformerConfig:
    settings.get("max_window_layers")  # Left over from Qwen's config, and never used.
    layers, usual = depth(settings), all_but_every(settings.size("no_rope_layer_interval", 4))
    rotates = settings.get("no_rope_layers") or [usual(layer) for layer in range(layers)]
    if not isinstance(rotates, list) or len(rotates) < layers or not set(rotates) <= {0, 1}:
        raise settings.refusal("no_rope_layers", f"a 0 or a 1 for each of {layers} layers")
    window = windows(settings, lambda i: not rotates[i], settings.flag("use_sliding_window"))
    config = _llama(settings, window=window)
    unrotated = replace(config.attention, rope_theta=None)
    return replace(config, mixers=[config.attention if x else unrotated for x in rotates[:layers]])


def _phi3(settings: ConfigReader) -> TransformerConfig:
    settings.get("original_max_position_embeddings")  # Only long-rope has a use for it.
    # Phi-4-mini states these, and no code reads them.
    for key, value in {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}.items():
        settings.accept(key, value)
    return decoder(settings, window=window_size(settings))


def _stacked_gate_and_up(request: WeightRequest) -> np.ndarray:
    halves = np.split(request.rows("mlp.gate_up_proj", request.shape[0]), 2)
    return interleave(halves, len(halves[0]))


def _olmo2(settings: ConfigReader) -> TransformerConfig:
    norms = {"norm_place": "after", "qk_norm": True, "qk_norm_across_heads": True}
    return decoder(settings, **norms, **attention_bias(settings))


def _olmo3(settings: ConfigReader) -> TransformerConfig:
    return replace(_olmo2(settings), window=windows(settings, all_but_every(4)))


_POSITIONS = "max_position_embeddings"
_QWEN = {_POSITIONS: 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_OLMO = {_POSITIONS: 2048, "rms_norm_eps": 1e-5}
_OLMO_TENSORS = LLAMA_TENSORS | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_MISTRAL = Architecture(
    "Mistral|Ministral",
    _mistral,
    {_POSITIONS: 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)

BY_MODEL_TYPE = {
    "gpt2": Architecture(
        "GPT2",
        _gpt2,
        {"tie_word_embeddings": True},
        {
            "layers": "h",
            "embedding": "wte.weight",
            "position_embedding": "wpe.weight",
            "unembedding": "lm_head.weight",
            "norm": "ln_f",
            "attention_norm": "ln_1",
            "attention.qkv": stacked_qkv("attn.c_attn"),
            "attention.output": "attn.c_proj",
            "mlp_norm": "ln_2",
            "mlp.up": "mlp.c_fc",
            "mlp.down": "mlp.c_proj",
        },
        unused=r".*\.attn\.(masked_)?bias",
        transposed=True,
        head_class="LMHeadModel",
        root="transformer.",
    ),
    "llama": Architecture("Llama", _llama, {_POSITIONS: 2048}),
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, classes="Ministral|Mistral"),
    "olmo2": Architecture("Olmo2", _olmo2, _OLMO, _OLMO_TENSORS),
    "olmo3": Architecture(
        "Olmo3",
        _olmo3,
        _OLMO | {"rope_theta": 500_000, "sliding_window": 4096},
        _OLMO_TENSORS,
        local_theta="rope_theta",
    ),
    "phi3": Architecture(
        "Phi3",
        _phi3,
        {_POSITIONS: 4096, "rms_norm_eps": 1e-5},
        LLAMA_TENSORS
        | {"attention.qkv": stacked_qkv("self_attn.qkv_proj"), "mlp.up": _stacked_gate_and_up},
        partial_rotary=True,
        rope_synonyms={"su": "longrope", "yarn": "longrope"},
    ),
    "qwen2": Architecture("Qwen2", _qwen2, _QWEN),
    "qwen3": Architecture("Qwen3", _qwen3, _QWEN | {"head_dim": 128}),
    "smollm3": Architecture(
        "SmolLM3",
        _smollm3,
        {
            _POSITIONS: 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2_000_000,
            "tie_word_embeddings": True,
        },
    ),
}
