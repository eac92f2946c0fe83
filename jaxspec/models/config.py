"""The shape and the architectural choices of a `Transformer`."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax

from jaxspec.core.checks import positive, static_int
from jaxspec.models.eos import as_eos
from jaxspec.models.window import as_windows

ACTIVATIONS = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}
_SIZES = ("vocab_size", "context_length", "width", "num_layers", "num_heads", "mlp_width")
_FLAGS = ("tied_head", "gated_mlp", "qkv_bias", "attention_output_bias", "mlp_bias", "qk_norm")


@dataclass(frozen=True)
class TransformerConfig:
    """A pre-norm decoder. The defaults are those of the Llama family, with a tied head.

    Attributes:
        vocab_size: The number of ids.
        context_length: The longest sequence that the model was made for.
        width: The size of the hidden states.
        num_layers: The number of layers.
        num_heads: The number of query heads.
        mlp_width: The size of the MLP's inner layer.
        num_kv_heads: A divisor of `num_heads`; `num_heads` if None.
        head_dim: `width // num_heads` if None.
        eos: The id or ids that end a sequence.
        tied_head: Whether the embedding is the output head too.
        norm: `"rms"`, or `"layer"`, which has a bias.
        norm_eps: Added to the variance.
        activation: `"silu"`, `"relu"`, `"gelu"` or `"gelu_tanh"`.
        gated_mlp: Whether the activation gates a second projection, as in SwiGLU.
        qkv_bias: Whether queries, keys and values have biases.
        attention_output_bias: Whether attention's output has one.
        mlp_bias: Whether the MLP has them.
        qk_norm: Whether each head's query and key are normalised.
        rope_theta: The base of the rotary encoding, or None for learned positions.
        rope_scaling: A factor for each of the `head_dim // 2` rotary frequencies, or None.
        rope_magnitude: Multiplies rotated queries and keys, as in YaRN.
        window: How many tokens a query sees, itself and the sinks included: one number, or one
            for each layer. None means all.
        sinks: How many tokens from the start of the sequence stay in every window.
    """

    _: KW_ONLY
    vocab_size: Any
    context_length: Any
    width: Any
    num_layers: Any
    num_heads: Any
    mlp_width: Any
    num_kv_heads: Any = None
    head_dim: Any = None
    eos: Any = ()
    tied_head: Any = True
    norm: Any = "rms"
    norm_eps: Any = 1e-5
    activation: Any = "silu"
    gated_mlp: Any = True
    qkv_bias: Any = False
    attention_output_bias: Any = False
    mlp_bias: Any = False
    qk_norm: Any = False
    rope_theta: Any = 10_000.0
    rope_scaling: Any = None
    rope_magnitude: Any = 1.0
    window: Any = None
    sinks: Any = 0

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in _SIZES:
            fields[name] = static_int(name, fields[name], 1)
        defaults = {"num_kv_heads": self.num_heads, "head_dim": self.width // self.num_heads}
        for name, default in defaults.items():
            fields[name] = static_int(name, default if fields[name] is None else fields[name], 1)
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_kv_heads must divide num_heads ({self.num_heads}); got {self.num_kv_heads}"
            )
        for name in _FLAGS:
            if not isinstance(fields[name], bool):
                raise TypeError(f"{name} must be true or false; got {fields[name]!r}")
        for name, choices in {"norm": ("rms", "layer"), "activation": (*ACTIVATIONS,)}.items():
            if fields[name] not in choices:
                raise ValueError(f"{name} must be one of {choices}; got {fields[name]!r}")
        fields["eos"] = as_eos(self.eos, self.vocab_size)
        fields["norm_eps"] = positive("norm_eps", self.norm_eps)
        as_windows(self.window, self.sinks, self.num_layers)
        if isinstance(self.window, list):
            fields["window"] = tuple(self.window)
        self._check_positions()

    def _check_positions(self) -> None:
        fields = vars(self)
        if self.rope_theta is None:
            if self.sinks:
                raise ValueError(
                    "sinks must be 0 with learned positions, which cannot be renumbered as "
                    f"tokens leave the window; got {self.sinks}"
                )
            return
        for name in ("rope_theta", "rope_magnitude"):
            fields[name] = positive(name, fields[name])
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even for rotary encoding; got {self.head_dim}")
        if self.rope_scaling is not None:
            fields["rope_scaling"] = tuple(positive("rope_scaling", x) for x in self.rope_scaling)
            if len(self.rope_scaling) != self.head_dim // 2:
                raise ValueError(
                    f"rope_scaling must have head_dim // 2 = {self.head_dim // 2} factors; "
                    f"got {len(self.rope_scaling)}"
                )
