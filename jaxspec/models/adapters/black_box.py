"""The base of the wrappers, which see only the logits of a user's function and not its layers."""

import abc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import as_logits, static_int
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.jax_utils.static_function import StaticFunction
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
        self._check_function("fn", fn)
        for path, leaf in jax.tree.leaves_with_path(weights):
            if callable(leaf) or isinstance(leaf, str):
                raise TypeError(
                    f"weights must hold only arrays; got a {type(leaf).__name__} at "
                    f"weights{jax.tree_util.keystr(path)}. For an Equinox module, pass the arrays "
                    "from eqx.partition(module, eqx.is_array), and eqx.combine them in fn"
                )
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
        """One-hot vectors, since the wrapper cannot see the function's own embedding."""
        return jax.nn.one_hot(tokens, self.vocab_size, dtype=jnp.float32)

    def head(self, hidden: Float[Array, "... V"]) -> Float[Array, "... V"]:
        """The identity: this model's hidden states are its logits."""
        return hidden

    @abc.abstractmethod
    def _full_pass(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]: ...

    def _check_function(self, name: str, function: Callable[..., object]) -> None:
        """Checks a constructor's argument, and warns if `jit` keeps compiling it again."""
        if not callable(function):
            raise TypeError(f"{name} must be a function; got {type(function).__name__}")
        if reason := StaticFunction(function).reason_to_recompile():
            is_in_super_call = name == "fn" and type(self).__init__ is not BlackBox.__init__
            warnings.warn(
                f"{type(self).__name__}'s {name} recompiles on every call, because {reason}. "
                f"Define {name} once, and pass the arrays that change as weights=",
                stacklevel=4 if is_in_super_call else 3,
            )

    def _call(self, *arguments: PyTree) -> PyTree:
        return self.fn(*arguments) if self.weights is None else self.fn(self.weights, *arguments)

    def _checked_logits(self, logits: PyTree, tokens: Array) -> Array:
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
