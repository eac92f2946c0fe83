"""A user's recurrent model, whose cache is its state."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.gradients import scan_with_float32_gradients
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, select
from jaxspec.core.model import Block, ModelOutput
from jaxspec.core.types import IntLike, PyTree, TokenIds
from jaxspec.models.adapters.black_box import BlackBox

# Up to this many nodes, `commit` picks a state that `forward` stored. For more, as in a prompt, it
# runs the tokens again. The stored states are then unused, so the compiler does not keep them.
_LONGEST_STORED_COMMIT = 32


@pytree
@dataclass(frozen=True)
class _RecurrentNodes:
    """Uncommitted nodes, and the state after each. Leaves are `[B, N, ...]`."""

    tokens: Int[Array, "B N"]
    states: PyTree


@pytree
@dataclass(frozen=True, init=False)
class RecurrentModel(BlackBox):
    """Wraps a model that carries a state of fixed size, such as Mamba, RWKV or an LSTM.

    Rows run under `jax.vmap`. Each node of a chain or a tree costs one call of `fn`, from its
    parent's state, and only the state after the last accepted one is kept.

    Attributes:
        fn: `fn(token, state) -> (logits [V], state)`, for one token of one sequence.
        vocab_size: The number of real ids.
        weights: If given, a pytree that is traced and passed as `fn`'s first argument.
        initial_state: The state before the first token: a pytree of arrays, which is traced too.
        eos: The id or ids that end a sequence.
        context_length: The most tokens that a sequence may hold, or None for any number.
    """

    initial_state: PyTree

    def __init__(
        self,
        fn: Callable[..., object],
        vocab_size: IntLike,
        weights: PyTree = None,
        *,
        eos: IntLike | TokenIds | None = (),
        context_length: IntLike | None = None,
        initial_state: PyTree,
    ) -> None:
        super().__init__(fn, vocab_size, weights, eos=eos, context_length=context_length)
        leaves = jax.tree.leaves(initial_state)
        if not leaves or any(map(callable, leaves)):
            raise TypeError(f"initial_state must be a pytree of arrays; got {initial_state!r:.80}")
        vars(self)["initial_state"] = initial_state

    def init_cache(self, batch_size: int, capacity: int) -> PyTree:
        """The initial state for each row, whatever the capacity."""
        return jax.tree.map(
            lambda leaf: jnp.full((batch_size, *jnp.shape(leaf)), leaf, jnp.result_type(leaf)),
            self.initial_state,
        )

    def forward(
        self,
        cache: PyTree,
        block: Block,
        pending: _RecurrentNodes | None = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        """Runs `block`; see `Model.forward`."""
        self._refuse_layers(layers)
        _, count, columns = block.mask.shape
        first, tokens = columns - count, block.tokens.astype(jnp.int32)
        # A node's parent is the last that it sees before itself, or -1 for the committed state.
        before = block.mask & jnp.tri(count, columns, first - 1, dtype=bool)
        parents = jnp.where(before, jnp.arange(columns), -1).max(axis=-1)

        def run(states: PyTree, node: Array) -> tuple[PyTree, Array]:
            parent = parents[:, node]
            state = select(parent >= first, gather(states, parent - first), cache)
            if pending is not None:
                is_pending = (parent >= 0) & (parent < first)
                state = select(is_pending, gather(pending.states, parent), state)
            logits, state = self._step(tokens[:, node], state)
            return jax.tree.map(lambda old, new: old.at[:, node].set(new), states, state), logits

        blank = jax.tree.map(lambda x: jnp.zeros((len(x), count, *x.shape[1:]), x.dtype), cache)
        states, logits = scan(run, self._as_carry(blank, cache, block), jnp.arange(count))
        return ModelOutput(logits.swapaxes(0, 1), _RecurrentNodes(tokens, states))

    def commit(
        self,
        cache: PyTree,
        pending: _RecurrentNodes,
        nodes: Int[Array, "B M"],
        count: Int[Array, " B"],
    ) -> PyTree:
        """The state after the pending nodes `nodes[b, :count[b]]` of each row `b`."""
        if nodes.shape[1] <= _LONGEST_STORED_COMMIT:
            return select(count > 0, gather(pending.states, gather(nodes, count - 1)), cache)
        tokens = gather(pending.tokens, nodes)

        def run(state: PyTree, index: Array) -> tuple[PyTree, None]:
            return select(index < count, self._step(tokens[:, index], state)[1], state), None

        return scan(run, self._as_carry(cache, tokens, count), jnp.arange(nodes.shape[1]))[0]

    def _full_pass(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
        def run(state: PyTree, token: Array) -> tuple[PyTree, Array]:
            logits, state = self._step(token, state)
            return state, logits

        start = self._as_carry(self.init_cache(*tokens.shape), tokens)
        _, logits = scan_with_float32_gradients(run, start, tokens.T)
        return logits.swapaxes(0, 1)

    def _as_carry(self, state: PyTree, *inputs: PyTree) -> PyTree:
        """`state`, varying along every `shard_map` axis that a step of the loop would add."""
        return vary(state, varying_axes((self, inputs)))

    def _step(self, tokens: Int[Array, " B"], states: PyTree) -> tuple[Array, PyTree]:
        def one(token: Array, state: PyTree) -> tuple[Array, PyTree]:
            result = self._call(token, state)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError(f"fn must return (logits, state); got {type(result).__name__}")
            if _shapes(result[1]) != _shapes(state):
                raise ValueError(
                    f"fn must return a state like initial_state, {_shapes(state)}; "
                    f"got {_shapes(result[1])}"
                )
            return self._checked_logits(result[0], token), result[1]

        return jax.vmap(one)(tokens, states)


def _shapes(state: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{[*jnp.shape(leaf)]}", state)
