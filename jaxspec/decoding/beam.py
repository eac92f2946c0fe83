"""Beam search.

Only the prompt is committed to the model's cache. The node that beam `k` runs at step `t` stays
pending, in column `t * num_beams + k`, and never moves. A table tells, for each live beam, which
beam ran its ancestor at each step; as a mask, it lets any model attend through it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row, require, setting, static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh, vary, varying_axes
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, map_nodes
from jaxspec.core.model import Block, Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain, ProcessorLike, as_processors
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop, as_stop, finish_reasons
from jaxspec.core.types import Backend, IntLike, PerRow, PerRowInt, Prompts, PyTree
from jaxspec.core.words import ends_with
from jaxspec.decoding.prefill import as_chunk_size, prefill
from jaxspec.decoding.state import check_available
from jaxspec.ops.backend import backend_scope
from jaxspec.processors.thinking import ThinkingBudget, with_forced_tokens_certain
from jaxspec.processors.top_p_decay import TopPDecay


@pytree
@dataclass(frozen=True)
class Beams:
    """`R` hypotheses a row, best first. If fewer exist, the last ranks are empty.

    Attributes:
        tokens: The new tokens, a final EOS included, then -1.
        lengths: The number of new tokens, not counting an EOS.
        scores: `cumulative_logprobs / n ** length_penalty`, where `n` counts an EOS too. It is
            `-inf` at an empty rank.
        cumulative_logprobs: The sum of the processed log-probs, EOS included.
        finish_reason: Values of `FinishReason`; `INVALID` at an empty rank.
        ok: False where a row's search broke off, on invalid logits or settings, or found nothing.
            Hypotheses that had finished by then stand.
    """

    tokens: Int[Array, "B R C"]
    lengths: Int[Array, "B R"]
    scores: Float[Array, "B R"]
    cumulative_logprobs: Float[Array, "B R"]
    finish_reason: Int[Array, "B R"]
    ok: Bool[Array, " B"]

    def to_lists(self, *, include_eos: bool = False) -> list[list[list[int]]]:
        """The new tokens, by row and then rank. Empty ranks are left out."""
        tokens, scores = np.asarray(self.tokens), np.asarray(self.scores)
        lengths = np.sum(tokens >= 0, axis=-1) if include_eos else np.asarray(self.lengths)
        return [
            [tokens[row, rank, : lengths[row, rank]].tolist() for rank in np.flatnonzero(found)]
            for row, found in enumerate(scores > -np.inf)
        ]


def _no_beams(ok: Bool[Array, " B"], ranks: int, capacity: int) -> Beams:
    """Beams whose ranks are all empty."""
    shape = (len(ok), ranks)
    return Beams(
        tokens=jnp.full((*shape, capacity), -1, jnp.int32),
        lengths=jnp.zeros(shape, jnp.int32),
        scores=jnp.full(shape, -jnp.inf, jnp.float32),
        cumulative_logprobs=jnp.full(shape, -jnp.inf, jnp.float32),
        finish_reason=jnp.full(shape, int(FinishReason.INVALID), jnp.int32),
        ok=ok,
    )


def _best_of(held: Beams, new: Beams) -> Beams:
    """The best of both, as many as `held` has ranks. `held` wins ties, empty ranks included."""
    _, best = jax.lax.top_k(jnp.hstack([held.scores, new.scores]), held.scores.shape[1])

    def merge(old: Array, fresh: Array) -> Array:
        is_ok = old.ndim == 1  # The one field without ranks.
        return old & fresh if is_ok else gather(jnp.hstack([old, fresh]), best)

    return jax.tree.map(merge, held, new)


MAX_BEAMS = 1024


@pytree
@dataclass(frozen=True)
class _Search:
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


class _SearchState(NamedTuple):
    """What changes from step to step."""

    step: Int[Array, ""]
    running: Bool[Array, " B"]
    live: _Live
    pending: PyTree
    found: Beams


def beam_search(
    model: Model,
    prompts: Prompts,
    *,
    num_beams: IntLike = 4,
    max_new_tokens: PerRowInt,
    length_penalty: PerRow = 1.0,
    diversity: PerRow = 0.0,
    early_stopping: bool | Literal["never"] = False,
    num_results: IntLike | None = None,
    processors: Sequence[ProcessorLike] = (),
    stop: Stop | None = None,
    capacity: IntLike | None = None,
    prompt_capacity: IntLike | None = None,
    prefill_chunk_size: IntLike | None = None,
    backend: Backend = "auto",
) -> Beams:
    """Searches for the likeliest continuations of each prompt, in one jitted loop.

    A prompt's beams share its cache, and reordering them moves indices, never keys and values.

    Args:
        model: Any `Model`.
        prompts: As in `generate`.
        num_beams: How many continuations stay live, and how many finished ones are held. Static.
        max_new_tokens: A scalar or `[B]`.
        length_penalty: A scalar or `[B]`. A hypothesis scores its log-prob over its length to this
            power, so larger values favour longer ones.
        diversity: A scalar or `[B]`. Candidates are ranked with this much added for each place
            that their beam stands below the best. It never enters a score.
        early_stopping: When a row that holds `num_beams` hypotheses stops. `True`: at once.
            `False`: when no live beam would beat the worst of them at its present length.
            `"never"`: when none could at any length.
        num_results: How many hypotheses to return; `num_beams` by default.
        processors: A list of `Processor`s. They act on log-probs, which are not renormalised.
            A search does not sample, so a row is not `ok` if one changes the `SamplingParams`.
        stop: A `Stop`; by default, the model's EOS ids.
        capacity: As in `generate`.
        prompt_capacity: As in `generate`.
        prefill_chunk_size: As in `generate`.
        backend: `"xla"` keeps the model's attention and cache off the kernels.
    """
    check_protocol("model", model, Model)
    check_available(backend)
    chain = as_processors(processors, model.vocab_size)
    if any(isinstance(each, TopPDecay) for each in chain.members):
        raise ValueError("processors must edit logits, as beam_search has no top_p; got TopPDecay")
    num_beams = static_int("num_beams", num_beams, 1, MAX_BEAMS)
    num_results = num_beams if num_results is None else num_results
    num_results = static_int("num_results", num_results, 1, num_beams)
    if not isinstance(early_stopping, bool | str) or early_stopping not in (True, False, "never"):
        raise ValueError(f'early_stopping must be True, False or "never"; got {early_stopping!r}')
    penalty = setting("length_penalty", length_penalty, float)
    require("length_penalty", penalty, np.isfinite, "finite")
    bonus = setting("diversity", diversity, float)
    require("diversity", bonus, lambda rate: (rate >= 0) & (rate < np.inf), "finite and >= 0")
    sequences = Sequences.start(
        prompts,
        max_new_tokens,
        capacity=capacity,
        prompt_capacity=prompt_capacity,
        vocab_size=model.vocab_size,
        context_length=model.context_length,
    )
    search = _Search(
        model=model,
        processors=chain,
        sequences=sequences,
        stop=as_stop(stop, model.eos, model.vocab_size).broadcast(len(sequences.tokens)),
        length_penalty=penalty,
        diversity=bonus,
        stops_when_full=early_stopping is True,
        bounds_at_max_length=early_stopping == "never",
        num_beams=num_beams,
    )
    chunk_size = as_chunk_size(prefill_chunk_size)
    with backend_scope(backend):
        return _run(search, num_results, chunk_size)


@jit_on_mesh(["search.sequences"], static_argnames=("num_results", "chunk_size"))
def _run(search: _Search, num_results: int, chunk_size: int | None) -> Beams:
    rows = search.sequences.lengths.shape
    search = replace(
        search,
        length_penalty=per_row("length_penalty", search.length_penalty, rows, jnp.float32),
        diversity=per_row("diversity", search.diversity, rows, jnp.float32),
    )
    cache, _ = prefill(search.model, search.sequences, None, chunk_size)
    step = functools.partial(_advance, search, cache)
    first = vary(_start(search, cache), varying_axes(search.sequences))
    found = jax.lax.while_loop(lambda state: state.running.any(), step, first).found
    found = replace(found, ok=found.ok & (found.scores[:, 0] > -jnp.inf))
    return jax.tree.map(lambda leaf: leaf[:, :num_results] if leaf.ndim > 1 else leaf, found)


def _start(search: _Search, cache: PyTree) -> _SearchState:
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
    found = _no_beams(ok, count, capacity)
    reasons = jnp.full_like(found.finish_reason, int(FinishReason.LENGTH))
    empty = replace(found, scores=scores, cumulative_logprobs=scores, finish_reason=reasons)
    return _SearchState(jnp.int32(0), ok & sequences.running, live, pending, _best_of(found, empty))


def _advance(search: _Search, cache: PyTree, state: _SearchState) -> _SearchState:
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
    found = _best_of(state.found, replace(finished, ok=ok | ~state.running))
    going_on = candidates._replace(logprobs=jnp.where(ends, -jnp.inf, candidates.logprobs))
    survivors = gather(going_on, jax.lax.top_k(jnp.where(ends, -jnp.inf, ranking), count)[1])
    live = _extend(search, live, survivors, step)
    running = state.running & ok & _may_improve(search, live, found, step + 1)
    return _SearchState(step + 1, running, live, pending, found)


def _block(search: _Search, live: _Live, step: Array | int) -> Block:
    """Each live beam's last token, with a mask that shows it its own ancestors."""
    batch_size, count, _ = live.ancestors.shape
    beams = jnp.arange(count)
    itself = jnp.broadcast_to(beams[:, None], (batch_size, count, 1))
    table = jnp.concatenate([live.ancestors, itself], axis=-1)
    mask = (table[..., None] == beams).reshape(batch_size, count, -1)
    positions = search.sequences.prompt_lengths[:, None] - 1 + step
    return Block(live.recent[..., -1], jnp.broadcast_to(positions, (batch_size, count)), mask)


