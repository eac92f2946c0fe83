"""A drafter whose length is chosen anew for each round."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import require, setting, static_int
from jaxspec.core.drafter import (
    DraftContext,
    Drafter,
    TargetPass,
    check_drafter,
    reads_prompt_states,
    target_layers,
)
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, put, select
from jaxspec.core.model import Model, ModelOutput, causal_inputs
from jaxspec.core.protocols import HasConfidences, Shortens, implements
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import AnyArray, FloatArrayLike, FloatLike, IntLike, PyTree
from jaxspec.drafters.shared.settings import static

_HALF_LIFE = 64
"""After this many tokens, a count of drafts weighs half."""
# Counts fade towards an optimistic prior, so a length that could pay is tried again now and then.
_PRIOR_ACCEPTANCE, _PRIOR_COUNT = 0.8, 2.0
_BATCH_PRIOR_COUNT = 16.0
"""Until a row has had this many trials, the batch's rate counts for more than its own."""
_CONFIDENCE_COUNT = 0.5
"""A drafter's own confidence in a draft that was never tested counts as this much of a trial."""
_LEAST_SPREAD = 1e-3  # In rounds. Without drafts there is none, and the maximum is a hard one.
_BACKLOG_STATES = 32


class Yields(NamedTuple):
    """The tokens that a round is expected to give each row, at each of several lengths."""

    mean: Float[Array, "B L"]
    variance: Float[Array, "B L"]


class Acceptance(NamedTuple):
    """Each row's recent drafts by depth: how many were tested, and how many were accepted."""

    tried: Float[Array, "B K"]
    passed: Float[Array, "B K"]

    @staticmethod
    def empty(batch_size: int, max_depth: int) -> "Acceptance":
        return Acceptance(*jnp.zeros((2, batch_size, max_depth), jnp.float32))

    def after(
        self, emitted: Int[Array, " B"], length: int, confidences: Float[Array, "B L"] | None = None
    ) -> "Acceptance":
        """The counts after a round of `length` drafts. Confidences stand in for untested ones."""
        depths, count = jnp.arange(1, self.tried.shape[1] + 1), emitted[:, None]
        drafted = (depths <= length) & (count > 0)
        tried, passed = (jnp.float32(drafted & each) for each in (depths <= count, depths < count))
        if confidences is not None:
            weights = jnp.float32(drafted & (depths > count)) * _CONFIDENCE_COUNT
            chances = jnp.clip(jnp.nan_to_num(jnp.float32(confidences)), 0, 1)
            chances = jnp.pad(chances, ((0, 0), (0, len(depths) - length)))
            tried, passed = tried + weights, passed + weights * chances
        kept = jnp.exp2(jnp.float32(count) / -_HALF_LIFE)
        return Acceptance(self.tried * kept + tried, self.passed * kept + passed)

    def yields(self, rows: Bool[Array, " B"], lengths: Sequence[int]) -> Yields:
        """What each row can expect at these lengths, given its own counts and those of `rows`."""
        tried, passed = (counts.sum(axis=0, where=rows[:, None]) for counts in self)
        first = (passed[:1] + _PRIOR_COUNT * _PRIOR_ACCEPTANCE) / (tried[:1] + _PRIOR_COUNT)
        # A depth that is seldom reached is taken to be like the first.
        deeper = (passed[1:] + _PRIOR_COUNT * first) / (tried[1:] + _PRIOR_COUNT)
        usual = jnp.concatenate([first, deeper])
        own = (self.passed + _BATCH_PRIOR_COUNT * usual) / (self.tried + _BATCH_PRIOR_COUNT)
        # The chance that a round gives the token at each depth, if it drafts so far.
        chances = jnp.cumprod(jnp.pad(own, ((0, 0), (1, 0)), constant_values=1), axis=1)[:, None]
        depths = np.arange(chances.shape[-1], dtype=np.float32)
        chances = jnp.where(depths <= np.array(lengths)[:, None], chances, 0)
        mean, mean_square = chances.sum(axis=2), (chances * (2 * depths + 1)).sum(axis=2)
        return Yields(mean, jnp.maximum(mean_square - mean**2, 0))


def fastest(
    yields: Yields,
    costs: Float[Array, " L"],
    remaining: Int[Array, " B"],
    refilled: Bool[Array, ""],
) -> Int[Array, ""]:
    """The index of the length that should finish soonest; with no running row, the cheapest.

    A batch takes as long as its slowest row, so speculation pays more as the rows get fewer. Where
    a finished row is `refilled`, the tokens of all rows count instead.

    Args:
        remaining: The tokens that each row has yet to make; 0 for one that does not run.
    """
    remaining = jnp.float32(remaining)[:, None]
    rounds_per_token = 1 / jnp.minimum(yields.mean, remaining).sum(axis=0)
    rounds = jnp.where(refilled, rounds_per_token, _slowest_rounds(yields, remaining))
    return jnp.argmin(costs * jnp.where(remaining.any(), rounds, 1)).astype(jnp.int32)


