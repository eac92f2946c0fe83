"""One step of beam search.

Only the prompt is committed to the model's cache. The node that beam `k` runs at step `t` stays
pending, in column `t * num_beams + k`, and never moves. A table tells, for each live beam, which
beam ran its ancestor at each step; as a mask, it lets any model attend through it.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, map_nodes
from jaxspec.core.model import Block, Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop, finish_reasons
from jaxspec.core.types import PyTree
from jaxspec.core.words import ends_with
from jaxspec.decoding.beam_results import Beams, best_of, no_beams


@pytree
@dataclass(frozen=True)
class BeamSearch:
    """The model, the prompts and the settings of a search."""

    model: Model
    processors: ProcessorChain
    sequences: Sequences
    stop: Stop
    length_penalty: Array
    diversity: Array
    stops_when_full: Array | bool
    bounds_at_max_length: Array | bool
    num_beams: int = field(metadata={"static": True})

    def by_row(self) -> "BeamSearch":
        """A copy whose settings have shape `[B]`."""
        rows = self.sequences.lengths.shape
        return replace(
            self,
            length_penalty=per_row("length_penalty", self.length_penalty, rows, jnp.float32),
            diversity=per_row("diversity", self.diversity, rows, jnp.float32),
        )


class _Live(NamedTuple):
    """The live beams. Every leaf is `[B, K, ...]`, so one gather reorders them."""

    tokens: Int[Array, "B K C"]
    recent: Int[Array, "B K L"]  # The latest tokens, prompt included: enough for any stop word.
    logprobs: Float[Array, "B K"]  # Cumulative; -inf in a beam that is not in use.
    ancestors: Int[Array, "B K C"]  # The indirection table; -1 for steps yet to come.
    processor_states: PyTree


class _Candidates(NamedTuple):
    parents: Int[Array, "B M"]
    tokens: Int[Array, "B M"]
    logprobs: Float[Array, "B M"]
    finish_reason: Int[Array, "B M"]


class BeamState(NamedTuple):
    """What changes from step to step."""

    step: Int[Array, ""]
    running: Bool[Array, " B"]
    live: _Live
    pending: PyTree
    found: Beams


def start(search: BeamSearch, cache: PyTree) -> BeamState:
    """The state after prefill: one live beam a row, which has no new token yet."""
    sequences, count = search.sequences, search.num_beams
    batch_size, capacity = sequences.tokens.shape
    alone = _Live(
        tokens=sequences.tokens,
        recent=sequences.last(max(1, search.stop.words.shape[2])),
        logprobs=jnp.zeros(batch_size, jnp.float32),
        ancestors=jnp.full((batch_size, capacity), -1, jnp.int32),
        processor_states=search.processors.init(sequences, search.stop, search.model.vocab_size),
    )
    live = jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], count, axis=1), alone)
    live = live._replace(logprobs=live.logprobs.at[:, 1:].set(-jnp.inf))

    first = _block(search, live._replace(ancestors=live.ancestors[..., :0]), 0)
    pending = jax.tree.map(
        lambda leaf: jnp.zeros((batch_size, capacity * count, *leaf.shape[2:]), leaf.dtype),
        jax.eval_shape(lambda: search.model.forward(cache, first).pending),
    )
    ok = sequences.finish_reason != int(FinishReason.INVALID)
    ok &= jnp.isfinite(search.length_penalty + search.diversity) & (search.diversity >= 0)
    # A row that may have no new tokens has one hypothesis, the empty one.
    scores = jnp.where((ok & ~sequences.running)[:, None], live.logprobs, -jnp.inf)
    found = no_beams(ok, count, capacity)
    reasons = jnp.full_like(found.finish_reason, int(FinishReason.LENGTH))
    empty = replace(found, scores=scores, cumulative_logprobs=scores, finish_reason=reasons)
    return BeamState(jnp.int32(0), ok & sequences.running, live, pending, best_of(found, empty))


def advance(search: BeamSearch, cache: PyTree, state: BeamState) -> BeamState:
    """Extends every live beam by one token, and keeps the best."""
    step, live, count = state.step, state.live, search.num_beams
    output = search.model.forward(cache, _block(search, live, step), state.pending)
    pending = jax.tree.map(
        lambda held, new: jax.lax.dynamic_update_slice_in_dim(held, new, step * count, axis=1),
        state.pending,
        output.pending,
    )
    logprobs, ok = _next_logprobs(search, live, search.model.head(output.hidden))
    candidates = _candidates(search, live, logprobs, step)
    ranking = candidates.logprobs + search.diversity[:, None] * candidates.parents
    ends = candidates.finish_reason != int(FinishReason.RUNNING)

    # A candidate that ends counts only if it is among the best; the best of the others stay live.
    best = gather(candidates, jax.lax.top_k(ranking, count)[1])
    finished = _hypotheses(search, live, best, step, state.running & ok)
    found = best_of(state.found, replace(finished, ok=ok | ~state.running))
    going_on = candidates._replace(logprobs=jnp.where(ends, -jnp.inf, candidates.logprobs))
    survivors = gather(going_on, jax.lax.top_k(jnp.where(ends, -jnp.inf, ranking), count)[1])
    live = _extend(search, live, survivors, step)
    running = state.running & ok & _may_improve(search, live, found, step + 1)
    return BeamState(step + 1, running, live, pending, found)


def _block(search: BeamSearch, live: _Live, step: Array | int) -> Block:
    """Each live beam's last token, with a mask that shows it its own ancestors."""
    batch_size, count, _ = live.ancestors.shape
    beams = jnp.arange(count)
    itself = jnp.broadcast_to(beams[:, None], (batch_size, count, 1))
    table = jnp.concatenate([live.ancestors, itself], axis=-1)
    mask = (table[..., None] == beams).reshape(batch_size, count, -1)
    positions = search.sequences.prompt_lengths[:, None] - 1 + step
    return Block(live.recent[..., -1], jnp.broadcast_to(positions, (batch_size, count)), mask)


