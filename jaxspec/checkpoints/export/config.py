"""Writes a `TransformerConfig` as a `config.json` of transformers.

The config is stated in the words of every family at once. Each family in turn keeps the keys that
it reads, and the first to read back the same function is chosen.
"""

import math
import re
from contextlib import suppress

import numpy as np

from jaxspec.checkpoints.architectures import ARCHITECTURES
from jaxspec.checkpoints.architectures.architecture import Architecture
from jaxspec.checkpoints.architectures.common import FULL, LINEAR, SLIDING
from jaxspec.checkpoints.hf_config import from_transformers
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.core.types import JsonObject
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig, ExpertsConfig
from jaxspec.models.network.rotary import frequencies

_NOT_IN_LOGITS = ("context_length", "fixed_context", "eos", "tied_head")
_BY_LAYER = ("mixers", "mlps", "mlp_width", "window", "sinks", "attention_scale")
# transformers refuses these unless the number of heads divides the width.
_EVEN_HEADS = ("llama", "gemma3_text")


def to_transformers(config: TransformerConfig) -> JsonObject:
    """The `config.json` of the plainest family that computes what `config` does."""
    misses: dict[str, list[str]] = {}
    for kind in ARCHITECTURES:
        if kind in _EVEN_HEADS and config.width % config.num_heads:
            continue
        with suppress(ValueError):  # This family lacks a size that it needs, or refuses one.
            stated = _stated_as(kind, config)
            read = from_transformers(ConfigReader(stated, []), {}, config.context_length)
            misses[kind] = differences(config, read.config)
            if not misses[kind]:
                return stated
    message = "model must be of a family that transformers has"
    if misses:
        nearest = min(misses, key=lambda kind: len(misses[kind]))
        message += f"; in the nearest, {nearest}, {misses[nearest][0]}"
    raise ValueError(f"{message}. save_model stores any Transformer")


def differences(ours: TransformerConfig, theirs: TransformerConfig) -> list[str]:
    """Describes each setting by which the two would give other logits from the same weights."""
    left, right = _function(ours), _function(theirs)
    return [
        f"{key} is {right.get(key)!r:.60}, and the model's is {value!r:.60}"
        for key, value in left.items()
        if not _is_close(value, right.get(key))
    ]


def _function(config: TransformerConfig) -> dict[str, object]:
    """The settings that decide the logits, in one form however the config spells them."""
    skipped = {*_NOT_IN_LOGITS, *_BY_LAYER, *vars(config.attention)}
    settings = {key: value for key, value in vars(config).items() if key not in skipped}
    settings["the use of learned positions"] = config.rope_theta is None
    for index, window in enumerate(config.windows):
        mixer = config.mixer(index)
        layer = {"mixer": type(mixer).__name__, "MLP": config.mlp(index), **vars(mixer)}
        if isinstance(mixer, AttentionConfig):
            layer["window"] = window
            layer["attention_scale"] = config.attention_scale or mixer.head_dim**-0.5
            layer["rope_scaling"] = mixer.rope_scaling or (1.0,) * (mixer.head_dim // 2)
        settings |= {f"{key} of layer {index}": value for key, value in layer.items()}
    return settings


def _is_close(left: object, right: object) -> bool:
    if type(left) is tuple and type(right) is tuple:
        return len(left) == len(right) and all(map(_is_close, left, right))
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=1e-12)
    return left == right


def _stated_as(kind: str, config: TransformerConfig) -> JsonObject:
    architecture = ARCHITECTURES[kind]
    offered = _layer_keys(config) | _mixer_keys(config) | _mlp_keys(config)
    if kind == "mistral":  # With this key, transformers calls it ministral.
        del offered["layer_types"]
    settings = ConfigReader(offered, [])
    settings.defaults = architecture.defaults
    architecture.read(settings)
    family = re.split(r"\W", architecture.classes)[0]
    return {
        "model_type": kind,
        "architectures": [family + architecture.head_class],
        **{key: value for key, value in offered.items() if key not in settings.unread},
        **_rope_keys(config, architecture),
        "tie_word_embeddings": config.tied_head,
        "eos_token_id": list(config.eos) or None,
        "bos_token_id": None,  # Each family has defaults, which are its own tokenizer's.
        "pad_token_id": None,
    }


def _layer_keys(config: TransformerConfig) -> JsonObject:
    activation = {"gelu_tanh": "gelu_pytorch_tanh"}.get(config.activation, config.activation)
    synonyms = {
        "vocab_size vocab_size_per_layer_input": config.vocab_size,
        "max_position_embeddings original_max_position_embeddings n_positions": (
            config.context_length
        ),
        "hidden_size n_embd": config.width,
        "num_hidden_layers n_layer": config.num_layers,
        "num_attention_heads n_head": config.num_heads,
        "rms_norm_eps layer_norm_epsilon": config.norm_eps,
        "hidden_act hidden_activation activation_function": activation,
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "hidden_size_per_layer_input": config.layer_input_width,
    }
    stated = {key: value for keys, value in synonyms.items() for key in keys.split()}
    return stated | ({"final_logit_softcapping": config.logit_cap} if config.logit_cap else {})