def _slowest_rounds(yields: Yields, remaining: Float[Array, "B 1"]) -> Float[Array, " L"]:
    """The rounds that the slowest row is expected to need.

    Among many rows some are unlucky, and the more so at a greater length. So this is a soft
    maximum of the rows' expected rounds, whose temperature is their standard deviation.
    """
    rounds = jnp.maximum(remaining / yields.mean, 1)
    spread = jnp.sqrt(jnp.max(remaining * yields.variance / yields.mean**3, axis=0))
    spread = jnp.maximum(spread, _LEAST_SPREAD)
    return spread * jax.nn.logsumexp(rounds / spread, axis=0, where=remaining > 0)


class Backlog(NamedTuple):
    """What the drafter missed while the length was 0, and must read before it drafts again.

    Attributes:
        missed: The number of tokens.
        states: The target's hidden states at the latest `W` of them, each `[B, W, D]`: the head's
            input, and then the drafter's layers. Position `t` is in slot `t % W`.
    """

    missed: Int[Array, " B"]
    states: tuple[Array, ...]

    @staticmethod
    def empty(drafter: Drafter, target: Model, batch_size: int) -> "Backlog":
        def run(token: Array) -> ModelOutput:
            return target.forward(*causal_inputs(target, token), layers=target_layers(drafter))

        output = jax.eval_shape(run, jax.ShapeDtypeStruct((1, 1), jnp.int32))
        shape = batch_size, _BACKLOG_STATES if reads_prompt_states(drafter) else 1
        states = (output.hidden, *output.layers)
        blank = tuple(jnp.zeros(shape + each.shape[2:], each.dtype) for each in states)
        return Backlog(jnp.zeros(batch_size, jnp.int32), blank)

    def with_missed(self, seen: TargetPass, count: Int[Array, " B"]) -> "Backlog":
        """The backlog with the first `count` nodes of `seen.path` added."""
        size = self.states[0].shape[1]
        steps = count[:, None] - 1 - jnp.arange(min(size, seen.path.shape[1]))
        nodes = gather(seen.path, steps)
        slots = jnp.where(steps >= 0, gather(seen.positions, nodes) % size, size)
        fresh = gather((seen.hidden, *seen.layers), nodes)
        states = (put(old, slots, new) for old, new in zip(self.states, fresh, strict=True))
        return Backlog(self.missed + count, tuple(states))

    def output_at(self, positions: Int[Array, "B N"], end: Int[Array, " B"]) -> ModelOutput:
        """The target's states at `positions`: zeros for all but the last `W` before `end`."""
        size = self.states[0].shape[1]
        found = gather(self.states, positions % size)
        is_recent = positions >= end[:, None] - size
        hidden, *layers = select(is_recent, found, jax.tree.map(jnp.zeros_like, found))
        return ModelOutput(hidden, None, tuple(layers))

    def cleared(self, rows: Bool[Array, " B"]) -> "Backlog":
        return self._replace(missed=jnp.where(rows, 0, self.missed))


class AdaptiveState(NamedTuple):
    inner: PyTree
    acceptance: Acceptance
    backlog: Backlog | None  # None if `inner` is empty, and so cannot fall behind.


