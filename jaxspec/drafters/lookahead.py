"""Lookahead decoding (Fu et al., arXiv 2402.02057): the target drafts for itself."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import concrete, per_row, require, setting, static_int
from jaxspec.core.drafter import DraftContext, TargetPass
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import append, gather
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import AnyArray, IntLike, PerRowInt
from jaxspec.drafters.shared.settings import static
from jaxspec.speculation.trees import merge_prefixes, nearest_smaller

MAX_NGRAM = 32
# The largest values make a tree just under `MAX_NODES`.
_RANGES = {"window": (1, 64), "ngram": (1, MAX_NGRAM), "guesses": (0, 64)}


class NgramPool(NamedTuple):
    """A log of each row's n-grams, oldest first, then -1. One that starts with -1 is never found.

    The paper keeps a table of each token's latest `G` continuations. Reading the newest `G`
    distinct ones from a log gives the same, and no insertion has to wait for another.
    """

    ngrams: Int[Array, "B S N"]
    size: Int[Array, " B"]

    @staticmethod
    def empty(batch_size: int, capacity: int, width: int) -> "NgramPool":
        """A pool with room for `capacity` insertions of `width` tokens each."""
        ngrams = jnp.full((batch_size, capacity, width), -1, jnp.int32)
        return NgramPool(ngrams, jnp.zeros(batch_size, jnp.int32))

    def insert(self, ngrams: Int[Array, "B M N"], count: Int[Array, " B"]) -> "NgramPool":
        """The pool after each row's first `count` of `ngrams`, in order."""
        return NgramPool(append(self.ngrams, self.size, ngrams, count), self.size + count)

    def continuations(self, token: Int[Array, " B"], count: int) -> Int[Array, "B G N1"]:
        """The newest `count` continuations of `token`, oldest first; -1 in front if fewer."""
        batch_size, capacity, width = self.ngrams.shape
        found = jnp.full((batch_size, count, width - 1), -1, jnp.int32)
        candidates = self.ngrams[..., 0] == token[:, None]
        for slot in reversed(range(count)):
            newest = jnp.max(jnp.where(candidates, jnp.arange(capacity), -1), axis=1)
            ngram = jnp.where(newest[:, None] >= 0, gather(self.ngrams, newest), -1)
            found = found.at[:, slot].set(ngram[:, 1:])
            candidates &= jnp.any(self.ngrams != ngram[:, None], axis=-1)
        return found


class _LookaheadState(NamedTuple):
    # Each row's settings. A lane is one of the `window` n-grams that are being worked out.
    lanes: Int[Array, " B"]
    ngram: Int[Array, " B"]
    guesses: Int[Array, " B"]
    # Each lane of the window holds `filled` tokens: one at first, and `ngram - 1` in the end.
    window: Int[Array, "B W C"]
    filled: Int[Array, " B"]
    # Until the lanes are full, these tokens pad them to their final distance from the root.
    fillers: Int[Array, "B F"]
    tail: Int[Array, "B C"]  # The row's last tokens, with which its next n-grams begin.
    pool: NgramPool
    prompt_lengths: Int[Array, " B"]


