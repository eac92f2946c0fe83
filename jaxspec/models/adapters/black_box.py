"""What the wrappers share. They see only the logits of a user's function, and not its layers."""

import abc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import as_logits, static_int
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.jax_utils.static_function import StaticFunction
from jaxspec.core.model import Block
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


@pytree
@dataclass(frozen=True)
class PathNodes:
    """Uncommitted nodes, each with its number of uncommitted ancestors."""

    tokens: Int[Array, "B N"]
    depths: Int[Array, "B N"]


def run_as_paths(
    run: Callable[[Array], PyTree],
    lengths: Int[Array, " B"],
    block: Block,
    pending: PathNodes | None,
) -> tuple[PyTree, PathNodes]:
    """The result of `run` at each node of `block`, and the nodes to keep as pending.

    Args:
        run: A causal function from the tokens `[B, P + N]` that follow each row's committed ones,
            to a pytree of `[B, P + N, ...]`. A chain costs one call.
        lengths: How many tokens each row has committed.
        block: The nodes to run.
        pending: The nodes of earlier blocks.
    """
    depths = (block.positions - lengths[:, None]).astype(jnp.int32)
    own = nodes = PathNodes(block.tokens.astype(jnp.int32), depths)
    if pending is not None:
        nodes = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), pending, own)
    rows, width = jnp.arange(len(lengths)), nodes.tokens.shape[1]

    def run_deepest(waiting: Bool[Array, "B N"]) -> tuple[PyTree, Array]:
        deepest = jnp.argmax(jnp.where(waiting, depths, jnp.iinfo(jnp.int32).min), axis=1)
        slots = jnp.where(block.mask[rows, deepest], nodes.depths, width)
        path = jnp.zeros_like(nodes.tokens).at[rows[:, None], slots].set(nodes.tokens, mode="drop")
        # One run serves the deepest node, and every node whose tokens are a prefix of its path.
        agrees = gather(path, nodes.depths) == nodes.tokens
        served = jnp.all(agrees[:, None] | ~block.mask, axis=-1).at[rows, deepest].set(True)
        return gather(run(path), depths), waiting & served

    def serve(state: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        results, waiting = state
        found, served = run_deepest(waiting)

        def keep(new: Array, old: Array) -> Array:
            return jnp.where(served.reshape(served.shape + (1,) * (new.ndim - 2)), new, old)

        return jax.tree.map(keep, found, results), waiting & ~served

    waiting = jnp.ones(depths.shape, bool)
    if depths.shape[1] == 1:
        return run_deepest(waiting)[0], own
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_deepest, waiting)[0])
    start = vary((blank, waiting), varying_axes((nodes, block)))
    return jax.lax.while_loop(lambda state: state[1].any(), serve, start)[0], own
