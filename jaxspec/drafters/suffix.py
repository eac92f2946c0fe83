"""Drafting by a vote among the earlier matches of a row's last tokens."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import is_traced, require, setting, static_int
from jaxspec.core.drafter import DraftContext
from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import MAX_DEPTH, MAX_ROWS
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import AnyArray, IntArrayLike, IntLike
from jaxspec.drafters.shared.lookup import (
    LONGEST_NGRAM,
    Lookup,
    amended_chain,
    extend_matches,
    match_lengths,
)
from jaxspec.drafters.shared.settings import static

_MIN_ROLLOUT_CAPACITY = 1024
# Matches up to this much shorter than the longest vote too, with a quarter the weight per token.
_VOTING_LENGTHS = 4
_VOTE_BINS = 4096  # Ids this far apart share a bin, which at worst costs a draft.


@pytree
@dataclass(frozen=True)
class SuffixDrafter(Lookup):
    """Drafts what followed the last few tokens in the row, its siblings and earlier rollouts.

    Siblings are the rows of the batch with the same prompt, finished or not. Every match votes for
    the token after it, a longer one with more weight. A row without a match drafts nothing.

    Attributes:
        length: The number of drafts a round.
        rollouts: Earlier outputs for every row to search: lists of ids, or an array padded with -1,
            such as a `Generation`'s `tokens`. They are kept as one row.
        siblings: The most siblings that a row searches.
        max_ngram: The longest match to look for.
    """

    _: KW_ONLY
    rollouts: AnyArray | None = None
    siblings: int = static(15)
    max_ngram: int = static(8)

    if TYPE_CHECKING:

        def __init__(
            self,
            length: IntLike = 4,
            *,
            rollouts: IntArrayLike | None = None,
            siblings: IntLike = 15,
            max_ngram: IntLike = 8,
        ) -> None: ...

    def __post_init__(self) -> None:
        vars(self)["length"] = static_int("length", self.length, 1, MAX_DEPTH)
        vars(self)["siblings"] = static_int("siblings", self.siblings, 0, MAX_ROWS)
        vars(self)["max_ngram"] = static_int("max_ngram", self.max_ngram, 1, LONGEST_NGRAM)
        if self.rollouts is not None:
            vars(self)["rollouts"] = _as_one_row(self.rollouts)

    def propose(self, state: tuple[()], context: DraftContext) -> DraftTree:
        text = self._text(context.sequences)
        text = jnp.where(text < context.target.vocab_size, text, -1)
        following = jnp.pad(text[:, 1:], ((0, 0), (0, 1)), constant_values=-1)

        def draft(matched: Array, _: Array) -> tuple[Array, Array]:
            token = _vote(matched, following)
            return extend_matches(matched, text, token), token

        matched = match_lengths(text, context.sequences.last(self.max_ngram))
        return amended_chain(context, scan(draft, matched, jnp.arange(self.length))[1].T)

    def _text(self, sequences: Sequences) -> Int[Array, "B T"]:
        """All that each row searches, its own history last, with -1 between the parts."""
        batch_size, capacity = sequences.tokens.shape
        parts = []
        if self.rollouts is not None:
            parts.append(jnp.broadcast_to(self.rollouts, (batch_size, self.rollouts.shape[1])))
        if count := min(self.siblings, batch_size - 1):
            # With the end of its prompt, a sibling has matches for a row's very first tokens.
            offsets = jnp.arange(-self.max_ngram, capacity + 1)
            outputs = sequences.at(sequences.prompt_lengths[:, None] + offsets)
            rows, exist = _siblings(sequences.prompts, count)
            parts.append(jnp.where(exist[..., None], outputs[rows], -1).reshape(batch_size, -1))
        return jnp.concatenate([*parts, sequences.history()], axis=1)


def _siblings(
    prompts: Int[Array, "B P"], count: int
) -> tuple[Int[Array, "B G"], Bool[Array, "B G"]]:
    """The next `count` rows that have each row's prompt, cyclically, and which of them exist."""
    weights = np.random.default_rng(0).integers(2**32, size=prompts.shape[1], dtype=np.uint32) | 1
    hashes = jnp.sum((prompts + 1).astype(jnp.uint32) * weights, axis=1, dtype=jnp.uint32)
    order = jnp.argsort(hashes)
    first, end = (
        jnp.searchsorted(hashes[order], hashes, side=side, method="sort")[:, None]
        for side in ("left", "right")
    )
    steps = 1 + jnp.arange(count)
    places = first + (jnp.argsort(order)[:, None] - first + steps) % (end - first)
    return order[places], steps < end - first


def _vote(matched: Int[Array, "B T"], following: Int[Array, "B T"]) -> Int[Array, " B"]:
    """The token with the most votes, the latest on a tie; -1 if there are none."""
    matched = jnp.where(following >= 0, matched, 0)
    rank = matched - matched.max(axis=1, keepdims=True) + _VOTING_LENGTHS
    # Integers, so that the order in which a GPU adds them cannot matter.
    votes = jnp.where((matched > 0) & (rank >= 0), 1 << 2 * jnp.maximum(rank, 0), 0)
    bins, empty = following % _VOTE_BINS, jnp.zeros(_VOTE_BINS, votes.dtype)
    totals = jax.vmap(lambda bins, votes: empty.at[bins].add(votes))(bins, votes)
    support = jnp.where(votes > 0, gather(totals, bins), 0)
    winner = support.shape[1] - 1 - jnp.argmax(support[:, ::-1], axis=1)
    return jnp.where(gather(support, winner) > 0, gather(following, winner), -1)


def _as_one_row(rollouts: IntArrayLike) -> AnyArray:
    """The argument `rollouts`, checked and joined with a -1 after each, in a bucketed size."""
    if not isinstance(rollouts, list | tuple | np.ndarray | jax.Array):
        raise TypeError(f"rollouts must be lists of ids or an array; got {type(rollouts).__name__}")
    if isinstance(rollouts, list | tuple):
        tables = [np.asarray(setting("rollouts", each, int))[None] for each in rollouts]
    else:
        tables = [setting("rollouts", rollouts, int)]
    if any(np.ndim(table) != 2 for table in tables):
        raise ValueError(f"rollouts must hold a list of ids for each; got {rollouts!r:.80}")
    if is_traced(tables):
        return jnp.pad(tables[0], ((0, 0), (0, 1)), constant_values=-1).reshape(1, -1)
    ended = (np.pad(table, ((0, 0), (0, 1)), constant_values=-1).ravel() for table in tables)
    text = np.concatenate([np.full(1, -1, np.int32), *ended])
    require("rollouts", text, lambda ids: ids >= -1, "token ids, or -1 as padding")
    text = text[1:][(text[1:] >= 0) | (text[:-1] >= 0)]
    room = max(_MIN_ROLLOUT_CAPACITY, 1 << (len(text) - 1).bit_length())
    return jnp.asarray(np.pad(text, (0, room - len(text)), constant_values=-1)[None])
