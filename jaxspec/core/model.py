"""The model protocol: what the decoding loop needs of a language model."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.types import AnyArray, PyTree


@pytree
@dataclass(frozen=True)
class Block:
    """`N` nodes a row, to run after that row's committed tokens and `P` pending nodes.

    A node is a token in a tree of drafts. It is pending once it has run, until it is committed to
    the cache or dropped.

    Attributes:
        tokens: Ids in `[0, vocab_size)`, in nodes that are only padding too.
        positions: Each node's index in its sequence: the row's committed length plus the node's
            number of uncommitted ancestors.
        mask: What each node sees: its ancestors and itself. The first `P` columns are the pending
            nodes, and the rest are this block's. A node always sees the committed tokens too.
            Along a path, an ancestor's column comes before its descendant's.
    """

    tokens: Int[Array, "B N"]
    positions: Int[Array, "B N"]
    mask: Bool[Array, "B N PN"]


@pytree
@dataclass(frozen=True)
class PaddedBlock(Block):
    """A block that tells which nodes are `in_use`. Nobody needs the results of the others."""

    in_use: Bool[Array, "B N"]


@pytree
@dataclass(frozen=True)
class DeltaChain(Block):
    """A block that is known to hold one sequence a row, with no pending nodes before it.

    A Gated DeltaNet layer runs it a chunk at a time, in memory that is linear in its length.
    """


@pytree
@dataclass(frozen=True)
class ModelOutput:
    """What a model computed for a block.

    Attributes:
        hidden: The input of `Model.head`.
        pending: What `Model.commit` would store for this block's nodes. Every leaf is
            `[B, N, ...]`, so callers can join blocks along axis 1 or keep them in a buffer.
        layers: The hidden states after each layer that was asked for.
    """

    hidden: Float[Array, "B N D"]
    pending: PyTree
    layers: tuple[Array, ...] = ()


@runtime_checkable
class Model(Protocol):
    """A causal language model: a pytree whose leaves are its weights.

    Its cache is a pytree too. Every leaf has the batch as its first axis, so that the loop can
    copy and replace rows, and every row has its own length. Only `commit` changes a cache, so a
    rejected draft leaves nothing to roll back.

    A model may set `supports_pages = True` if its cache is a `KVCache` whose keys and values only
    `tree_attention` reads. A `Scheduler` then keeps that cache in pages.
    `jaxspec.core.protocols` declares that and the other optional member, `inexact_parts()`.
    """

    @property
    def vocab_size(self) -> int:
        """The number of real ids. `head` may return more columns, which are ignored."""
        ...

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence may hold, or None if there is no limit."""
        ...

    @property
    def eos(self) -> tuple[int, ...]:
        """The ids that end a sequence."""
        ...

    def init_cache(self, batch_size: int, capacity: int) -> PyTree:
        """An empty cache with room for `capacity` committed tokens a row."""
        ...

    def forward(
        self, cache: PyTree, block: Block, pending: PyTree = None, *, layers: tuple[int, ...] = ()
    ) -> ModelOutput:
        """Runs `block` against `cache` and the `pending` nodes of earlier blocks.

        Nodes past the capacity or the context, and pending nodes that the mask hides, may come
        out as anything but must not affect the others.
        """
        ...

    def commit(
        self, cache: PyTree, pending: PyTree, nodes: Int[Array, "B M"], count: Int[Array, " B"]
    ) -> PyTree:
        """Appends the pending nodes `nodes[b, :count[b]]` to each row `b`, in that order."""
        ...

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... E"]:
        """The tokens' embeddings."""
        ...

    def head(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        """Logits from hidden states."""
        ...


def causal_block(tokens: AnyArray) -> Block:
    """The block that runs `[B, T]` tokens from the start of their sequences."""
    batch_size, length = tokens.shape
    positions = jnp.broadcast_to(jnp.arange(length), tokens.shape)
    causal = jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch_size, length, length))
    return Block(jnp.asarray(tokens), positions, causal)


def causal_inputs(model: Model, tokens: AnyArray) -> tuple[PyTree, Block]:
    """An empty cache with room for `[B, T]` tokens, and their `causal_block`."""
    return model.init_cache(*tokens.shape), causal_block(tokens)
