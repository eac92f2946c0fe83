"""One round, which is one pass of the target: draft, forward, process, verify, stop, commit."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import as_logits, per_row
from jaxspec.core.drafter import DraftContext, Drafter, TargetPass, target_layers
from jaxspec.core.jax_utils.mesh import whole_rows
from jaxspec.core.keys import key_words
from jaxspec.core.model import Block, Model, PaddedBlock
from jaxspec.core.tree import DraftTree, has_children
from jaxspec.core.types import PerRowBool, PyTree
from jaxspec.core.verifier import Verdict
from jaxspec.decoding.output import Stats
from jaxspec.decoding.records import EmittedNodes, keeps_records
from jaxspec.decoding.state import Decoder, DecodingState
from jaxspec.models.caches.delta_state import committing
from jaxspec.ops import Cutoff, LogitRows, Seeds, summarised
from jaxspec.ops.backend import backend_scope, choose_backend
from jaxspec.speculation.forward import forward_tokens
from jaxspec.speculation.verifiers import RULES


class Round(NamedTuple):
    """The result of `step`.

    Attributes:
        state: The state after the round.
        tree: What was drafted; the root alone without a drafter.
        verdict: What the verifier chose, before the stop rules cut it.
    """

    state: DecodingState
    tree: DraftTree
    verdict: Verdict


def run_round(
    decoder: Decoder, state: DecodingState, active: PerRowBool, is_timed: Array | None = None
) -> Round:
    """`step`, with its arguments already checked.

    Args:
        is_timed: If true, the model does not skip inactive rows that have yet to finish. They still
            stay as they are, and the round takes as long as if they were active.
    """
    with backend_scope(decoder.backend):
        return _run_round(decoder, state, active, is_timed)


def _run_round(
    decoder: Decoder, state: DecodingState, active: PerRowBool, is_timed: Array | None
) -> Round:
    model, drafter, processors = decoder.model, decoder.drafter, decoder.processors
    before = state.output
    active = before.running & per_row("active", active, before.lengths.shape)

    context = DraftContext(
        target=model,
        sequences=before,
        keys=state.keys,
        params=state.params,
        processors=processors,
        processor_state=state.processor_states,
        matched=decoder.verifier == "match",
        backend=decoder.backend,
    )
    tree = _propose(drafter, state.drafter_state, context, active)

    safe_tree = replace(tree, tokens=jnp.clip(tree.tokens, 0, model.vocab_size - 1))
    block = Block(safe_tree.tokens, context.root_position[:, None] + tree.depths, tree.mask)
    in_use = tree.in_use if is_timed is None else tree.in_use | (is_timed & before.running)[:, None]
    padded = PaddedBlock(**vars(block), in_use=in_use)
    # Without drafts, an active row commits its root, or else is invalid from then on.
    cache = committing(model, state.cache, tree.num_nodes) if drafter is None else state.cache
    target = model.forward(cache, padded, layers=target_layers(drafter))
    raw_logits = head_logits(model, target.hidden)
    logits, params = raw_logits, state.params
    if processors.processors:  # Spreading the parameters over the nodes takes four launches.
        logits, params = processors.apply_to_tree(state.processor_states, safe_tree, logits, params)

    rows, recording = (
        LogitRows(logits, params, model.vocab_size, decoder.backend),
        keeps_records(before),
    )
    if recording:
        rows = summarised(rows, entropy=before.entropy is not None)
    verdict, cutoff = _verify(decoder, state, tree, rows, recording)
    path = jnp.maximum(verdict.path, 0)
    draws = EmittedNodes.along(path, rows, cutoff, raw_logits) if recording else None
    if draws and before.logprobs is not None:
        verdict = draws.with_logprobs(verdict)

    after = forward_tokens(before, verdict, state.stop)
    count = after.num_drawn - before.num_drawn
    kept = jnp.arange(path.shape[1]) < count[:, None]
    if draws:
        after = draws.record(after, before.lengths, count)
    after = replace(after, stats=_tally(before.stats, tree, verdict, kept))

    drafter_state = None
    if drafter is not None:
        seen = TargetPass(
            **vars(block),
            hidden=target.hidden,
            layers=target.layers,
            logits=logits,
            path=path,
            next_tokens=jnp.maximum(verdict.tokens, 0),
            count=count,
            backend=decoder.backend,
        )
        drafter_state = drafter.update(state.drafter_state, model, tree, seen)
    emitted = jnp.where(kept, verdict.tokens, -1)
    state = replace(
        state,
        output=after,
        cache=model.commit(state.cache, target.pending, path, count),
        drafter_state=drafter_state,
        processor_states=processors.advance_through(state.processor_states, emitted),
    )
    return Round(state, replace(tree, scratch=None), verdict)


def _propose(
    drafter: Drafter | None, drafter_state: PyTree, context: DraftContext, active: Bool[Array, " B"]
) -> DraftTree:
    if drafter is None:
        tree = DraftTree.chain(context.root)
    else:
        tree = drafter.propose(drafter_state, context)
        name = f"{type(drafter).__name__}.propose"
        if not isinstance(tree, DraftTree):
            raise TypeError(f"{name} must return a DraftTree; got {type(tree).__name__}")
        if len(tree.tokens) != len(active) or tree.max_depth > drafter.max_depth:
            raise ValueError(
                f"{name} must return {len(active)} rows and a max_depth of at most "
                f"{drafter.max_depth}; got {len(tree.tokens)} and {tree.max_depth}"
            )
    # Exactness needs the true root, so it is not left to the drafter.
    return replace(
        tree,
        tokens=tree.tokens.astype(jnp.int32).at[:, 0].set(context.root),
        num_nodes=jnp.where(active, jnp.maximum(tree.num_nodes, 1), 0),
    )


def head_logits(model: Model, hidden: Array) -> Array:
    """The logits of the real ids, checked."""
    logits = model.head(hidden)
    if choose_backend("auto").name == "pallas":  # The kernels cannot take a mesh's shares of a row.
        logits = whole_rows(logits)
    if logits.shape[-1] < model.vocab_size:
        raise ValueError(
            f"model.head must return a logit for each of {model.vocab_size} ids; got "
            f"{logits.shape[-1]}. Inside shard_map, leave the vocabulary's axis automatic"
        )
    return as_logits("logits", logits[..., : model.vocab_size])


def _verify(
    decoder: Decoder, state: DecodingState, tree: DraftTree, rows: LogitRows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    position = state.output.lengths
    if decoder.verifier is not None:
        seeds = Seeds(key_words(state.keys), position, by_index=False)
        return RULES[decoder.verifier](seeds, replace(tree, scratch=None), rows, details)
    params = rows.params.broadcast(rows.shape)
    verdict = decoder.custom_verifier(state.keys, tree, rows.logits, params, position=position)
    return _checked(verdict, tree, rows.size), None


def _checked(verdict: Verdict, tree: DraftTree, vocab_size: int) -> Verdict:
    """A user's verifier's verdict, checked, with its tokens in range."""
    if not isinstance(verdict, Verdict):
        raise TypeError(f"verifier must return a Verdict; got {type(verdict).__name__}")
    shape = (len(tree.tokens), tree.max_depth + 1)
    if verdict.tokens.shape != shape or verdict.path.shape != shape:
        raise ValueError(
            f"verifier must return tokens and a path of shape {shape}; "
            f"got {verdict.tokens.shape} and {verdict.path.shape}"
        )
    # An active row emits a token in range or is flagged, so the loop always ends.
    active = tree.num_nodes > 0
    ok = verdict.ok & (verdict.tokens[:, 0] >= 0) & jnp.all(verdict.tokens < vocab_size, axis=1)
    tokens = jnp.minimum(verdict.tokens.at[:, 0].max(0), vocab_size - 1)
    return replace(verdict, tokens=jnp.where(active[:, None], tokens, -1), ok=ok | ~active)


def _tally(stats: Stats, tree: DraftTree, verdict: Verdict, kept: Bool[Array, "B K1"]) -> Stats:
    """`stats` with this round added. `kept` marks the verdict's tokens up to the row's end."""
    depth, kept = tree.max_depth, kept[:, :-1]
    reached = kept & has_children(tree, verdict.path[:, :-1])
    accepted = kept & (jnp.arange(depth) < verdict.num_accepted[:, None])

    def add(counts: Int[Array, "B K"], events: Array) -> Int[Array, "B K"]:
        return counts + jnp.pad(events, ((0, 0), (0, counts.shape[1] - depth)))

    return Stats(
        rounds=stats.rounds + (tree.num_nodes > 0),
        reached_by_depth=add(stats.reached_by_depth, reached),
        accepted_by_depth=add(stats.accepted_by_depth, accepted),
    )