@pytree
@dataclass(frozen=True)
class Adaptive:
    """Runs each round at the draft length that should be fastest, which may be 0.

    It weighs the recent acceptance of the running rows against each length's cost. With it,
    `verifier="auto"` means `"match"`, so the text is that of plain decoding whatever it chooses.
    Under `"rejection"` and `"block"` the distribution is exact, but the text is not reproducible.

    Attributes:
        drafter: At its greatest length. One that has no `shortened(length)` runs at that
            length or at 0.
        lengths: Those to choose from, each of which compiles a round. By default 0, and a quarter,
            a half and all of the drafter's `max_depth`.
        costs: A round's time at each length, in any unit: a dict by length, or a list in the order
            of `lengths`. If None, the first loop at each shape measures them, outside `jit`.
    """

    drafter: Drafter
    _: KW_ONLY
    lengths: tuple[int, ...] = static(None)
    costs: AnyArray | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            drafter: Drafter,
            *,
            lengths: Sequence[IntLike] | None = None,
            costs: Mapping[int, FloatLike] | FloatArrayLike | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        check_drafter(self.drafter)
        if isinstance(self.drafter, Adaptive):
            raise TypeError("drafter must have a fixed length; got an Adaptive")
        given: object = self.costs
        by_length = given if isinstance(given, Mapping) else None
        named = sorted(by_length) if by_length and self.lengths is None else self.lengths
        lengths = self._checked_lengths(named)
        vars(self)["lengths"] = lengths
        if given is None:
            return
        if by_length is not None and set(by_length) >= set(lengths):
            given = [by_length[length] for length in lengths]
        costs = None if isinstance(given, Mapping) else setting("costs", given, float)
        if costs is None or costs.shape != (len(lengths),):
            raise ValueError(f"costs must have a number for each of {lengths}; got {given!r:.80}")
        require("costs", costs, lambda cost: (cost > 0) & (cost < np.inf), "positive and finite")
        vars(self)["costs"] = costs

    @property
    def max_depth(self) -> int:
        return self.drafter.max_depth

    @property
    def target_layers(self) -> tuple[int, ...]:
        """Those of `drafter`."""
        return target_layers(self.drafter)

    @property
    def reads_prompt_states(self) -> bool:
        return reads_prompt_states(self.drafter)

    def init(self, target: Model, sequences: Sequences) -> AdaptiveState:
        inner, rows = self.drafter.init(target, sequences), len(sequences.tokens)
        backlog = Backlog.empty(self.drafter, target, rows) if jax.tree.leaves(inner) else None
        return AdaptiveState(inner, Acceptance.empty(rows, self.max_depth), backlog)

    def prefill(self, state: AdaptiveState, target: Model, seen: TargetPass) -> AdaptiveState:
        if state.backlog is not None:  # A row that is behind falls further behind.
            missed = jnp.where(state.backlog.missed > 0, seen.count, 0)
            state = state._replace(backlog=state.backlog.with_missed(seen, missed))
            seen = replace(seen, count=seen.count - missed)
        return state._replace(inner=self.drafter.prefill(state.inner, target, seen))

    def propose(self, state: AdaptiveState, context: DraftContext) -> DraftTree:
        """Drafts at the greatest length. Only the library's loops choose shorter ones."""
        return self.drafter.propose(state.inner, context)

    def update(
        self, state: AdaptiveState, target: Model, tree: DraftTree, seen: TargetPass
    ) -> AdaptiveState:
        drafter = self.drafter
        confidences = drafter.confidences(tree) if implements(drafter, HasConfidences) else None
        return state._replace(
            inner=self.drafter.update(state.inner, target, tree, seen),
            acceptance=state.acceptance.after(seen.count, self.max_depth, confidences),
        )

    def _checked_lengths(self, given: object) -> tuple[int, ...]:
        most, can_shorten = self.max_depth, implements(self.drafter, Shortens)
        if given is None:
            given = sorted({0, most // 4, most // 2, most} if can_shorten else {0, most})
        if not isinstance(given, list | tuple | range):
            raise TypeError(f"lengths must be a list of numbers, or None; got {given!r:.80}")
        lengths = tuple(static_int("each of lengths", length, 0, most) for length in given)
        if not lengths or [*lengths] != sorted(set(lengths)):
            raise ValueError(f"lengths must be one or more numbers that rise; got {lengths}")
        if not can_shorten and set(lengths) - {0, most}:
            raise ValueError(
                f"lengths must be 0 or {most}, as {type(self.drafter).__name__} has no "
                f"shortened(length); got {lengths}"
            )
        return lengths


class _NoDrafts(NamedTuple):
    """An `Adaptive` at length 0, for one round. Its drafter does no work."""

    target_layers: tuple[int, ...]
    max_depth: int = 0

    def propose(self, state: AdaptiveState, context: DraftContext) -> DraftTree:
        return DraftTree.chain(context.root)

    def update(
        self, state: AdaptiveState, target: Model, tree: DraftTree, seen: TargetPass
    ) -> AdaptiveState:
        backlog = state.backlog and state.backlog.with_missed(seen, seen.count)
        return AdaptiveState(state.inner, state.acceptance.after(seen.count, 0), backlog)


def at_length(adaptive: Adaptive, length: int) -> PyTree:
    """What proposes and updates in a round of that length. All lengths share one state."""
    if length == 0:
        return _NoDrafts(adaptive.target_layers)
    if length == adaptive.max_depth:
        return adaptive
    drafter: PyTree = adaptive.drafter
    shorter = Adaptive(drafter.shortened(length))
    if shorter.max_depth != length:
        raise ValueError(
            f"{type(drafter).__name__}.shortened({length}) must give a drafter of that max_depth; "
            f"got {shorter.max_depth}"
        )
    return shorter
