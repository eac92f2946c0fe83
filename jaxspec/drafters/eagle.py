"""Drafting with EAGLE-3 or multi-token prediction: a layer after the target's own."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.mesh import vary_alike
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, select
from jaxspec.core.limits import MAX_DEPTH, MAX_NODES
from jaxspec.core.model import Block, Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.drafters.shared.dynamic_tree import dynamic_tree
from jaxspec.drafters.shared.hidden_states import committed_features, path_steps
from jaxspec.drafters.shared.sampled import sampled_chain
from jaxspec.drafters.shared.settings import static
from jaxspec.models.caches.kv_cache import KVCache, PendingKV
from jaxspec.ops.layers.int8_heads import Stored

if TYPE_CHECKING:
    from jaxspec.models.drafting.eagle import EagleNetwork, MtpNetwork

_DEFAULT_PATHS, _MAX_PATHS = 10, 64


class _EagleState(NamedTuple):
    cache: KVCache  # Entry t pairs the target's features at t with token t + 1.
    guess: Float[Array, "B D"]  # The network's guess at the root's state, not yet computed.


class _Level(NamedTuple):
    """The drafts of one depth, after their pass. Each depth has `W` of the pending slots."""

    guesses: Float[Array, "B W D"]
    sees: Bool[Array, "B W P"]
    pending: tuple[PendingKV, ...]


@pytree
@dataclass(frozen=True)
class EagleDrafter:
    """Drafts a token at a time, from the target's hidden states and then from its own guesses.

    `load_drafter` gives one, and `dataclasses.replace` changes its sizes.

    Attributes:
        network: A network that was made for the target.
        length: The drafts in a path, each at the cost of one pass of `network`.
        tree: If None, one chain is sampled. Otherwise the most nodes, root included, of a tree
            that grows where the network is most confident.
        paths: How many nodes of each level of a tree get children, and how many each gets.
    """

    network: "EagleNetwork | MtpNetwork"
    length: int = static(4)
    _: KW_ONLY
    tree: int | None = static(None)
    paths: int = static(_DEFAULT_PATHS)

    def __post_init__(self) -> None:
        from jaxspec.models.drafting import eagle  # Late: `import jaxspec` loads no Flax.

        if not isinstance(self.network, eagle.EagleNetwork | eagle.MtpNetwork):
            kind = type(self.network).__name__
            raise TypeError(f"network must be an EagleNetwork or an MtpNetwork; got {kind}")
        vars(self)["length"] = static_int("length", self.length, 1, MAX_DEPTH)
        vars(self)["paths"] = static_int("paths", self.paths, 1, _MAX_PATHS)
        if self.tree is not None:
            vars(self)["tree"] = static_int("tree", self.tree, 2, MAX_NODES)
        elif self.paths != _DEFAULT_PATHS:
            raise ValueError(f"paths applies only if tree is given; got paths={self.paths} alone")

    @property
    def max_depth(self) -> int:
        return self.length

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The target's layers whose outputs it reads."""
        return self.network.target_layers

    def shortened(self, length: int) -> "EagleDrafter":
        """The same drafter with fewer drafts in a path, for `Adaptive`."""
        nodes = self.tree and max(2, self.tree * length // self.length)
        return replace(self, length=length, tree=nodes)

    def init(self, target: Model, sequences: Sequences) -> _EagleState:
        network, rows = self.network, len(sequences.tokens)
        network.check(target)
        blank = jnp.zeros((rows, network.config.width), network.dtype)
        return _EagleState(network.init_cache(rows, sequences.total_capacity), blank)

    def prefill(self, state: _EagleState, target: Model, seen: TargetPass) -> _EagleState:
        steps = path_steps(seen)
        return self._append_committed(state, target, seen, steps[:, :, None] >= steps[:, None])

    def propose(self, state: _EagleState, context: DraftContext) -> DraftTree:
        network, target = self.network, context.target

        def grow(
            level: _Level, tokens: Array, origins: Array | None, depth: Array
        ) -> tuple[_Level, Array]:
            level = self._next_level(target, state.cache, level, tokens, origins, depth)
            return level, network.logits(target, level.guesses)

        def follow(level: _Level, token: Array, depth: Array) -> tuple[_Level, Array]:
            level, logits = grow(level, token[:, None], None, depth)
            return level, logits[:, 0]

        logits = network.logits(target, state.guess)
        if self.tree is None:
            root = self._root(state, 1)
            return sampled_chain(context, self.length, logits, follow, root, is_quick=True)[0]
        sizes = {"length": self.length, "paths": self.paths, "nodes": self.tree}
        return dynamic_tree(context, logits, grow, self._root(state, self.paths), **sizes)

    def update(
        self, state: _EagleState, target: Model, tree: DraftTree, seen: TargetPass
    ) -> _EagleState:
        """Caches the target's own states, in place of the guesses at the accepted drafts."""
        # If the target ran just this chain, attention has already laid out its mask.
        if tree.is_chain and tree.tokens.shape == seen.tokens.shape == seen.path.shape:
            return self._append_committed(state, target, seen, seen.mask)
        return self.prefill(state, target, seen)

    def _append_committed(
        self, state: _EagleState, target: Model, seen: TargetPass, causal: Array
    ) -> _EagleState:
        network, steps = self.network, path_steps(seen)
        states = network.read(committed_features(network, target, seen))
        block = Block(seen.next_tokens, state.cache.lengths[:, None] + steps, causal)
        guesses, entries = network(target, states, state.cache, block)
        guess = select(seen.count > 0, gather(guesses, seen.count - 1), state.guess)
        # The new entries do not wait for attention, so XLA would copy the cache that it reads.
        guess, count = jax.lax.optimization_barrier((guess, seen.count))
        return _EagleState(state.cache.commit(entries, steps, count), guess)

    def _root(self, state: _EagleState, width: int) -> _Level:
        shape = len(state.guess), width * max(self.length - 1, 1)

        def blank(keys: Stored, window: object) -> PendingKV:
            zeros = jnp.zeros((*shape, keys.shape[1], keys.shape[3]), keys.dtype)
            return PendingKV(zeros, zeros, jnp.zeros(shape, jnp.int32) if window else None)

        guesses = jnp.repeat(state.guess[:, None], width, axis=1)
        sees = jnp.zeros((shape[0], width, shape[1]), bool)
        pending = tuple(map(blank, state.cache.keys, state.cache.windows))
        return vary_alike(_Level(guesses, sees, pending))

    def _next_level(
        self,
        target: Model,
        cache: KVCache,
        level: _Level,
        tokens: Array,
        origins: Array | None,
        depth: Array,
    ) -> _Level:
        """Runs the drafts at `depth`, whose parents in `level` are at `origins`, if not a chain."""
        (rows, width), states, sees = tokens.shape, level.guesses, level.sees
        if origins is not None:
            states, sees = gather((states, sees), origins)
        itself = jnp.broadcast_to(np.eye(width, dtype=bool), (rows, width, width))
        positions = jnp.full(tokens.shape, cache.lengths[:, None] + depth - 1, jnp.int32)
        block = Block(tokens, positions, jnp.concatenate([sees, itself], axis=2))
        guesses, entries = self.network(target, states, cache, block, level.pending)

        def store(old: Array, new: Array) -> Array:
            """Writes this depth's slots by a select: XLA moves a slice update to another stream."""
            levels = jax.lax.broadcasted_iota(jnp.int32, old.shape, 1) // width
            repeated = jnp.concatenate([new] * (old.shape[1] // width), axis=1)
            return jnp.where(levels == depth - 1, repeated, old)

        sees = jax.lax.dynamic_update_slice_in_dim(sees, itself, (depth - 1) * width, axis=2)
        return _Level(guesses, sees, jax.tree.map(store, level.pending, entries))
