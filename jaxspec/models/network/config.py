"""The shape and the architectural choices of a `Transformer`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from jaxspec.core.checks import positive
from jaxspec.core.stop import as_eos
from jaxspec.core.types import FloatLike, IntLike, TokenIds
from jaxspec.models.caches.window import Window, WindowSizes, as_windows
from jaxspec.models.network.layer_config import (
    MAX_CONTEXT,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    AttentionConfig,
    DeltaNetConfig,
    ExpertsConfig,
    bounded_size,
)
from jaxspec.ops.layers.parts import ACTIVATIONS

_LARGEST = {
    "vocab_size": 2**31 - 1,
    "context_length": MAX_CONTEXT,
    "width": MAX_WIDTH,
    "num_layers": MAX_LAYERS,
    "num_heads": MAX_HEADS,
    "mlp_width": MAX_WIDTH,
}
_CHOICES = {
    "norm": ("rms", "layer"),
    "activation": (*ACTIVATIONS,),
    "norm_place": ("before", "after", "both"),
}
_ATTENTION = ("num_kv_heads", "head_dim", "rope_theta", "rope_scaling", "rope_magnitude")


@dataclass(frozen=True)
class TransformerConfig:
    """A decoder. The defaults are those of the Llama family, with a tied head.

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
        rope_scaling: A factor for each of the `head_dim // 2` rotary frequencies, or None. A
            factor of 0 leaves its pair of entries as it is.
        rope_magnitude: Multiplies the pairs that are rotated, as in YaRN.
        window: How many tokens a query sees, itself and the sinks included: one number, or one
            for each layer. None means all.
        sinks: How many tokens from the start of the sequence stay in every window.
        fixed_context: Whether this is the model's function only within `context_length`, so that
            neither a window nor `load_model` lifts the limit.
        mixers: How each layer mixes tokens. If None, all attend as the fields above say.
        mlps: Each layer's experts, or the inner size of its MLP; `mlp_width` in all if None.
        norm_place: Whether a layer's norms come `"before"` its mixer and its MLP, `"after"` them,
            or `"both"`.
        norm_offset: Whether norms multiply by one plus their weight.
        qk_norm_across_heads: Whether `qk_norm` takes all heads as one vector.
        value_norm: Whether each head's value is normalised, without a weight.
        attention_scale: Multiplies the scores; `head_dim ** -0.5` if None.
        attention_gate: Whether a sigmoid of the layer's input multiplies what attention finds.
        sink_logits: Whether each head has a learned score that takes weight and has no value.
        embedding_scale: Multiplies the embeddings.
        logit_cap: If given, the logits are `logit_cap * tanh(logits / logit_cap)`.
        layer_input_width: The size of a second embedding, of which each layer has its own, or 0.
        layer_scale: Whether a learned number multiplies each layer's output.
        int8_cache: Whether keys and values are rounded to int8, with a scale for each token and
            head. The cache stores them so, and a pass without a cache rounds them alike.
    """

    _: KW_ONLY
    vocab_size: int
    context_length: int
    width: int
    num_layers: int
    num_heads: int
    mlp_width: int
    num_kv_heads: int = None  # pyright: ignore[reportAssignmentType] (Filled in below.)
    head_dim: int = None  # pyright: ignore[reportAssignmentType]
    eos: tuple[int, ...] = ()
    tied_head: bool = True
    norm: str = "rms"
    norm_eps: float = 1e-5
    activation: str = "silu"
    gated_mlp: bool = True
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    rope_theta: float | None = 10_000.0
    rope_scaling: tuple[float, ...] | None = None
    rope_magnitude: float = 1.0
    window: int | tuple[int | None, ...] | None = None
    sinks: int = 0
    fixed_context: bool = False
    mixers: tuple[AttentionConfig | DeltaNetConfig, ...] | None = None
    mlps: tuple[int | ExpertsConfig, ...] | None = None
    norm_place: str = "before"
    norm_offset: bool = False
    qk_norm_across_heads: bool = False
    value_norm: bool = False
    attention_scale: float | None = None
    attention_gate: bool = False
    sink_logits: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    layer_input_width: int = 0
    layer_scale: bool = False
    int8_cache: bool = False

    if TYPE_CHECKING:  # The fields have the types that are stored; these are what may be given.

        def __init__(
            self,
            *,
            vocab_size: IntLike,
            context_length: IntLike,
            width: IntLike,
            num_layers: IntLike,
            num_heads: IntLike,
            mlp_width: IntLike,
            num_kv_heads: IntLike | None = ...,
            head_dim: IntLike | None = ...,
            eos: IntLike | TokenIds | None = ...,
            tied_head: bool = ...,
            norm: str = ...,
            norm_eps: FloatLike = ...,
            activation: str = ...,
            gated_mlp: bool = ...,
            qkv_bias: bool = ...,
            attention_output_bias: bool = ...,
            mlp_bias: bool = ...,
            qk_norm: bool = ...,
            rope_theta: FloatLike | None = ...,
            rope_scaling: Sequence[FloatLike] | np.ndarray | None = ...,
            rope_magnitude: FloatLike = ...,
            window: WindowSizes = ...,
            sinks: IntLike = ...,
            fixed_context: bool = ...,
            mixers: Sequence[AttentionConfig | DeltaNetConfig] | None = ...,
            mlps: Sequence[IntLike | ExpertsConfig] | None = ...,
            norm_place: str = ...,
            norm_offset: bool = ...,
            qk_norm_across_heads: bool = ...,
            value_norm: bool = ...,
            attention_scale: FloatLike | None = ...,
            attention_gate: bool = ...,
            sink_logits: bool = ...,
            embedding_scale: FloatLike = ...,
            logit_cap: FloatLike | None = ...,
            layer_input_width: IntLike = ...,
            layer_scale: bool = ...,
            int8_cache: bool = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        fields = vars(self)
        for name, largest in _LARGEST.items():
            fields[name] = bounded_size(name, fields[name], largest)
        defaults = {"num_kv_heads": self.num_heads, "head_dim": self.width // self.num_heads}
        fields |= {name: size for name, size in defaults.items() if fields[name] is None}
        fields |= {name: getattr(self.attention, name) for name in _ATTENTION}
        for name, kind in TransformerConfig.__annotations__.items():
            if kind is bool and not isinstance(fields[name], bool):
                raise TypeError(f"{name} must be true or false; got {fields[name]!r}")
        for name, choices in _CHOICES.items():
            if fields[name] not in choices:
                raise ValueError(f"{name} must be one of {choices}; got {fields[name]!r}")
        fields["eos"] = as_eos(self.eos, self.vocab_size)
        for name in ("norm_eps", "embedding_scale"):
            fields[name] = positive(name, fields[name])
        for name in ("attention_scale", "logit_cap"):
            fields[name] = None if fields[name] is None else positive(name, fields[name])
        fields["layer_input_width"] = bounded_size(
            "layer_input_width", self.layer_input_width, MAX_WIDTH, 0
        )
        self._check_windows()
        self._check_layers()

    @property
    def context_can_grow(self) -> bool:
        """Whether positions past `context_length` have an encoding."""
        return self.rope_theta is not None and not self.fixed_context

    @property
    def attention(self) -> AttentionConfig:
        """The mixer of every layer, if `mixers` is None."""
        return AttentionConfig(**{name: getattr(self, name) for name in _ATTENTION})

    @property
    def windows(self) -> tuple[Window | None, ...]:
        """Each layer's window, which only attention has any use for."""
        return as_windows(self.window, self.sinks, self.num_layers)

    def mixer(self, layer: int) -> AttentionConfig | DeltaNetConfig:
        """How a layer mixes tokens."""
        return self.attention if self.mixers is None else self.mixers[layer]

    def mlp(self, layer: int) -> int | ExpertsConfig:
        """A layer's experts, or the inner size of its MLP."""
        return self.mlp_width if self.mlps is None else self.mlps[layer]

    def _check_windows(self) -> None:
        sizes = tuple(window and window.size for window in self.windows)
        vars(self)["window"] = sizes if isinstance(self.window, Sequence) else sizes[0]
        vars(self)["sinks"] = int(self.sinks)
        if self.sinks and self.rope_theta is None:
            raise ValueError(
                "sinks must be 0 with learned positions, which cannot be renumbered as "
                f"tokens leave the window; got {self.sinks}"
            )

    def _check_layers(self) -> None:
        fields = vars(self)
        for name in ("mixers", "mlps"):
            parts = fields[name]
            fits = parts is None or (isinstance(parts, Sequence) and len(parts) == self.num_layers)
            if not fits:
                raise ValueError(
                    f"{name} must be None, or have an entry for each of the {self.num_layers} "
                    f"layers; got {parts!r:.200}"
                )
        if self.mlps is not None:
            fields["mlps"] = tuple(
                mlp if isinstance(mlp, ExpertsConfig) else bounded_size("mlps", mlp, MAX_WIDTH)
                for mlp in self.mlps
            )
        if self.mixers is not None:
            fields["mixers"] = tuple(self.mixers)
        windows = self.windows
        for layer, mixer in enumerate(self.mixers or [self.attention]):
            if isinstance(mixer, AttentionConfig):
                self._check_attention(layer, mixer, windows)
            elif not isinstance(mixer, DeltaNetConfig):
                raise TypeError(
                    f"mixers must each be an AttentionConfig or a DeltaNetConfig; got {mixer!r:.80}"
                )

    def _check_attention(
        self, layer: int, mixer: AttentionConfig, windows: Sequence[Window | None]
    ) -> None:
        if self.num_heads % mixer.num_kv_heads:
            raise ValueError(
                f"num_kv_heads must divide num_heads ({self.num_heads}); got {mixer.num_kv_heads}"
            )
        if (owner := mixer.keys_from) is None:
            return
        if not (
            owner < layer
            and self.mixer(owner) == replace(mixer, keys_from=None)
            and windows[owner] == windows[layer]
        ):
            raise ValueError(
                f"keys_from of layer {layer} must be an earlier layer that has its own keys, and "
                f"the same heads, rotary encoding and window; got {owner}"
            )
