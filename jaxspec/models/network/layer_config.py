"""What one layer of a `Transformer` may choose: its mixer, and experts in place of an MLP."""

from dataclasses import dataclass

from jaxspec.core.checks import flag, positive, static_int
from jaxspec.core.types import IntLike

# The largest sizes that a config may state. They are far above any real model's, and low enough
# that a damaged config costs no time or memory.
MAX_CONTEXT = 2**31 - 1
"""Positions are int32."""
MAX_LAYERS = 2**16
MAX_WIDTH = 2**24
MAX_HEADS = 2**16
"""Bounds the number of heads or experts, and the size of a head."""


def bounded_size(name: str, value: IntLike, largest: int, smallest: int = 1) -> int:
    """`value` as a Python integer."""
    size = static_int(name, value, smallest)
    if size > largest:
        raise ValueError(f"{name} must be at most {largest}; got {size}")
    return size


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """A layer that mixes tokens by attention. The fields are those of `TransformerConfig`.

    Attributes:
        num_kv_heads: A divisor of the model's `num_heads`.
        head_dim: The size of a head.
        rope_theta: The base of the rotary encoding, or None if this layer has none.
        rope_scaling: A factor for each rotary frequency, or None. 0 leaves that pair as it is.
        rope_magnitude: Multiplies the pairs that are rotated.
        keys_from: An earlier layer, whose keys and values this one attends to in place of its own.
    """

    num_kv_heads: int
    head_dim: int
    rope_theta: float | None = 10_000.0
    rope_scaling: tuple[float, ...] | None = None
    rope_magnitude: float = 1.0
    keys_from: int | None = None

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("num_kv_heads", "head_dim"):
            fields[name] = bounded_size(name, fields[name], MAX_HEADS)
        if self.keys_from is not None:
            fields["keys_from"] = static_int("keys_from", self.keys_from, 0)
        if self.rope_theta is None:
            return
        for name in ("rope_theta", "rope_magnitude"):
            fields[name] = positive(name, fields[name])
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even for rotary encoding; got {self.head_dim}")
        if self.rope_scaling is not None:
            factors = [0.0 if x == 0 else positive("rope_scaling", x) for x in self.rope_scaling]
            fields["rope_scaling"] = tuple(factors)
            if len(factors) != self.head_dim // 2:
                raise ValueError(
                    f"rope_scaling must have head_dim // 2 = {self.head_dim // 2} factors; "
                    f"got {len(factors)}"
                )


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """A layer that mixes tokens through a state of fixed size: Gated DeltaNet.

    Attributes:
        num_key_heads: The number of heads of queries and of keys.
        num_value_heads: A multiple of that. Each has a state `[key_dim, value_dim]`.
        key_dim: The size of a query's or a key's head.
        value_dim: The size of a value's head.
        conv_size: How many tokens the convolution before the state sees.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            vars(self)[name] = bounded_size(name, value, MAX_HEADS)
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"num_key_heads must divide num_value_heads ({self.num_value_heads}); "
                f"got {self.num_key_heads}"
            )

    @property
    def group_size(self) -> int:
        """How many value heads share a key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def channels(self) -> int:
        """How many channels are convolved for a key head: its query, its key and its values."""
        return 2 * self.key_dim + self.group_size * self.value_dim


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """Gated MLPs, of which a router chooses a few for each token.

    Attributes:
        num_experts: How many there are.
        num_chosen: How many run for a token.
        width: The size of each one's inner layer.
        renormalise: Whether the shares of the chosen ones are scaled to sum to 1.
        shared_width: The inner size of an MLP that runs for every token, or 0 for none.
        normed_branches: Whether the router, the experts and the shared MLP have norms of their
            own, as in Gemma 4. If not, a learned gate scales the shared MLP.
        clamp: If given, the experts compute `g * sigmoid(sharpness * g) * (v + 1)`, with gates
            `g` at most this and values `v` within it, as in gpt-oss.
        sharpness: See `clamp`.
    """

    num_experts: int
    num_chosen: int
    width: int
    renormalise: bool = True
    shared_width: int = 0
    normed_branches: bool = False
    clamp: float | None = None
    sharpness: float = 1.702

    def __post_init__(self) -> None:
        count = bounded_size("num_experts", self.num_experts, MAX_HEADS)
        normed = flag("normed_branches", self.normed_branches)
        vars(self).update(
            num_experts=count,
            num_chosen=bounded_size("num_chosen", self.num_chosen, count),
            width=bounded_size("width", self.width, MAX_WIDTH),
            renormalise=flag("renormalise", self.renormalise),
            shared_width=bounded_size("shared_width", self.shared_width, MAX_WIDTH, int(normed)),
            normed_branches=normed,
            clamp=None if self.clamp is None else positive("clamp", self.clamp),
            sharpness=positive("sharpness", self.sharpness),
        )
