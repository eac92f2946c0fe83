"""What models made of a user's function have in common: only their logits are in sight."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.models.eos import as_eos


@dataclass(frozen=True)
class BlackBox:
    """The fields, checks and methods that `FunctionModel` and `CursorModel` share."""

    fn: Any = field(metadata={"static": True})
    vocab_size: Any = field(metadata={"static": True})
    weights: Any = None
    eos: Any = field(default=(), kw_only=True, metadata={"static": True})
    context_length: Any = field(default=None, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function; got {type(self.fn).__name__}")
        vars(self)["vocab_size"] = static_int("vocab_size", self.vocab_size, 1)
        vars(self)["eos"] = as_eos(self.eos, self.vocab_size)
        if self.context_length is not None:
            vars(self)["context_length"] = static_int("context_length", self.context_length, 1)

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... E"]:
        """One-hot vectors, since the function's own embedding is out of sight."""
        return jax.nn.one_hot(tokens, self.vocab_size)

    def head(self, hidden: Float[Array, "... V"]) -> Float[Array, "... V"]:
        """The identity: this model's hidden states are its logits."""
        return hidden

    def _call(self, *arguments: Any) -> Any:
        return self.fn(*arguments) if self.weights is None else self.fn(self.weights, *arguments)

    def _checked(self, logits: Any, tokens: Array) -> Array:
        shape = getattr(logits, "shape", ())
        if len(shape) != 3 or shape[:2] != tokens.shape or shape[2] < self.vocab_size:
            raise ValueError(
                f"fn must return logits [B, T, V] with V >= vocab_size ({self.vocab_size}); "
                f"for tokens {tokens.shape} it gave {shape or type(logits).__name__}"
            )
        if not jnp.issubdtype(logits.dtype, jnp.floating):
            raise TypeError(f"fn must return floating-point logits; got {logits.dtype}")
        return jnp.asarray(logits)

    def _refuse_layers(self, layers: tuple[int, ...]) -> None:
        if layers:
            raise ValueError(
                f"layers must be empty, as a {type(self).__name__} shows none; got {layers}"
            )