def _attention(config: TransformerConfig) -> dict[int, AttentionConfig]:
    """The mixers of the layers that attend, by layer."""
    mixers = enumerate(map(config.mixer, range(config.num_layers)))
    return {layer: mixer for layer, mixer in mixers if isinstance(mixer, AttentionConfig)}


def heads_by_layer(config: TransformerConfig, usual: AttentionConfig) -> JsonObject:
    """Gemma 4's `per_layer_config`: the heads of each layer whose heads are not the `usual`."""
    heads = {str(layer): _heads(mixer) for layer, mixer in _attention(config).items()}
    return {layer: own for layer, own in heads.items() if own != _heads(usual)}


def _heads(mixer: AttentionConfig) -> JsonObject:
    return {"head_dim": mixer.head_dim, "num_key_value_heads": mixer.num_kv_heads}


def _mixer_keys(config: TransformerConfig) -> JsonObject:
    attention, windows, layers = _attention(config), config.windows, range(config.num_layers)
    usual = next(iter(attention.values()), config.attention)
    window = next((each.size for each in windows if each), None)
    stated = _heads(usual) | {
        "layer_types": [
            (SLIDING if windows[layer] else FULL) if layer in attention else LINEAR
            for layer in layers
        ],
        "sliding_window": window,
        "use_sliding_window": window is not None,
        "no_rope_layers": [int(mixer.rope_theta is not None) for mixer in attention.values()],
        "query_pre_attn_scalar": round((config.attention_scale or usual.head_dim**-0.5) ** -2),
        "num_kv_shared_layers": sum(mixer.keys_from is not None for mixer in attention.values()),
        "per_layer_config": heads_by_layer(config, usual),
    }
    for mixer in config.mixers or ():
        if isinstance(mixer, DeltaNetConfig):
            stated |= {
                "linear_num_key_heads": mixer.num_key_heads,
                "linear_num_value_heads": mixer.num_value_heads,
                "linear_key_head_dim": mixer.key_dim,
                "linear_value_head_dim": mixer.value_dim,
                "linear_conv_kernel_dim": mixer.conv_size,
            }
    return stated


def _mlp_keys(config: TransformerConfig) -> JsonObject:
    mlps = list(map(config.mlp, range(config.num_layers)))
    experts = [mlp for mlp in mlps if isinstance(mlp, ExpertsConfig)]
    dense = {layer: mlp for layer, mlp in enumerate(mlps) if isinstance(mlp, int)}
    widths = [*dense.values()] or [each.shared_width or each.width for each in experts]
    stated = {
        "intermediate_size": widths[0],
        "n_inner": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
    }
    if not experts:
        return stated
    first = experts[0]
    return stated | {
        "enable_moe_block": True,
        "mlp_only_layers": [*dense],
        **dict.fromkeys(("num_experts", "num_local_experts"), first.num_experts),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), first.num_chosen),
        "moe_intermediate_size": first.width,
        "shared_expert_intermediate_size": first.shared_width,
        "norm_topk_prob": first.renormalise,
        **({"swiglu_limit": first.clamp, "swiglu_alpha": first.sharpness} if first.clamp else {}),
    }


def _rope_keys(config: TransformerConfig, architecture: Architecture) -> JsonObject:
    if config.rope_theta is None:
        return {}
    windows, ropes = config.windows, {}
    for layer, mixer in _attention(config).items():
        kind = SLIDING if windows[layer] and architecture.local_theta else FULL
        if mixer.rope_theta is not None and kind not in ropes:
            ropes[kind] = _rope(mixer, architecture.partial_rotary, config.context_length)
    usual = _rope(config.attention, architecture.partial_rotary, config.context_length)
    if architecture.local_theta:
        return {"rope_parameters": dict.fromkeys((FULL, SLIDING), usual) | ropes}
    return {"rope_parameters": ropes.get(FULL, usual)}


def _rope(mixer: AttentionConfig, may_be_partial: bool, context_length: int) -> JsonObject:
    """One layer's encoding. Long-rope has a factor for each frequency, so it states any scaling."""
    theta, size = mixer.rope_theta, mixer.head_dim
    assert theta is not None
    factors = np.array([x for x in mixer.rope_scaling or [1.0] * (size // 2) if x])
    pairs = len(factors)
    stated: JsonObject = {"rope_theta": theta}
    if may_be_partial or 2 * pairs < size:
        stated["partial_rotary_factor"] = 2 * pairs / size
    if may_be_partial:
        factors *= frequencies(theta, size)[:pairs] / frequencies(theta, 2 * pairs)[:pairs]
    slowing = (1 / factors).tolist()
    if mixer.rope_magnitude == 1 and np.allclose(factors, factors[:1], rtol=1e-12, atol=0):
        is_scaled = not np.allclose(factors, 1, rtol=1e-12, atol=0)
        if 2 * pairs < size and not may_be_partial:
            stated["rope_type"] = "proportional"
        else:
            stated["rope_type"] = "linear" if is_scaled else "default"
        return stated | ({"factor": slowing[0]} if is_scaled else {})
    return stated | {
        "rope_type": "longrope",
        "short_factor": slowing,
        "long_factor": slowing,
        "factor": 1.0,
        # transformers reads the first, and vLLM the others.
        **dict.fromkeys(("attention_factor", "short_mscale", "long_mscale"), mixer.rope_magnitude),
        "original_max_position_embeddings": context_length,
    }