@pytree
@dataclass(frozen=True)
class LookaheadDrafter:
    """Runs a window of Jacobi iterations beside the drafts, and drafts the n-grams that it yields.

    The first three settings are scalars or `[B]`. A round runs up to
    `(window + guesses) * (ngram - 1)` nodes, at their maxima.

    Attributes:
        window: How many n-grams are being worked out at once.
        ngram: Their length. 1 drafts nothing.
        guesses: How many continuations of the root to take from the pool, the newest first.
        max_window: A static bound on `window`; by default its largest value, if it is concrete.
        max_ngram: Likewise for `ngram`.
        max_guesses: Likewise for `guesses`.
    """

    window: int | AnyArray = 4
    ngram: int | AnyArray = 3
    guesses: int | AnyArray = 4
    _: KW_ONLY
    max_window: int = static(None)
    max_ngram: int = static(None)
    max_guesses: int = static(None)

    reads_prompt_states = False

    if TYPE_CHECKING:

        def __init__(
            self,
            window: PerRowInt = 4,
            ngram: PerRowInt = 3,
            guesses: PerRowInt = 4,
            *,
            max_window: IntLike | None = None,
            max_ngram: IntLike | None = None,
            max_guesses: IntLike | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = setting(name, getattr(self, name), int)
            bound = _static_bound(name, value, getattr(self, f"max_{name}"), low, high)
            vars(self).update({name: value, f"max_{name}": bound})

    @property
    def max_depth(self) -> int:
        return 0 if self.max_ngram == 1 else self.max_ngram - 1 + max(self.max_window - 2, 0)

    def init(self, target: Model, sequences: Sequences) -> _LookaheadState:
        batch_size, capacity = sequences.tokens.shape
        lanes, ngram, guesses = (self._per_row(name, batch_size) for name in _RANGES)
        columns = max(self.max_ngram - 1, 1)
        # Any tokens will do to start from. These are spread evenly over the prompt.
        lengths, slots = sequences.prompt_lengths[:, None], jnp.arange(self.max_window)
        starts = gather(sequences.prompts, slots * lengths // lanes[:, None] % lengths)
        # A round emits a token at least, and inserts an n-gram for each token and each lane.
        room = sequences.total_capacity + capacity * self.max_window
        state = _LookaheadState(
            lanes,
            ngram,
            guesses,
            window=jnp.repeat(jnp.maximum(starts, 0)[..., None], columns, axis=-1),
            filled=jnp.minimum(ngram - 1, 1),
            fillers=jnp.maximum(gather(sequences.prompts, jnp.arange(columns - 1) % lengths), 0),
            tail=jnp.full((batch_size, columns), -1, jnp.int32),
            pool=NgramPool.empty(batch_size, room, columns + 1),
            prompt_lengths=sequences.prompt_lengths,
        )
        return _insert_ngrams(state, sequences.prompts, sequences.prompt_lengths)

    def prefill(self, state: _LookaheadState, target: Model, seen: TargetPass) -> _LookaheadState:
        # The pool has had the prompt from the start, so only a later turn's tokens are new.
        is_new = seen.positions[:, 0] + 1 >= state.prompt_lengths
        return _insert_ngrams(state, seen.next_tokens, jnp.where(is_new, seen.count, 0))

    def propose(self, state: _LookaheadState, context: DraftContext) -> DraftTree:
        guesses = context.amend(state.pool.continuations(context.root, self.max_guesses))
        root = _Nodes(context.root, jnp.zeros_like(context.root), jnp.ones_like(state.lanes, bool))
        branches = (root, _fillers(state), _window(state), _guesses(state, guesses))
        tokens, depths, present = (
            jnp.column_stack([part.reshape(len(part), -1) for part in parts])
            for parts in zip(*branches, strict=True)
        )
        size = tokens.shape[1]
        parents = nearest_smaller(jnp.where(present, depths, size))
        listed = DraftTree(tokens, parents, jnp.full_like(state.lanes, size), self.max_depth)
        tree, indices = merge_prefixes(listed, keep=present)

        first = 1 + state.fillers.shape[1]
        window = indices[:, first : first + state.window[0].size].reshape(state.window.shape)
        # A lane that ends in no node ends in the root, which takes the place of its first token.
        lane_ends = jnp.maximum(gather(window.swapaxes(1, 2), state.filled - 1), 0)
        width = max((self.max_window + self.max_guesses) * (self.max_ngram - 1), 1)
        return replace(
            tree, tokens=tree.tokens[:, :width], parents=tree.parents[:, :width], scratch=lane_ends
        )

    def update(
        self, state: _LookaheadState, target: Model, tree: DraftTree, seen: TargetPass
    ) -> _LookaheadState:
        assert seen.logits is not None
        predictions = jnp.argmax(gather(seen.logits, tree.scratch), axis=-1).astype(jnp.int32)
        moved, full = seen.count > 0, state.filled == state.ngram - 1
        columns, filled = jnp.arange(state.window.shape[2] + 1), state.filled[:, None, None]
        grown = jnp.pad(state.window, ((0, 0), (0, 0), (0, 1)))
        grown = jnp.where(columns == filled, predictions[..., None], grown)
        # A full lane and its prediction make an n-gram, whose first token then leaves the window.
        ngrams = jnp.where(columns <= filled, grown, -1)
        window = jnp.where(full[:, None, None], grown[..., 1:], grown[..., :-1])
        state = state._replace(
            window=jnp.where(moved[:, None, None], window, state.window),
            filled=state.filled + (moved & ~full),
            pool=state.pool.insert(ngrams, jnp.where(moved & full, state.lanes, 0)),
        )
        return _insert_ngrams(state, seen.next_tokens, seen.count)

    def _per_row(self, name: str, batch_size: int) -> Int[Array, " B"]:
        """A setting for each row. A traced value out of range is clipped, and stays exact."""
        values = per_row(name, getattr(self, name), (batch_size,), jnp.int32)
        return jnp.clip(values, _RANGES[name][0], getattr(self, f"max_{name}"))


class _Nodes(NamedTuple):
    """Nodes listed depth first, so that their depths give their parents."""

    tokens: Int[Array, "B ..."]
    depths: Int[Array, "B ..."]
    present: Bool[Array, "B ..."]


def _fillers(state: _LookaheadState) -> _Nodes:
    slots = jnp.arange(state.fillers.shape[1])
    depths = slots - state.filled[:, None] + 1
    return _Nodes(state.fillers, depths, (depths > 0) & (slots < state.ngram[:, None] - 2))


def _window(state: _LookaheadState) -> _Nodes:
    lanes, columns = jnp.indices(state.window.shape[1:])
    depths = (state.ngram - 1 - state.filled)[:, None, None] + lanes + columns
    present = (lanes < state.lanes[:, None, None]) & (columns < state.filled[:, None, None])
    return _Nodes(state.window, depths, present & (depths > 0))


def _guesses(state: _LookaheadState, guesses: Int[Array, "B G C"]) -> _Nodes:
    slots, columns = jnp.indices(guesses.shape[1:])
    wanted = slots >= guesses.shape[1] - state.guesses[:, None, None]
    wanted &= columns < state.ngram[:, None, None] - 1
    return _Nodes(guesses, jnp.broadcast_to(columns + 1, guesses.shape), wanted & (guesses >= 0))


def _insert_ngrams(
    state: _LookaheadState, tokens: Int[Array, "B M"], count: Int[Array, " B"]
) -> _LookaheadState:
    """Adds to the pool the n-gram that ends in each of the first `count` of `tokens`."""
    text, before = jnp.column_stack([state.tail, tokens]), state.tail.shape[1]
    offsets, ngram = jnp.arange(before + 1), state.ngram[:, None, None]
    ends = before + jnp.arange(tokens.shape[1])[:, None]
    ngrams = jnp.where(offsets < ngram, gather(text, ends - (ngram - 1) + offsets), -1)
    tail = gather(text, count[:, None] + offsets[:-1])
    return state._replace(pool=state.pool.insert(ngrams, count), tail=tail)


def _static_bound(
    name: str, value: int | AnyArray, bound: IntLike | None, low: int, high: int
) -> int:
    """The setting `max_{name}`, checked; by default, the largest of a concrete `value`."""
    if bound is not None:
        high = static_int(f"max_{name}", bound, low, high)
    require(name, value, lambda n: (n >= low) & (n <= high), f"from {low} to {high}")
    if bound is not None:
        return high
    known = concrete(value)
    if known is None:
        raise ValueError(f"max_{name} must be given when {name} is traced; got None")
    return int(known.max(initial=low))
