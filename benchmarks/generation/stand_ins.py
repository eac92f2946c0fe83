"""A drafter and a model that do no work, so that the rest of a round can be timed."""

from dataclasses import dataclass, field
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

import jaxspec as js


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FreeDrafter:
    """Proposes the same chain every round, with logits, so that rejection sampling verifies it."""

    max_depth: int = field(metadata={"static": True})

    def init(self, target: js.Model, sequences: js.Sequences) -> tuple[Array, Array]:
        shape = len(sequences.tokens), self.max_depth, target.vocab_size
        logits = jax.random.normal(jax.random.key(0), shape)
        return logits.argmax(axis=-1), logits

    def propose(self, state: tuple[Array, Array], context: js.DraftContext) -> js.DraftTree:
        return js.DraftTree.chain(context.root, state[0], logits=state[1])

    def prefill(self, state: js.PyTree, target: js.Model, seen: js.TargetPass) -> js.PyTree:
        return state

    def update(
        self, state: js.PyTree, target: js.Model, tree: js.DraftTree, seen: js.TargetPass
    ) -> js.PyTree:
        return state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recording:
    """Answers every block with what a model gave for one, and writes the cache as that would."""

    output: js.ModelOutput
    logits: Array
    context_length = None
    eos = ()

    @staticmethod
    @jax.jit
    def of(model: js.Model, cache: js.KVCache, tokens: Array) -> "Recording":
        nodes = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        block = js.Block(tokens, cache.lengths[:, None] + nodes, nodes[..., None] >= nodes[:, None])
        output = model.forward(cache, block)
        return Recording(output, model.head(output.hidden))

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[-1]

    def forward(
        self,
        cache: js.KVCache,
        block: js.Block,
        pending: js.PyTree = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> js.ModelOutput:
        # Tied to the block, so that XLA hoists none of the round out of the loop.
        output = js.ModelOutput(self.logits, self.output.pending)
        return jax.lax.optimization_barrier((output, block))[0]

    def head(self, hidden: Array) -> Array:
        return hidden

    def commit(
        self, cache: js.KVCache, pending: js.PyTree, nodes: Array, count: Array
    ) -> js.KVCache:
        return cache.commit(pending, nodes, count)

    def init_cache(self, batch_size: int, capacity: int) -> NoReturn:
        raise TypeError("a recording continues the state of the model that it was made from")

    def embed(self, tokens: Array) -> NoReturn:
        raise TypeError("a recording has no embedding")