def _next_logprobs(search: _Search, live: _Live, logits: Array) -> tuple[Array, Array]:
    """Each beam's processed log-probs `[B, K, V]`, and which rows have only valid ones."""
    logits = logits[..., : search.model.vocab_size].astype(jnp.float32)
    # Capped, so that +inf logits share their row's mass.
    logprobs = jax.nn.log_softmax(jnp.minimum(logits, jnp.finfo(jnp.float32).max))
    valid = ~jnp.isnan(logprobs).any(axis=-1)
    params = SamplingParams().broadcast((len(logits),))

    def process(state: PyTree, logprobs: Array) -> tuple[Array, Array]:
        logprobs, changed = search.processors.apply(state, logprobs, params)
        if any(isinstance(each, ThinkingBudget) for each in search.processors.members):
            logprobs = with_forced_tokens_certain(logprobs)
        # A search has no temperature or filters, so it could only ignore a change to them.
        is_same = jax.tree.leaves(jax.tree.map(jnp.equal, changed, params))
        return logprobs, jnp.stack(is_same).all(axis=0)

    if search.processors.processors:
        logprobs, keeps_params = map_nodes(process, live.processor_states, logprobs)
        valid &= keeps_params
    valid &= jnp.all(logprobs < jnp.inf, axis=-1)
    ok = jnp.all(valid | (live.logprobs == -jnp.inf), axis=1)
    return jnp.where(valid[..., None], logprobs.astype(jnp.float32), -jnp.inf), ok


def _candidates(search: _Search, live: _Live, logprobs: Array, step: Array) -> _Candidates:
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


def _hypotheses(search: _Search, live: _Live, best: _Candidates, step: Array, rows: Array) -> Beams:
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


def _extend(search: _Search, live: _Live, chosen: _Candidates, step: Array) -> _Live:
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


def _may_improve(search: _Search, live: _Live, found: Beams, length: Array) -> Array:
    """Whether a live beam could still beat each row's worst hypothesis, `-inf` if that is empty."""
    best, worst = live.logprobs.max(axis=1), found.scores[:, -1]
    gains_by_growing = search.bounds_at_max_length & (search.length_penalty > 0)
    length = jnp.where(gains_by_growing, search.sequences.max_new_tokens, length)
    is_done = search.stops_when_full & (worst > -jnp.inf)
    return ~is_done & (best / _length_factor(search, length) > worst)


def _length_factor(search: _Search, length: Array) -> Array:
    return length.astype(jnp.float32) ** search.length_penalty