def _next_logprobs(search: BeamSearch, live: _Live, logits: Array) -> tuple[Array, Array]:
    """Each beam's processed log-probs `[B, K, V]`, and which rows have only valid ones."""
    logits = logits[..., : search.model.vocab_size].astype(jnp.float32)
    # Capped, so that +inf logits share their row's mass.
    logprobs = jax.nn.log_softmax(jnp.minimum(logits, jnp.finfo(jnp.float32).max))
    valid = ~jnp.isnan(logprobs).any(axis=-1)
    params = SamplingParams().broadcast((len(logits),))

    def process(state: PyTree, logprobs: Array) -> tuple[Array, Array]:
        logprobs, changed = search.processors.apply(state, logprobs, params)
        # A search has no temperature or filters, so it could only ignore a change to them.
        is_same = jax.tree.leaves(jax.tree.map(jnp.equal, changed, params))
        return logprobs, jnp.stack(is_same).all(axis=0)

    if search.processors.processors:
        logprobs, keeps_params = map_nodes(process, live.processor_states, logprobs)
        valid &= keeps_params
    valid &= jnp.all(logprobs < jnp.inf, axis=-1)
    ok = jnp.all(valid | (live.logprobs == -jnp.inf), axis=1)
    return jnp.where(valid[..., None], logprobs.astype(jnp.float32), -jnp.inf), ok


def _candidates(search: BeamSearch, live: _Live, logprobs: Array, step: Array) -> _Candidates:
    """Each beam's best continuations: enough that `num_beams` are left if all that can end do."""
    stop = search.stop
    batch_size, count, vocab_size = logprobs.shape
    each = min(vocab_size, count + stop.eos.shape[1] + stop.words.shape[1])
    gains, tokens = jax.lax.top_k(logprobs, each)
    totals = (live.logprobs[..., None] + gains).reshape(batch_size, -1)
    tokens = tokens.reshape(batch_size, -1)
    parents = jnp.broadcast_to(jnp.arange(count * each, dtype=jnp.int32) // each, tokens.shape)

    spelled = jnp.zeros(tokens.shape, bool)
    if stop.words.size:
        begun = jax.vmap(ends_with, (1, None), 1)(live.recent[..., 1:], stop.words[..., :-1])
        completed = tokens[..., None] == stop.words[:, None, :, -1]
        spelled = jnp.any(gather(begun, parents) & completed, axis=-1)
    at_limit = step + 1 >= search.sequences.max_new_tokens[:, None]
    reasons = finish_reasons(stop, tokens, ends_word=spelled, at_limit=at_limit)
    return _Candidates(parents, tokens, totals, reasons)


def _hypotheses(
    search: BeamSearch, live: _Live, best: _Candidates, step: Array, rows: Array
) -> Beams:
    """The candidates that end here, in the chosen `rows`; the others score `-inf`."""
    ends = rows[:, None] & (best.finish_reason != int(FinishReason.RUNNING))
    scores = best.logprobs / _length_factor(search, step + 1)[:, None]
    return Beams(
        tokens=gather(live.tokens, best.parents).at[..., step].set(best.tokens),
        lengths=step + (best.finish_reason != int(FinishReason.EOS)),
        scores=jnp.where(ends & (best.logprobs > -jnp.inf), scores, -jnp.inf),
        cumulative_logprobs=best.logprobs,
        finish_reason=best.finish_reason,
        ok=rows,
    )


def _extend(search: BeamSearch, live: _Live, chosen: _Candidates, step: Array) -> _Live:
    parents = gather(live, chosen.parents)
    return _Live(
        tokens=parents.tokens.at[..., step].set(chosen.tokens),
        recent=jnp.concatenate([parents.recent[..., 1:], chosen.tokens[..., None]], axis=-1),
        logprobs=chosen.logprobs,
        ancestors=parents.ancestors.at[..., step].set(chosen.parents),
        processor_states=map_nodes(
            search.processors.advance, parents.processor_states, chosen.tokens
        ),
    )


def _may_improve(search: BeamSearch, live: _Live, found: Beams, length: Array) -> Array:
    """Whether a live beam could still beat each row's worst hypothesis, `-inf` if that is empty."""
    best, worst = live.logprobs.max(axis=1), found.scores[:, -1]
    gains_by_growing = search.bounds_at_max_length & (search.length_penalty > 0)
    length = jnp.where(gains_by_growing, search.sequences.max_new_tokens, length)
    is_done = search.stops_when_full & (worst > -jnp.inf)
    return ~is_done & (best / _length_factor(search, length) > worst)


def _length_factor(search: BeamSearch, length: Array) -> Array:
    return length.astype(jnp.float32) ** search.length_penalty
