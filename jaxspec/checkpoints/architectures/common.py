"""Reads the keys that many architectures share."""

from collections.abc import Callable, Sequence

from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import MAX_LAYERS

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu", "gelu_python"), "gelu")
_ACTIVATIONS |= dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"
)


def decoder(settings: ConfigReader, **fields: JsonValue) -> TransformerConfig:
    """A config from the keys that Llama has, with `fields` added or in their place."""
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if "activation" not in fields:
        fields["activation"] = activation(settings, "hidden_act", "silu")
    return TransformerConfig(
        vocab_size=settings.size("vocab_size"),
        context_length=settings.size("max_position_embeddings"),
        width=width,
        num_layers=depth(settings),
        num_heads=heads,
        num_kv_heads=kv_heads if "num_key_value_heads" in settings.stated else min(heads, kv_heads),
        head_dim=settings.size("head_dim", width // heads),
        mlp_width=fields.pop("mlp_width", None) or settings.size("intermediate_size"),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        **fields,
    )


def depth(settings: ConfigReader) -> int:
    return settings.size("num_hidden_layers", largest=MAX_LAYERS)


def activation(settings: ConfigReader, key: str, default: str) -> str:
    return _ACTIVATIONS[settings.choice(key, _ACTIVATIONS, default)]


def attention_bias(settings: ConfigReader) -> JsonObject:
    """The fields for a bias on all four of attention's projections, or on none."""
    return dict.fromkeys(("qkv_bias", "attention_output_bias"), settings.flag("attention_bias"))


def all_but_every(period: int) -> Callable[[int], bool]:
    """Whether a layer is not the last of its run of `period`."""
    return lambda layer: (layer + 1) % period != 0


def layers_of_type(settings: ConfigReader, kind: str, usual: Callable[[int], bool]) -> list[bool]:
    """Which layers are of `kind` and not full attention: by `layer_types`, or else the `usual`."""
    kinds, layers = settings.get("layer_types"), depth(settings)
    if kinds is None:
        return [usual(layer) for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise settings.refusal("layer_types", f"a list of one entry for each of {layers} layers")
    if any(each not in (FULL, "attention", kind) for each in kinds):
        raise settings.refusal("layer_types", f"among {FULL}, {kind}")
    return [each == kind for each in kinds]


def window_size(settings: ConfigReader, is_on: bool = True) -> int | None:
    """`sliding_window`, unless it is null or switched off."""
    stated = settings.get("sliding_window")
    return settings.size("sliding_window") if is_on and stated is not None else None


def windows(
    settings: ConfigReader, usual: Callable[[int], bool], is_on: bool = True
) -> Sequence[int | None] | None:
    """Each layer's window. The `usual` layers have one unless `layer_types` says otherwise."""
    size = window_size(settings, is_on)
    sliding = layers_of_type(settings, SLIDING, lambda layer: bool(size) and usual(layer))
    if size is None and any(sliding):
        reason = "sliding_window is null" if is_on else "use_sliding_window is false"
        raise settings.refusal("layer_types", f"all {FULL}, as {reason}")
    return None if size is None else [size if slides else None for slides in sliding]
