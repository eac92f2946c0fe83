"""Translates a transformers `config.json` into a `TransformerConfig`."""

import dataclasses
from typing import NamedTuple

from jaxspec.core.checks import static_int
from jaxspec.models.checkpoints.checkpoint import JsonObject, JsonValue
from jaxspec.models.checkpoints.hf_keys import refuse_unsupported, report_the_rest
from jaxspec.models.checkpoints.hf_rope import read_rope
from jaxspec.models.checkpoints.settings import Settings, first_stated
from jaxspec.models.network.config import MAX_LAYERS, TransformerConfig


class _Family(NamedTuple):
    """How the names of its classes begin, and what transformers assumes where a file is silent."""

    classes: str
    positions: int
    num_kv_heads: int | None = None
    head_dim: int | None = None


_MISTRAL = _Family("mistral|ministral", 131072, num_kv_heads=8)
_FAMILIES = {
    "gpt2": _Family("gpt2", 1024),
    "llama": _Family("llama", 2048),
    "ministral": _MISTRAL,
    "mistral": _MISTRAL,
    "qwen2": _Family("qwen2", 32768, num_kv_heads=32),
    "qwen3": _Family("qwen3", 32768, num_kv_heads=32, head_dim=128),
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu", "gelu_python"), "gelu")
_ACTIVATIONS |= dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"
)
_FULL, _SLIDING = "full_attention", "sliding_attention"


def from_transformers(settings: Settings, generation: JsonObject) -> TransformerConfig:
    """The config that `config.json` and `generation_config.json` describe."""
    kind = settings.choice("model_type", _FAMILIES)
    refuse_unsupported(settings)
    config = _gpt2(settings) if kind == "gpt2" else _llama_family(settings, kind)
    config = dataclasses.replace(
        config,
        eos=_eos([settings.get("eos_token_id"), generation.get("eos_token_id")], config.vocab_size),
        tied_head=settings.flag("tie_word_embeddings", kind == "gpt2"),
    )
    report_the_rest(settings, config, _FAMILIES[kind].classes)
    return config


def _gpt2(settings: Settings) -> TransformerConfig:
    def size(*synonyms: str, default: int | None = None) -> int:
        _, key = first_stated(*((settings, key) for key in synonyms))
        return settings.size(key, default)

    # The tensors' shapes confirm each size but the heads', where transformers' choice must hold.
    width = size("n_embd", "hidden_size")
    return TransformerConfig(
        vocab_size=settings.size("vocab_size"),
        context_length=size(
            "n_positions", "max_position_embeddings", default=_FAMILIES["gpt2"].positions
        ),
        width=width,
        num_layers=size("n_layer", "num_hidden_layers"),
        num_heads=size("num_attention_heads", "n_head"),
        mlp_width=settings.size("n_inner", 4 * width),
        norm="layer",
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        activation=_ACTIVATIONS[settings.choice("activation_function", _ACTIVATIONS, "gelu_new")],
        gated_mlp=False,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        rope_theta=None,
    )


def _llama_family(settings: Settings, kind: str) -> TransformerConfig:
    family = _FAMILIES[kind]
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    # The family's own defaults stand in for an absent key, and these for a null.
    kv_heads, head_dim = heads, width // heads
    if "num_key_value_heads" not in settings.stated and family.num_kv_heads:
        kv_heads = min(heads, family.num_kv_heads)
    if "head_dim" not in settings.stated and family.head_dim:
        head_dim = family.head_dim
    layers = settings.size("num_hidden_layers", largest=MAX_LAYERS)
    attention_bias = kind in ("llama", "qwen3") and settings.flag("attention_bias")
    # Built before the rotary tables, so that their sizes have been checked.
    unscaled = TransformerConfig(
        vocab_size=settings.size("vocab_size"),
        context_length=settings.size("max_position_embeddings", family.positions),
        width=width,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=settings.size("num_key_value_heads", kv_heads),
        head_dim=settings.size("head_dim", head_dim),
        mlp_width=settings.size("intermediate_size"),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[settings.choice("hidden_act", _ACTIVATIONS, "silu")],
        qkv_bias=kind == "qwen2" or attention_bias,
        attention_output_bias=attention_bias,
        mlp_bias=kind == "llama" and settings.flag("mlp_bias"),
        qk_norm=kind == "qwen3",
        window=None if kind == "llama" else _window(settings, family, layers),
    )
    rope = read_rope(settings, unscaled.head_dim, unscaled.context_length)
    return dataclasses.replace(unscaled, **rope._asdict())


def _window(
    settings: Settings, family: _Family, layers: int
) -> int | tuple[int | None, ...] | None:
    is_on = family is _MISTRAL or settings.flag("use_sliding_window")
    stated = settings.get("sliding_window", 4096)
    size = settings.size("sliding_window", 4096) if stated is not None and is_on else None
    first = 0 if family is _MISTRAL else settings.get("max_window_layers", 28)
    kinds = settings.get("layer_types")
    if kinds is None:
        if size is None or family is _MISTRAL:
            return size
        first = static_int("max_window_layers", first, 0)
        return tuple(None if layer < first else size for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise settings.refusal("layer_types", f"a list of one entry for each of {layers} layers")
    if any(kind not in (_FULL, "attention", _SLIDING) for kind in kinds):
        raise settings.refusal("layer_types", f"among {_FULL}, {_SLIDING}")
    if size is None and _SLIDING in kinds:
        reason = "sliding_window is null" if is_on else "use_sliding_window is false"
        raise settings.refusal("layer_types", f"all {_FULL}, as {reason}")
    return None if size is None else tuple(size if kind == _SLIDING else None for kind in kinds)


def _eos(statements: list[JsonValue], vocab_size: int) -> list[int]:
    """The ids that any file states, less those that the model could never emit."""
    ids = []
    for stated in statements:
        if stated is not None:
            ids += stated if isinstance(stated, list) else [stated]
    return [token for token in ids if 0 <= static_int("eos_token_id", token, -1) < vocab_size]
