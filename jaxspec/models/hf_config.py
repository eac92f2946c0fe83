"""Translates a transformers `config.json` into a `TransformerConfig`."""

import math
from typing import Any

import numpy as np

from jaxspec.core.checks import positive, static_int
from jaxspec.models.config import TransformerConfig
from jaxspec.models.rotary import frequencies

# What transformers assumes where a file is silent.
_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_QWEN = _LLAMA | {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new"},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
# Settings that would change the logits, and the one value of each that is implemented.
_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
}


def from_transformers(stated: dict[str, Any], generation: dict[str, Any]) -> TransformerConfig:
    """The config that `config.json` and `generation_config.json` describe."""
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise ValueError(f"model_type must be one of {', '.join(_DEFAULTS)}; got {kind!r}")
    if stated.get("quantization_config"):
        raise ValueError("quantization_config is set, but quantised checkpoints are not supported")
    _check_fixed(stated)
    settings = _DEFAULTS[kind] | stated
    vocab_size = _size(settings, "vocab_size")
    return TransformerConfig(
        vocab_size=vocab_size,
        eos=_eos([stated, generation], vocab_size),
        tied_head=settings.get("tie_word_embeddings", kind == "gpt2"),
        **(_gpt2(settings) if kind == "gpt2" else _llama_family(settings)),
    )


def _gpt2(settings: dict[str, Any]) -> dict[str, Any]:
    width = _size(settings, "n_embd")
    return {
        "context_length": _size(settings, "n_positions"),
        "width": width,
        "num_layers": _size(settings, "n_layer"),
        "num_heads": _size(settings, "n_head"),
        "mlp_width": _size(settings, "n_inner", 4 * width),
        "norm": "layer",
        "norm_eps": settings["layer_norm_epsilon"],
        "activation": _activation(settings, "activation_function"),
        "gated_mlp": False,
        "qkv_bias": True,
        "attention_output_bias": True,
        "mlp_bias": True,
        "rope_theta": None,
    }


def _llama_family(settings: dict[str, Any]) -> dict[str, Any]:
    kind = settings["model_type"]
    width, heads = _size(settings, "hidden_size"), _size(settings, "num_attention_heads")
    head_dim = _size(settings, "head_dim", width // heads)
    context_length = _size(settings, "max_position_embeddings")
    num_layers = _size(settings, "num_hidden_layers")
    attention_bias = settings.get("attention_bias", False) if kind in ("llama", "qwen3") else False
    return {
        "context_length": context_length,
        "width": width,
        "num_layers": num_layers,
        "num_heads": heads,
        "num_kv_heads": _size(settings, "num_key_value_heads", heads),
        "head_dim": head_dim,
        "mlp_width": _size(settings, "intermediate_size"),
        "norm_eps": settings["rms_norm_eps"],
        "activation": _activation(settings, "hidden_act"),
        "qkv_bias": kind == "qwen2" or attention_bias,
        "attention_output_bias": attention_bias,
        "mlp_bias": kind == "llama" and settings.get("mlp_bias", False),
        "qk_norm": kind == "qwen3",
        "window": _window(settings, num_layers),
    } | _rope(settings, head_dim, context_length)


def _window(settings: dict[str, Any], num_layers: int) -> Any:
    if settings["model_type"] == "mistral":
        return settings["sliding_window"]
    if settings["model_type"] == "llama" or not settings.get("use_sliding_window"):
        return None
    windows = {"full_attention": None, "sliding_attention": settings["sliding_window"]}
    kinds = settings.get("layer_types")
    if kinds is None:
        first = static_int("max_window_layers", settings["max_window_layers"], 0)
        return tuple(None if i < first else settings["sliding_window"] for i in range(num_layers))
    if unknown := [kind for kind in kinds if kind not in windows]:
        raise ValueError(f"layer_types must be among {', '.join(windows)}; got {unknown[0]!r}")
    return tuple(windows[kind] for kind in kinds)


def _rope(settings: dict[str, Any], head_dim: int, context_length: int) -> dict[str, Any]:
    """Reads both layouts: top-level `rope_theta` and `rope_scaling`, and `rope_parameters`."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise TypeError(f"rope_scaling and rope_parameters must be objects; got {rope!r}")
    _check_fixed(rope)
    theta = positive("rope_theta", rope.get("rope_theta", settings.get("rope_theta", 10_000.0)))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {"rope_theta": theta}
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError(f"rope_type must be default, linear, llama3 or yarn; got {kind!r}")
    factor = positive("the rope factor", rope.get("factor"))
    original = _size(rope, "original_max_position_embeddings", context_length)
    # Each kind slows the frequencies by `factor`, but spares a share of the fast ones.
    spared, magnitude = np.zeros(head_dim // 2), 1.0
    if kind == "llama3":
        low, high = (
            positive(key, rope.get(key)) for key in ("low_freq_factor", "high_freq_factor")
        )
        turns = frequencies(theta, head_dim) * original / (2 * math.pi)
        spared = np.interp(turns, [low, high], [0, 1])
    elif kind == "yarn":
        spared, magnitude = _yarn(rope, theta, head_dim, original, factor)
    scaling = spared + (1 - spared) / factor
    return {"rope_theta": theta, "rope_scaling": scaling.tolist(), "rope_magnitude": magnitude}


def _yarn(
    rope: dict[str, Any], theta: float, head_dim: int, original: int, factor: float
) -> tuple[np.ndarray, float]:
    def index_making(turns: float) -> float:
        return head_dim / 2 * math.log(original / (2 * math.pi * turns), theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = index_making(positive("beta_fast", rope.get("beta_fast") or 32))
    last = index_making(positive("beta_slow", rope.get("beta_slow") or 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    spared = np.interp(np.arange(head_dim // 2), [first, max(last, first + 1e-3)], [1, 0])
    magnitude = gain(1.0)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (gain(positive(key, rope[key])) for key in ("mscale", "mscale_all_dim"))
        magnitude = above / below
    return spared, positive("attention_factor", rope.get("attention_factor") or magnitude)


def _eos(files: list[dict[str, Any]], vocab_size: int) -> list[int]:
    """The ids that any file states, less those that the model could never emit."""
    ids = []
    for stated in (file.get("eos_token_id") for file in files):
        if stated is not None:
            ids += stated if isinstance(stated, list) else [stated]
    return [token for token in ids if 0 <= static_int("eos_token_id", token, -1) < vocab_size]


def _size(settings: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    if type(value) is not int or value < 1:
        raise ValueError(
            f"{key} must be a positive integer, without quotes or a point; got {value!r}"
        )
    return value


def _activation(settings: dict[str, Any], key: str) -> str:
    if str(settings[key]) not in _ACTIVATIONS:
        raise ValueError(f"{key} must be one of {', '.join(_ACTIVATIONS)}; got {settings[key]!r}")
    return _ACTIVATIONS[settings[key]]


def _check_fixed(settings: dict[str, Any]) -> None:
    for key, implemented in _FIXED.items():
        if settings.get(key) not in (None, implemented):
            raise ValueError(f"{key} must be {implemented}; got {settings[key]!r}")
