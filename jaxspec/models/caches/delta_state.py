"""What a Gated DeltaNet layer keeps, and how a pass comes to read and write that only once.

By the `Model` protocol, `forward` reads a state, and `commit` reads it again and writes it. But
where one `commit` is sure to follow each `forward`, the layer's kernel can do the writing:

- `committing` tells it beforehand which tokens will be committed, as in a prefill or a plain round.
- `with_backlog` makes a commit only note the accepted drafts, which the next pass then absorbs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Model
from jaxspec.core.types import PyTree
from jaxspec.models.caches.kv_cache import HybridCache
from jaxspec.ops.layers.delta_net import absorb
from jaxspec.ops.layers.xla.delta_net import DeltaBacklog
from jaxspec.ops.layers.xla.delta_rule import Writes


@pytree
@dataclass(frozen=True)
class PendingDelta:
    """One layer's nodes that are not committed yet.

    Attributes:
        channels: The convolution's inputs.
        writes: None if `matrices` has them already.
        matrices: The state's, if the pass has written them.
    """

    channels: Float[Array, "B N H C"]
    writes: Writes | None
    matrices: Float[Array, "B 1 H G K V"] | None = field(default=None, metadata={"added": True})


@pytree
@dataclass(frozen=True)
class DeltaState:
    """The convolution's latest inputs, and a float32 matrix a head.

    Attributes:
        backlog: Committed writes that `matrices` still lacks.
        counts: How many tokens of the next block, which is a chain, will be committed.
    """

    channels: Float[Array, "B S H C"]
    matrices: Float[Array, "B H G K V"]
    backlog: DeltaBacklog | None = field(default=None, metadata={"added": True})
    counts: Int[Array, " B"] | None = field(default=None, metadata={"added": True})

    def commit(
        self, pending: PendingDelta, nodes: Int[Array, "B M"], count: Int[Array, " B"]
    ) -> "DeltaState":
        """The state after `nodes[b, :count[b]]`, which are a path."""
        channels = jnp.concatenate([self.channels, gather(pending.channels, nodes)], axis=1)
        latest = gather(channels, count[:, None] + jnp.arange(self.channels.shape[1]))
        matrices = self.matrices if pending.matrices is None else pending.matrices[:, 0]
        if pending.writes is None:  # The pass has absorbed the nodes, and any backlog.
            backlog = self.backlog and self.backlog._replace(counts=0 * self.backlog.counts)
            return DeltaState(latest, matrices, backlog)
        if self.backlog is not None:
            nodes = jnp.pad(nodes, ((0, 0), (0, self.backlog.width - nodes.shape[1])))
        backlog = DeltaBacklog(gather(pending.writes, nodes), count.astype(jnp.int32))
        state = DeltaState(latest, matrices, backlog)
        return state.caught_up() if self.backlog is None else state

    def caught_up(self) -> "DeltaState":
        """The same state, without a backlog."""
        if self.backlog is None:
            return self
        matrices = absorb(self.matrices, self.backlog, dtype=self.channels.dtype)
        return DeltaState(self.channels, matrices)


def committing(model: Model, cache: PyTree, counts: Int[Array, " B"]) -> PyTree:
    """The cache for one pass over chains, whose first `counts` tokens are then committed.

    The hidden states of the other tokens may be anything.
    """
    return _map_states(lambda state: replace(state, counts=counts), model, cache)


def with_backlog(model: Model, cache: PyTree, width: int) -> PyTree:
    """The cache for rounds that each run one block and commit up to `width` of its nodes."""

    def start(state: DeltaState) -> DeltaState:
        rows, heads, group, key_dim, value_dim = state.matrices.shape
        shapes = (key_dim,), (group, value_dim), (group,)
        writes = Writes(*(jnp.zeros((rows, width, heads, *each), jnp.float32) for each in shapes))
        backlog = DeltaBacklog(writes, jnp.zeros(rows, jnp.int32))
        return replace(state, backlog=vary(backlog, varying_axes(state)))

    return _map_states(start, model, cache)


def without_backlog(model: Model, cache: PyTree) -> PyTree:
    """Undoes `with_backlog`, after the last round."""
    return _map_states(DeltaState.caught_up, model, cache)


def _map_states(change: Callable[[DeltaState], DeltaState], model: Model, cache: PyTree) -> PyTree:
    """Only for `Transformer`'s own methods: a user's may use the cache or `pending` otherwise."""
    methods = (getattr(type(model), name, None) for name in ("forward", "commit"))
    owners = {getattr(each, "__module__", None) for each in methods}
    if not isinstance(cache, HybridCache) or owners != {"jaxspec.models.network.transformer"}:
        return cache
    return replace(cache, states=tuple(map(change, cache.states)))
