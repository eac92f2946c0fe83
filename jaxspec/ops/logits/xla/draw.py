"""Draws one token from each row.

Most rows never need their cutoff. A few tokens are proposed without the filters, and the first that
top-p and min-p keep is the result. If none is kept, or under top-k, the kept set is found and drawn
from. Both ways give each kept token in proportion to its weight, so the draw is exact.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxspec.core.keys import Role, draw_tag
from jaxspec.ops.logits.types import Cutoff, LogitRows, Sample, Seeds, in_prefix
from jaxspec.ops.logits.weights import logprobs_of
from jaxspec.ops.logits.xla import control
from jaxspec.ops.logits.xla.chunks import in_whole_parts, row_sums
from jaxspec.ops.logits.xla.control import in_groups, where_needed
from jaxspec.ops.logits.xla.cutoff import SHORT_ROW, cutoff_of
from jaxspec.ops.logits.xla.race import draw_words, race
from jaxspec.ops.logits.xla.row import SummarisedRows, load

_PROPOSALS = 4


def draw(rows: LogitRows, seeds: Seeds, *, details: bool) -> tuple[Sample, Cutoff | None]:
    """A token for each row; with `details`, also its log-probs and the row's cutoff."""
    row, words = load(rows), draw_words(seeds, rows.shape, draw_tag(Role.TOKEN))
    known = cutoff_of(row, details=True) if details else None

    def from_kept(needed: Array | bool) -> Array:
        cutoff = known or cutoff_of(row, needed, details=False)

        def weigh(ids: Array, logits: Array) -> Array:
            return jnp.where(cutoff.keeps(logits, ids) & row.ok[..., None], row.weights(logits), 0)

        last = range(_PROPOSALS, _PROPOSALS + 1)
        return race(words, weigh, [row.logits], row.vocab, last)[..., 0]

    if row.size <= SHORT_ROW:
        tokens = from_kept(True)
    else:
        tokens, stands = _propose(row, words, known)
        tokens = where_needed(~stands, from_kept, tokens, row.vocab)
    if known is None:
        return Sample(tokens, row.ok), None
    return Sample(tokens, row.ok, **logprobs_of(rows, tokens, known), kept=known.kept), known


def _propose(
    row: SummarisedRows, words: UInt32[Array, "*R 2"], known: Cutoff | None
) -> tuple[Int[Array, "*R"], Bool[Array, "*R"]]:
    """The first proposal that is kept, and whether there is one."""
    vocab, greedy = row.vocab, row.top_k == 1
    attempts = range(_PROPOSALS)
    tokens = race(words, lambda _, x: row.weights(x), [row.logits], vocab, attempts, row.masses)
    logits = vocab.take(row.logits, tokens, -jnp.inf)
    kept = (logits >= row.floor[..., None]) & (row.top_k == 0)[..., None]
    if known is None:
        kept = _in_nucleus(row, tokens, logits, kept)
    else:
        kept &= known.keeps(logits, tokens)
    first = _first_where(kept, tokens, -1)
    return jnp.where(greedy, row.best, first), greedy | (first >= 0)


def _first_where(flags: Bool[Array, "*R A"], values: Array, otherwise: ArrayLike) -> Array:
    """The value at each row's first true flag. Unlike `argmax`, it needs no kernel of its own."""
    found = jnp.asarray(otherwise)
    for index in reversed(range(_PROPOSALS)):
        found = jnp.where(flags[..., index], values[..., index], found)
    return found


def _in_nucleus(
    row: SummarisedRows,
    tokens: Int[Array, "*R A"],
    logits: Float[Array, "*R A"],
    kept: Bool[Array, "*R A"],
) -> Bool[Array, "*R A"]:
    """Narrows the proposals `kept` so far to those that top-p keeps. Only the first is exact.

    The chunks' summary bounds the mass ranked above a proposal from both sides, which nearly always
    decides. Otherwise one more pass sums that mass.
    """
    room = jnp.where(row.top_p < 1, row.top_p * row.total, jnp.inf)[..., None]
    maxima, bars = row.maxima[..., None, :], logits[..., None]
    most = row.vocab.sum(jnp.where(maxima >= bars, row.masses[..., None, :], 0))
    most -= row.weights(logits)
    least = row.vocab.sum(jnp.where(maxima > bars, row.weights(row.maxima)[..., None, :], 0))
    possible = kept & (least < room)
    unsure = _first_where(possible, most >= room, False)
    inputs = row, tokens, logits, room
    return possible & in_groups(unsure, _weigh_above, inputs, possible, row.vocab, row.size)


def _weigh_above(
    inputs: tuple[SummarisedRows, Array, Array, Array], _: Array
) -> Bool[Array, "..."]:
    """Whether the mass ranked above each proposal is less than the `room` that top-p leaves."""
    row, tokens, logits, room = inputs
    if control.on_cpu():  # One kernel to compile, in place of one for each proposal.
        every, ids = row.logits[..., None, :], row.vocab.ids(row.logits)
        above = in_prefix(every, ids, logits[..., None], tokens[..., None] - 1)
        return row.vocab.sum(jnp.where(above, row.weights(row.logits)[..., None, :], 0)) < room
    every = in_whole_parts(row.logits, row.vocab)
    weights, ids = row.weights(every), row.vocab.ids(every)
    proposals = ((logits[..., i, None], tokens[..., i, None]) for i in range(_PROPOSALS))
    above = [in_prefix(every, ids, logit, token - 1) for logit, token in proposals]
    return row_sums([jnp.where(each, weights, 0) for each in above], row.vocab) < room
