"""Any causal function from tokens to logits, as a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import static_int
from jaxspec.core.model import Block, ModelOutput
from jaxspec.core.pytree import pytree
from jaxspec.models.eos import as_eos


@pytree
@dataclass(frozen=True)
class _History:
    tokens: Int[Array, "B C"]
    lengths: Int[Array, " B"]


@pytree
@dataclass(frozen=True)
class _Nodes:
    tokens: Int[Array, "B N"]
    positions: Int[Array, "B N"]


@pytree
@dataclass(frozen=True)
class FunctionModel:
    """A model without a cache: every step runs `fn` over the whole sequence again.

    A chain of drafts costs one call of `fn`, and a tree one call for each of its paths.

    Attributes:
        fn: A causal `fn(tokens [B, T]) -> logits [B, T, V]`. Rows are padded on the right with
            valid ids. Columns past `vocab_size` are ignored.
        vocab_size: The number of real ids.
        weights: If given, a pytree that is traced and passed as `fn(weights, tokens)`.
        eos: The id or ids that end a sequence.
        context_length: The largest `T` that `fn` takes, or None for any.
    """

    fn: Any = field(metadata={"static": True})
    vocab_size: Any = field(metadata={"static": True})
    weights: Any = None
    eos: Any = field(default=(), kw_only=True, metadata={"static": True})
    context_length: Any = field(default=None, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.fn, Callable):
            raise TypeError(f"fn must be a function of tokens; got {type(self.fn).__name__}")
        vars(self)["vocab_size"] = static_int("vocab_size", self.vocab_size, 1)
        vars(self)["eos"] = as_eos(self.eos, self.vocab_size)
        if self.context_length is not None:
            vars(self)["context_length"] = static_int("context_length", self.context_length, 1)

    def init_cache(self, batch_size: int, capacity: int) -> _History:
        """An empty history: the tokens themselves are all that this model keeps."""
        width = min(capacity, self.context_length or capacity)
        return _History(jnp.zeros((batch_size, width), jnp.int32), jnp.zeros(batch_size, jnp.int32))

    def forward(
        self, cache: _History, block: Block, pending: Any = None, *, layers: tuple[int, ...] = ()
    ) -> ModelOutput:
        """Runs one path of each row at a time, until every node has its logits."""
        if layers:
            raise ValueError(f"layers must be empty, as a FunctionModel has none; got {layers}")
        own = _Nodes(block.tokens.astype(jnp.int32), block.positions.astype(jnp.int32))
        nodes = own
        if pending is not None:
            nodes = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), pending, own)
        rows = jnp.arange(len(cache.lengths))
        width = cache.tokens.shape[1]

        def run_path(waiting: Bool[Array, "B N"]) -> tuple[Array, Array]:
            deepest = jnp.argmax(jnp.where(waiting, own.positions, -1), axis=1)
            slots = jnp.where(block.mask[rows, deepest], nodes.positions, width)
            tokens = cache.tokens.at[rows[:, None], slots].set(nodes.tokens, mode="drop")
            # The path serves each node whose own path it spells, and always the deepest.
            agrees = tokens[rows[:, None], nodes.positions] == nodes.tokens
            served = jnp.all(agrees[:, None] | ~block.mask, axis=-1).at[rows, deepest].set(True)
            return self._logits(tokens)[rows[:, None], own.positions], waiting & served

        def serve(state: tuple[Array, Array]) -> tuple[Array, Array]:
            logits, waiting = state
            found, served = run_path(waiting)
            return jnp.where(served[..., None], found, logits), waiting & ~served

        waiting = own.positions < width
        if waiting.shape[1] == 1:
            return ModelOutput(run_path(waiting)[0], own)
        blank = jnp.zeros_like(jax.eval_shape(run_path, waiting)[0])
        logits, _ = jax.lax.while_loop(lambda state: state[1].any(), serve, (blank, waiting))
        return ModelOutput(logits, own)

    def commit(
        self, cache: _History, pending: _Nodes, nodes: Int[Array, "B M"], count: Int[Array, " B"]
    ) -> _History:
        """Appends the tokens of `nodes[b, :count[b]]` to each row."""
        rows = jnp.arange(len(count))[:, None]
        order = jnp.arange(nodes.shape[1])
        width = cache.tokens.shape[1]
        slots = jnp.where(order < count[:, None], cache.lengths[:, None] + order, width)
        tokens = cache.tokens.at[rows, slots].set(pending.tokens[rows, nodes], mode="drop")
        return _History(tokens, cache.lengths + count.astype(jnp.int32))

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... E"]:
        """One-hot vectors, since the function's own embedding is out of sight."""
        return jax.nn.one_hot(tokens, self.vocab_size)

    def head(self, hidden: Float[Array, "... V"]) -> Float[Array, "... V"]:
        """The identity: this model's hidden states are its logits."""
        return hidden

    def _logits(self, tokens: Int[Array, "B T"]) -> Array:
        logits: Any = self.fn(tokens) if self.weights is None else self.fn(self.weights, tokens)
        shape = getattr(logits, "shape", ())
        if len(shape) != 3 or shape[:2] != tokens.shape or shape[2] < self.vocab_size:
            raise ValueError(
                f"fn must return logits [B, T, V] with V >= vocab_size ({self.vocab_size}); "
                f"for tokens {tokens.shape} it gave {shape or type(logits).__name__}"
            )
        if not jnp.issubdtype(logits.dtype, jnp.floating):
            raise TypeError(f"fn must return floating-point logits; got {logits.dtype}")
        return jnp.asarray(logits)
