"""A drafter whose length is chosen anew for each round."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import AnyArray, FloatArrayLike, FloatLike, IntLike, PyTree
from jaxspec.drafters.shared.acceptance import Acceptance
from jaxspec.drafters.shared.backlog import Backlog
from jaxspec.drafters.shared.settings import static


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
        drafter: At its greatest length. One that has no `shortened(length)` runs whole or rests.
        lengths: Those to choose from, each of which compiles a round. By default 0, and a quarter,
            a half and all of the drafter's `max_depth`.
        costs: A round's time at each length, in any unit: a dict by length, or a list in the order
            of `lengths`. If None, the first call at each shape measures them, outside `jit`.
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
        """At the greatest length. It is the library's loops that choose others."""
        return self.drafter.propose(state.inner, context)

    def update(
        self, state: AdaptiveState, target: Model, tree: DraftTree, seen: TargetPass
    ) -> AdaptiveState:
        confidences = getattr(self.drafter, "confidences", lambda _: None)(tree)
        return state._replace(
            inner=self.drafter.update(state.inner, target, tree, seen),
            acceptance=state.acceptance.after(seen.count, self.max_depth, confidences),
        )

    def _checked_lengths(self, given: object) -> tuple[int, ...]:
        most, can_shorten = self.max_depth, hasattr(self.drafter, "shortened")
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


class Resting(NamedTuple):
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
        return Resting(adaptive.target_layers)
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
