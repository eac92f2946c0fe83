"""Any causal function from tokens to logits, as a model."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import append, gather
from jaxspec.core.model import Block, ModelOutput
from jaxspec.models.adapters.black_box import BlackBox, PathNodes, run_as_paths


@pytree
@dataclass(frozen=True)
class _History:
    tokens: Int[Array, "B C"]
    lengths: Int[Array, " B"]


@pytree
@dataclass(frozen=True, init=False)
class FunctionModel(BlackBox):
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

    def init_cache(self, batch_size: int, capacity: int) -> _History:
        """An empty history: the tokens themselves are all that this model keeps."""
        width = min(capacity, self.context_length or capacity)
        return _History(jnp.zeros((batch_size, width), jnp.int32), jnp.zeros(batch_size, jnp.int32))

    def forward(
        self,
        cache: _History,
        block: Block,
        pending: PathNodes | None = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        """Runs `block`; see `Model.forward`."""
        self._refuse_layers(layers)

        def run(path: Array) -> Array:
            rows, width = path.shape
            tokens = append(cache.tokens, cache.lengths, path, jnp.full(rows, width))
            return gather(self._full_pass(tokens), cache.lengths[:, None] + jnp.arange(width))

        return ModelOutput(*run_as_paths(run, cache.lengths, block, pending))

    def commit(
        self, cache: _History, pending: PathNodes, nodes: Int[Array, "B M"], count: Int[Array, " B"]
    ) -> _History:
        """Appends the tokens of `nodes[b, :count[b]]` to each row."""
        tokens = append(cache.tokens, cache.lengths, gather(pending.tokens, nodes), count)
        return _History(tokens, cache.lengths + count.astype(jnp.int32))

    def _full_pass(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
        return self._checked_logits(self._call(tokens), tokens)
