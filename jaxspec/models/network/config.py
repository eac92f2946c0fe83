"""The shape and the architectural choices of a `Transformer`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxspec.core.checks import positive, static_int
from jaxspec.core.types import FloatLike, IntLike, TokenIds
from jaxspec.models.network.eos import as_eos
from jaxspec.models.network.window import WindowSizes, as_windows
from jaxspec.ops.parts import ACTIVATIONS

MAX_CONTEXT = 2**31 - 1
"""Positions are int32."""
MAX_LAYERS = 2**16
MAX_WIDTH = 2**24
# Far above any real model's, and low enough that a damaged config costs no time or memory.
_LARGEST = {
    "vocab_size": 2**31 - 1,
    "context_length": MAX_CONTEXT,
    "width": MAX_WIDTH,
    "num_layers": MAX_LAYERS,
    "num_heads": 2**16,
    "mlp_width": MAX_WIDTH,
}
_LARGEST_HEAD = 2**16
_FLAGS = (
    "tied_head",
    "gated_mlp",
    "qkv_bias",
    "attention_output_bias",
    "mlp_bias",
    "qk_norm",
    "fixed_context",
)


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
        fixed_context: Whether this is the model's function only within `context_length`, so that
            neither a window nor `load_model` lifts the limit.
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
        ) -> None: ...

    def __post_init__(self) -> None:
        fields = vars(self)
        for name, largest in _LARGEST.items():
            fields[name] = _size(name, fields[name], largest)
        defaults = {"num_kv_heads": self.num_heads, "head_dim": self.width // self.num_heads}
        for name, default in defaults.items():
            size = default if fields[name] is None else fields[name]
            fields[name] = _size(name, size, _LARGEST_HEAD)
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
        windows = as_windows(self.window, self.sinks, self.num_layers)
        sizes = tuple(window and window.size for window in windows)
        fields["window"] = sizes if isinstance(self.window, Sequence) else sizes[0]
        fields["sinks"] = int(self.sinks)
        self._check_positions()

    @property
    def context_can_grow(self) -> bool:
        """Whether positions past `context_length` have an encoding."""
        return self.rope_theta is not None and not self.fixed_context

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


def _size(name: str, value: IntLike, largest: int) -> int:
    size = static_int(name, value, 1)
    if size > largest:
        raise ValueError(f"{name} must be at most {largest}; got {size}")
    return size
