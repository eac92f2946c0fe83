"""What models made of a user's function have in common: only their logits are in sight."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import as_logits, static_int
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.prompts import as_token_rows
from jaxspec.core.stop import as_eos
from jaxspec.core.types import IntArrayLike, IntLike, PyTree, TokenIds


@dataclass(frozen=True, init=False)
class BlackBox(abc.ABC):
    """The fields, checks and methods that the wrappers share."""

    fn: Callable[..., PyTree] = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})
    weights: PyTree
    eos: tuple[int, ...] = field(metadata={"static": True})
    context_length: int | None = field(metadata={"static": True})

    def __init__(
        self,
        fn: Callable[..., object],
        vocab_size: IntLike,
        weights: PyTree = None,
        *,
        eos: IntLike | TokenIds | None = (),
        context_length: IntLike | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function; got {type(fn).__name__}")
        size = static_int("vocab_size", vocab_size, 1)
        if context_length is not None:
            context_length = static_int("context_length", context_length, 1)
        vars(self).update(
            fn=fn,
            vocab_size=size,
            weights=weights,
            eos=as_eos(eos, size),
            context_length=context_length,
        )

    @standard_promotion
    def __call__(self, tokens: IntArrayLike) -> Float[Array, "B T V"]:
        """The logits after every token of `[B, T]`, in one pass. Differentiable."""
        tokens = as_token_rows(tokens, self.vocab_size, self.context_length)
        return self._full_pass(tokens)[..., : self.vocab_size]

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... E"]:
        """One-hot vectors, since the function's own embedding is out of sight."""
        return jax.nn.one_hot(tokens, self.vocab_size, dtype=jnp.float32)

    def head(self, hidden: Float[Array, "... V"]) -> Float[Array, "... V"]:
        """The identity: this model's hidden states are its logits."""
        return hidden

    @abc.abstractmethod
    def _full_pass(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]: ...

    def _call(self, *arguments: PyTree) -> PyTree:
        return self.fn(*arguments) if self.weights is None else self.fn(self.weights, *arguments)

    def _checked(self, logits: PyTree, tokens: Array) -> Array:
        shape = getattr(logits, "shape", ())
        if not shape or shape[:-1] != tokens.shape or shape[-1] < self.vocab_size:
            axes = "[B, T, V]" if tokens.ndim else "[V]"
            raise ValueError(
                f"fn must return logits {axes} with V >= vocab_size ({self.vocab_size}); "
                f"for tokens {tokens.shape} it gave {shape or type(logits).__name__}"
            )
        if not jnp.issubdtype(logits.dtype, jnp.floating):
            raise TypeError(f"fn must return floating-point logits; got {logits.dtype}")
        return as_logits("fn's logits", logits)

    def _refuse_layers(self, layers: tuple[int, ...]) -> None:
        if layers:
            raise ValueError(
                f"layers must be empty, as a {type(self).__name__} shows none; got {layers}"
            )
